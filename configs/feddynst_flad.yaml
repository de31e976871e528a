# FedDynST with the paper's settings (section 4.3.1), on ready-made LUCID or FLAD windows.
# --data.path names a folder with a folder for each client. The files' own split stands.
name: feddynst_flad
data: FladWindows
strategy: DynamicWeights
rounds: 20
participation: 0.5
local: {epochs: 5, batch_size: 100, learning_rate: 0.005}
model:
  class_path: FedDynST
  init_args: {eta: 0.3, mu: 0.1, alpha: 0.3, layers: 3, channels: 64, kernel: 3, hidden: 64, dropout: 0.5}
