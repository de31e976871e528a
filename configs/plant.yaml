# The recipe for a detector to deploy (docs/recipe.md). --data.path names a sites file; benign captures are enough.
name: plant
data:
  class_path: SitesFile
  init_args:
    window: {context: true}
    caps: {attack: 500, benign: 1000, flow: 50}
    simulated_episodes: 4000
split: {global_test: 0.05, validation: 0.1, test: 0.1}
strategy: FedAvg
rounds: 60
participation: 1
local: {epochs: 1, batch_size: 256, learning_rate: 0.005, schedule: cosine}
model: FloodNet
