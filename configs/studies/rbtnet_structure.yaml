# The sizes of FL-RBTNet's modules: the paper's section 4.4, Tables 2 to 13.
title: FL-RBTNet's structure
bases:  # the first that can read --data.path; the large sets train on a sample, so that a study takes hours, not days
  ../rbtnet_table.yaml: {}
  ../rbtnet_scada.yaml: {}
  ../rbtnet_kdd.yaml: {split.max_per_class: 2500}
  ../rbtnet_toniot.yaml: {split.max_per_class: 1000}
seeds: 3
target: 0.95
methods:
  FL-RBTNet: {}
vary:
  model.convolutions: [1, 2, 3]
  model.blocks: [2, 4, 6]
  model.hidden: [32, 64, 128, 256]
  model.heads: [4, 6, 8]
quoted:
  - source: FL-RBTNet's Tables 2, 5, 8 and 11
    data: KDD Cup 99
    config: rbtnet_kdd
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      model.convolutions = 1: [0.9850, 0.9847, 0.9855, 0.9851]
      model.convolutions = 2: [0.9889, 0.9887, 0.9893, 0.9890]
      model.convolutions = 3: [0.9766, 0.9757, 0.9767, 0.9762]
      model.blocks = 2: [0.9718, 0.9665, 0.9711, 0.9688]
      model.blocks = 4: [0.9889, 0.9887, 0.9893, 0.9890]
      model.blocks = 6: [0.9698, 0.9647, 0.9689, 0.9668]
      model.hidden = 64: [0.9798, 0.9789, 0.9797, 0.9793]
      model.hidden = 128: [0.9889, 0.9887, 0.9893, 0.9890]
      model.hidden = 256: [0.9738, 0.9713, 0.9729, 0.9721]
      model.heads = 4: [0.9658, 0.9664, 0.9666, 0.9660]
      model.heads = 6: [0.9889, 0.9887, 0.9893, 0.9890]
      model.heads = 8: [0.9597, 0.9525, 0.9654, 0.9589]
  - source: FL-RBTNet's Tables 3, 6, 9 and 12
    data: SCADA2014
    config: rbtnet_scada
    samples: 97019
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      model.convolutions = 1: [0.9812, 0.9779, 0.9815, 0.9797]
      model.convolutions = 2: [0.9891, 0.9885, 0.9899, 0.9892]
      model.convolutions = 3: [0.9755, 0.9722, 0.9762, 0.9742]
      model.blocks = 2: [0.9793, 0.9761, 0.9799, 0.9780]
      model.blocks = 4: [0.9891, 0.9885, 0.9899, 0.9892]
      model.blocks = 6: [0.9746, 0.9713, 0.9753, 0.9733]
      model.hidden = 64: [0.9840, 0.9808, 0.9846, 0.9827]
      model.hidden = 128: [0.9891, 0.9885, 0.9899, 0.9892]
      model.hidden = 256: [0.9769, 0.9737, 0.9779, 0.9758]
      model.heads = 4: [0.9745, 0.9708, 0.9741, 0.9725]
      model.heads = 6: [0.9891, 0.9885, 0.9899, 0.9892]
      model.heads = 8: [0.9633, 0.9600, 0.9616, 0.9608]
  - source: FL-RBTNet's Tables 4, 7, 10 and 13
    data: ToN-IoT
    config: rbtnet_toniot
    beside: global
    columns: [accuracy, recall, precision, F1]
    rows:
      model.convolutions = 1: [0.9757, 0.9705, 0.9725, 0.9702]
      model.convolutions = 2: [0.9812, 0.9752, 0.9909, 0.9743]
      model.convolutions = 3: [0.9432, 0.8955, 0.9318, 0.9104]
      model.blocks = 2: [0.9724, 0.9607, 0.9733, 0.9657]
      model.blocks = 4: [0.9812, 0.9752, 0.9909, 0.9743]
      model.blocks = 6: [0.9573, 0.9514, 0.9239, 0.9324]
      model.hidden = 32: [0.9800, 0.9572, 0.9591, 0.9550]
      model.hidden = 64: [0.9812, 0.9752, 0.9909, 0.9743]
      model.hidden = 128: [0.9688, 0.9499, 0.9577, 0.9511]
      model.heads = 4: [0.9768, 0.9707, 0.9740, 0.9712]
      model.heads = 6: [0.9812, 0.9752, 0.9909, 0.9743]
      model.heads = 8: [0.9746, 0.9657, 0.9736, 0.9684]
