# How well the windows' attack types are told apart. F1 is the mean over the classes.
title: Naming the attack type
bases:  # the first that can read --data.path; without a path, the simulated plant
  ../feddynst_edge_tuned.yaml: &types {data.attack_types: true, best_by: f1}
  ../feddynst_sites_types.yaml: {}
  ../feddynst_flad_tuned.yaml: *types
  ../feddynst_cic.yaml: *types
seeds: 5
methods:
  federated: {}
  gradient boosting (pooled): {reference: boosting}
