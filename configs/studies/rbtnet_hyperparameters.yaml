# The search ranges of the paper's Table 1. It prints the best values, which the base configs have, but no scores.
# Validation picks the best change to the base config, and only that one is tested.
title: FL-RBTNet's hyperparameters
bases:  # the first that can read --data.path; the large sets train on a sample, so that a study takes hours, not days
  ../rbtnet_table.yaml: {}
  ../rbtnet_scada.yaml: {}
  ../rbtnet_kdd.yaml: {split.max_per_class: 2500}
  ../rbtnet_toniot.yaml: {split.max_per_class: 1000}
seeds: 3
target: 0.95
methods:
  FL-RBTNet: {}
search: one_at_a_time
vary:
  partition.clients: [5, 10, 15, 20]
  local.epochs: [1, 3, 5, 7, 9]
  rounds: [5, 10, 15, 20]
  local.weight_decay: [0.0005, 0.001, 0.01]
  local.learning_rate: [0.0005, 0.001, 0.005, 0.01]
  model.dropout: [0.2, 0.3, 0.4, 0.5]
  local.batch_size: [32, 64, 128, 256]
