# An autoencoder that learns benign windows alone (docs/benign-only.md). The recipe was chosen on validation data.
# --data.path names a sites file; benign captures are enough.
name: autoencoder_sites
data:
  class_path: SitesFile
  init_args:
    window: {packets: 1, context: true}
    caps: {attack: 500, benign: 1000, flow: 50}
split: {global_test: 0.05, validation: 0.1, test: 0.1, benign_only: true}
strategy: FedAvg
rounds: 30
participation: 1
best_by: benign_error
local: {epochs: 2, batch_size: 64, learning_rate: 0.003, schedule: cosine}
model:
  class_path: Autoencoder
  init_args: {hidden: 64, code: 8, false_positive_rate: 0.01}
