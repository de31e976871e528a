data:
  class_path: Table
  init_args:
    path: /example/format_1/data/rows.csv
    schema: null
    label: verdict
    test_path: null
    keep: []
    drop: []
    columns: []
    categorical: []
    numeric: []
    classes: []
    drop_classes: []
    client_column: null
    decimal: null
    text_encoding: utf-8
model:
  class_path: MLP
  init_args:
    hidden: 32
strategy:
  class_path: FedAvg
partition:
  class_path: IID
  init_args:
    clients: 3
split:
  global_test: 0.0
  validation: 0.1
  test: 0.1
  drop_duplicates: false
  max_per_class: null
encoding:
  scaling: rank
  categories: code
  max_categories: null
local:
  epochs: 5
  batch_size: 32
  optimizer: adam
  learning_rate: 0.005
  weight_decay: 0.0
  schedule: constant
  drop_last: true
  precision: float32
  clip_norm: null
  class_balance: 0.0
finetune:
  epochs: 0
  learning_rate: null
faults:
  dropout: 0.0
  stragglers: 0.0
  bad_clients: 0.0
  behaviour: flip_labels
  scale: 1.0
  reported_loss: null
control:
  pooled: false
  alone: null
  unseen_client: null
  unseen_attack: null
reference: null
name: simulated_own_strategy
seed: 0
rounds: 2
patience: null
participation: 0.7
best_by: f1
accelerator: cpu
devices: 1
threads: 1
compile: false
stack: auto
timeout: 600.0
callbacks: []
loggers: []
