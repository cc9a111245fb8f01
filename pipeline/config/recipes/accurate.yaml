# A larger network than `fast`, at full resolution, trained for longer.
model: {kind: fastnet, stride: 1, widths: [40, 128, 256], blocks: [1, 1, 1]}
data: {validation_share: 0.02}
preprocess: {size: 32, pad: 3, flip: true, average_flips: true}
train:
  epochs: 19
  batch_size: 256
  learning_rate: 0.08
  schedule: {kind: linear}
  optimizer: {kind: muon, momentum: 0.6}
  weight_decay: 0
  label_smoothing: 0.2
