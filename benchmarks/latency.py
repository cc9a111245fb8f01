"""Times every model kind through `Classifier`, at each batch size, with oneDNN off and on.

python -m benchmarks.latency EXPORT_DIRECTORY [KIND...]
"""

import argparse
import functools
import io
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.measure import BenchmarkConfig, BenchmarkResults
from trainer_module.export.inference import Classifier

BATCH_SIZES = (1, 2, 16)
# The recipe that gives each kind its input size and architecture.
RECIPE_BY_KIND = {
    "dense": "dense",
    "fastnet": "fast",
    "resnet": "resnet20",
    "preact-resnet": "decay-study",
    "mobilenetv3": "photos",
    "resnet18": "photos",
    "resnet34": "photos",
    "resnet50": "photos",
    "dinov2-small": "photos",
    "vgg16": "vgg16-finetune",
}
_CLASS_NAMES = [f"class_{index}" for index in range(10)]
_ROUND_COUNT = 3
_ROUND_SECONDS = 0.4


class Latency(NamedTuple):
    """The minimum wall time and the minimum CPU time of a call, in milliseconds per image."""

    wall_ms: float
    cpu_ms: float


def export_model(kind: str, model_directory: Path) -> None:
    """Exports an untrained model of `kind`, which has the same graph as a trained one."""
    import apache_beam as beam
    import tensorflow_transform.beam as tft_beam
    from tensorflow_transform.tf_metadata.dataset_metadata import DatasetMetadata

    from pipeline.config.overrides import load_overrides
    from trainer_module.export.saved_model import ExportSpec, export_saved_model
    from trainer_module.input.preprocessing import Preprocessor, build_feature_spec, preprocessing_fn
    from trainer_module.models.base import ModelInputSpec
    from trainer_module.models.layers import build_embedding_function
    from trainer_module.postprocessing.calibration import Calibration
    from trainer_module.postprocessing.ood import OodDetector

    config = load_overrides(None, [("recipe", RECIPE_BY_KIND[kind]), ("model.kind", kind)]).build_config()
    normalization = config.model.normalization
    custom_config = {
        "preprocess": config.preprocess.model_dump(),
        "normalisation": normalization and normalization.model_dump(),
    }
    feature_spec = build_feature_spec(config.preprocess)
    row = dict.fromkeys(["red", "green", "blue", "brightness", "contrast"], 100.0)
    sample = np.random.default_rng(0).normal(size=(2, *config.preprocess.input_shape)).astype(np.float32)
    model = config.model.build_model(ModelInputSpec(config.preprocess.input_shape, len(_CLASS_NAMES), lambda: sample))
    features = np.asarray(build_embedding_function(model)(sample)[0])
    with tempfile.TemporaryDirectory(dir=model_directory.parent) as temporary_directory:
        transform_directory = f"{temporary_directory}/transform"
        with beam.Pipeline("FnApiRunner") as pipeline, tft_beam.Context(temporary_directory):
            metadata = DatasetMetadata.from_feature_spec(feature_spec)
            row |= {"image": b"", "seed": 0, "pixels": np.zeros(feature_spec["pixels"].shape, np.float32)}
            analyze = tft_beam.AnalyzeDataset(functools.partial(preprocessing_fn, custom_config=custom_config))
            transform_fn = (pipeline | beam.Create([row]), metadata) | analyze
            _ = transform_fn | tft_beam.WriteTransformFn(transform_directory)
            _ = metadata | tft_beam.WriteMetadata(f"{transform_directory}/metadata", pipeline)
        export_spec = ExportSpec(
            Preprocessor.load(transform_directory),
            config.preprocess,
            _CLASS_NAMES,
            Calibration(1.0, np.zeros(len(_CLASS_NAMES)), 0),
            OodDetector(features.mean(0), np.resize(features, (128, features.shape[1])), 0.5),
            kind if config.model.starting_weights else None,
        )
        export_saved_model(model, export_spec, Path(temporary_directory, "model"))
        Path(temporary_directory, "model").rename(model_directory)


