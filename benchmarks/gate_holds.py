"""Runs the CLI, with no manual step, on Fashion-MNIST data that drifts, is mislabeled or is confounded."""

import gzip
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.measure import BenchmarkConfig, BenchmarkResults, measure_visiongate

CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
INITIAL_IMAGE_COUNT = 2500
NIGHTLY_IMAGE_COUNT = 500
CLEAN_NIGHT_COUNT = 10
DECAY_NIGHT_COUNT = 8
REPORTED_FINDING_KINDS = ("suspect_batch", "drift", "confounded")


class FashionProject:
    """A project whose manifest grows. Every image is used at most once."""

    def __init__(self, idx_directory: Path, directory: Path, seed: int = 0) -> None:
        pixels, labels = (
            np.frombuffer(gzip.decompress((idx_directory / name).read_bytes()), np.uint8, offset=header_size)
            for name, header_size in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
        )
        self.directory = directory
        self.manifest = pd.DataFrame()
        self._pixels = pixels.reshape(-1, 28, 28)
        self._labels = np.array(CLASSES)[labels]
        self._unused_rows = np.random.default_rng(seed).permutation(len(labels))
        (directory / "images").mkdir(parents=True)

    def add_images(
        self, image_count: int, classes: list[str] = CLASSES, shift: int = 0, is_stamped: bool = False, **columns: Any
    ) -> pd.Index:
        """Adds images of `classes`, and returns their manifest rows. `columns` may override `label`."""
        rows = self._unused_rows[np.isin(self._labels[self._unused_rows], classes)][:image_count]
        self._unused_rows = self._unused_rows[~np.isin(self._unused_rows, rows)]
        for row in rows:
            pixels = np.pad(self._pixels[row], ((0, 0), (shift, 0)))[:, :28]
            if is_stamped:
                pixels[:2, :4] = 255
            Image.fromarray(pixels).save(self.directory / f"images/{row}.png")
        fields = {"path": [f"images/{row}.png" for row in rows], "label": self._labels[rows], "camera": "A"}
        self.manifest = pd.concat([self.manifest, pd.DataFrame(fields | columns, rows)])
        return pd.Index(rows)

    def run_pipeline(self, name: str) -> dict[str, Any]:
        self.manifest.to_csv(self.directory / "data.csv", index=False)
        result = measure_visiongate("run", "--data=data.csv", "--recipe=dense", cwd=self.directory).json_output
        findings = [finding["message"] for finding in result["findings"] if finding["kind"] in REPORTED_FINDING_KINDS]
        return {"name": name, "status": result["status"], "reasons": result["reasons"][:3], "findings": findings}

    def measure_recall(self, class_name: str) -> float:
        """Returns the serving model's recall on 500 images that no run has seen."""
        image_directory = self.directory / "unseen"
        shutil.rmtree(image_directory, ignore_errors=True)
        image_directory.mkdir()
        for row in self._unused_rows[self._labels[self._unused_rows] == class_name][-500:]:
            Image.fromarray(self._pixels[row]).save(image_directory / f"{row}.png")
        predictions = measure_visiongate("predict", image_directory, cwd=self.directory).json_output
        return float(np.mean([prediction["label"] == class_name for prediction in predictions]))


def _start_project(config: BenchmarkConfig, name: str) -> FashionProject:
    project = FashionProject(config.fashion_directory, config.scratch_directory / name)
    project.add_images(INITIAL_IMAGE_COUNT)
    project.run_pipeline("first night")
    return project


def run_hold_scenarios(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields each night's verdict for a moved camera, a stamping camera, a genus column and a mislabeled batch."""
    project = _start_project(config, "moved")
    for night in (1, 2):
        project.add_images(NIGHTLY_IMAGE_COUNT, shift=3)
        yield project.run_pipeline(f"moved camera, night {night}")

    project = _start_project(config, "stamped")
    stamped_rows = project.add_images(250, ["shirt"], is_stamped=True, camera="B")
    yield project.run_pipeline("stamped shirts")
    project.manifest = project.manifest.drop(stamped_rows)
    project.add_images(NIGHTLY_IMAGE_COUNT)
    genera = dict.fromkeys(CLASSES, "garment") | dict.fromkeys(["sandal", "sneaker", "ankle boot"], "shoe")
    project.manifest["genus"] = project.manifest["label"].map(genera | {"bag": "accessory"})
    yield project.run_pipeline("a genus column")

    project = _start_project(config, "mislabeled")
    mislabeled_rows = project.add_images(100, ["coat"], label="pullover")
    yield project.run_pipeline("coats labeled as pullovers")
    for night in range(1, CLEAN_NIGHT_COUNT + 1):
        project.add_images(NIGHTLY_IMAGE_COUNT // 2)
        yield project.run_pipeline(f"clean night {night}")
    project.manifest.loc[mislabeled_rows, "label"] = "coat"
    yield project.run_pipeline("labels corrected")


def run_class_decay_scenario(config: BenchmarkConfig) -> BenchmarkResults:
    """Yields the serving model's recall of shirts, which stop arriving while the other classes grow."""
    project = _start_project(config, "decay")
    yield {"name": "first night", "recall": project.measure_recall("shirt")}
    for night in range(1, DECAY_NIGHT_COUNT + 1):
        project.add_images(2 * NIGHTLY_IMAGE_COUNT, [name for name in CLASSES if name != "shirt"])
        yield project.run_pipeline(f"night {night}") | {"recall": project.measure_recall("shirt")}
