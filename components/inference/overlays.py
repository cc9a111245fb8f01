"""Writes the overlays of `predict --heatmaps`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from components.data.images.codec import decode_image, encode_image
from components.data.images.intensity import IntensityRanges
from components.data.sources.records import ImageRecord, read_file_range
from components.scoring.heatmaps import draw_overlay
from trainer_module.errors import ConfigError
from trainer_module.utils.files import open_atomic

_OVERLAY_SUFFIX = ".heatmap.jpg"
_MAX_NAME_BYTES = 180
_MIN_OVERLAY_SIDE = 256
_MAX_OVERLAY_SIDE = 4096


class OverlayWriter:
    """Writes NAME.heatmap.jpg to `directory` for each image. Raises ConfigError if that would add to the inputs."""

    def __init__(self, directory: Path, input_paths: Sequence[str]) -> None:
        if directory.exists() and not directory.is_dir():
            raise ConfigError(f"The heatmaps need a directory, and {directory} is a file.")
        for path in map(Path, input_paths):
            if path.is_dir() and directory.resolve().is_relative_to(path.resolve()):
                raise ConfigError(f"{directory} is inside the input {path}. Choose another directory for the heatmaps.")
        self._directory = directory
        self._name_counts: Counter[str] = Counter()

    def write_overlay(self, record: ImageRecord, heatmap: np.ndarray, intensity_ranges: IntensityRanges | None) -> Path:
        """Returns the path of the overlay. Images with the same name are numbered from the second on."""
        content = read_file_range(record.file, record.offset, record.length)
        image = decode_image(content, _MAX_OVERLAY_SIDE // 2, intensity_ranges).rgb
        side = min(max(*image.size, _MIN_OVERLAY_SIDE), _MAX_OVERLAY_SIDE)
        width, height = (max(round(length * side / max(image.size)), 1) for length in image.size)
        overlay = draw_overlay(image.resize((width, height)), heatmap)

        name = PurePosixPath(record.path).name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
        self._name_counts[name.casefold()] += 1
        occurrence = self._name_counts[name.casefold()]
        path = self._directory / f"{name}{_OVERLAY_SUFFIX}"
        if occurrence > 1:
            path = path.with_suffix(f".{occurrence}{path.suffix}")
        with open_atomic(path) as file:
            file.write(encode_image(overlay, "JPEG"))
        return path
