"""Executes nodes of the graph through TFX's launcher, for both the local runner and Kubeflow's tasks."""

import time
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from tfx.dsl.compiler import compiler, constants
from tfx.orchestration import metadata
from tfx.orchestration.local import runner_utils
from tfx.orchestration.portable import data_types, launcher, outputs_utils, runtime_parameter_utils
from tfx.proto.orchestration import execution_result_pb2, pipeline_pb2

from components.candidate.search.choice_store import ChosenRecipe
from components.candidate.trained_model import SERVING_FORMAT
from components.candidate.training import find_trained_network, plan_training
from components.examples import Examples
from components.registry.release import Release
from components.report.run_result import RunResult
from components.storage.checksums import is_output_complete
from components.storage.locks import acquire_step_lock
from components.storage.metadata_store import (
    MetadataClient,
    NodeExecution,
    build_connection_config,
    get_node_seconds,
    open_metadata_store,
)
from components.storage.ownership import delete_recorded_entries, mark_recorded_files_complete, record_new_entries
from components.storage.run_store import RunStore
from components.storage.workspace import Workspace
from pipeline import process
from pipeline.config.schema import Config
from pipeline.graph import Extension, build_pipeline, build_run_metadata
from pipeline.runners.failures import translate_node_errors
from trainer_module.config import TrainingSettings
from trainer_module.errors import VisiongateError
from trainer_module.utils import console

MAX_RESTARTS = 20
# Garbage collection runs only after a node that takes longer than this.
_MIN_SECONDS_FOR_MEMORY_RELEASE = 4
_NODE_DESCRIPTIONS = {"Champion": "  (the model now serving, if there is one)"}


class _JournalingLauncher(launcher.Launcher):
    """Journals the files that an executor writes, and deletes only those if it fails.

    TFX's launcher would delete the whole output directories.
    """

    def _run_executor(self, execution_info: data_types.ExecutionInfo) -> execution_result_pb2.ExecutorOutput:
        outputs_utils.make_output_dirs(execution_info.output_dict)
        execution_directory = Path(execution_info.execution_output_uri).parent  # NODE/.system/executor_execution/ID
        node_directory = execution_directory.parents[2]
        paths = {Path(artifact.uri) for artifacts in execution_info.output_dict.values() for artifact in artifacts}
        output_directories = [path for path in paths if path.is_relative_to(node_directory) and path.is_dir()]
        try:
            with ExitStack() as stack:
                for directory in (*output_directories, execution_directory, Path(execution_info.stateful_working_dir)):
                    stack.enter_context(record_new_entries(directory))
                executor_output = self._executor_operator.run_executor(execution_info)
            result = executor_output.execution_result
            if result.code:
                message = f"Execution {execution_info.execution_id} failed with code {result.code}: "
                raise launcher._ExecutionFailedError(message + result.result_message, executor_output)
        except Exception:
            # Other executions may share an output that a driver has named, so only default directories are deleted.
            for directory in output_directories:
                if directory.name == str(execution_info.execution_id):
                    delete_recorded_entries(directory)
            raise
        return executor_output


