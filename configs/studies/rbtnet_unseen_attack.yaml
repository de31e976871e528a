# Leave one class of attacks out of training, encoding and validation, and test on all its rows.
# The models learn benign against attack, as none could name a class that it has not seen.
title: Detecting a class of attacks that no client has seen
bases:  # the first that can read --data.path
  - ../rbtnet_table.yaml
  - ../rbtnet_scada_tuned.yaml
  - ../rbtnet_kdd_tuned.yaml
seeds: 3
methods:
  FL-RBTNet: {}
  gradient boosting (pooled): {reference: boosting}
vary:
  control.unseen_attack: "*"
