# Accuracy against ε (docs/privacy.md). Under privacy FedDynST has no mutual-information loss.
title: FedDynST under differential privacy
bases:  # the first that can read --data.path; without a path, the simulated plant
  ../feddynst_edge.yaml: &same_split {split.independent: true}
  ../feddynst_sites.yaml: *same_split
  ../feddynst_flad.yaml: {}
  ../feddynst_cic.yaml: *same_split
seeds: 5
methods:
  FedDynST: {}
vary:
  privacy.epsilon: [null, 0.5, 1, 2, 4, 8]