class PipelineRun:
    """One run of the graph. Constructing it again with the same id, as each Kubeflow task does, resumes the run.

    Attributes:
        executions: The finished nodes, by id.
        shows_progress: Whether a line is printed for each node.
    """

    def __init__(self, config: Config, run_id: str, extend: Extension | None = None) -> None:
        self.config = config
        self.id = run_id
        self.workspace = Workspace(config.workspace)
        self.shows_progress = True
        self._compiled_pipeline = compiler.Compiler().compile(build_pipeline(config, extend, run_id))
        self._nodes = _index_nodes(self._compiled_pipeline)
        self._metadata = RunStore(self.workspace).begin_run(build_run_metadata(config, run_id))
        self._nodes_bypassing_cache: set[str] = set()
        with acquire_step_lock(self.workspace.root), self._open_metadata_store() as store:
            self.executions = store.list_node_executions(self._metadata.context_names[-1])

    @property
    def directory(self) -> Path:
        return self.workspace.get_run_directory(self.id)

    @property
    def node_ids(self) -> list[str]:
        """The ids of the graph's nodes, in topological order."""
        return list(self._nodes)

    @property
    def upstream_ids_by_node(self) -> dict[str, list[str]]:
        return {node_id: list(node.upstream_nodes) for node_id, node in self._nodes.items()}

    def read_settings(self) -> TrainingSettings:
        """Returns the settings that Trainer uses. If the graph has a Tuner, it must have finished."""
        return ChosenRecipe.load(self.get_output("Tuner", "recipe")).settings if "Tuner" in self._nodes else self.config

    def needs_training(self) -> bool:
        """Returns False if Trainer would only reuse an existing network. Its upstream nodes must have finished."""
        champion_directory = self.get_output("Champion", "model") / SERVING_FORMAT
        # The plan reads only the record, so the version is irrelevant.
        champion = Release(champion_directory, 0) if champion_directory.exists() else None
        data_summary = Examples(self.get_output("ImageAudit", "examples")).summary()
        try:
            plan = plan_training(self.read_settings().pin_weights(), self.config.gate, data_summary, champion)
        except VisiongateError:  # A builder or weights may exist only in Trainer's image. If not, Trainer reports this.
            return True
        models_directory = self.workspace.artifacts / "Trainer" / "model"
        return find_trained_network(plan.provenance.network_id, champion, models_directory) is None

    def get_output(self, node_id: str, output_key: str) -> Path:
        """Returns the directory of an output of a finished node."""
        return self.executions[node_id].outputs[output_key]

    def load_result(self) -> RunResult:
        """Returns the run's result, with the duration of every node, including the one that wrote it."""
        return RunResult.load(self.directory).model_copy(update={"seconds": get_node_seconds(self.executions)})

    def mark_stopped_early(self) -> None:
        """Records that the run will not continue, so that cleanup need not retain its artifacts."""
        RunStore(self.workspace).save_run(self._metadata.model_copy(update={"stopped_early": True}))

    def launch_node(self, node_id: str) -> None:
        """Completes `node_id`, after any upstream node that has not run or whose output is missing or corrupt.

        Raises DataRefusedError if the data is refused, after writing the run's report.
        """
        for _ in range(MAX_RESTARTS):
            for required_id in [*self._list_ancestors(node_id), node_id]:
                if not self._ensure_node_complete(required_id):
                    self._restart_graph()
                    break
            else:
                return
        raise VisiongateError(
            f"Outputs in {self.workspace.artifacts} were deleted {MAX_RESTARTS} times during this run.",
            path=self.workspace.artifacts,
            remedy="Stop the process that deletes them.",
        )

    def _list_ancestors(self, node_id: str) -> list[str]:
        """Returns the transitive upstream nodes of `node_id`, in topological order."""
        ancestor_ids = set(self._nodes[node_id].upstream_nodes)
        for other_id in reversed(self._nodes):
            if other_id in ancestor_ids:
                ancestor_ids.update(self._nodes[other_id].upstream_nodes)
        return [other_id for other_id in self._nodes if other_id in ancestor_ids]

    def _restart_graph(self) -> None:
        """Starts a new TFX run context, in which the cache supplies every output that is still complete."""
        metadata_update = {"restarts": self._metadata.restarts + 1}
        self._metadata = RunStore(self.workspace).save_run(self._metadata.model_copy(update=metadata_update))
        self.executions = {}

    def _ensure_node_complete(self, node_id: str) -> bool:
        """Runs the node unless it has run. Returns False if the graph must restart because an output is invalid."""
        try:
            if node_id not in self.executions:
                with acquire_step_lock(self.workspace.root):
                    self._run_node(node_id)
        except Exception:
            for ancestor_id in self._list_ancestors(node_id):
                if self._invalidate_incomplete_outputs(ancestor_id):
                    return False  # An input was deleted while the node was reading it.
            raise
        return not self._invalidate_incomplete_outputs(node_id)

    def _invalidate_incomplete_outputs(self, node_id: str) -> list[Path]:
        """Returns the node's incomplete outputs. If there are any, its next execution bypasses TFX's cache.

        That cache accepts any output directory that exists, including a partly deleted one.
        """
        incomplete_outputs = [path for path in self._list_output_directories(node_id) if not is_output_complete(path)]
        for directory in incomplete_outputs:
            console.print_message(f"{directory} is missing or damaged, so {node_id} recreates it.")
            self._nodes_bypassing_cache.add(node_id)
        return incomplete_outputs

    def _list_output_directories(self, node_id: str) -> list[Path]:
        """Returns the outputs that the workspace manages. A user's node may also output files or external paths."""
        node_directory = self.workspace.artifacts / node_id
        paths = self.executions[node_id].outputs.values()
        return [path for path in paths if path.is_relative_to(node_directory) and not path.is_file()]

    def _run_node(self, node_id: str) -> None:
        """Executes the node, records its duration in ML Metadata, and marks its new outputs as complete."""
        start_time = time.perf_counter()
        if self.shows_progress:
            console.print_step_start(node_id)
        with (
            translate_node_errors(self.config, self.id, node_id, get_node_seconds(self.executions)),
            self._open_metadata_store() as store,
        ):
            execution_id = self._create_launcher(node_id).launch().execution_id
            if not execution_id:  # A tfx.dsl.Cond skipped the node.
                self.executions[node_id] = NodeExecution(0, False, {})
                return
            if time.perf_counter() - start_time > _MIN_SECONDS_FOR_MEMORY_RELEASE:
                process.release_memory()
            execution = store.finish_execution(execution_id, node_id, time.perf_counter() - start_time)
            self.executions[node_id] = execution
            if not execution.reused:
                for directory in self._list_output_directories(node_id):
                    mark_recorded_files_complete(directory)
        if self.shows_progress:
            suffix = "  (reused)" if execution.reused else _NODE_DESCRIPTIONS.get(node_id, "")
            console.print_message(f"{node_id:<17}{execution.seconds:7.1f} s{suffix}")

    def _create_launcher(self, node_id: str) -> launcher.Launcher:
        pipeline = pipeline_pb2.Pipeline()
        pipeline.CopyFrom(self._compiled_pipeline)
        parameter_values = {constants.PIPELINE_RUN_ID_PARAMETER_NAME: self._metadata.context_names[-1]}
        runtime_parameter_utils.substitute_runtime_parameter(pipeline, parameter_values)
        deployment_config = runner_utils.extract_local_deployment_config(pipeline)
        node = _index_nodes(pipeline)[node_id]
        if node_id in self._nodes_bypassing_cache:
            self._nodes_bypassing_cache.remove(node_id)
            node.execution_options.caching_options.enable_cache = False
        return _JournalingLauncher(
            node,
            metadata.Metadata(build_connection_config(self.workspace, self.config.mysql)),
            pipeline.pipeline_info,
            pipeline.runtime_spec,
            executor_spec=runner_utils.extract_executor_spec(deployment_config, node_id),
            custom_driver_spec=runner_utils.extract_custom_driver_spec(deployment_config, node_id),
        )

    def _open_metadata_store(self) -> AbstractContextManager[MetadataClient]:
        return open_metadata_store(self.workspace, self.config.mysql)


def _index_nodes(pipeline: pipeline_pb2.Pipeline) -> dict[str, pipeline_pb2.PipelineNode]:
    return {node.pipeline_node.node_info.id: node.pipeline_node for node in pipeline.nodes}
