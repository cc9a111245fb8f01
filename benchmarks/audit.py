"""Measures the recall of `check` on real duplicates in CIFAR-10, and on injected defects beside CleanVision."""

import csv
import os
import random
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, Measurement, measure_command, measure_visiongate
from tests.long.servers import create_interpreter

IMAGES_PER_DEFECT = 100
INJECTED_FILE_PREFIX = "planted-"
BILINEAR = Image.Resampling.BILINEAR
BICUBIC = Image.Resampling.BICUBIC
CLEANVISION_SCRIPT = """
import contextlib, json, sys
from cleanvision import Imagelab
with contextlib.redirect_stdout(sys.stderr):
    lab = Imagelab(sys.argv[1])
    lab.find_issues(n_jobs=1)  # With its default pool it did not finish.
print(json.dumps([group for kind in ("exact_duplicates", "near_duplicates") for group in lab.info[kind]["sets"]]))
"""
PairsByDefect = dict[str, list[tuple[str, str]]]


def rescale_image(image: Image.Image, rng: random.Random) -> Image.Image:
    side = rng.choice([24, 28, 40, 48, 64, 128])
    return image.resize((side, side), rng.choice([BILINEAR, BICUBIC]))


def crop_image(image: Image.Image, rng: random.Random, pixel_count: int) -> Image.Image:
    """Removes `pixel_count` pixels from the width and the height, and resizes the crop to the original size."""
    left = rng.randint(0, pixel_count)
    top = rng.randint(0, pixel_count)
    crop = image.crop((left, top, left + image.width - pixel_count, top + image.height - pixel_count))
    return crop.resize(image.size, rng.choice([BILINEAR, BICUBIC]))


def adjust_gamma(image: Image.Image, rng: random.Random) -> Image.Image:
    gamma = rng.choice([0.7, 1.4])
    return image.point(lambda value: 255 * (value / 255) ** gamma)


def tint_image(image: Image.Image, rng: random.Random) -> Image.Image:
    gains = [rng.uniform(0.8, 1.2) for _ in range(3)]
    return image.point([min(255, round(value * gain)) for gain in gains for value in range(256)])


SHIFTS = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1)]
TRANSFORMS: dict[str, Callable[[Image.Image, random.Random], Image.Image]] = {
    "re-encoded": lambda image, rng: image,
    "rescaled": rescale_image,
    "shifted": lambda image, rng: image.rotate(0, translate=rng.choice(SHIFTS)),
    "cropped by 1 pixel": lambda image, rng: crop_image(image, rng, 1),
    "cropped by 3 pixels": lambda image, rng: crop_image(image, rng, 3),
    "cropped by 6 pixels": lambda image, rng: crop_image(image, rng, 6),
    "brightness": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.choice([0.75, 1.25])),
    "contrast": lambda image, rng: ImageEnhance.Contrast(image).enhance(rng.choice([0.75, 1.25])),
    "gamma": adjust_gamma,
    "tinted": tint_image,
    "grayscale": lambda image, rng: image.convert("L"),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "rotated by a right angle": lambda image, rng: image.rotate(rng.choice([90, 180, 270])),
    "rotated": lambda image, rng: image.rotate(rng.choice([-8, -4, 4, 8]), BILINEAR),
    "cropped, mirrored and tinted": lambda image, rng: tint_image(ImageOps.mirror(crop_image(image, rng, 2)), rng),
}


def inject_defects(data_directory: Path, seed: int) -> PairsByDefect:
    """Copies test images into the training split, and returns the (original, injected) paths of each defect."""
    rng = random.Random(seed)
    test_paths = sorted(data_directory.glob("test/*/*"))
    class_directories = sorted(data_directory.glob("train/*"))
    defects = ["exact", *TRANSFORMS, "label conflict", "unreadable"]
    pairs_by_defect = defaultdict(list)
    for index, source_path in enumerate(rng.sample(test_paths, IMAGES_PER_DEFECT * len(defects))):
        defect = defects[index % len(defects)]
        class_directory = data_directory / "train" / source_path.parent.name
        if defect == "label conflict":
            class_directory = rng.choice([directory for directory in class_directories if directory != class_directory])
        target_path = class_directory / f"{INJECTED_FILE_PREFIX}{index}.jpg"
        if defect in TRANSFORMS:
            quality = rng.randint(50, 90) if defect == "re-encoded" else 90
            TRANSFORMS[defect](Image.open(source_path).convert("RGB"), rng).save(target_path, quality=quality)
        else:
            content = source_path.read_bytes()
            if defect == "unreadable":
                content = content[: rng.randrange(len(content) - 20)]
            target_path.write_bytes(content)
        pairs_by_defect[defect].append((str(source_path), str(target_path)))
    return pairs_by_defect


