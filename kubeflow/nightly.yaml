# A visiongate config for a cluster. Relative paths are on the volume.
name: classifier
recipe: accurate
data: data
deploy: {service: classifier}
kubeflow:
  resources:
    default: {cpu: "2", memory: 4Gi}
    Trainer: {cpu: "4", memory: 8Gi}  # For a GPU, add `gpus: 1` and the GPU variant's `image`.
