"""Reads a single-frame DICOM file as a Pillow image, with pydicom."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def read_dicom(data: bytes, check_size: Callable[[int, int], None]) -> Image.Image:
    """Returns an RGB or 8-bit image, or else the modality's values, such as Hounsfield units, with bone as the highest.

    `check_size` gets the width and height before any pixel is decoded. Raises ValueError for an unsupported file.
    """
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise ValueError("a DICOM file, which needs `pip install visiongate[dicom]`, or converting to PNG") from None

    dataset = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ValueError("a DICOM file that has no image")
    check_size(dataset.Columns, dataset.Rows)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > 1:
        raise ValueError(f"a DICOM file with {frame_count} frames. Save the frames as separate images")
    values = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, dataset)
    if values.ndim == 3:
        bit_count = 8 * values.itemsize if dataset.SamplesPerPixel == 1 else dataset.BitsStored
        return Image.fromarray((values >> max(bit_count - 8, 0)).astype(np.uint8))
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # It shows the lowest value as white.
        values = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - values
    values = pixels.apply_modality_lut(values, dataset)
    return Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.float32))
