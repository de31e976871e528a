# For each site: did joining beat training alone, under the tuned recipe? Alone, a site also trains by that recipe.
title: Joining against training alone, under the tuned recipe
bases:  # the first that can read --data.path; without a path, the simulated plant
  - ../feddynst_edge_tuned.yaml
  - ../feddynst_sites_tuned.yaml
  - ../feddynst_flad_tuned.yaml
seeds: 5
methods:
  alone: {control.alone: "*"}
  federated: {}
  Ditto with SCAFFOLD: {strategy: DittoScaffold}
