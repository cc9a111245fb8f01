"""Derives larger, smaller and unusual data sets from CIFAR-10 and the photos. No recipe was tuned on them.

Each function reads a SPLIT/CLASS/IMAGE directory, and returns the path that it wrote.
"""

import os
import shutil
from pathlib import Path

import loky
import numpy as np
from PIL import Image


def write_mosaic_dataset(source_directory: Path, output_directory: Path) -> Path:
    """Writes each image and nine mosaics of quadrants from four others of its class, so that all are distinct."""
    class_directories = sorted(source_directory.glob("*/*/"))
    target_directories = [output_directory / path.relative_to(source_directory) for path in class_directories]
    with loky.ProcessPoolExecutor() as pool:
        list(pool.map(_write_mosaics, class_directories, target_directories))
    os.sync()
    return output_directory


def _write_mosaics(class_directory: Path, output_directory: Path) -> None:
    paths = sorted(class_directory.iterdir())
    rng = np.random.default_rng(0)
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
    output_directory.mkdir(parents=True)
    half_height = pixels.shape[1] // 2
    half_width = pixels.shape[2] // 2
    quadrants = [
        np.s_[:, top : top + half_height, left : left + half_width]
        for top in (0, half_height)
        for left in (0, half_width)
    ]
    for copy_index in range(10):
        mosaics = pixels.copy()
        if copy_index > 0:
            for quadrant in quadrants:
                mosaics[quadrant] = pixels[quadrant][rng.permutation(len(paths))]
        for path, mosaic in zip(paths, mosaics, strict=True):
            Image.fromarray(mosaic).save(output_directory / f"{path.stem}-{copy_index}.jpg")


def write_phone_photos(source_directory: Path, output_directory: Path, image_count: int) -> Path:
    """Writes 12-megapixel JPEGs, each an upscaled random crop of a real photo with simulated sensor noise."""
    rng = np.random.default_rng(0)
    paths = sorted(source_directory.glob("*/*/*.jpg"))
    paths = [paths[index] for index in rng.permutation(len(paths))]
    noise = rng.integers(0, 6, (3000, 4000, 3), np.uint8)
    for index in range(image_count):
        path = paths[index % len(paths)]
        photo = Image.open(path).convert("RGB").point(lambda value: min(value, 250))  # The noise must not overflow.
        left, top = rng.uniform(0, 0.4, 2) * photo.size
        box = (left, top, left + 0.6 * photo.width, top + 0.6 * photo.height)
        upscaled_photo = photo.resize((1000, 750), box=box).resize((4000, 3000), Image.Resampling.NEAREST)
        class_directory = output_directory / path.parent.name
        class_directory.mkdir(exist_ok=True, parents=True)
        Image.fromarray(np.asarray(upscaled_photo) + noise).save(class_directory / f"{index}.jpg", quality=85)
    os.sync()
    return output_directory


def write_thousand_class_manifest(cifar_directory: Path, manifest_path: Path) -> Path:
    """Writes a manifest that divides each class into 100 by file size, and has a slice column."""
    rows = ["path,label,split,batch"]
    for class_directory in sorted(cifar_directory.glob("*/*/")):
        paths = sorted(class_directory.iterdir(), key=lambda path: (path.stat().st_size, path))
        for rank, path in enumerate(paths):
            label = f"{class_directory.name}-{100 * rank // len(paths)}"
            rows.append(f"{path},{label},{class_directory.parent.name},{rank % 20}")
    manifest_path.write_text("\n".join(rows))
    return manifest_path


def write_subsampled_dataset(source_directory: Path, output_directory: Path, step: int) -> Path:
    """Copies one file in every `step`."""
    for path in sorted(source_directory.glob("*/*/*"))[::step]:
        target_path = output_directory / path.relative_to(source_directory)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target_path)
    return output_directory


def write_hard_linked_dataset(source_directory: Path, output_directory: Path, copy_count: int = 10) -> Path:
    """Hard-links each file under `copy_count` names, for work whose cost does not depend on duplicates."""
    for class_directory in sorted(source_directory.glob("*/*/")):
        target_directory = output_directory / class_directory.relative_to(source_directory)
        target_directory.mkdir(parents=True)
        name_prefix = f"{class_directory.parent.name}-{class_directory.name}"
        for path in class_directory.iterdir():
            for copy_index in range(copy_count):
                os.link(path, f"{target_directory}/{name_prefix}-{copy_index}-{path.name}")
    return output_directory
