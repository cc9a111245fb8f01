"""The layers of fastnet. They are separate from its config, which must not import Keras."""

import keras
import numpy as np

from trainer_module.models.layers import BatchNorm

_WHITENING_COMPONENT_COUNT = 12
_WHITENING_EPSILON = 5e-3


def apply_activation(x: keras.KerasTensor) -> keras.KerasTensor:
    """Applies batch normalization without a learned scale, and then ReLU."""
    return keras.layers.ReLU()(BatchNorm(momentum=0.8, scale=False)(x))


def apply_identity_conv(x: keras.KerasTensor, filters: int) -> keras.KerasTensor:
    """Applies a 3x3 convolution with Dirac initialization: its first filters initially copy the input channels."""
    layer = keras.layers.Conv2D(filters, 3, padding="same", use_bias=False, kernel_initializer="lecun_uniform")
    y = layer(x)
    identity_channel_count = min(filters, x.shape[-1])
    kernel = layer.kernel.numpy() * 0.6
    kernel[..., :identity_channel_count] = 0
    kernel[1, 1, :identity_channel_count, :identity_channel_count] = np.eye(identity_channel_count)
    layer.kernel.assign(kernel)
    return y


def apply_whitening(
    image: keras.KerasTensor, sample_images: np.ndarray, patch_size: int, stride: int
) -> keras.KerasTensor:
    """Applies a frozen PCA whitening convolution, fitted to the patches of `sample_images`.

    The filters are the principal components and their negations, so a following ReLU loses no information.
    """
    row_count, column_count = (side // patch_size for side in sample_images.shape[1:3])
    channel_count = sample_images.shape[3]
    cropped_images = sample_images[:, : row_count * patch_size, : column_count * patch_size]
    tiles = cropped_images.reshape(-1, row_count, patch_size, column_count, patch_size, channel_count)
    patches = tiles.transpose(0, 1, 3, 2, 4, 5).reshape(-1, patch_size * patch_size * channel_count).astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(patches.T @ patches / len(patches))
    components = (eigenvectors / np.sqrt(eigenvalues + _WHITENING_EPSILON))[:, -_WHITENING_COMPONENT_COUNT:]
    kernel = components.reshape(patch_size, patch_size, channel_count, -1)
    layer = keras.layers.Conv2D(2 * kernel.shape[-1], patch_size, stride, "same", use_bias=False, trainable=False)
    y = layer(image)
    layer.kernel.assign(np.concatenate([kernel, -kernel], -1))
    return y
