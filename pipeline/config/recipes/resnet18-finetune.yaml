# An ImageNet ResNet-18, with every layer fine-tuned, for small images, which it enlarges.
model: {kind: resnet18, dropout: 0}
data: {validation_share: 0.02}
preprocess: {size: 64, fit: squash, pad: 6, flip: true, average_flips: true}
train:
  epochs: 5
  batch_size: 128
  learning_rate: 5e-4
  schedule: {kind: linear, warmup_epochs: 0.3}
  optimizer: {kind: adamw}
  weight_decay: 0.05
  label_smoothing: 0.1
