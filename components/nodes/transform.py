"""Transform: TFX's component, which builds the graph that trainer_module.input.preprocessing defines."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pydantic import BaseModel
from tensorflow_transform.tf_metadata.schema_utils import schema_from_feature_spec
from tfx.components.transform import component as tfx_component
from tfx.components.transform import executor as tfx_executor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto import transform_pb2
from tfx.proto.orchestration.driver_output_pb2 import DriverOutput
from tfx.types import BaseChannel, standard_artifacts

from components.nodes.artifacts import TRAINING_DIGEST_KEY, ArtifactDict, get_schema_file
from components.nodes.drivers import Driver, build_driver_output, build_if_missing
from components.nodes.tuner import read_chosen_settings
from components.storage.checksums import compute_digest
from components.storage.code_digest import compute_code_digest
from trainer_module.config import TrainingSettings
from trainer_module.input.config import Normalization, PreprocessConfig
from trainer_module.input.preprocessing import build_feature_spec
from trainer_module.models.registry import ModelConfig
from trainer_module.utils.files import create_glob_safe_path


class TransformConfig(BaseModel):
    """Transform's `custom_config` in the compiled pipeline."""

    preprocess: PreprocessConfig
    model: ModelConfig
    code_digest: str


class ResolvedTransformConfig(BaseModel):
    """The `custom_config` that the driver passes to `preprocessing_fn`.

    Of the model it has only the normalization, so that different models share a cached graph.
    """

    preprocess: PreprocessConfig
    normalisation: Normalization | None  # `preprocessing_fn` reads this key. None means computed from the data.
    code_digest: str


@contextmanager
def _use_glob_safe_uris(artifacts: ArtifactDict) -> Iterator[ArtifactDict]:
    """Yields copies of `artifacts` whose URIs Beam and TensorFlow cannot interpret as glob patterns."""
    copies = copy.deepcopy(artifacts)
    with ExitStack() as stack:
        for (artifact,) in copies.values():
            artifact.uri = stack.enter_context(create_glob_safe_path(artifact.uri))
        yield copies


class Executor(tfx_executor.Executor):
    """Builds the transform graph unless it exists."""

    def Do(self, input_dict: ArtifactDict, output_dict: ArtifactDict, exec_properties: dict[str, Any]) -> None:
        config = ResolvedTransformConfig.model_validate_json(exec_properties["custom_config"])
        # The graph also has inputs that no stored example contains, so SchemaGen's schema is replaced.
        schema = standard_artifacts.Schema()
        with (
            tempfile.TemporaryDirectory() as schema.uri,
            _use_glob_safe_uris(input_dict | {"schema": [schema]}) as inputs,
            _use_glob_safe_uris(output_dict) as outputs,
        ):
            get_schema_file(schema).write_text(str(schema_from_feature_spec(build_feature_spec(config.preprocess))))
            build_if_missing(output_dict["transform_graph"], partial(super().Do, inputs, outputs, exec_properties))


class TransformDriver(Driver):
    """Resolves the model's normalization, and names the output by a digest of the config and the training data."""

    def run(self, execution_info: ExecutionInfo) -> DriverOutput:
        config = TransformConfig.model_validate_json(execution_info.exec_properties["custom_config"])
        if settings := read_chosen_settings(execution_info):
            config.preprocess, config.model = settings.preprocess, settings.model
        (examples,) = execution_info.input_dict["examples"]
        # This reads the weights' config files, so it runs here and not when the pipeline is compiled.
        normalization = config.model.normalization
        custom_config = ResolvedTransformConfig(
            preprocess=config.preprocess, normalisation=normalization, code_digest=config.code_digest
        ).model_dump_json()
        # With the mean and standard deviation of pretrained weights, the graph does not depend on the data.
        data_digest = "" if normalization else examples.get_string_custom_property(TRAINING_DIGEST_KEY)
        output_name = compute_digest(custom_config, data_digest)
        return build_driver_output(execution_info, {"transform_graph": output_name}, custom_config=custom_config)


class Transform(tfx_component.Transform):
    EXECUTOR_SPEC = BeamExecutorSpec(Executor)
    DRIVER_CLASS = TransformDriver

    def __init__(self, examples: BaseChannel, schema: BaseChannel, settings: TrainingSettings) -> None:
        config = TransformConfig(
            preprocess=settings.preprocess,
            model=settings.model,
            code_digest=compute_code_digest(build_feature_spec.__module__),
        )
        super().__init__(
            examples,
            schema,
            preprocessing_fn="trainer_module.input.preprocessing.preprocessing_fn",
            custom_config=config.model_dump(mode="json"),
            splits_config=transform_pb2.SplitsConfig(analyze=["train"]),
            materialize=False,
            disable_statistics=True,
            disable_analyzer_cache=True,
        )
