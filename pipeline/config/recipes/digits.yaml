# The demo: a ResNet-8 on scikit-learn's 8x8 digits, enlarged.
model: {kind: resnet, depth: 8}
preprocess: {size: 16, channels: 1, pad: 1, flip: false}
train:
  epochs: 15
  batch_size: 32
  learning_rate: 0.1
  schedule: {kind: one-cycle}
  weight_decay: 5e-4
