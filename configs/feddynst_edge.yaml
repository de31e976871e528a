# FedDynST with the paper's settings (section 4.3.1), on the four Edge-IIoTset clients of its Table 2.
# --data.path names the Edge-IIoTset folder. Without it, the run uses the built-in simulated plant.
name: feddynst_edge
data: EdgeIIoTset
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: DynamicWeights
rounds: 20
participation: 0.5
local: {epochs: 5, batch_size: 100, learning_rate: 0.005}
model:
  class_path: FedDynST
  init_args: {eta: 0.3, mu: 0.1, alpha: 0.3, layers: 3, channels: 64, kernel: 3, hidden: 64, dropout: 0.5}
