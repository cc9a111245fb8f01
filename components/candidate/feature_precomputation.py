"""Runs a backbone's frozen layers on Beam workers, to fill the feature cache that training reads."""

import functools
import pickle

from components.beam_map import map_with_beam
from components.examples import Examples
from trainer_module.training.context import TrainingContext, TrainingJob


def precompute_features(job: TrainingJob, examples: Examples, beam_args: list[str]) -> None:
    """Caches the features of the train and validation splits.

    It does nothing without `beam_args`, or unless the first phase trains only the head on the pretrained weights.
    """
    train_config = job.settings.train
    uses_pretrained_features = job.settings.uses_frozen_features(train_config.phases[0]) and not (
        train_config.warm_start or train_config.time_limit
    )
    if beam_args and job.feature_cache and uses_pretrained_features:
        blocks = [(split, index) for split in ("train", "validation") for index in range(examples.block_count(split))]
        map_with_beam(functools.partial(_cache_block_features, pickle.dumps(job), examples), blocks, beam_args)


def _cache_block_features(pickled_job: bytes, examples: Examples, block: tuple[str, int]) -> None:
    _load_training_context(pickled_job).cache_features(examples.block(*block, "image")["image"].tolist())


@functools.lru_cache(1)
def _load_training_context(pickled_job: bytes) -> TrainingContext:
    """Cached so that a worker builds the network once for all its blocks."""
    return TrainingContext(pickle.loads(pickled_job))
