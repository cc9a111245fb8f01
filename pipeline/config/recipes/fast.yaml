# The least time to a good accuracy on small images.
model: {kind: fastnet, stride: 2, widths: [64, 128, 128], blocks: [0, 0, 1]}
data: {validation_share: 0.05}
preprocess: {size: 32, pad: 1, flip: true}
train:
  epochs: 8
  batch_size: 256
  learning_rate: 0.1
  schedule: {kind: linear}
  optimizer: {kind: muon, momentum: 0.6}
  weight_decay: 0
  label_smoothing: 0.2
