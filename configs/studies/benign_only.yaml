# What an autoencoder finds without having seen an attack. For a table, also give data.label or data.schema.
title: Learning benign samples alone
bases:  # the first that can read --data.path
  ../autoencoder_sites.yaml: {}
  ../autoencoder_table.yaml: {}
  ../feddynst_flad.yaml: {model: Autoencoder, split.benign_only: true, best_by: benign_error}
seeds: 5
methods:
  Autoencoder: {}
vary:
  model.false_positive_rate: [0.01, 0.05]
