# `plant` for sites with no link (docs/federation.md): the same steps in five rounds, with SCAFFOLD against the drift.
name: plant_by_disk
data:
  class_path: SitesFile
  init_args:
    window: {context: true}
    caps: {attack: 500, benign: 1000, flow: 50}
    simulated_episodes: 4000
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: Scaffold
rounds: 5
participation: 1
local: {epochs: 12, batch_size: 256, learning_rate: 0.005, schedule: cosine}
model: FloodNet