def compute_recall(groups: list[list[str]], pairs_by_defect: PairsByDefect) -> dict[str, float]:
    """Returns the fraction of each defect's pairs that `groups` contains, and a count of the other grouped files."""
    grouped_pairs = {(first_path, second_path) for group in groups for first_path in group for second_path in group}
    recall = {
        defect: sum(pair in grouped_pairs for pair in pairs) / len(pairs) for defect, pairs in pairs_by_defect.items()
    }
    flagged_originals = set()
    for group in groups:
        original_paths = [path for path in group if INJECTED_FILE_PREFIX not in path]
        if len(original_paths) > 1:
            flagged_originals.update(original_paths)
    return recall | {"unplanted files flagged": len(flagged_originals)}


def get_findings_by_kind(measurement: Measurement) -> dict[str, dict[str, list]]:
    findings = {finding["kind"]: finding for finding in measurement.json_output["findings"]}
    return defaultdict(lambda: {"paths": [], "groups": []}, findings)


def get_duplicate_groups(measurement: Measurement) -> list[list[str]]:
    findings = get_findings_by_kind(measurement)
    return findings["leak"]["groups"] + findings["duplicate"]["groups"]


def measure_real_duplicate_recall(config: BenchmarkConfig) -> BenchmarkResults:
    """Scores `check` on a list of test and training images that people judged to be the same shot."""
    if not config.duplicates_file:
        return
    with config.duplicates_file.open() as file:
        pairs = [
            (str(config.cifar_directory / row["test"]), str(config.cifar_directory / row["train"]))
            for row in csv.DictReader(file)
        ]
    measurement = measure_visiongate(
        "check", config.cifar_directory, cwd=config.scratch_directory / "real"
    )  # A separate workspace.
    recall = compute_recall(get_duplicate_groups(measurement), {"found": pairs})
    yield measurement.build_result("check, real duplicates", listed=len(pairs), **recall)


def measure_audit_recall(config: BenchmarkConfig) -> BenchmarkResults:
    """Scores `check` on real duplicates, and then `check` and CleanVision on the same injected defects."""
    yield from measure_real_duplicate_recall(config)
    data_directory = shutil.copytree(config.cifar_directory, config.scratch_directory / "data")
    pairs_by_defect = inject_defects(data_directory, seed=2)
    unreadable_paths = {path for _, path in pairs_by_defect.pop("unreadable")}
    conflict_paths = {path for _, path in pairs_by_defect["label conflict"]}
    os.sync()
    measurement = measure_visiongate("check", data_directory, cwd=config.scratch_directory)
    findings = get_findings_by_kind(measurement)
    yield measurement.build_result(
        "check",
        **compute_recall(get_duplicate_groups(measurement), pairs_by_defect),
        unreadable=len(unreadable_paths & set(findings["unreadable"]["paths"])) / len(unreadable_paths),
        conflicts_named=len(conflict_paths & set(findings["label_conflict"]["paths"])) / len(conflict_paths),
    )
    (config.scratch_directory / "check.json").write_text(measurement.stdout)

    for path in unreadable_paths:  # CleanVision stops at the first truncated file.
        os.remove(path)
    interpreter = create_interpreter(config.scratch_directory / "venv", "cleanvision")
    measurement = measure_command(interpreter, "-c", CLEANVISION_SCRIPT, data_directory, cwd=config.scratch_directory)
    yield measurement.build_result("CleanVision", **compute_recall(measurement.json_output, pairs_by_defect))
    (config.scratch_directory / "cleanvision.json").write_text(measurement.stdout)
