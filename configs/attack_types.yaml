# Names the attack type of each window. The recipe was chosen on validation data.
# --data.path names a sites file, which gives each client's captures and labels (docs/captures.md).
name: attack_types
data:
  class_path: SitesFile
  init_args:
    attack_types: true
    caps: {attack: 500, benign: 1000, flow: 50}
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: DynamicScaffold
rounds: 150
participation: 1
best_by: f1
local: {epochs: 1, batch_size: 100, learning_rate: 0.005, schedule: cosine}
model: FedDynST
