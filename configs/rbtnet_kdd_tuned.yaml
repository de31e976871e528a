# rbtnet_kdd.yaml with changes chosen on validation data: rank scaling, a falling learning rate, no weight decay,
# and no short last batch. It trains on at most 8,000 rows of a class, and picks its round by macro F1.
# --data.path names kddcup.data_10_percent.gz. Duplicate training rows are left out, to save time.
name: rbtnet_kdd_tuned
data:
  class_path: Table
  init_args: {schema: kdd}
partition:
  class_path: IID
  init_args: {clients: 10}
split: {global_test: 0, validation: 0.1, test: 0.1, drop_duplicates: true, max_per_class: 8000}
encoding: {scaling: rank, categories: code}
strategy: FedAvg
rounds: 10
participation: 1
best_by: f1
local: {epochs: 5, batch_size: 128, learning_rate: 0.005, schedule: cosine, drop_last: true}
model:
  class_path: RBTNet
  init_args: {blocks: 4, convolutions: 2, hidden: 128, heads: 6, dropout: 0.5}
