# For small defects on a surface: the early layers of MobileNetV3, fine-tuned, with each channel's mean and maximum.
model: {kind: mobilenetv3, output_stride: 16, pooling: mean-max, dropout: 0.1}
preprocess:
  fit: squash
  pad: 0
  flip: true
  augment: {vertical_flip: true, brightness: 0.2, contrast: 0.2}
train:
  pre_phases:
    - {trainable: head, epochs: 3, learning_rate: 5e-4}
  trainable: blocks_2_0_conv_pw
  epochs: 12
  batch_size: 16
  learning_rate: 1e-3
  schedule: {kind: one-cycle, peak: 0.1}
  optimizer: {kind: adamw}
  weight_decay: 0.05
  balanced_sampling: 0.5
