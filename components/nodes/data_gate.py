"""DataGate: collects the findings on the data, and stops the run if any of them refuses it."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import standard_artifacts

from components.data.config import DataConfig
from components.data.validation.admission import enforce_data_rules
from components.examples import Examples
from components.findings import DataSummary
from components.nodes.artifacts import DataBlessing, load_champion


@component
def DataGate(
    examples: InputArtifact[standard_artifacts.Examples],
    anomalies: InputArtifact[standard_artifacts.ExampleAnomalies],
    champion: InputArtifact[standard_artifacts.Model],
    blessing: OutputArtifact[DataBlessing],
    data_config: Parameter[str],
) -> None:
    """Writes all findings to `blessing`, or raises DataRefusedError. `data_config` is the `data` section as JSON."""
    release = load_champion(champion)
    champion_classes = release.record.training.classes if release else []
    summary = enforce_data_rules(
        Examples(examples.uri).summary(),
        DataSummary.load(Path(anomalies.uri)),
        champion_classes,
        DataConfig.model_validate_json(data_config),
    )
    summary.save(Path(blessing.uri))
