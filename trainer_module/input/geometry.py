"""Maps between an upright image and the network's input. Imports no TensorFlow."""

from typing import NamedTuple

import numpy as np

from trainer_module.input.config import MAX_ASPECT_RATIO


class InputGeometry(NamedTuple):
    """The values of `PreprocessConfig` that determine which part of an image a network sees."""

    fit: str
    decoded_shape: tuple[int, int]
    crop_shape: tuple[int, int]

    def locate_crop(self, image_shape: tuple[int, int]) -> np.ndarray:
        """Returns the height and width of the network's input, as fractions of an image of `image_shape`.

        The two have the same center. A fraction is above 1 where `fit: pad` adds margins.
        """
        shape = np.array(image_shape, float)
        decoded_shape = np.array(self.decoded_shape)
        extent = np.minimum(shape, shape.min() * MAX_ASPECT_RATIO)
        if self.fit == "crop":
            extent = decoded_shape * (shape / decoded_shape).min()
        elif self.fit == "pad":
            extent = decoded_shape * (extent / decoded_shape).max()
        return extent / shape * self.crop_shape / decoded_shape
