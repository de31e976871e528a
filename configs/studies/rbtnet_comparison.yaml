# FL-RBTNet against its baselines: the paper's section 4.6, Tables 14 to 16. Its other rows are only quoted.
# The rows that it prints as "Speaking" are taken for random forests.
title: FL-RBTNet, its baselines and controls
bases:  # the first that can read --data.path; the large sets train on a sample, so that a study takes hours, not days
  ../rbtnet_table.yaml: {}
  ../rbtnet_scada.yaml: {}
  ../rbtnet_kdd.yaml: {split.max_per_class: 2500}
  ../rbtnet_toniot.yaml: {split.max_per_class: 1000}
seeds: 3
target: 0.95
methods:
  FL-RBTNet: {}
  CNN-GRU: {model: CNNGRU}
  RNN: {model: RNN}
  LSTM: {model: LSTM}
  Transformer: {model.resnet: false, model.bilstm: false}
  KNN (pooled): {reference: knn}
  random forest (pooled): {reference: forest}
  # Controls, which the paper lacks.
  uniform averaging: {strategy: Uniform}
  each client alone: {control.alone: "*"}
  all data pooled: {control.pooled: true}
  depth-5 tree (pooled): {reference: tree}
  gradient boosting (pooled): {reference: boosting}
quoted:
  - source: FL-RBTNet's Table 14
    data: KDD Cup 99
    config: rbtnet_kdd
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      PNN: [0.9076, 0.9075, 0.9818, 0.9432]
      KNN: [0.9019, 0.9018, 0.9820, 0.9402]
      random forest: [0.8795, 0.8794, 0.8903, 0.8848]
      Transformer: [0.9101, 0.9101, 0.9185, 0.9143]
      CGAN-Transformer: [0.9307, 0.9307, 0.9429, 0.9368]
      FL-RBTNet: [0.9889, 0.9887, 0.9893, 0.9890]
  - source: FL-RBTNet's Table 15
    data: SCADA2014
    config: rbtnet_scada
    samples: 97019
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      CNN-GRU: [0.9469, 0.7892, 0.7894, 0.7545]
      RNN: [0.9495, 0.7817, 0.7889, 0.7798]
      LSTM: [0.9525, 0.9525, 0.9549, 0.9530]
      Transformer: [0.9507, 0.9507, 0.9185, 0.9343]
      Res-CNN-SRU: [0.9879, 0.9504, 0.9534, 0.9538]
      FL-RBTNet: [0.9891, 0.9885, 0.9899, 0.9892]
  - source: FL-RBTNet's Table 16
    data: ToN-IoT
    config: rbtnet_toniot
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      PNN: [0.8815, 0.7984, 0.8580, 0.8271]
      KNN: [0.8991, 0.8993, 0.8981, 0.8838]
      random forest: [0.9394, 0.9238, 0.8687, 0.9181]
      Deepak-IoT: [0.9057, 0.8823, 0.8959, 0.8887]
      E-ADS: [0.9635, null, 0.9055, 0.9503]
      SATIDS: [0.9656, 0.9740, 0.9730, 0.9735]
      FL-RBTNet: [0.9812, 0.9752, 0.9909, 0.9743]
