"""Trainer: TFX's component, changed to skip training when the model already exists."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_serializer
from tfx.components.trainer import component as tfx_component
from tfx.components.trainer.executor import GenericExecutor
from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto import trainer_pb2
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import BaseChannel

from components.candidate.trained_model import TrainedModel
from components.candidate.training import TrainingPlan, build_candidate, build_training_job, plan_training
from components.examples import Examples
from components.gate.config import GateConfig
from components.nodes.artifacts import MODEL_ID_KEY, TRAINING_KEY_KEY, ArtifactDict, load_champion
from components.nodes.drivers import Driver, build_driver_output, build_if_missing
from components.nodes.tuner import read_chosen_settings
from components.promotion.creation_proofs import list_checkpoints
from components.registry.release import Release
from components.storage.locks import acquire_file_lock, suspend_step_lock
from components.storage.ownership import delete_entries
from components.storage.workspace import Workspace
from trainer_module.config import TrainingSettings

# Lock files are never deleted, so they are named by a prefix of the model id, which bounds their number.
_LOCK_NAME_LENGTH = 3


class TrainerConfig(BaseModel):
    """Trainer's `custom_config` in the compiled pipeline. It is part of TFX's cache key."""

    settings: TrainingSettings
    gate: GateConfig
    beam_args: list[str]
    checkpoint_root: Path
    cache_directory: Path

    @field_serializer("settings")
    def _serialize_settings(self, settings: TrainingSettings) -> dict[str, Any]:
        return settings.dump_training_settings()

    @field_serializer("gate")
    def _serialize_gate(self, gate: GateConfig) -> dict[str, Any]:
        """Only the keys that affect the decision policy may invalidate the cache."""
        return gate.model_dump(include={"metric", "costs", "min_class_recall"})


class ResolvedTrainerConfig(TrainerConfig):
    """The `custom_config` that the driver passes to the executor. Its pretrained weights are pinned to a commit."""

    plan: TrainingPlan
    champion_version: int | None

    @property
    def checkpoint_directory(self) -> Path:
        return self.checkpoint_root / self.plan.model_id

    @property
    def lock_file(self) -> Path:
        return self.checkpoint_root.with_name(".training") / self.plan.model_id[:_LOCK_NAME_LENGTH]


def run_fn(fn_args: FnArgs) -> None:
    """Trains and exports the model. TFX's executor calls this with the paths of the node's artifacts."""
    config = ResolvedTrainerConfig.model_validate(fn_args.custom_config)
    examples = Examples(Path(fn_args.train_files[0]).parents[1])
    job = build_training_job(
        config.settings,
        examples,
        Path(fn_args.transform_graph_path),
        config.checkpoint_directory,
        config.cache_directory,
    )
    champion = Release(Path(fn_args.base_model), config.champion_version) if config.champion_version else None
    output_model = TrainedModel(Path(fn_args.serving_model_dir).parent, config.plan.model_id)
    build_candidate(config.plan, job, examples, champion, output_model, Path(fn_args.model_run_dir), config.beam_args)


class Executor(GenericExecutor):
    """Calls `run_fn` unless the model exists, and then deletes its checkpoints."""

    def Do(self, input_dict: ArtifactDict, output_dict: ArtifactDict, exec_properties: dict[str, Any]) -> None:
        config = ResolvedTrainerConfig.model_validate_json(exec_properties["custom_config"])
        (model,) = output_dict["model"]
        (model_run,) = output_dict["model_run"]
        train_model = partial(super().Do, input_dict, output_dict, exec_properties)
        # Runs with different model names may need the same model id. One then waits, and reuses the other's output.
        with suspend_step_lock(), acquire_file_lock(config.lock_file, wait=True):
            build_if_missing([model, model_run], train_model)
            delete_entries(config.checkpoint_directory, [*list_checkpoints(config.checkpoint_directory), "."])
        model.set_string_custom_property(MODEL_ID_KEY, config.plan.model_id)
        model.set_string_custom_property(TRAINING_KEY_KEY, config.plan.training_key)


class TrainerDriver(Driver):
    """Plans the training, and names the outputs by model id.

    This cannot be done at compile time, because the weights and a custom builder may exist only in Trainer's pod.
    """

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        config = TrainerConfig.model_validate_json(execution_info.exec_properties["custom_config"])
        (examples,) = execution_info.input_dict["examples"]
        (base_model,) = execution_info.input_dict["base_model"]
        champion = load_champion(base_model)
        config.settings = (read_chosen_settings(execution_info) or config.settings).pin_weights()
        plan = plan_training(config.settings, config.gate, Examples(examples.uri).summary(), champion)
        resolved_config = ResolvedTrainerConfig(
            **dict(config), plan=plan, champion_version=champion.version if champion else None
        )
        output_directories = dict.fromkeys(execution_info.output_dict, plan.model_id)
        return build_driver_output(execution_info, output_directories, custom_config=resolved_config.model_dump_json())


class Trainer(tfx_component.Trainer):
    EXECUTOR_SPEC = ExecutorClassSpec(Executor)
    DRIVER_CLASS = TrainerDriver

    def __init__(
        self,
        examples: BaseChannel,
        transform_graph: BaseChannel,
        champion: BaseChannel,
        settings: TrainingSettings,
        gate: GateConfig,
        workspace: Workspace,
        beam_args: list[str],
    ) -> None:
        config = TrainerConfig(
            settings=settings,
            gate=gate,
            beam_args=beam_args,
            checkpoint_root=workspace.checkpoints,
            cache_directory=workspace.caches,
        )
        super().__init__(
            examples=examples,
            transform_graph=transform_graph,
            base_model=champion,
            run_fn=f"{__name__}.run_fn",
            train_args=trainer_pb2.TrainArgs(splits=["train"]),
            eval_args=trainer_pb2.EvalArgs(splits=["validation"]),
            custom_config=config.model_dump(mode="json"),
        )
