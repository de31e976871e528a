# A random search, in neither paper. Validation picks the winner, and only the winner is tested (docs/evaluation.md).
title: A search of FedDynST's settings
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 3
methods:
  FedDynST: {}
search: random
trials: 12
vary:
  local.learning_rate: {log_uniform: [0.0005, 0.02]}
  local.class_balance: [0, 0.5, 1]
  model.eta: {uniform: [0.1, 0.5]}
  model.mu: {log_uniform: [0.02, 0.2]}
