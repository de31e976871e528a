# How fast each method learns: the paper's section 4.6, Tables 13 and 14, and Figure 9.
title: FedDynST's convergence
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
target: 0.9
methods:
  FedDynST: {}
  FLAD + CNN: {strategy: FLAD, model: LucidCNN, model.filters: 256, local.optimizer: sgd, local.learning_rate: 0.1}
  FLAD + MLP: {strategy: FLAD, model: MLP, local.optimizer: sgd, local.learning_rate: 0.1}
  FLAD + FedDynST's model: {strategy: FLAD, local.optimizer: sgd, local.learning_rate: 0.1}
  FedDDoS (reconstruction): {strategy: FedAvg, model: FedDDoS}
  FedAvg + CNN: {strategy: FedAvg, model: LucidCNN}
  FedAvg + FedDynST's model: {strategy: FedAvg}
  uniform averaging: {strategy: Uniform}
quoted:
  - source: FedDynST's Table 13
    data: CICDDoS2019
    config: feddynst_cic
    beside: rounds
    columns: [accuracy, precision, recall, F1, AUC, seconds]
    rows:
      FedDynST: [0.9628, 0.9714, 0.9541, 0.9629, 0.9518, 405.98]
      FLAD + CNN: [0.9330, 0.9414, 0.9442, 0.9428, 0.9325, 415.34]
      FLAD + MLP: [0.9288, 0.9217, 0.9324, 0.9270, 0.9125, 388.87]
      FedDDoS: [0.9201, 0.9118, 0.9287, 0.9202, 0.8978, 445.82]
      FedAvg + CNN: [0.9245, 0.9374, 0.9412, 0.9393, 0.9285, 420.27]
      FedAvg + FedDynST's model: [0.9378, 0.9389, 0.9338, 0.9388, 0.9409, 449.56]
  - source: FedDynST's Table 14
    data: Edge-IIoTset
    config: feddynst_edge
    beside: rounds
    columns: [accuracy, precision, recall, F1, AUC, seconds]
    rows:
      FedDynST: [0.9728, 0.9714, 0.9128, 0.9412, 0.9762, 21.83]
      FLAD + CNN: [0.9478, 0.9636, 0.8947, 0.9279, 0.9587, 53.38]
      FLAD + MLP: [0.9587, 0.9614, 0.9014, 0.9304, 0.9657, 41.89]
      FedDDoS: [0.9284, 0.9584, 0.8741, 0.9178, 0.9416, 19.86]
      FedAvg + CNN: [0.9324, 0.9613, 0.8974, 0.9284, 0.9512, 18.93]
      FedAvg + FedDynST's model: [0.9365, 0.9579, 0.9011, 0.9286, 0.9487, 25.21]
