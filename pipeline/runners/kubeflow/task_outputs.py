"""Fills the artifacts that KFP's UI shows for the task that ends a run."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from components.promotion.attempts import Attempt
from components.registry.registry import Registry
from components.report.rendering import build_confusion_matrix
from components.report.run_result import RunResult
from components.storage.workspace import Workspace
from pipeline.config.schema import Config


@dataclass(frozen=True)
class TaskArtifacts:
    """KFP's output artifacts, of the types Markdown, HTML, Metrics, ClassificationMetrics and Model."""

    verdict: Any
    report: Any
    metrics: Any
    confusion_matrix: Any
    model: Any

    def publish_result(self, result: RunResult, config: Config) -> None:
        paragraphs = [*result.reasons, result.next_step]
        heading = f"## {result.status.replace('_', ' ').capitalize()}"
        Path(self.verdict.path).write_text("\n\n".join([heading, *map(_escape_markdown, paragraphs)]), "utf-8")
        shutil.copyfile(result.report, self.report.path)
        self.metrics.metadata["status"] = result.status
        self.metrics.log_metric("promoted", int(result.status == "promoted"))
        self.metrics.log_metric("serving_version", result.version or 0)
        for name in ("test_accuracy", "serving_accuracy", "score"):
            if getattr(result, name) is not None:
                self.metrics.log_metric(name, getattr(result, name))
        if result.status != "data_refused":
            self._publish_confusion_matrix(Attempt.load(Workspace(config.workspace).get_run_directory(result.run_id)))
        if result.version:
            # The artifact refers to the serving release, so that no night copies a model to KFP's object store.
            self.model.uri = _get_release_uri(config, result.version)
            self.model.metadata.update(name=result.name, version=result.version, framework="tensorflow")

    def _publish_confusion_matrix(self, attempt: Attempt) -> None:
        matrix = build_confusion_matrix(attempt.record.evaluation.metrics)
        rows = [[matrix.counts.get((label, predicted), 0) for predicted in matrix.classes] for label in matrix.classes]
        self.confusion_matrix.log_confusion_matrix(matrix.classes, rows)


def _escape_markdown(text: str) -> str:
    """Class names are the user's text, and must not become links, images or HTML."""
    return re.sub(r"[\\`*_\[\]<>&#|~!:]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _get_release_uri(config: Config, version: int) -> str:
    location = Registry(config.registry).get_version_uri(version)
    mount_prefix = f"{config.kubeflow.mount_path.rstrip('/')}/"
    if location.startswith(mount_prefix):
        return f"pvc://{config.kubeflow.volume}/{location.removeprefix(mount_prefix)}"
    return location
