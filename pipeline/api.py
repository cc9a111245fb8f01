"""The Python interface for loading a config, running the pipeline and checking data. TFX is imported on first use."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from components.findings import DataSummary
from components.report.run_result import RunResult
from components.storage.buckets import validate_output_file
from components.storage.workspace import Workspace
from pipeline import process
from pipeline.config.overrides import load_overrides
from pipeline.config.resolution import resolve_config
from pipeline.config.schema import Config
from pipeline.runners.lifecycle import manage_run
from trainer_module.utils import console

if TYPE_CHECKING:
    from pipeline.graph import Extension


def load_config(file: Path | str | None = None, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Config:
    """Returns the config in the YAML `file`, overridden by `keys` and then by `overrides`.

    `keys` are top-level keys, such as recipe, data and workspace. `overrides` takes dotted keys, such as train.epochs.
    Raises ConfigError, which names the key, for an invalid value.
    """
    key_values = [*keys.items(), *(overrides or {}).items()]
    with console.show_progress(False):
        return resolve_config(load_overrides(Path(file) if file else None, key_values))


def run(config: Config, extend: "Extension | None" = None, verbose: bool = False) -> RunResult:
    """Runs the whole pipeline locally on Beam, with any nodes that `extend` adds. Returns what `run --json` prints.

    Refused data gives the status `data_refused`, not an exception. Progress is printed only if `verbose`.
    """
    with manage_run(config, partial(process.redirect_output, show_progress=verbose)) as run_state:
        from pipeline.runners.local import run_pipeline

        run_state.result = run_pipeline(config, extend)
        return run_state.result


def check(config: Config, report: Path | str | None = None, verbose: bool = False) -> DataSummary:
    """Runs only the data nodes. Returns the classes, the counts and the findings, any of which may refuse the data.

    If `report` is given, an HTML page of sample images is written to that path.
    """
    report_file = validate_output_file(report) if report else None
    workspace = Workspace(config.workspace)
    with workspace.lock_for_run(config.name), process.redirect_output(workspace.log, verbose):
        from pipeline.runners.local import check_data

        return check_data(config, report_file)
