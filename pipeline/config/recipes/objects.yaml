# For look-alike objects: MobileNetV3, fine-tuned on photos that are moved, rotated and scaled but never mirrored.
model: {kind: mobilenetv3, output_stride: 16, pooling: mean-max, dropout: 0.1}
preprocess:
  fit: squash
  pad: 0
  flip: false
  augment: {rotation_degrees: 15, scale: 0.3, brightness: 0.3, contrast: 0.3}
train:
  pre_phases:
    - {trainable: head, epochs: 3, learning_rate: 5e-4}
  trainable: blocks_3_0_conv_pw
  epochs: 12
  batch_size: 16
  learning_rate: 7e-4
  schedule: {kind: one-cycle, peak: 0.1}
  optimizer: {kind: adamw}
  weight_decay: 0.05
  label_smoothing: 0.1
  balanced_sampling: 0.5
