# FedDynST with the paper's settings (section 4.3.1), on your own captures.
# --data.path names a sites file, which gives each client's captures and labels (docs/captures.md).
name: feddynst_sites
data:
  class_path: SitesFile
  init_args:
    caps: {attack: 500, benign: 1000, flow: 50}
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: DynamicWeights
rounds: 20
participation: 0.5
local: {epochs: 5, batch_size: 100, learning_rate: 0.005}
model:
  class_path: FedDynST
  init_args: {eta: 0.3, mu: 0.1, alpha: 0.3, layers: 3, channels: 64, kernel: 3, hidden: 64, dropout: 0.5}
