"""The `models` commands: list, show, promote, rollback, reset and deploy."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import yaml

from components.storage.buckets import StoragePath
from components.storage.workspace import Workspace
from pipeline.cli.options import json_option, model_options
from pipeline.cli.output import echo_json, echo_table
from pipeline.releases import Models
from trainer_module.errors import ConfigError, CorruptDataError

if TYPE_CHECKING:
    from components.registry.record import ReleaseRecord
    from components.registry.release import Release


_LISTED_RECORD_FIELDS = ("name", "kind", "when", "who", "why", "run_id", "restored_from")
_TIMESTAMP_LENGTH = len("2000-01-01T00:00")


@click.group("models")
def models_group() -> None:
    """List, promote, roll back and deploy a model's releases."""


@models_group.command("list")
@model_options
@json_option
def list_releases(as_json: bool, **options: Any) -> None:
    """List every release, oldest first."""
    from components.registry.discovery import NoReleaseError

    empty_message = ""
    try:
        releases = Models(**options).find_registry().list_releases()
    except NoReleaseError as error:
        releases = {}
        empty_message = str(error)
    champion_version = _get_champion_version(releases)
    rows = [_build_row(release, release.version == champion_version) for release in releases.values()]
    if as_json:
        echo_json(rows)
    elif rows:
        echo_table(("version", "state", "accuracy", "time (UTC)", "kind", "reason"), map(_format_row, rows))
    else:
        click.echo(empty_message)


def _get_champion_version(releases: dict[int, "Release"]) -> int:
    return max((version for version, release in releases.items() if not release.is_retired), default=0)


def _build_row(release: "Release", is_champion: bool) -> dict[str, Any]:
    """Returns one object of `models list --json`. It verifies the files of a release that is not retired."""
    row: dict[str, Any] = dict.fromkeys((*_LISTED_RECORD_FIELDS, "test_accuracy")) | {"version": release.version}
    try:
        row |= release.record.model_dump(mode="json", include=set(_LISTED_RECORD_FIELDS))
        row["test_accuracy"] = release.record.evaluation.metrics.accuracy
        if release.is_retired:
            return row | {"state": "record only"}
        release.verify_files()
    except CorruptDataError as error:
        return row | {"state": "damaged", "damage": str(error)}
    return row | {"state": "serving" if is_champion else "kept"}


def _format_row(row: dict[str, Any]) -> tuple[object, ...]:
    accuracy = "" if row["test_accuracy"] is None else f"{row['test_accuracy']:.2%}"
    timestamp = (row["when"] or "")[:_TIMESTAMP_LENGTH]
    return row["version"], row["state"], accuracy, timestamp, row["kind"] or "", row.get("damage", row["why"])


@models_group.command("show")
@click.argument("version", type=int, required=False)
@model_options
@json_option
def show_release(version: int | None, as_json: bool, **options: Any) -> None:
    """Show a release's record and lineage. The default is the champion."""
    releases = Models(**options).find_registry().list_releases()
    release = releases.get(_get_champion_version(releases) if version is None else version)
    if release is None:
        raise ConfigError(f"There is no version {version}. The versions are {', '.join(map(str, releases))}.")
    if as_json:
        echo_json(release.record.model_dump(mode="json"))
    else:
        summary = _summarize_record(release.record)
        click.echo(yaml.safe_dump(summary, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110))


def _summarize_record(record: "ReleaseRecord") -> dict[str, Any]:
    excluded_fields = {"training", "evaluation", "config", "checksums"}
    accuracy = record.evaluation.metrics.accuracy
    return record.model_dump(mode="json", exclude=excluded_fields, exclude_none=True) | {
        "test_accuracy": None if accuracy is None else round(accuracy, 4),
        "gate_verdict": record.evaluation.verdict.status,
        "compared_with_version": record.evaluation.champion_version,
        "challengers": record.evaluation.challengers,
        "classes": record.training.classes,
        "config": record.config,
    }


@models_group.command("promote")
@click.argument("run_id", metavar="[RUN]", required=False)
@model_options
@click.option("--reason", required=True, help="Why the gate is overridden. Stored in the release record.")
@json_option
def promote_candidate(run_id: str | None, reason: str, as_json: bool, **options: Any) -> None:
    """Release a candidate that the gate did not promote. The default is the latest."""
    attempt, registry, record = Models(**options, verbose=True).promote_candidate(reason, run_id)
    if as_json:
        echo_json(record.model_dump(mode="json"))
    else:
        click.echo(
            f"{_format_serving_status(record, registry.serving_dir)}: "
            f"the {attempt.standing or attempt.status} model of run {record.run_id}."
        )


@models_group.command("rollback")
@click.argument("version", type=int, required=False)
@model_options
@click.option("--reason", default="Rolled back by hand.", help="Stored in the release record.")
@json_option
def roll_back_release(version: int | None, reason: str, as_json: bool, **options: Any) -> None:
    """Serve an earlier model again, as a new version. The default is the model before the champion."""
    models = Models(**options, verbose=True)
    record = models.rollback(reason, version)
    if as_json:
        echo_json(record.model_dump(mode="json"))
    else:
        click.echo(
            f"{_format_serving_status(record, models.find_registry().serving_dir)}: a copy of version "
            f"{record.restored_from}. Every candidate that passes the gate is now held until one is promoted manually."
        )


def _format_serving_status(record: "ReleaseRecord", serving_dir: StoragePath) -> str:
    return f"{record.name} version {record.version} is serving from {serving_dir}"


@models_group.command("reset")
@model_options
def reset_registry(workspace: Path, serving_dir: StoragePath | None, name: str | None) -> None:
    """Accept that releases were removed from the serving directory, so that runs continue from those that remain."""
    from components.registry.registry import Registry
    from components.registry.watermark import reset_watermark

    if serving_dir is None or name is None:
        raise ConfigError("Give --name and --serving-dir. The run that was refused prints the whole command.")
    if not Workspace(workspace).runs.is_dir():
        raise ConfigError(f"{workspace} has no runs. Check --workspace.")
    version = reset_watermark(Workspace(workspace), Registry(serving_dir / name))
    click.echo(f"The next release of {name} in {serving_dir} will be version {version + 1}.")


@models_group.command("deploy")
@model_options
@click.option("--whole", "full_traffic", is_flag=True, help="End a canary rollout: send all traffic to the champion.")
def deploy_champion(workspace: Path, serving_dir: StoragePath | None, name: str | None, full_traffic: bool) -> None:
    """Deploy the champion to KServe, with the `deploy` settings of the latest run."""
    from components.promotion.manual import deploy_with_last_run_config

    registry = Models(workspace, serving_dir, name).find_registry(require_unambiguous=True)
    if not deploy_with_last_run_config(Workspace(workspace), registry, full_traffic):
        raise ConfigError(f"The latest run of {registry.name} has no deploy.service. Set it, and run again.")
