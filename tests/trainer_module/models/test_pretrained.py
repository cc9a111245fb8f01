"""Loading pretrained weights from local files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from trainer_module.errors import VisiongateError
from trainer_module.models.base import ModelInputSpec
from trainer_module.models.registry import parse_model_config

INPUT_SPEC = ModelInputSpec((28, 28, 3), 2, lambda: None)
DINOV2_WIDTH = 64
RESNET_STEM_SHAPES = {
    "conv1.weight": (4, 3, 7, 7),
    **{f"bn1.{suffix}": (4,) for suffix in ("weight", "bias", "running_mean", "running_var")},
}


def build_dinov2_shapes():
    """Returns the tensor shapes of a DINOv2 with one block and one attention head."""
    prefix = "encoder.layer.0"
    linear_names = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    linear_names += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    weight_shapes = {f"{prefix}.{name}": (DINOV2_WIDTH, DINOV2_WIDTH) for name in linear_names}
    weight_shapes |= dict.fromkeys([f"{prefix}.norm1", f"{prefix}.norm2", "layernorm"], (DINOV2_WIDTH,))
    weight_shapes["embeddings.patch_embeddings.projection"] = (DINOV2_WIDTH, 3, 14, 14)
    shapes = {"embeddings.cls_token": (1, 1, DINOV2_WIDTH), "embeddings.position_embeddings": (1, 10, DINOV2_WIDTH)}
    shapes |= {f"{prefix}.layer_scale{sublayer}.lambda1": (DINOV2_WIDTH,) for sublayer in (1, 2)}
    for layer_name, shape in weight_shapes.items():
        shapes |= {f"{layer_name}.weight": shape, f"{layer_name}.bias": shape[:1]}
    return shapes


def write_weights(directory, shapes, extra_names=()):
    weights_path = directory / "model.safetensors"
    all_shapes = shapes | dict.fromkeys(extra_names, (1,))
    save_file({name: np.ones(shape, np.float32) for name, shape in all_shapes.items()}, weights_path)
    return weights_path


def build_model(kind, weights_path, **model_keys):
    return parse_model_config({"kind": kind, "weights": str(weights_path), **model_keys}).build_model(INPUT_SPEC)


def test_build_model_ignores_tensors_that_do_not_affect_features(tmp_path):
    weights_path = write_weights(tmp_path, build_dinov2_shapes(), ["embeddings.mask_token", "classifier.weight"])
    assert build_model("dinov2-small", weights_path).output_shape == (None, 2)


@pytest.mark.parametrize(
    ("kind", "shapes", "unused_name"),
    [
        ("dinov2-small", build_dinov2_shapes(), "blocks.0.mlp.gate.weight"),
        ("resnet18", RESNET_STEM_SHAPES, "se.fc1.weight"),
        ("vgg16", {}, "features.1.running_mean"),
    ],
)
def test_build_model_rejects_unused_tensors_that_affect_features(tmp_path, kind, shapes, unused_name):
    weights_path = write_weights(tmp_path, shapes, [unused_name, "fc.bias", "bn1.num_batches_tracked"])
    with pytest.raises(VisiongateError, match=rf"does not use \({unused_name}\)"):
        build_model(kind, weights_path)


@pytest.mark.parametrize("filename", ["vgg.h5", "vgg.safetensors"])
def test_build_model_rejects_corrupt_weights_file(tmp_path, filename):
    (tmp_path / filename).write_text("not weights")
    with pytest.raises(VisiongateError, match="Cannot load the vgg16 weights"):
        build_model("vgg16", tmp_path / filename)


def test_second_backbone_download_error_keeps_cause_and_suggests_disabling_it(tmp_path, monkeypatch):
    def fail_download(*arguments, **options):
        raise ConnectionError("No route. Try later.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(VisiongateError, match="Cannot download the weights timm/resnet34") as exception_info:
        build_model("resnet18", write_weights(tmp_path, RESNET_STEM_SHAPES), beside="resnet34")
    assert exception_info.value.cause == "No route. Try later"
    assert exception_info.value.remedy == "Check the network, or set model.beside to null."
