# Accuracy against ε for the detector to deploy (docs/privacy.md). --data.path names a sites file.
# The runs without privacy take the same split, and mix their simulated floods into real traffic as usual.
title: The plant recipe under differential privacy
bases:
  ../plant.yaml: {split.independent: true}
seeds: 5
methods:
  plant: {}
vary:
  privacy.epsilon: [null, 0.5, 1, 2, 4, 8]
