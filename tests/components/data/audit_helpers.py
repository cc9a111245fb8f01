"""Runs the image audit in-process, for tests."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from components.data.audit import audit_images
from components.data.config import DataConfig
from components.data.ingest.shard_writer import write_shard
from components.data.sources.listing import SourceListing
from components.data.splitting.ledger import Ledger
from components.examples import Examples
from components.findings import SPLITS, DataSummary


class AuditResult(NamedTuple):
    summary: DataSummary
    examples: Examples

    @property
    def paths_by_kind(self):
        """The paths of each kind of finding."""
        return {finding.kind: set(finding.paths) for finding in self.summary.findings}

    @property
    def learned_ids(self):
        """The file ids that a model would be trained on."""
        return self.examples.ids("train", "validation")

    def get_splits(self, key=str):
        """Returns the split of each image, by `key` of its Path."""
        return {key(Path(path)): split for split in SPLITS for path in self.examples.columns(split, "path")["path"]}

    def is_test_image_learned(self, learned_ids):
        """Returns whether each test image's leakage group contains one of `learned_ids`."""
        return self.examples.columns("test", "family")["family"].isin(self.examples.families_of(learned_ids))


def run_audit(data_path, workspace, **data_config):
    """Ingests and audits `data_path`. Calls with the same `workspace` share the ledger in `workspace`/ledger."""
    workspace.mkdir(exist_ok=True)
    shard_directory = Path(tempfile.mkdtemp(dir=workspace))
    write_shard((0, SourceListing(data_path, workspace / "unpacked").list_records()), shard_directory, 256)
    examples = Examples(shard_directory / "examples")
    config = DataConfig(path=str(data_path), **data_config)
    return AuditResult(audit_images(shard_directory, examples, config, Ledger(workspace / "ledger")), examples)
