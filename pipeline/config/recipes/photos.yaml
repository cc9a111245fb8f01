# A linear classifier on the frozen features of a pretrained network, which sees the whole of each photo.
model: {kind: dinov2-small}
preprocess: {fit: squash, pad: 0, flip: false}
train:
  trainable: head
  epochs: 15
  batch_size: 64
  learning_rate: 1.2e-3
  schedule: {kind: linear}
  optimizer: {kind: adam}
  weight_decay: 1e-3
