"""The `visiongate` command. Subcommands import their dependencies lazily, so that help and usage errors are fast."""

import sys

import click

from pipeline import process
from pipeline.cli import data, inference, kubeflow, models, runs, tuning
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

_COMMANDS = [
    data.check_data,
    data.write_initial_config,
    inference.evaluate_model,
    inference.export_model,
    inference.monitor_drift,
    inference.predict_labels,
    inference.serve_model,
    kubeflow.kubeflow_group,
    models.models_group,
    runs.clean_artifacts,
    runs.print_report_path,
    runs.run,
    runs.runs_group,
    tuning.find_lr,
    tuning.plot_schedules,
    tuning.sweep_configs,
]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="visiongate")
def visiongate() -> None:
    """Train image classifiers, and deploy a candidate only if it passes a statistical gate.

    A model trained on newer data must be non-inferior to the best release so far. A changed recipe on the same data
    must be superior to the champion, the model now serving.
    """


def main() -> None:
    """Runs the command in `sys.argv` and exits the process. An expected error is printed without a traceback."""
    process.configure_process()
    # Class and file names are untrusted, so all that a command prints is escaped here. JSON has nothing to escape.
    sys.stdout = console.EscapingStream(sys.stdout)  # type: ignore[assignment]
    sys.stderr = console.EscapingStream(sys.stderr)  # type: ignore[assignment]
    try:
        visiongate(color=True)  # Otherwise click strips some escape sequences from a name in piped output.
    except SystemExit as system_exit:
        process.exit_process(int(system_exit.code or 0))
    except (VisiongateError, OSError) as error:
        console.print_message(f"Error: {error}")
        process.exit_process(getattr(error, "exit_code", 1))
