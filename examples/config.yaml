# The three examples from a config. From the repository's root:
#   python -m fedlightning fit --config examples/config.yaml --allow-import examples
name: examples
rounds: 5
model: {class_path: examples.model.SmallNet, init_args: {width: 16}}
strategy: {class_path: examples.strategy.Reputation, init_args: {memory: 0.5}}
data:
  class_path: DataModules
  init_args:
    classes: [normal, fault]
    simulated: true
    datamodules:
      north: {class_path: examples.data.Readings, init_args: {sensor: 1}}
      south: {class_path: examples.data.Readings, init_args: {sensor: 2, samples: 300}}
