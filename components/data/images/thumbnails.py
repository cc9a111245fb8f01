"""The compact thumbnails that the near-duplicate search compares. Needs only NumPy, since Ingest's workers import it.

A thumbnail is one row of bytes: luma at THUMBNAIL_SIDE x THUMBNAIL_SIDE, then two chroma planes (red minus luma, and
blue minus luma) at CHROMA_SIDE x CHROMA_SIDE.
"""

import numpy as np

THUMBNAIL_SIDE = 32
CHROMA_SIDE = 8
THUMBNAIL_BYTES = THUMBNAIL_SIDE**2 + 2 * CHROMA_SIDE**2
_MAX_BORDER_WIDTH = 4
_BLACK_THRESHOLD = 20


def compute_luma(planes: np.ndarray) -> np.ndarray:
    """Returns the float32 BT.601 luma of RGB `planes`, whose first axis is the channel."""
    red, green, blue = planes
    return np.float32(0.299) * red + np.float32(0.587) * green + np.float32(0.114) * blue


def compute_thumbnails(images: np.ndarray) -> np.ndarray:
    """Returns [count, THUMBNAIL_BYTES] bytes for RGB `images` of shape [count, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3]."""
    image_count = len(images)
    block_side = THUMBNAIL_SIDE // CHROMA_SIDE
    planes = np.ascontiguousarray(images.transpose(3, 0, 1, 2))
    luma = compute_luma(planes)
    pooling_matrix = np.repeat(np.eye(CHROMA_SIDE, dtype=np.float32), block_side, axis=1) / block_side
    chroma_planes = [
        (pooling_matrix @ (plane - luma) @ pooling_matrix.T / 2 + 128).reshape(image_count, CHROMA_SIDE**2)
        for plane in (planes[0], planes[2])
    ]
    _fill_black_borders(luma)
    return np.concatenate([luma.reshape(image_count, THUMBNAIL_SIDE**2), *chroma_planes], 1).round().astype(np.uint8)


def _fill_black_borders(luma: np.ndarray) -> None:
    """Overwrites each black border with the adjacent line of pixels, in place.

    A translated image has such a border, which would otherwise dominate its distance from the original.
    """
    for rotation in range(4):
        lines = np.rot90(luma, rotation, (1, 2))[:, : _MAX_BORDER_WIDTH + 2]
        border_widths = (lines.max(2) > _BLACK_THRESHOLD).argmax(1)
        for width in range(1, _MAX_BORDER_WIDTH + 1):
            # An object on a black background is not a border: it does not span the full length of the line.
            has_border = (border_widths == width) & ((lines[:, width] > _BLACK_THRESHOLD).mean(1) > 0.85)
            # The first line after the border may be partly black, so the second one is copied.
            lines[has_border, : width + 1] = lines[has_border, width + 1, None]


def get_luma(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the luma of `thumbnails` as float32 of shape [count, THUMBNAIL_SIDE, THUMBNAIL_SIDE]."""
    return thumbnails[:, : THUMBNAIL_SIDE**2].reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)


def get_chroma(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the chroma of `thumbnails` as float32 of shape [count, CHROMA_SIDE, CHROMA_SIDE, 2], in 8-bit units."""
    planes = thumbnails[:, THUMBNAIL_SIDE**2 :].reshape(-1, 2, CHROMA_SIDE, CHROMA_SIDE)
    return 2 * (np.ascontiguousarray(planes.transpose(0, 2, 3, 1), np.float32) - 128)
