# FL-RBTNet with the paper's settings (section 4.3) on ToN-IoT. The clients are IID, as the paper's random split is.
# --data.path names train_test_network.csv. Ports stay, and addresses do not.
# The paper has nine of the ten classes, and does not say which; leaving out mitm is a guess.
name: rbtnet_toniot
data:
  class_path: Table
  init_args: {schema: toniot, drop_classes: [mitm]}
partition:
  class_path: IID
  init_args: {clients: 10}
split: {global_test: 0, validation: 0.1, test: 0.1}
encoding: {scaling: log, categories: code}
strategy: FedAvg
rounds: 10
participation: 1
best_by: accuracy
local: {epochs: 5, batch_size: 128, learning_rate: 0.005, weight_decay: 0.001}
model:
  class_path: RBTNet
  init_args: {blocks: 4, convolutions: 2, hidden: 64, heads: 6, dropout: 0.5}
