"""The registry of pretrained backbones. Each key of BACKBONES is a value of `model.kind`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainer_module.input.config import Normalization

TORCHVISION = Normalization(mean=(123.675, 116.28, 103.53), deviation=(58.395, 57.12, 57.375))
INCEPTION = Normalization(mean=(127.5, 127.5, 127.5), deviation=(127.5, 127.5, 127.5))
CAFFE = Normalization(mean=(123.68, 116.779, 103.939), blue_first=True)


@dataclass(frozen=True)
class Backbone:
    """A pretrained network without its classifier, and the preprocessing that it was trained with.

    Attributes:
        repository: The Hugging Face repository of the default weights.
        commit: The pinned commit of `repository`.
        license: The SPDX identifier of the weights' license.
        size: The default `preprocess.size`, in pixels.
        normalizations: The default normalization for each supported suffix of the weights file.
        loader: The module:function that takes the weights' Path, the image shape and the dropout rate, and returns a
            Keras model from images to features.
        size_step: `preprocess.size` may be any multiple of this. With None, it must equal `size`.
        dropout: The default `model.dropout`.
        is_standardized: Whether the features are scaled to zero mean and unit variance before the classifier.
        recipe: The recipe for a config that names this backbone and no recipe.
        family: A pattern for the other repositories that `loader` reads. `model.weights` alone then selects this kind.
        has_variable_size: Whether other weights of the family take their default size from their own config files.
        is_transformer: Whether it has tokens in place of feature maps.
    """

    repository: str
    commit: str
    license: str
    size: int
    normalizations: Mapping[str, Normalization]
    loader: str
    size_step: int | None = 1
    dropout: float = 0.2
    is_standardized: bool = True
    recipe: str = "photos"
    family: str | None = None
    has_variable_size: bool = False
    is_transformer: bool = False


_SAFETENSORS_NORMALIZATIONS = {".safetensors": TORCHVISION}
_RESNET_LOADER = "trainer_module.models.imagenet_resnet:build_backbone"
_DINOV2_SMALL = Backbone(
    repository="facebook/dinov2-small",
    commit="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    license="Apache-2.0",
    size=168,
    normalizations=_SAFETENSORS_NORMALIZATIONS,
    loader="trainer_module.models.vision_transformer:build_backbone",
    size_step=14,
    is_transformer=True,
)
BACKBONES = {
    "dinov2-small": _DINOV2_SMALL,
    "dinov2-base": replace(
        _DINOV2_SMALL,
        repository="facebook/dinov2-base",
        commit="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        family="facebook/dinov2-large",
    ),
    "dinov2-with-registers": replace(
        _DINOV2_SMALL,
        repository="facebook/dinov2-with-registers-small",
        commit="0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
        family="facebook/dinov2-with-registers-(base|large)",
    ),
    "resnet18": Backbone(
        repository="timm/resnet18.a1_in1k",
        commit="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader=_RESNET_LOADER,
        family=r"timm/resnet18\.",
    ),
    "resnet34": Backbone(
        repository="timm/resnet34.a1_in1k",
        commit="0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader=_RESNET_LOADER,
        family=r"timm/resnet34\.",
    ),
    "resnet50": Backbone(
        repository="timm/resnet50.a1_in1k",
        commit="767268603ca0cb0bfe326fa87277f19c419566ef",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader=_RESNET_LOADER,
        family=r"timm/resnet\d+\.",
    ),
    "mobilenetv3": Backbone(
        repository="timm/mobilenetv3_large_100.ra_in1k",
        commit="96f46a1c52932f27492dff66c72378eb99b443a7",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader="trainer_module.models.inverted_residual:build_mobilenet",
        family=r"timm/mobilenetv3_large_100\.",
    ),
    "efficientnet": Backbone(
        repository="timm/efficientnet_b0.ra_in1k",
        commit="1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader="trainer_module.models.inverted_residual:build_efficientnet",
        family=r"timm/efficientnet_b\d\.",
        has_variable_size=True,
    ),
    "convnext": Backbone(
        repository="timm/convnext_tiny.fb_in22k_ft_in1k",
        commit="bc48a87f119bae1b06418f5340bfa97ef75d4609",
        license="Apache-2.0",
        size=224,
        normalizations=_SAFETENSORS_NORMALIZATIONS,
        loader="trainer_module.models.convnext:build_backbone",
        family=r"timm/convnext_[a-z]+\.",
        has_variable_size=True,
    ),
    "vit": Backbone(
        repository="timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
        commit="7e2c55630205e1266030f18370f4c6ed1a514b52",
        license="Apache-2.0",
        size=224,
        normalizations={".safetensors": INCEPTION},
        loader=_DINOV2_SMALL.loader,
        size_step=16,
        family=r"google/vit-(base|large)-|timm/vit_(tiny|small|base|large)_patch(16|32)_\d+\.",
        has_variable_size=True,
        is_transformer=True,
    ),
    "vgg16": Backbone(
        repository="timm/vgg16.tv_in1k",
        commit="b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        license="BSD-3-Clause",
        size=224,
        normalizations={".safetensors": TORCHVISION, ".h5": CAFFE},
        loader="trainer_module.models.vgg:build_backbone",
        size_step=None,
        dropout=0.5,
        is_standardized=False,
        recipe="vgg16-finetune",
    ),
}


def find_backbone_kind(weights: object) -> str | None:
    """Returns the kind whose default repository is `weights` (a `model.weights` value) at any revision, or None."""
    repository = str(weights).partition("@")[0]
    return next((kind for kind, backbone in BACKBONES.items() if backbone.repository == repository), None)


def find_family_kind(weights: object) -> str | None:
    """Like `find_backbone_kind`, but also recognizes the other repositories of a backbone's family."""
    kinds = (
        kind for kind, backbone in BACKBONES.items() if backbone.family and re.match(backbone.family, str(weights))
    )
    return find_backbone_kind(weights) or next(kinds, None)


def can_load_family(kind: str, weights: object) -> bool:
    """Returns whether `weights` is no kind's default, and the backbone `kind` reads its family at the same sizes."""
    family_kind = find_family_kind(weights)
    if family_kind is None or find_backbone_kind(weights):
        return False
    backbone, other = BACKBONES[kind], BACKBONES[family_kind]
    return (backbone.loader, backbone.size_step) == (other.loader, other.size_step)


def is_weights_file(weights: str) -> bool:
    """Returns whether the `model.weights` value names a local file rather than a Hugging Face repository."""
    suffixes = tuple(suffix for backbone in BACKBONES.values() for suffix in backbone.normalizations)
    return weights.endswith(suffixes)
