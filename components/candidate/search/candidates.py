"""The candidates of a recipe search, sized for a dataset."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from components.registry.recipe_choice import RecipeCandidate
from trainer_module.input.config import MAX_UNSHRUNK_RATIO, WORKING_SIDE

SEARCHED_RECIPES = ("photos", "inspection", "objects")
_LIGHT_BACKBONE = "mobilenetv3"
_LIGHT_SIZE = 224
_DINOV2_SIZE = 168
_CENTER_FRACTION = 0.6
_PATCH_SIZE = 14
_SIZE_STEP = 16
# With fewer training images, the larger pair of backbones takes about as long as the smaller does with 1,000.
_MAX_IMAGES_FOR_LARGE_PAIR = 400
_MAX_SQUARE_ASPECT_RATIO = 1.5
_MAX_ASPECT_RATIO = 4
_FINE_TUNING_EXAMPLES = 7500
_MIN_EPOCHS = 4
_MAX_EPOCHS = 40


class Crop(NamedTuple):
    """The central part of each image that a network sees."""

    name: str
    fraction: float  # Of each side.


WHOLE_IMAGE = Crop("the whole image", 1)
CENTER = Crop("the center", _CENTER_FRACTION)


@dataclass(frozen=True)
class CandidateBuilder:
    image_count: int  # In the training split.
    mean_size: tuple[int, int]  # Width and height.

    @property
    def is_small(self) -> bool:
        """Whether there are so few images that the cost of a frozen network hardly matters."""
        return self.image_count <= _MAX_IMAGES_FOR_LARGE_PAIR

    def build_light_candidate(self, crop: Crop) -> RecipeCandidate:
        """Returns frozen features that cost about a tenth of the others."""
        overrides = {"model.kind": _LIGHT_BACKBONE} | self._build_crop_overrides(_LIGHT_SIZE, crop)
        return RecipeCandidate(name=f"frozen {_LIGHT_BACKBONE} on {crop.name}", recipe="photos", overrides=overrides)

    def build_joined_candidate(self, crop: Crop) -> RecipeCandidate:
        """Returns the frozen features of DINOv2 and of a convolutional network."""
        second_kind, size = ("resnet50", 224) if self.is_small else (_LIGHT_BACKBONE, _DINOV2_SIZE)
        overrides = {"model.beside": second_kind} | self._build_crop_overrides(size, crop)
        name = f"frozen dinov2-small and {second_kind} on {crop.name}"
        return RecipeCandidate(name=name, recipe="photos", overrides=overrides)

    def build_dinov2_candidate(self, crop: Crop) -> RecipeCandidate:
        """Returns the first network of the joined candidate, for a dataset that is not small."""
        overrides = self._build_crop_overrides(_DINOV2_SIZE, crop)
        return RecipeCandidate(name=f"frozen dinov2-small on {crop.name}", recipe="photos", overrides=overrides)

    def list_fine_tuning_candidates(self, crop: Crop) -> list[RecipeCandidate]:
        """A defect may be anywhere, so only `objects` uses `crop`. Frozen features can favor it for its zoom alone."""
        return [
            self._build_fine_tuning_candidate("inspection", WHOLE_IMAGE),
            self._build_fine_tuning_candidate("objects", crop),
        ]

    def _build_fine_tuning_candidate(self, recipe: str, crop: Crop) -> RecipeCandidate:
        """Returns a network that trains on about _FINE_TUNING_EXAMPLES, whatever the size of the dataset."""
        epoch_count = min(max(round(_FINE_TUNING_EXAMPLES / self.image_count), _MIN_EPOCHS), _MAX_EPOCHS)
        overrides = self._build_crop_overrides(_LIGHT_SIZE, crop) | {"train.epochs": epoch_count}
        width, height = self.mean_size
        aspect_ratio = min(max(width / height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
        if crop == WHOLE_IMAGE and max(aspect_ratio, 1 / aspect_ratio) > _MAX_SQUARE_ASPECT_RATIO:
            sides = (_LIGHT_SIZE / math.sqrt(aspect_ratio), _LIGHT_SIZE * math.sqrt(aspect_ratio))
            overrides["preprocess.size"] = [round(side / _SIZE_STEP) * _SIZE_STEP for side in sides]
        return RecipeCandidate(name=f"{recipe} on {crop.name}", recipe=recipe, overrides=overrides)

    def _build_crop_overrides(self, size: int, crop: Crop) -> dict[str, Any]:
        if crop == WHOLE_IMAGE:
            return {"preprocess.size": size}
        if min(self.mean_size) > MAX_UNSHRUNK_RATIO * WORKING_SIDE:
            # Ingest has shrunk the images, so a larger size would show serving details that training never saw.
            size = min(size, round(WORKING_SIDE * crop.fraction / _PATCH_SIZE) * _PATCH_SIZE)
        return {"preprocess.size": size, "preprocess.resize": round(size / crop.fraction)}
