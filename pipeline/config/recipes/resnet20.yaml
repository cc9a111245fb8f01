# He et al.'s CIFAR ResNet-20. A linear decay takes the place of their two drops, so that any length works.
model: {kind: resnet, depth: 20}
data: {validation_share: 0.05}
preprocess: {size: 32, pad: 4, flip: true}
train:
  epochs: 60
  batch_size: 128
  learning_rate: 0.1
  schedule: {kind: linear, factor: 0.1}
  optimizer: {kind: sgd, momentum: 0.9}
  weight_decay: 1e-4
