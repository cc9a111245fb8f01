"""The workspace, ML Metadata and buckets: where data is stored, and how it is named, locked and deleted."""
