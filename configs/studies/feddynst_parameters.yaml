# η and μ: the paper's section 4.5, Figures 7 and 8. It finds η = 0.3 and μ = 0.1 best.
title: FedDynST's η and μ
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge.yaml
  - ../feddynst_sites.yaml
  - ../feddynst_flad.yaml
  - ../feddynst_cic.yaml
seeds: 5
methods:
  FedDynST: {}
vary:
  model.eta: [0.1, 0.2, 0.3, 0.4, 0.5]
  model.mu: [0.02, 0.04, 0.08, 0.1, 0.2]
