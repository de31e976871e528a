# FL-RBTNet's three modules: the paper's section 4.5, Figures 6 to 8.
title: FL-RBTNet's ablations
bases:  # the first that can read --data.path; the large sets train on a sample, so that a study takes hours, not days
  ../rbtnet_table.yaml: {}
  ../rbtnet_scada.yaml: {}
  ../rbtnet_kdd.yaml: {split.max_per_class: 2500}
  ../rbtnet_toniot.yaml: {split.max_per_class: 1000}
seeds: 3
target: 0.95
methods:
  FL-RBTNet: {}
  ResNet: {model.bilstm: false, model.transformer: false}
  BiLSTM: {model.resnet: false, model.transformer: false}
  ResNet + Transformer: {model.bilstm: false}
  BiLSTM + Transformer: {model.resnet: false}
  ResNet + BiLSTM: {model.transformer: false}
quoted:
  - source: FL-RBTNet's Table 14
    data: KDD Cup 99
    config: rbtnet_kdd
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      FL-RBTNet: [0.9889, 0.9887, 0.9893, 0.9890]
  - source: FL-RBTNet's Table 15
    data: SCADA2014
    config: rbtnet_scada
    samples: 97019
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      FL-RBTNet: [0.9891, 0.9885, 0.9899, 0.9892]
  - source: FL-RBTNet's Table 16
    data: ToN-IoT
    config: rbtnet_toniot
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      FL-RBTNet: [0.9812, 0.9752, 0.9909, 0.9743]
