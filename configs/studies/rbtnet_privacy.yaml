# Accuracy against ε (docs/privacy.md). Under privacy FL-RBTNet has group norm, and a fixed encoding.
# For a table of your own, also give data.classes and data.categorical.
title: FL-RBTNet under differential privacy
bases:  # the first that can read --data.path
  ../rbtnet_table.yaml: &same_split {split.independent: true}
  ../rbtnet_scada.yaml: *same_split
  ../rbtnet_kdd.yaml: *same_split
seeds: 3
methods:
  FL-RBTNet: {}
vary:
  privacy.epsilon: [null, 0.5, 2, 8]
