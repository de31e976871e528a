# feddynst_edge.yaml with a recipe chosen on validation data: SCAFFOLD under the dynamic weights, every client in
# every round, many short rounds, and a falling learning rate. The network is the paper's.
# --data.path names the Edge-IIoTset folder. Without it, the run uses the built-in simulated plant.
name: feddynst_edge_tuned
data: EdgeIIoTset
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: DynamicScaffold
rounds: 400
participation: 1
local: {epochs: 1, batch_size: 100, learning_rate: 0.005, schedule: cosine}
model:
  class_path: FedDynST
  init_args: {eta: 0.3, mu: 0.1, alpha: 0.3, layers: 3, channels: 64, kernel: 3, hidden: 64, dropout: 0.5}
