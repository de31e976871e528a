title: A stored study of simulated rows
bases: {../study_base.yaml: {}}
seeds: 1
methods: {averaged: {}, adam: {strategy: FedAdam}, tree: {reference: tree}}
