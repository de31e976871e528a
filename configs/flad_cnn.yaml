# FLAD with its CNN (Doriguzzi-Corin and Siracusa 2024), run until 25 rounds bring no better model.
# --data.path names a folder with a folder of LUCID or FLAD windows for each client.
name: flad_cnn
data: FladWindows
strategy: FLAD
rounds: 1000
patience: 25
best_by: client_f1
local: {optimizer: sgd, learning_rate: 0.1}
model:
  class_path: LucidCNN
  init_args: {filters: 256}
