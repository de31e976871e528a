# An autoencoder that learns benign rows alone (docs/benign-only.md). The recipe was chosen on validation data.
# --data.path names the table, and --data.label its class column (docs/tables.md); benign rows are enough.
name: autoencoder_table
data: Table
partition:
  class_path: IID
  init_args: {clients: 10}
split: {global_test: 0, validation: 0.1, test: 0.1, benign_only: true}
encoding: {scaling: log, categories: one_hot}
strategy: FedAvg
rounds: 20
participation: 1
best_by: benign_error
local: {epochs: 3, batch_size: 128, learning_rate: 0.003, schedule: cosine}
model:
  class_path: Autoencoder
  init_args: {hidden: 64, code: 16, false_positive_rate: 0.01}
