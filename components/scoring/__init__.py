"""Runs an exported model over images, and stores and audits its predictions."""
