# Ten clients, half of them in each round, whose shares of each label are equal or drawn from a Dirichlet distribution.
title: Strategies under label skew
bases:  # the first that can read --data.path; without a path, the simulated plant
  ../feddynst_edge.yaml: &clients {partition: IID, partition.clients: 10}
  ../feddynst_sites.yaml: *clients
  ../feddynst_flad.yaml: *clients
  ../feddynst_cic.yaml: *clients
seeds: 5
methods:
  FedAvg: {strategy: FedAvg}
  DynamicWeights: {strategy: DynamicWeights}
  FedProx: {strategy: FedProx}
  FedAvgM: {strategy: FedAvgM}
  FedAdam: {strategy: FedAdam}
  FedYogi: {strategy: FedYogi}
  FedAdagrad: {strategy: FedAdagrad}
  Scaffold: {strategy: Scaffold}
vary:
  labels:
    IID: {}
    Dirichlet 0.5: {partition: Dirichlet, partition.clients: 10, partition.alpha: 0.5}
    Dirichlet 0.1: {partition: Dirichlet, partition.clients: 10, partition.alpha: 0.1}
