"""Builds VGG-16 from ImageNet weights, in timm's .safetensors format or Keras's .h5 format."""

from pathlib import Path

import h5py
import keras
import safetensors

from trainer_module.models.torch_weights import check_unused_tensors

_TIMM_LAYER_NAMES = [
    *(f"features.{index}" for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)),
    "pre_logits.fc1",
    "pre_logits.fc2",
    "head.fc",
]


def build_backbone(weights_path: Path, image_shape: tuple[int, int], dropout: float) -> keras.Model:
    """Returns the network without its classifier, with `dropout` between its two fully connected layers."""
    network = load_imagenet_network(weights_path)
    if network.layers[-1].name != "predictions":
        return network
    x = keras.layers.Dropout(dropout)(network.get_layer("fc1").output)
    return keras.Model(network.input, network.get_layer("fc2")(x))


def load_imagenet_network(weights_path: Path) -> keras.Model:
    """Returns the complete network, or only the convolutional layers for one of Keras's `notop` files."""
    if weights_path.suffix == ".h5":
        return _load_keras_weights(str(weights_path))
    return _load_timm_weights(str(weights_path))


def _load_keras_weights(path: str) -> keras.Model:
    with h5py.File(path) as file:
        include_top = "fc1" in file or "layers/dense" in file
    return keras.applications.VGG16(include_top=include_top, weights=path, input_shape=(224, 224, 3), pooling="avg")


def _load_timm_weights(path: str) -> keras.Model:
    with safetensors.safe_open(path, "numpy") as tensors:
        used_names = {f"{name}.{suffix}" for name in _TIMM_LAYER_NAMES for suffix in ("weight", "bias")}
        check_unused_tensors(set(tensors.keys()) - used_names)
        network = keras.applications.VGG16(weights=None)
        weighted_layers = [layer for layer in network.layers if layer.weights]
        for layer, name in zip(weighted_layers, _TIMM_LAYER_NAMES, strict=True):
            kernel = tensors.get_tensor(f"{name}.weight")
            # OIHW to HWIO. timm stores fc1 and fc2 as convolutions, which flatten in Keras's order.
            kernel = kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T
            layer.set_weights([kernel.reshape(layer.kernel.shape), tensors.get_tensor(f"{name}.bias")])
    return network