@functools.lru_cache(maxsize=1)
def _load_classifier(model_directory: Path) -> Classifier:
    return Classifier(model_directory)


def _encode_random_image(side: int) -> bytes:
    buffer = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((side, side)).save(buffer, "JPEG")
    return buffer.getvalue()


def measure_latency(model_directory: Path, batch_size: int) -> Latency:
    """Calls the model on `batch_size` images until `_ROUND_SECONDS` have passed."""
    classifier = _load_classifier(model_directory)
    images = [_encode_random_image(max(classifier.image_shape))] * batch_size
    wall_seconds: list[float] = []
    cpu_seconds: list[float] = []
    while sum(wall_seconds) < _ROUND_SECONDS:
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        classifier.compute_probabilities(images)
        wall_seconds.append(time.perf_counter() - wall_start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return Latency(1000 * min(wall_seconds) / batch_size, 1000 * min(cpu_seconds) / batch_size)


def _create_worker(onednn_flag: str) -> ProcessPoolExecutor:
    """Returns a single-process pool. TensorFlow reads TF_ENABLE_ONEDNN_OPTS once in each process."""
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), os.putenv, ("TF_ENABLE_ONEDNN_OPTS", onednn_flag)
    )


def measure_kinds(export_directory: Path, kinds: list[str]) -> Iterator[dict[str, Any]]:
    """Yields a result row for each kind, batch size and oneDNN setting. Exports in `export_directory` are reused."""
    export_directory.mkdir(parents=True, exist_ok=True)
    with _create_worker("1") as exporter:
        for kind in kinds:
            if not (export_directory / kind).exists():
                exporter.submit(export_model, kind, export_directory / kind).result()
    with _create_worker("0") as disabled_worker, _create_worker("1") as enabled_worker:
        workers = {"0": disabled_worker, "1": enabled_worker}
        for kind in kinds:
            for batch_size in BATCH_SIZES:
                latencies: dict[str, list[Latency]] = {onednn: [] for onednn in workers}
                # The settings alternate, so that a change in the machine's load affects both.
                for _ in range(_ROUND_COUNT):
                    for onednn, worker in workers.items():
                        latencies[onednn].append(
                            worker.submit(measure_latency, export_directory / kind, batch_size).result()
                        )
                minima = {onednn: Latency(*np.min(rounds, 0).tolist()) for onednn, rounds in latencies.items()}
                best_wall_ms = min(latency.wall_ms for latency in minima.values())
                for onednn, latency in minima.items():
                    yield {
                        "name": kind,
                        "batch_size": batch_size,
                        "onednn": onednn,
                        "wall_ms_per_image": round(latency.wall_ms, 2),
                        "cpu_ms_per_image": round(latency.cpu_ms, 2),
                        "ratio_to_best": round(latency.wall_ms / best_wall_ms, 2),
                    }


def measure_all_kinds(config: BenchmarkConfig) -> BenchmarkResults:
    """The `latency` suite of `python -m benchmarks`."""
    return measure_kinds(config.scratch_directory, list(RECIPE_BY_KIND))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.latency", description=__doc__)
    parser.add_argument("export_directory", type=Path, help="exports are written here, and reused if present")
    parser.add_argument("kinds", nargs="*", default=list(RECIPE_BY_KIND), help="by default, every kind")
    arguments = parser.parse_args()
    unknown_kinds = set(arguments.kinds) - set(RECIPE_BY_KIND)
    if unknown_kinds:
        parser.error(f"unknown kinds {sorted(unknown_kinds)}; choose from {', '.join(RECIPE_BY_KIND)}")
    row_format = "{:<14}{:>6}{:>8}{:>15}{:>14}{:>15}"
    print(row_format.format("kind", "batch", "oneDNN", "wall ms/image", "CPU ms/image", "ratio to best"))
    for result in measure_kinds(arguments.export_directory.absolute(), arguments.kinds):
        print(row_format.format(*result.values()), flush=True)


if __name__ == "__main__":
    main()
