# The score of a split in time order, beside the random split's. For a table, also give data.label or data.schema.
title: Training on the past and testing on the future
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_cic.yaml
  - ../rbtnet_table.yaml
seeds: 5
methods:
  federated: {}
  gradient boosting (pooled): {reference: boosting}
vary:
  split.by: [random, time]
