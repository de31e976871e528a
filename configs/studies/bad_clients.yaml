# Eleven IID clients, the fewest at which Krum bears four bad ones, all in each round. 20% are two, and 40% four.
# The robust aggregators are set for four bad clients, whatever the true number. A liar reports a loss of 0.
title: Aggregators with simulated bad clients
bases:  # the first that can read --data.path; without a path, the simulated plant
  ../feddynst_edge.yaml: &clients {partition: IID, partition.clients: 11, participation: 1, local.epochs: 2}
  ../feddynst_sites.yaml: *clients
  ../feddynst_flad.yaml: *clients
  ../feddynst_cic.yaml: *clients
seeds: 5
methods:
  FedAvg: {strategy: FedAvg}
  DynamicWeights: {strategy: DynamicWeights}
  Median: {strategy: Median}
  TrimmedMean: {strategy: TrimmedMean, strategy.trim: 0.4}
  Krum: {strategy: Krum, strategy.bad_clients: 4}
  MultiKrum: {strategy: MultiKrum, strategy.bad_clients: 4}
  NormClipping: {strategy: NormClipping}
vary:
  bad clients:
    none: {}
    20% flip labels and lie: {faults.bad_clients: 0.2, faults.reported_loss: 0}
    40% flip labels and lie: {faults.bad_clients: 0.4, faults.reported_loss: 0}
    20% flip signs: {faults.bad_clients: 0.2, faults.behaviour: flip_signs, faults.scale: 4}
    40% flip signs: {faults.bad_clients: 0.4, faults.behaviour: flip_signs, faults.scale: 4}
    40% flip labels: {faults.bad_clients: 0.4}
