# A small dense network for 28x28 grey images.
model: {kind: dense, units: [256, 128], dropout: 0.2}
preprocess: {size: 28, channels: 1, pad: 0, flip: false}
train:
  epochs: 20
  batch_size: 64
  learning_rate: 1e-3
  schedule: {kind: constant}
  optimizer: {kind: adam}
  weight_decay: 0
