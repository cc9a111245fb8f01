# VGG-16 with ImageNet weights: the new last layer first, then every layer.
model: {kind: vgg16, dropout: 0.5}
preprocess: {resize: 256, size: 224, pad: 0, flip: true}
train:
  pre_phases:
    - {trainable: head, epochs: 10, learning_rate: 1e-3, schedule: {kind: constant}}
  trainable: all
  epochs: 2
  learning_rate: 1e-5
  schedule: {kind: constant}
  batch_size: 4  # Training every layer takes 3 GB, and about 130 MB more for each image.
  optimizer: {kind: sgd, momentum: 0.9}
  weight_decay: 5e-4
