# The set-up of PyImageSearch's study of learning-rate decay. Vary train.schedule.kind with `visiongate sweep`.
model: {kind: preact-resnet, stages: [9, 9, 9], filters: [64, 64, 128, 256]}
data: {validation_share: 0.05}
preprocess: {size: 32, pad: 0, flip: false}
train:
  epochs: 100
  batch_size: 128
  learning_rate: 0.1
  schedule: {kind: linear, per_batch: false, factor: 0.25, every: 15, power: 5}
  optimizer: {kind: sgd, momentum: 0.9}
  weight_decay: 1e-3  # Their Keras penalty of 5e-4 w^2 has this gradient.
