# FL-RBTNet with the paper's settings (section 4.3) on SCADA2014. The clients are IID, as the paper's random split is.
# --data.path names the gas pipeline's ARFF file of the 2014 release.
name: rbtnet_scada
data:
  class_path: Table
  init_args: {schema: scada_gas}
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
  init_args: {blocks: 4, convolutions: 2, hidden: 128, heads: 6, dropout: 0.5}
