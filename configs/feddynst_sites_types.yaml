# FedDynST that names the attack type of each window (docs/captures.md). The recipe was chosen on validation data.
# --data.path names a sites file, which gives each client's captures and labels (docs/captures.md).
name: feddynst_sites_types
data:
  class_path: SitesFile
  init_args:
    attack_types: true
    window: {context: true}
    caps: {attack: 500, benign: 1000, flow: 50}
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: DynamicScaffold
rounds: 100
participation: 1
best_by: f1
local: {epochs: 1, batch_size: 100, learning_rate: 0.005, schedule: cosine, class_balance: 0.5}
model: FedDynST
