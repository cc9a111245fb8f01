"""The commands schedules, find-lr and sweep."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline import process
from pipeline.cli.options import (
    OUTPUT_FILE,
    config_options,
    json_option,
    load_cli_overrides,
    open_workspace,
    promotion_option,
)
from pipeline.cli.output import echo_json, echo_run_result, echo_table, exit_with_status
from pipeline.config.builder import PHOTO_RECIPE, SEARCH_RECIPE
from pipeline.config.overrides import ConfigOverrides, parse_override
from pipeline.config.resolution import resolve_config, validate_overrides
from pipeline.runners.lifecycle import manage_run, notify_on_config_error
from trainer_module.errors import ConfigError
from trainer_module.schedules import SCHEDULES

if TYPE_CHECKING:
    from pipeline.runners.tuning import VariantResult


_MAX_TABLE_ROWS = 20
_MAX_PLOT_POINTS = 2000
_DEFAULT_SWEEP = "train.schedule.kind=constant,standard,step,linear,polynomial"
_SWEEPABLE_SECTIONS = ("train", "model", "preprocess", "seed")


@click.command("schedules")
@config_options
@click.option("--kind", "kinds", multiple=True, type=click.Choice(list(SCHEDULES)), help="By default, all.")
@click.option("--steps-per-epoch", type=click.IntRange(1), default=391, help="Training images divided by batch size.")
@click.option("--output", "plot_file", type=OUTPUT_FILE, default="schedules.png", metavar="FILE")
@json_option
def plot_schedules(
    kinds: tuple[str, ...], steps_per_epoch: int, plot_file: Path, as_json: bool, **options: Any
) -> None:
    """Print and plot each schedule's learning rate, for a config's epochs and initial rate."""
    overrides = load_cli_overrides(**options)
    no_default_recipe = {"recipe": None}
    epoch_count = overrides.build_config(no_default_recipe).train.epochs
    rates_by_kind = {}
    with process.capture_command_errors(None):
        import numpy as np

        from components.report.plots import plot_lines
        from trainer_module.training.keras_schedule import KerasSchedule

        curves = {}
        plotted_steps = np.unique(np.linspace(0, epoch_count * steps_per_epoch - 1, _MAX_PLOT_POINTS).astype(int))
        for kind in kinds or SCHEDULES:
            kind_overrides = overrides.add_dotted_keys([("train.schedule.kind", kind)], Path())
            schedule = KerasSchedule(kind_overrides.build_config(no_default_recipe).train, steps_per_epoch)
            rates_by_kind[kind] = schedule(np.arange(epoch_count) * steps_per_epoch).numpy().tolist()
            curves[kind] = (plotted_steps / steps_per_epoch).tolist(), schedule(plotted_steps).numpy().tolist()
        plot_lines(curves, "epoch", "learning rate").savefig(plot_file)
    if as_json:
        echo_json({"rates": rates_by_kind, "plot": str(plot_file)})
        return

    epoch_indices = sorted({*range(0, epoch_count, math.ceil(epoch_count / _MAX_TABLE_ROWS)), epoch_count - 1})
    rows = [(index + 1, *(f"{rates[index]:.3g}" for rates in rates_by_kind.values())) for index in epoch_indices]
    echo_table(("epoch", *rates_by_kind), rows)
    click.echo(f"Rates at the start of each epoch. Plateau decays only when validation stalls. Plot: {plot_file}")


@click.command("find-lr")
@config_options
@click.option("--steps", "step_count", type=click.IntRange(20), default=100)
@json_option
def find_lr(step_count: int, as_json: bool, **options: Any) -> None:
    """Suggest a learning rate, from a range test: a short training in which the rate rises."""
    overrides = load_cli_overrides(**options)
    with open_workspace(overrides) as workspace, workspace.lock_for_run(overrides.model_name):
        from pipeline.runners.tuning import find_learning_rate

        config = resolve_config(overrides)
        if config.recipe == SEARCH_RECIPE:  # A run that sets the suggested learning rate has no search.
            config = resolve_config(overrides.add_dotted_keys([("recipe", PHOTO_RECIPE)], Path()))
        learning_rate, plot_file = find_learning_rate(config, step_count)
    config_key = "train.pre_phases.0.learning_rate" if config.train.pre_phases else "train.learning_rate"
    if as_json:
        echo_json({"learning_rate": learning_rate, "key": config_key, "plot": str(plot_file)})
    else:
        click.echo(f"Suggested learning rate: {learning_rate:.2g}")
        click.echo(f"Use it with --set {config_key}={learning_rate:.2g}")
        click.echo(f"Plot: {plot_file}")


@click.command("sweep")
@config_options
@click.option(
    "--vary", "axis_specs", multiple=True, metavar="KEY=A,B,...", help="Repeat for a grid. By default, five schedules."
)
@promotion_option
@json_option
def sweep_configs(axis_specs: tuple[str, ...], require_promotion: bool, as_json: bool, **options: Any) -> None:
    """Train variants of one config, and send the best on validation to the gate."""
    base_overrides = load_cli_overrides(**options)
    variants = _expand_grid(base_overrides, axis_specs or [_DEFAULT_SWEEP])
    for variant_overrides in variants.values():
        validate_overrides(variant_overrides)
    with notify_on_config_error(base_overrides):
        base_config = validate_overrides(base_overrides)
    with manage_run(base_config, process.capture_command_errors) as run_state:
        from pipeline.runners.tuning import run_sweep

        sweep_result = run_sweep({name: resolve_config(overrides) for name, overrides in variants.items()})
        run_state.result = sweep_result.run_result

    if as_json:
        echo_json(sweep_result.run_result.model_dump() | sweep_result.model_dump(exclude={"run_result"}))
    else:
        header = ["variant", "validation accuracy", "validation loss"]
        if any(variant.cluster_loss is not None for variant in sweep_result.variants):
            header += ["cluster-fold accuracy", "cluster-fold Brier score"]
        echo_table(header, map(_format_variant_row, sweep_result.variants))
        click.echo(f"Winner: {sweep_result.winner}\nPlot: {sweep_result.plot}")
        echo_run_result(sweep_result.run_result)
    exit_with_status(sweep_result.run_result, require_promotion)


def _expand_grid(base_overrides: ConfigOverrides, axis_specs: Sequence[str]) -> dict[str, ConfigOverrides]:
    """Returns the overrides for each combination of the KEY=A,B,... `axis_specs`, by the variant's name."""
    axes = [_parse_axis(axis_spec) for axis_spec in axis_specs]
    variants = {}
    for key_values in itertools.product(*axes):
        name = ", ".join(f"{key}={value}" if len(axes) > 1 else str(value) for key, value in key_values)
        variants[name] = base_overrides.add_dotted_keys(key_values, Path())
    return variants


def _parse_axis(axis_spec: str) -> list[tuple[str, Any]]:
    key, _, values_text = axis_spec.partition("=")
    if key.split(".")[0] not in _SWEEPABLE_SECTIONS or not values_text:
        raise ConfigError(
            f"--vary takes a key under train, model, preprocess or seed, and its values: not {axis_spec}."
        )
    _, values = parse_override(f"{key}=[{values_text}]")
    return [(key, value) for value in values]


def _format_variant_row(variant: "VariantResult") -> list[str]:
    if variant.error:
        return [variant.name, "diverged", ""]
    row = [variant.name, f"{variant.validation_accuracy:.2%}", f"{variant.validation_loss:.4f}"]
    if variant.cluster_loss is not None:
        row += [f"{variant.cluster_accuracy:.2%}", f"{variant.cluster_loss:.4f}"]
    return row
