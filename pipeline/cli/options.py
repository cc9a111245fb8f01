"""The click options and parameter types that several commands share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from components.storage.buckets import normalize_location, require_local_path, validate_output_file
from components.storage.workspace import Workspace
from pipeline import process
from pipeline.config.builder import RECIPES
from pipeline.config.overrides import ConfigOverrides, load_overrides, parse_override
from pipeline.config.resolution import validate_overrides
from pipeline.releases import validate_report_file


class _LocalPath(click.Path):
    """A path that must not be a bucket URL."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(require_local_path(value), param, ctx)


class _OutputFile(click.Path):
    """A file to write. `validate_path` raises ConfigError for an invalid path while the options are parsed."""

    def __init__(self, validate_path: Callable[[str], Path | None]) -> None:
        super().__init__()
        self._validate_path = validate_path

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._validate_path(value)


PATH = _LocalPath(path_type=Path)
OUTPUT_FILE = _OutputFile(validate_output_file)
REPORT_FILE = _OutputFile(validate_report_file)


def compose_options(*options: Callable) -> Callable:
    """Returns one decorator that applies `options`, which --help then lists in the given order."""

    def apply_options(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
promotion_option = click.option("--require-promotion", is_flag=True, help="Exit with 4 if nothing is promoted.")
report_option = click.option(
    "--report", type=REPORT_FILE, metavar="FILE", help="Where to write the report. By default, your cache directory."
)
set_option = click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key.")
workspace_option = click.option(
    "--workspace", type=PATH, default="workspace", envvar="VISIONGATE_WORKSPACE", metavar="DIR"
)
config_options = compose_options(
    click.argument("file", metavar="[CONFIG.yaml]", required=False, type=PATH),
    click.option("--recipe", metavar="NAME", help=f"One of {', '.join(RECIPES)}."),
    click.option("--data", metavar="PATH", help="Images, a manifest or an archive; or cifar10 or cifar100."),
    click.option("--workspace", metavar="DIR", help="Where runs and models are stored.  [default: workspace]"),
    set_option,
)
workspace_options = compose_options(
    workspace_option,
    click.option(
        "--serving-dir", type=normalize_location, metavar="DIR", help="By default, the one that the runs use."
    ),
)
model_options = compose_options(
    workspace_options, click.option("--name", envvar="VISIONGATE_NAME", help="The model, if there are several.")
)


def load_cli_overrides(
    file: Path | None, overrides: Sequence[str], base_directory: Path | None = None, **flags: str | None
) -> ConfigOverrides:
    """Combines the config `file`, the `flags` that are set, and the KEY=VALUE `overrides`, in rising precedence.

    If a base directory is given, it replaces the one that relative paths are resolved against.
    """
    flag_values = [(key, value) for key, value in flags.items() if value is not None]
    return load_overrides(file, [*flag_values, *map(parse_override, overrides)], base_directory)


@contextmanager
def open_workspace(overrides: ConfigOverrides) -> Iterator[Workspace]:
    """Validates `overrides`, creates their workspace, and redirects library output to its log during the block."""
    workspace = Workspace(validate_overrides(overrides).workspace)
    workspace.create()
    with process.capture_command_errors(workspace.log):
        yield workspace
