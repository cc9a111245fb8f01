"""The Python API for a model's releases. Methods import what they need, so that importing this module is fast."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from components.findings import format_truncated_list
from components.storage.buckets import StoragePath, normalize_location, validate_output_file
from components.storage.checksums import compute_digest
from components.storage.workspace import Workspace
from pipeline.config.overrides import load_overrides
from pipeline.config.schema import Config
from trainer_module.errors import ConfigError, DataError
from trainer_module.utils import console
from trainer_module.utils.files import open_atomic, remove_on_exit

if TYPE_CHECKING:
    from components.data.sources.records import ImageRecord
    from components.inference.evaluate import EvaluationResult
    from components.inference.monitor import MonitoringResult
    from components.inference.predict import Prediction
    from components.promotion.attempts import Attempt
    from components.registry.record import ReleaseRecord
    from components.registry.registry import Registry
    from components.registry.release import Release


Location = Path | str  # A local path or a bucket URL.
Locations = Location | Iterable[Location]

_MAX_LISTED_FAILURES = 100
_CSV_HEADER_BYTES = 4096
_PARQUET_FOOTER_BYTES = 1 << 20


class Unreadable(DataError):
    """Some images could not be read.

    Attributes:
        failures: The cause of each failure, by the image's path.
        predictions: The predictions for the other images, unless they were written to a file.
    """

    def __init__(self, failures: dict[str, str], predictions: Sequence["Prediction"] = ()) -> None:
        lines = [f"Cannot read {path}: {cause}" for path, cause in failures.items()][:_MAX_LISTED_FAILURES]
        if len(failures) > _MAX_LISTED_FAILURES:
            lines.append(f"There are {len(failures) - _MAX_LISTED_FAILURES:,} more.")
        super().__init__("\n".join(lines))
        self.failures = failures
        self.predictions = list(predictions)


class Promotion(NamedTuple):
    """The result of a manual promotion."""

    attempt: "Attempt"
    registry: "Registry"
    record: "ReleaseRecord"


@dataclass(frozen=True)
class Models:
    """One model's releases. A method's `version` defaults to the champion's.

    Attributes:
        workspace: The workspace of the model's runs.
        serving_dir: The directory or bucket URL of the releases. By default, the one that the runs used.
        name: The model's name. It is needed only if there are several models.
        verbose: Whether to print progress.
    """

    workspace: Location = "workspace"
    serving_dir: StoragePath | str | None = None
    name: str | None = None
    verbose: bool = False

    def find_registry(self, require_unambiguous: bool = False) -> "Registry":
        """Returns the model's registry. Raises ConfigError if there is none.

        If the model has several, it returns the most recently used, or raises if `require_unambiguous` is set.
        """
        from components.registry.discovery import find_registry

        return find_registry(Workspace(Path(self.workspace)), self._serving_path, self.name, require_unambiguous)

    def records(self) -> dict[int, "ReleaseRecord"]:
        """Returns each release's record, by version. The highest version is the champion."""
        return self.find_registry().read_records()

    def promote(self, reason: str, run_id: str | None = None) -> "ReleaseRecord":
        """Releases the candidate of `run_id`, overriding the gate. The default is the latest unreleased candidate."""
        return self.promote_candidate(reason, run_id).record

    def promote_candidate(self, reason: str, run_id: str | None = None) -> Promotion:
        """Like `promote`, but also returns the candidate's attempt and the registry that it was published to."""
        from components.promotion.attempt_store import AttemptStore
        from components.promotion.manual import promote_candidate
        from components.registry.discovery import resolve_candidate_run_id

        workspace = Workspace(Path(self.workspace).absolute())
        attempt = AttemptStore(workspace).get_unreleased_attempt(self.name, resolve_candidate_run_id(workspace, run_id))
        with console.show_progress(self.verbose):
            registry, record = promote_candidate(workspace, attempt, self._serving_path, reason)
        return Promotion(attempt, registry, record)

    def rollback(self, reason: str, version: int | None = None) -> "ReleaseRecord":
        """Republishes the model of `version` as a new version. The default is the model before the champion."""
        from components.promotion.manual import roll_back_release

        registry = self.find_registry(require_unambiguous=True)
        with console.show_progress(self.verbose):
            return roll_back_release(Workspace(Path(self.workspace)), registry, reason, version)

    def predict(
        self,
        images: Locations,
        version: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        heatmaps: bool | Location = False,
    ) -> list["Prediction"]:
        """Classifies image files, directories or any other data source. `overrides` may set `data.columns`.

        With `heatmaps`, each prediction has a `heatmap`. If it is a directory, an overlay is also written there.
        Raises Unreadable if some images cannot be read, and DataError if there are none.
        """
        from components.inference.overlays import OverlayWriter
        from components.inference.predict import predict_images

        release = self._get_release(version)
        paths = _list_paths(images)
        failures: dict[str, str] = {}
        with self._create_scratch_directory() as scratch_directory:
            predictions = predict_images(
                release.load_model(),
                release.get_intensity_ranges(),
                _list_images(paths, scratch_directory, overrides),
                failures,
                heatmaps if isinstance(heatmaps, bool) else OverlayWriter(Path(heatmaps), paths),
            )
        if failures:
            raise Unreadable(failures, predictions)
        _require_images(len(predictions), paths)
        return predictions

    def predict_to_file(
        self,
        images: Locations,
        output: Location,
        version: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> int:
        """Writes the predictions for `images` to a .csv or .parquet file, and returns the row count.

        `overrides` may also set `beam_args`. Raises as `predict` does, after writing the readable images' rows.
        """
        paths = _list_paths(images)
        output_file = _validate_predictions_file(output, paths)
        release = self._get_release(version)
        failures: dict[str, str] = {}
        output_file.parent.mkdir(parents=True, exist_ok=True)
        with self._create_scratch_directory(output_file.absolute().parent) as scratch_directory:
            from components.inference.batch_predict import write_predictions
            from components.patches import build_worker_beam_args

            beam_args = build_worker_beam_args(_build_config(overrides).beam_args)
            image_records = _list_images(paths, scratch_directory, overrides)
            row_count = write_predictions(release, image_records, output_file, scratch_directory, beam_args, failures)
        if failures:
            raise Unreadable(failures)
        _require_images(row_count, paths)
        return row_count

    def evaluate(
        self,
        data: Location,
        version: int | None = None,
        split: str | None = None,
        report: Location | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> "EvaluationResult":
        """Scores a release on labeled `data`, or on one `split` of it, excluding the images that it was trained on.

        `report` is the HTML file to write, by default in the user's cache. `overrides` takes `data` keys.
        """
        validate_report_file(report)
        data_config = _build_config({"data": data, **(overrides or {})}).data
        release = self._get_release(version)
        if data_config.is_local and not os.path.exists(data_config.path):
            raise ConfigError(f"There is no data at {data_config.path}.")
        with self._create_scratch_directory() as scratch_directory:
            from components.inference.evaluate import evaluate_release

            page_file = scratch_directory / "page.html"
            result = evaluate_release(release, data_config, split, scratch_directory, page_file)
            release_directory = release.directory.absolute()
            result.report = save_report(page_file, report, "evaluate", data_config.path, release_directory, split)
        return result

    def monitor(
        self,
        data: Locations,
        version: int | None = None,
        report: Location | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> "MonitoringResult":
        """Tests unlabeled `data` for drift from a release's training data. `report` is as for `evaluate`."""
        from components.inference.monitor import monitor_release

        validate_report_file(report)
        release = self._get_release(version)
        paths = _list_paths(data)
        source = format_truncated_list(paths, 3)
        with self._create_scratch_directory() as scratch_directory:
            page_file = scratch_directory / "page.html"
            result = monitor_release(release, _list_images(paths, scratch_directory, overrides), source, page_file)
            release_directory = release.directory.absolute()
            result.report = save_report(page_file, report, "monitor", os.path.abspath(source), release_directory)
        return result

    def export(self, file_format: str, output: Location, version: int | None = None) -> float:
        """Writes a release to `output` as "onnx" or "litert", and its description to `output` + ".json".

        Returns the largest difference between the file's probabilities and the SavedModel's.
        """
        from components.inference.export import export_release

        if file_format not in ("onnx", "litert"):
            raise ConfigError(f"The format must be onnx or litert, and not {file_format}.")
        output_file = validate_output_file(output)
        validate_output_file(f"{output_file}.json")
        release = self._get_release(version)
        with console.show_progress(self.verbose):
            return export_release(release, file_format, output_file)

    @property
    def _serving_path(self) -> StoragePath | None:
        return normalize_location(self.serving_dir) if self.serving_dir else None

    def _get_release(self, version: int | None) -> "Release":
        registry = self.find_registry()
        if version is None:
            return registry.get_champion()
        versions = registry.list_versions()
        if version not in versions:
            raise ConfigError(
                f"There is no model of version {version}. The versions are {', '.join(map(str, versions))}."
            )
        return registry.list_releases()[version]

    @contextmanager
    def _create_scratch_directory(self, parent_directory: Path | None = None) -> Iterator[Path]:
        """Yields a temporary directory, and applies `verbose` for the block."""
        scratch_directory = Path(tempfile.mkdtemp(prefix=".visiongate-", dir=parent_directory))
        with remove_on_exit(scratch_directory), console.show_progress(self.verbose):
            yield scratch_directory


def predict(
    images: Locations, version: int | None = None, heatmaps: bool | Location = False, **model_options: Any
) -> list["Prediction"]:
    """Calls `Models(**model_options).predict`."""
    return Models(**model_options).predict(images, version, heatmaps=heatmaps)


def evaluate(data: Location, version: int | None = None, **model_options: Any) -> "EvaluationResult":
    """Calls `Models(**model_options).evaluate`."""
    return Models(**model_options).evaluate(data, version)


def validate_report_file(report: Location | None) -> Path | None:
    """Returns `report` as a Path. Raises ConfigError if it is no valid output file, or an existing non-HTML file."""
    if not report:
        return None
    report_file = validate_output_file(report)
    if os.path.exists(report_file) and report_file.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"The report would overwrite {report}. Give it a name that ends in .html.")
    return report_file


def save_report(page_file: Path, requested_path: Location | None, command: str, *key_parts: object) -> str | None:
    """Copies `page_file` to `requested_path`, and returns the copy's absolute path.

    The default is a file in the user's cache, which is never inside the data, named by `command` and a digest of
    `key_parts`. If that cannot be written, it prints a warning and returns None.
    """
    import platformdirs

    default_file = platformdirs.user_cache_path("visiongate") / f"{command}-{compute_digest(key_parts)[:12]}.html"
    report_file = validate_report_file(requested_path) or default_file
    try:
        with open_atomic(report_file, unique_temp_name=True) as stream:
            stream.write(page_file.read_bytes())
    except OSError as error:
        if requested_path:
            raise
        console.print_message(f"Cannot write the report to {report_file.parent}: {error.strerror}. Give --report FILE.")
        return None
    return str(report_file.absolute())


def _validate_predictions_file(output: Location, input_paths: list[str]) -> Path:
    """Returns `output` as a Path. Raises ConfigError if its suffix is unsupported, or it would overwrite an input."""
    output_file = validate_output_file(output)
    if output_file.suffix.lower() not in (".csv", ".parquet"):
        raise ConfigError(f"The output must be a .csv or .parquet file, and not {output_file.name}.")
    if (
        output_file.exists()
        and any(output_file.resolve().is_relative_to(Path(path).resolve()) for path in input_paths)
        and not _is_predictions_file(output_file)
    ):
        raise ConfigError(f"{output_file} is part of the input. Choose another name for the output.")
    return output_file


def _is_predictions_file(file: Path) -> bool:
    """Returns whether the CSV header or the Parquet footer of `file` names a probability column."""
    with file.open("rb") as stream:
        header = stream.read(_CSV_HEADER_BYTES)
        stream.seek(max(file.stat().st_size - _PARQUET_FOOTER_BYTES, 0))
        return b"probability_" in header + stream.read()


def _build_config(overrides: Mapping[str, Any] | None) -> Config:
    return load_overrides(None, (overrides or {}).items()).build_config()


def _list_paths(locations: Locations) -> list[str]:
    return [str(locations)] if isinstance(locations, str | Path) else list(map(str, locations))


def _list_images(
    paths: list[str], scratch_directory: Path, overrides: Mapping[str, Any] | None
) -> Iterator["ImageRecord"]:
    from components.inference.inputs import list_input_images

    columns = _build_config(overrides).data.columns if overrides else None
    return list_input_images(paths, scratch_directory / "unpacked", columns)


def _require_images(image_count: int, paths: list[str]) -> None:
    if not image_count:
        raise DataError(f"There are no images in {', '.join(paths)}.")
