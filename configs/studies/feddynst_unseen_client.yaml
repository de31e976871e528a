# Leave one client out of training, scaling, the graph and validation, and test on all its windows.
title: Detecting attacks at a client that took no part
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
methods:
  FedDynST: {}
  FedAvg + CNN: {strategy: FedAvg, model: LucidCNN}
  all data pooled: {control.pooled: true}
  depth-5 tree (pooled): {reference: tree}
  gradient boosting (pooled): {reference: boosting}
vary:
  control.unseen_client: "*"
