"""The Python API of visiongate: load a config, run the pipeline, and use its releases."""

from pipeline.api import check, load_config, run
from pipeline.config.schema import Config
from pipeline.releases import Models, evaluate, predict

__all__ = ["Config", "Models", "check", "evaluate", "load_config", "predict", "run"]
