# What each part of FedDynST adds once the clients no longer drift apart.
title: FedDynST's ablations under the tuned recipe
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge_tuned.yaml
  - ../feddynst_sites_tuned.yaml
  - ../feddynst_flad_tuned.yaml
seeds: 5
target: 0.98
methods:
  FedDynST, tuned: {}
  no graphs: {model.graphs: false}  # and so no mutual-information loss
  no mutual-information loss: {model.mu: 0}
  no dynamic weights: {strategy: Scaffold}
  no SCAFFOLD: {strategy: DynamicWeights}
  GCN in place of APPNP: {model.propagation: gcn}
  GAT in place of APPNP: {model.propagation: gat}
