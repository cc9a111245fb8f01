# Tuner compares variants of `photos`, `inspection` and `objects` on your data, and replaces these settings.
model: {kind: dinov2-small}
preprocess: {fit: squash, pad: 0, flip: false}
