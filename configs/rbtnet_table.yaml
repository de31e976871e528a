# FL-RBTNet on your own table, with the settings of the tuned configs and ten IID clients.
# --data.path names the table, and --data.label its class column (docs/tables.md).
name: rbtnet_table
data: Table
partition:
  class_path: IID
  init_args: {clients: 10}
split: {global_test: 0, validation: 0.1, test: 0.1}
encoding: {scaling: rank, categories: code}
strategy: FedAvg
rounds: 10
participation: 1
best_by: f1
local: {epochs: 5, batch_size: 128, learning_rate: 0.005, schedule: cosine, drop_last: true}
model:
  class_path: RBTNet
  init_args: {blocks: 4, convolutions: 2, hidden: 128, heads: 6, dropout: 0.5}
