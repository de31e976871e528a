# For each site: did joining beat training alone? All sites train in every round, as often as they do alone.
title: Joining against training alone
bases:  # the first that can read --data.path; without a path, the simulated plant
  ../feddynst_edge.yaml: &all {participation: 1}
  ../feddynst_sites.yaml: *all
  ../feddynst_flad.yaml: *all
  ../feddynst_cic.yaml: *all
seeds: 5
methods:
  alone: {control.alone: "*"}
  federated: {}
  federated and fine-tuned: {finetune.epochs: 5, finetune.learning_rate: 0.001}
  FedPer: {strategy: FedPer}
  Ditto: {strategy: Ditto}
