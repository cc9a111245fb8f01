"""Hyperparameter tuning on partial runs: the learning-rate range test, and sweeps."""

from pathlib import Path

from pydantic import BaseModel

from components.candidate.trained_model import TrainedModel
from components.candidate.training import build_training_job
from components.examples import Examples
from components.report.plots import plot_lines, plot_sweep
from components.report.run_result import RunResult
from pipeline.config.schema import Config
from pipeline.runners.launcher import PipelineRun
from pipeline.runners.local import create_run, execute_nodes, run_pipeline
from trainer_module.errors import TrainingDivergedError
from trainer_module.training.context import TrainingJob
from trainer_module.training.cross_validation import is_head_repeatable, score_heads_on_clusters
from trainer_module.training.lr_finder import run_range_test, suggest_learning_rate
from trainer_module.utils import console


class VariantResult(BaseModel):
    name: str
    validation_accuracy: float = 0
    validation_loss: float = 0
    cluster_accuracy: float | None = None  # On folds of look-alike images. Set if every variant trains only a head.
    cluster_loss: float | None = None
    error: str | None = None  # Set if the training diverged.


class SweepResult(BaseModel):
    variants: list[VariantResult]
    winner: str
    plot: str
    run_result: RunResult  # Of the winner's full run.


def find_learning_rate(config: Config, step_count: int) -> tuple[float, Path]:
    """Runs a range test of `step_count` batches. Returns the suggested learning rate, and the path of a plot."""
    run = execute_nodes(create_run(config), "Transform")
    learning_rates, losses = run_range_test(_build_job(run), step_count)
    run.mark_stopped_early()

    suggested_rate = suggest_learning_rate(learning_rates, losses)
    figure = plot_lines({"": (learning_rates.tolist(), losses.tolist())}, "learning rate", "training loss")
    figure.axes[0].set(xscale="log", title=f"Suggested: {suggested_rate:.2g}")
    figure.axes[0].axvline(suggested_rate, color="gray", linestyle="--")
    plot_file = run.directory / "find-lr.png"
    figure.savefig(plot_file)
    return suggested_rate, plot_file


def _build_job(run: PipelineRun) -> TrainingJob:
    examples = Examples(run.get_output("ImageAudit", "examples"))
    transform_directory = run.get_output("Transform", "transform_graph")
    return build_training_job(run.read_settings(), examples, transform_directory, run.directory, run.workspace.caches)


def run_sweep(configs: dict[str, Config]) -> SweepResult:
    """Trains each named config, and runs the whole pipeline for the one with the best validation accuracy.

    If every config trains only the head of a pretrained model, the lowest loss on cluster folds decides instead.
    The variants share the data nodes through the cache. Raises TrainingDivergedError if all of them diverge.
    """
    variants = []
    histories = {}
    runs = []
    jobs = []
    for name, config in configs.items():
        console.print_message(f"Variant {name}")
        run = create_run(config)
        runs.append(run)
        try:
            execute_nodes(run, "Trainer")
        except TrainingDivergedError as error:
            variants.append(VariantResult(name=name, error=str(error)))
            continue
        summary = TrainedModel(run.get_output("Trainer", "model")).read_training_summary()
        variants.append(
            VariantResult(
                name=name, validation_accuracy=summary.validation_accuracy, validation_loss=summary.validation_loss
            )
        )
        histories[name] = summary.history
        jobs.append(_build_job(run))

    trained_variants = [variant for variant in variants if not variant.error]
    if not trained_variants:
        raise TrainingDivergedError(variants[0].error or "")
    winner = max(trained_variants, key=lambda variant: (variant.validation_accuracy, -variant.validation_loss))
    if all(job.feature_cache and is_head_repeatable(job.settings) for job in jobs):
        for variant, score in zip(trained_variants, score_heads_on_clusters(jobs) or (), strict=False):
            variant.cluster_accuracy, variant.cluster_loss = score.accuracy, score.loss
        winner = min([winner, *trained_variants], key=lambda variant: variant.cluster_loss or 0)
    console.print_message(f"Gating {winner.name}")
    run_result = run_pipeline(configs[winner.name])
    for run in runs:
        run.mark_stopped_early()
    plot_file = Path(run_result.report).with_name("sweep.png")
    plot_sweep(histories).savefig(plot_file)
    return SweepResult(variants=variants, winner=winner.name, plot=str(plot_file), run_result=run_result)
