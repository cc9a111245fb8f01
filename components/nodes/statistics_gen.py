"""StatisticsGen: TFX's component, applied to the measured properties of the images in place of their bytes."""

from typing import Any

from tfx.components.statistics_gen import component as tfx_component
from tfx.components.statistics_gen import executor as tfx_executor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.types import artifact_utils

from components.data.validation.drift import STATISTICS_COLUMNS, compute_statistics
from components.examples import Examples
from components.nodes.artifacts import ArtifactDict, get_statistics_file


class Executor(tfx_executor.Executor):
    """Computes the statistics in this process, which is faster than building a Beam pipeline."""

    def Do(self, input_dict: ArtifactDict, output_dict: ArtifactDict, exec_properties: dict[str, Any]) -> None:
        (examples,) = input_dict["examples"]
        (statistics,) = output_dict["statistics"]
        statistics.split_names = examples.split_names
        for split in artifact_utils.decode_split_names(examples.split_names):
            statistics_file = get_statistics_file(statistics, split)
            statistics_file.parent.mkdir(exist_ok=True)
            table = Examples(examples.uri).columns(split, *STATISTICS_COLUMNS, "group")
            statistics_file.write_bytes(compute_statistics(table).SerializeToString())


class StatisticsGen(tfx_component.StatisticsGen):
    EXECUTOR_SPEC = BeamExecutorSpec(Executor)
