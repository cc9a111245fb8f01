# `photos`, and then fine-tuning of the upper half of the network.
model: {kind: dinov2-small}
preprocess: {fit: squash, pad: 12, flip: true}
train:
  pre_phases:
    - {trainable: head, epochs: 8, learning_rate: 5e-4}
  trainable: top
  epochs: 4
  batch_size: 16
  learning_rate: 5e-5
  schedule: {kind: linear, warmup_epochs: 0.5}
  optimizer: {kind: adamw}
  weight_decay: 0.05
  label_smoothing: 0.1
