# FedDynST against its baselines: the paper's section 4.3, Tables 3 to 8.
title: FedDynST, its baselines and controls
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
methods:
  FedDynST: {}
  FLAD + CNN: {strategy: FLAD, model: LucidCNN, model.filters: 256, local.optimizer: sgd, local.learning_rate: 0.1}
  FLAD + MLP: {strategy: FLAD, model: MLP, local.optimizer: sgd, local.learning_rate: 0.1}
  FLAD + FedDynST's model: {strategy: FLAD, local.optimizer: sgd, local.learning_rate: 0.1}
  FedDDoS (reconstruction): {strategy: FedAvg, model: FedDDoS}
  FedAvg + CNN: {strategy: FedAvg, model: LucidCNN}
  FedAvg + FedDynST's model: {strategy: FedAvg}
  # Controls, which the paper lacks.
  uniform averaging: {strategy: Uniform}
  each client alone: {control.alone: "*"}
  all data pooled: {control.pooled: true}
  depth-5 tree (pooled): {reference: tree}
  gradient boosting (pooled): {reference: boosting}
quoted:
  - source: FedDynST's Table 5
    data: CICDDoS2019
    config: feddynst_cic
    beside: global
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9932, 0.9938, 0.9927, 0.9932, 0.9972]
      FLAD + CNN: [0.9751, 0.9835, 0.9759, 0.9797, 0.9785]
      FLAD + MLP: [0.9667, 0.9883, 0.9649, 0.9765, 0.9687]
      FedDDoS: [0.9698, 0.9654, 0.9683, 0.9668, 0.9699]
      FedAvg + CNN: [0.9687, 0.9725, 0.9635, 0.9680, 0.9674]
      FedAvg + FedDynST's model: [0.9874, 0.9698, 0.9654, 0.9676, 0.9745]
  - source: FedDynST's Table 8
    data: Edge-IIoTset
    config: feddynst_edge
    beside: global
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9947, 0.9939, 1.0, 0.9969, 0.9979]
      FLAD + CNN: [0.9468, 0.9418, 1.0, 0.9701, 0.9608]
      FLAD + MLP: [0.8953, 0.8537, 0.8642, 0.8589, 0.6104]
      FedDDoS: [0.9318, 0.9358, 0.9812, 0.9580, 0.9574]
      FedAvg + CNN: [0.9518, 0.9484, 0.9918, 0.9731, 0.9718]
      FedAvg + FedDynST's model: [0.9678, 0.9689, 0.9752, 0.9720, 0.9614]
  - source: FedDynST's Table 4
    data: CICDDoS2019
    config: feddynst_cic
    beside: clients
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9937, 0.9835, 0.9897, 0.9866, 0.9957]
      FLAD + CNN: [0.9680, 0.9758, 0.9738, 0.9748, 0.9678]
      FLAD + MLP: [0.9449, 0.9538, 0.9606, 0.9572, 0.9435]
      FedDDoS: [0.9492, 0.9498, 0.9602, 0.9550, 0.9675]
      FedAvg + CNN: [0.9454, 0.9389, 0.9568, 0.9478, 0.9554]
      FedAvg + FedDynST's model: [0.9769, 0.9547, 0.9617, 0.9582, 0.9736]
  - source: FedDynST's Table 7
    data: Edge-IIoTset
    config: feddynst_edge
    beside: clients
    columns: [accuracy, precision, recall, F1, AUC]
    rows:
      FedDynST: [0.9694, 0.9903, 0.9489, 0.9681, 1.0]
      FLAD + CNN: [0.9449, 0.9243, 0.9374, 0.9308, 0.9818]
      FLAD + MLP: [0.8431, 0.8604, 0.7875, 0.7787, 0.8916]
      FedDDoS: [0.9311, 0.9415, 0.9210, 0.9311, 0.9458]
      FedAvg + CNN: [0.9534, 0.9587, 0.9334, 0.9459, 0.9547]
      FedAvg + FedDynST's model: [0.9507, 0.9785, 0.9343, 0.9559, 0.9695]
  - source: FedDynST's Table 3
    data: CICDDoS2019
    config: feddynst_cic
    beside: by_client
    columns: ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13"]
    rows:
      FedDynST: [0.9989, 0.9937, 0.9972, 0.9959, 0.9978, 0.9948, 1.0, 1.0, 0.9986, 0.9984, 1.0, 0.9803, 0.9629]
      FLAD + CNN: [0.9870, 1.0, 0.9757, 0.9758, 0.9611, 0.9742, 0.9748, 0.9720, 0.9455, 0.9677, 0.9443, 0.9578, 0.9486]
      FLAD + MLP: [0.9286, 0.9288, 0.9667, 0.9515, 0.9772, 0.9375, 0.9683, 0.9402, 0.8961, 0.9662, 0.9471, 0.9412, 0.9343]
      FedDDoS: [0.9385, 0.9584, 0.9584, 0.9635, 0.9658, 0.9737, 0.9417, 0.9614, 0.9356, 0.9258, 0.9325, 0.9412, 0.9428]
      FedAvg + CNN: [0.9377, 0.9354, 0.9535, 0.9617, 0.9541, 0.9647, 0.9541, 0.9587, 0.9344, 0.9543, 0.9148, 0.9458, 0.9215]
      FedAvg + FedDynST's model: [0.9658, 0.9841, 0.9756, 0.9836, 0.9684, 0.9785, 0.9914, 0.9781, 0.9654, 0.9874, 0.9647, 0.9682, 0.9874]
  - source: FedDynST's Table 6
    data: Edge-IIoTset
    config: feddynst_edge
    beside: by_client
    columns: ["1", "2", "3", "4"]
    rows:
      FedDynST: [0.9989, 0.9578, 0.9500, 0.9798]
      FLAD + CNN: [0.9725, 0.9328, 0.9148, 0.9594]
      FLAD + MLP: [0.9821, 0.8000, 0.7700, 0.8202]
      FedDDoS: [0.9628, 0.9125, 0.9243, 0.9248]
      FedAvg + CNN: [0.9838, 0.9725, 0.9135, 0.9438]
      FedAvg + FedDynST's model: [0.9738, 0.9417, 0.9384, 0.9489]
