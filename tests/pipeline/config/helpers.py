"""Builds a Config as the CLI does."""

from pipeline.config.overrides import load_overrides, parse_override


def build_config(*set_arguments, config_path=None):
    """Returns the Config for an optional YAML file and the KEY=VALUE arguments of --set."""
    return load_overrides(config_path, map(parse_override, set_arguments)).build_config()
