"""The local runner, which executes the graph's nodes in order as the transforms of a Beam pipeline."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

import apache_beam as beam

from components.examples import Examples
from components.findings import DataRefusedError, DataSummary
from components.report.check_report import write_check_report
from components.report.run_result import RunResult
from pipeline.config.schema import Config
from pipeline.graph import Extension
from pipeline.runners.launcher import PipelineRun

# Both are keyed by run id. They bypass Beam, which would pickle a run and rewrite an exception.
_active_runs: dict[str, PipelineRun] = {}
_node_errors: dict[str, Exception] = {}


def create_run(config: Config, extend: Extension | None = None) -> PipelineRun:
    """Returns a new run, whose id is the UTC time and a random suffix."""
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return PipelineRun(config, f"{timestamp}-{secrets.token_hex(3)}", extend)


def execute_nodes(run: PipelineRun, last_node_id: str | None = None) -> PipelineRun:
    """Executes the nodes of `run` up to and including `last_node_id`, or all of them. Returns `run`."""
    node_ids = run.node_ids
    if last_node_id:
        node_ids = node_ids[: node_ids.index(last_node_id) + 1]
    _active_runs[run.id] = run
    with beam.Pipeline(argv=[]) as pipeline:
        signal = pipeline | beam.Impulse()
        for node_id in node_ids:
            signal |= node_id >> beam.FlatMap(_launch_node, run.id, node_id)
    del _active_runs[run.id]
    if run.id in _node_errors:
        raise _node_errors.pop(run.id)
    return run


def _launch_node(signal: bytes, run_id: str, node_id: str) -> list[bytes]:
    """Passes `signal` on to the next node only if this one succeeds."""
    try:
        _active_runs[run_id].launch_node(node_id)
    except Exception as error:
        _node_errors[run_id] = error
        return []
    return [signal]


def run_pipeline(config: Config, extend: Extension | None = None) -> RunResult:
    """Executes the whole graph. Refused data gives the status `data_refused`. The caller holds the workspace lock."""
    run = create_run(config, extend)
    with suppress(DataRefusedError):
        execute_nodes(run)
    return run.load_result()


def check_data(config: Config, report_file: Path | None = None) -> DataSummary:
    """Executes the graph up to DataGate, and returns the findings whether or not they refuse the data."""
    run = create_run(config)
    run.shows_progress = False
    try:
        execute_nodes(run, "DataGate")
        run.mark_stopped_early()
        summary = DataSummary.load(run.get_output("DataGate", "blessing"))
    except DataRefusedError as error:
        summary = error.summary
    if report_file:
        examples = Examples(run.get_output("ImageAudit", "examples")) if "ImageAudit" in run.executions else None
        write_check_report(report_file, config.data.path, summary, examples)
    return summary
