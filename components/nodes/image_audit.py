"""ImageAudit: checks the ingested images, and writes the splits that all later nodes read."""

from pathlib import Path

from tfx.components.util import examples_utils
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils, standard_artifacts

from components.data.config import DataConfig
from components.data.splitting.ledger import Ledger
from components.data.validation.admission import enforce_data_rules
from components.examples import Examples
from components.findings import SPLITS, DataSummary
from components.nodes.artifacts import TEST_DIGEST_KEY, TRAINING_DIGEST_KEY, Images, SplitLedger
from components.nodes.drivers import reset_output_directory


@component
def ImageAudit(
    images: InputArtifact[Images],
    ledger: InputArtifact[SplitLedger],
    examples: OutputArtifact[standard_artifacts.Examples],
    new_ledger: OutputArtifact[SplitLedger],
    data_config: Parameter[str],
    ledger_directory: Parameter[str],
    code_digest: Parameter[str],
) -> None:
    """Writes the splits to `examples`, and `ledger` with these images added to `new_ledger`.

    `new_ledger` is written back to the workspace's ledger in `ledger_directory`, which outlasts `clean` and the
    metadata store. `code_digest` is only a cache key. Raises DataRefusedError if there is no training image.
    """
    from components.data.audit import audit_images  # A cached run does not need to import Faiss.

    config = DataConfig.model_validate_json(data_config)
    workspace_ledger = Ledger(Path(ledger_directory))
    with workspace_ledger.update_from_snapshot(Path(ledger.uri), reset_output_directory(new_ledger)) as working_copy:
        summary = audit_images(Path(images.uri), Examples(reset_output_directory(examples)), config, working_copy)
        if not summary.classes:  # Without a training image, the nodes before DataGate cannot run.
            enforce_data_rules(summary, DataSummary(), [], config)

    examples.split_names = artifact_utils.encode_split_names([split for split in SPLITS if summary.counts[split]])
    examples.set_string_custom_property(TRAINING_DIGEST_KEY, summary.training_digest)
    examples.set_string_custom_property(TEST_DIGEST_KEY, summary.test_digest)
    examples_utils.set_payload_format(examples, example_gen_pb2.FORMAT_PARQUET)
    examples_utils.set_file_format(examples, "FILE_FORMAT_PARQUET")
