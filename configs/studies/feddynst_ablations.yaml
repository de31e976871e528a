# What each part of FedDynST adds: the paper's section 4.4, Tables 9 to 12.
title: FedDynST's ablations
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
methods:
  FedDynST: {}
  FedDynST-APP: {model.graphs: false}  # no graphs, and so no mutual-information loss
  FedDynST-Loss: {model.mu: 0}
  FedDynST-Fed: {strategy: FedAvg}
  uniform averaging: {strategy: Uniform}  # a control, which the paper lacks
quoted:
  - source: FedDynST's Table 10
    data: CICDDoS2019
    config: feddynst_cic
    beside: global
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9932, 0.9938, 0.9927, 0.9932, 0.9972]
      FedDynST-APP: [0.9874, 0.9589, 0.9687, 0.9648, 0.9568]
      FedDynST-Loss: [0.9685, 0.9583, 0.9789, 0.9685, 0.9832]
  - source: FedDynST's Table 12
    data: Edge-IIoTset
    config: feddynst_edge
    beside: global
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9947, 0.9939, 1.0, 0.9969, 0.9979]
      FedDynST-APP: [0.9834, 0.9759, 0.9878, 0.9818, 0.9752]
      FedDynST-Loss: [0.9785, 0.9712, 0.9841, 0.9776, 0.9678]
  - source: FedDynST's Table 9
    data: CICDDoS2019
    config: feddynst_cic
    beside: clients
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9937, 0.9835, 0.9897, 0.9866, 0.9957]
      FedDynST-APP: [0.9602, 0.9534, 0.9720, 0.9626, 0.9625]
      FedDynST-Loss: [0.9768, 0.9638, 0.9725, 0.9681, 0.9528]
  - source: FedDynST's Table 11
    data: Edge-IIoTset
    config: feddynst_edge
    beside: clients
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9694, 0.9903, 0.9489, 0.9681, 1.0]
      FedDynST-APP: [0.9429, 0.9714, 0.9289, 0.9497, 0.9874]
      FedDynST-Loss: [0.9588, 0.9687, 0.9326, 0.9503, 0.9778]
