"""Writes small networks with random weights, in the formats of the pretrained backbones."""

import numpy as np
from safetensors.numpy import save_file

TRANSFORMER_WIDTH = 64
_CHANNELS = 16


def write_dinov2_weights(weights_path, seed=0):
    width = TRANSFORMER_WIDTH
    tensor_shapes = {"embeddings.cls_token": (1, 1, width), "embeddings.position_embeddings": (1, 10, width)}
    layer_shapes = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    dense_names = [f"attention.attention.{projection}" for projection in ("query", "key", "value")]
    dense_names += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    for block in ("encoder.layer.0", "encoder.layer.1"):
        layer_shapes |= {f"{block}.{name}": (width, width) for name in dense_names}
        layer_shapes |= {f"{block}.norm{index}": (width,) for index in (1, 2)}
        tensor_shapes |= {f"{block}.layer_scale{index}.lambda1": (width,) for index in (1, 2)}
    for name, shape in layer_shapes.items():
        tensor_shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = np.random.default_rng(seed)
    tensors = {name: generator.normal(0, 0.2, shape).astype(np.float32) for name, shape in tensor_shapes.items()}
    save_file(tensors, weights_path)
    return str(weights_path)


def write_mobilenet_weights(weights_path):
    """One block in each stage."""
    pointwise, depthwise = (_CHANNELS, _CHANNELS, 1, 1), (_CHANNELS, 1, 3, 3)
    layers = [("conv_stem", "bn1", (_CHANNELS, 3, 3, 3)), ("conv_head", None, pointwise)]
    layers += [("blocks.0.0.conv_dw", "blocks.0.0.bn1", depthwise), ("blocks.0.0.conv_pw", "blocks.0.0.bn2", pointwise)]
    for stage in range(1, 6):
        for index, (name, shape) in enumerate([("pw", pointwise), ("dw", depthwise), ("pwl", pointwise)], 1):
            layers.append((f"blocks.{stage}.0.conv_{name}", f"blocks.{stage}.0.bn{index}", shape))
    return _write_convolutions(weights_path, [*layers, ("blocks.6.0.conv", "blocks.6.0.bn1", pointwise)])


def write_resnet_weights(weights_path):
    """Only the stem."""
    return _write_convolutions(weights_path, [("conv1", "bn1", (_CHANNELS, 3, 7, 7))])


def _write_convolutions(weights_path, layers):
    generator = np.random.default_rng(0)
    tensors = {}
    for conv_name, norm_name, shape in layers:
        tensors[f"{conv_name}.weight"] = generator.normal(0, (1.5 / np.prod(shape[1:])) ** 0.5, shape)
        if norm_name:
            values = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
            tensors |= {f"{norm_name}.{suffix}": np.full(shape[0], value) for suffix, value in values.items()}
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, weights_path)
    return str(weights_path)
