"""Recognizes segmentation masks: files that are named or paired like masks, and that have only a few pixel values."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from components.data.images.codec import UnreadableImageError, decode_image
from components.data.names import split_words
from components.data.sources.records import read_file_range, sample_evenly

_MASK_WORDS = r"masks?|gt|ground ?truths?|segs?|segmentations?|trimaps?|annos?|annotations?|labels?|binary"
_MASK_NAME_PATTERN = re.compile(rf"(?<![a-z])(?<!with )(?<!without )(?<!\bno )(?<!face )({_MASK_WORDS})(?![a-z])")
_MASK_HINT_PATTERN = re.compile("mask|gt|truth|seg|trimap|anno|label|binary")
_SEPARATOR_PATTERN = re.compile(r"[-_. ]")
_LOSSY_SUFFIXES = (".jpg", ".jpeg")
_SAMPLE_SIZE = 5
_NAME_SAMPLE_SIZE = 8
_MAX_MASKS_PER_IMAGE = 50
_MIN_IMAGE_COUNT = 3
_MAX_PALETTE_SIZE = 32
_MIN_FLAT_FRACTION = 0.85  # The rest may be an antialiased edge, or JPEG's ringing.
_JPEG_NOISE_LEVELS = 5


def has_mask_word(name: str) -> bool:
    """Returns whether `name` is like `masks`, `train_labels` or `GroundTruth`, and unlike `with_mask`."""
    return bool(_MASK_HINT_PATTERN.search(name.lower()) and _MASK_NAME_PATTERN.search(" ".join(split_words(name))))


def find_masks(image_files: list[str], is_in_mask_directory: bool) -> list[str]:
    """Returns the masks among `image_files`, which are those of one directory. It decodes only a few candidates."""
    if is_in_mask_directory:
        return _select_masks(image_files)
    masks = {file for group in _group_candidates(image_files) for file in _select_masks(group)}
    other_files = [file for file in image_files if file not in masks] if masks else []
    return sorted(masks) if other_files and _differ_from_masks(other_files, masks) else []


def are_masks_plausible(masks: Collection[str], image_files: list[str]) -> bool:
    """Returns whether `masks` can belong to the other `image_files`, and are not the data themselves."""
    has_enough_images = len(image_files) >= max(_MIN_IMAGE_COUNT, len(masks) / _MAX_MASKS_PER_IMAGE)
    return has_enough_images and _differ_from_masks(image_files, masks)


def _differ_from_masks(image_files: list[str], masks: Collection[str]) -> bool:
    """Drawings and binarized scans have few values too, but then so do the other files."""
    has_lossy_masks = _is_lossy(min(masks))
    sample = sample_evenly(image_files, _SAMPLE_SIZE)
    return sum((has_lossy_masks or not _is_lossy(file)) and _has_mask_pixels(file) for file in sample) < len(sample) / 2


def _group_candidates(image_files: list[str]) -> Iterator[list[str]]:
    """Yields groups of files that have a mask word, another file's stem, or that stem with a prefix or suffix."""
    stems = [file[file.rfind("/") + 1 : file.rfind(".")] for file in image_files]
    stem_set = set(stems)
    if _MASK_HINT_PATTERN.search("/".join(stems).lower()):
        yield [file for file, stem in zip(image_files, stems, strict=True) if has_mask_word(stem)]
    if len(stem_set) < len(stems):
        stem_counts = Counter(stems)
        files_by_extension = defaultdict(list)
        for file, stem in zip(image_files, stems, strict=True):
            if stem_counts[stem] > 1 and not _is_lossy(file):
                files_by_extension[os.path.splitext(file)[1]].append(file)
        yield from files_by_extension.values()
    affixes = set()
    # A mask sorts next to its image or at one end, so an even sample could miss every mask.
    for stem in (*stems[:_NAME_SAMPLE_SIZE], *stems[-_NAME_SAMPLE_SIZE:]):
        for separator in _SEPARATOR_PATTERN.finditer(stem):
            if stem[: separator.start()] in stem_set:
                affixes.add(("", stem[separator.start() :]))
            if stem[separator.end() :] in stem_set:
                affixes.add((stem[: separator.end()], ""))
    for prefix, suffix in sorted(affixes):
        yield [
            file
            for file, stem in zip(image_files, stems, strict=True)
            if stem.startswith(prefix) and stem.endswith(suffix)
        ]


def _select_masks(files: list[str]) -> list[str]:
    sample = sample_evenly(files, _SAMPLE_SIZE)
    mask_count = sum(map(_has_mask_pixels, sample))
    if mask_count in (0, len(sample)):
        return files if mask_count else []
    return list(filter(_has_mask_pixels, files))


def _is_lossy(file: str) -> bool:
    return file.lower().endswith(_LOSSY_SUFFIXES)


def _has_mask_pixels(file: str) -> bool:
    try:
        image = decode_image(read_file_range(file, 0, -1), min_side=256)
    except (UnreadableImageError, OSError):  # Ingest reports it.
        return False
    if not image.is_lossy and image.rgb.getcolors(_MAX_PALETTE_SIZE):
        return True
    counts = np.array(image.rgb.convert("L").histogram())
    pixel_count = counts.sum()
    noise_levels = _JPEG_NOISE_LEVELS if image.is_lossy else 0
    levels = []
    for _ in ("background", "foreground"):
        levels.append(counts.argmax())
        counts[max(levels[-1] - noise_levels, 0) : levels[-1] + noise_levels + 1] = 0
    # Two adjacent peaks are the noise of one surface.
    is_two_toned = abs(levels[0] - levels[1]) > 3 * noise_levels or counts.sum() < 0.01 * pixel_count
    return is_two_toned and counts.sum() <= (1 - _MIN_FLAT_FRACTION) * pixel_count
