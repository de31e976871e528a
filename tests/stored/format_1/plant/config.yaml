data:
  class_path: SitesFile
  init_args:
    path: /example/format_1/data/sites.yaml
    window:
      packets: 10
      slot_seconds: 10.0
      context: true
    caps:
      attack: 500
      benign: 1000
      flow: 50
    simulated_episodes: 400
model:
  class_path: FloodNet
  init_args:
    hidden: 16
    filters: 4
strategy:
  class_path: FedAvgM
  init_args:
    server_learning_rate: 1.0
    server_momentum: 0.5
partition: null
split:
  global_test: 0.05
  validation: 0.1
  test: 0.1
  drop_duplicates: false
  max_per_class: null
encoding:
  scaling: log
  categories: one_hot
  max_categories: null
local:
  epochs: 1
  batch_size: 64
  optimizer: adam
  learning_rate: 0.005
  weight_decay: 0.0
  schedule: constant
  drop_last: false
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
name: simulated_plant
seed: 0
rounds: 12
patience: null
participation: 1.0
best_by: client_balanced_accuracy
accelerator: cpu
devices: 1
threads: 1
compile: false
stack: auto
timeout: 600.0
callbacks: []
loggers: []
