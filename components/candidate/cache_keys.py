"""The cache keys of trained networks and frozen features. docs/architecture.md describes how they relate."""

import importlib.metadata
from pathlib import Path

from components.storage.checksums import compute_checksum, compute_digest
from components.storage.code_digest import compute_code_digest
from trainer_module.config import TrainingSettings
from trainer_module.models.backbones import BACKBONES, is_weights_file

# Marks a digest of a builder that omits its libraries. Stored digests without the prefix include them.
BUILDER_DIGEST_PREFIX = "builder:"


def compute_features_key(settings: TrainingSettings) -> str | None:
    """Returns a digest of everything that frozen features depend on, except the weights.

    Returns None if the normalization is computed from the data, because the features then cannot be cached per image.
    """
    normalization = settings.model.normalization
    if normalization is None:
        return None
    deterministic_preprocessing = settings.preprocess.model_dump(exclude={"pad", "flip", "cutout", "augment"})
    # With the code of every backbone, the key of one does not depend on which other one is beside it.
    loader_modules = sorted({backbone.loader.partition(":")[0] for backbone in BACKBONES.values()})
    code_versions = _list_code_versions(type(settings.model).__module__, *loader_modules)
    return compute_digest(deterministic_preprocessing, normalization, code_versions)


def get_feature_cache_prefix(settings: TrainingSettings, cache_directory: Path | None) -> Path | None:
    """Returns the value of `TrainingJob.feature_cache`, which is None if the features cannot be cached."""
    features_key = cache_directory and compute_features_key(settings)
    return cache_directory / f"features-{features_key}" if cache_directory and features_key else None


def compute_training_key(settings: TrainingSettings, training_digest: str) -> str:
    """Returns a digest of everything that determines a network: settings, initial weights, code and training data.

    Weights from Hugging Face must already be pinned to a commit.
    """
    setting_values = settings.dump_training_settings()
    weights_file = _get_weights_file(settings)
    if weights_file:  # The file's content affects the network, and its path does not.
        setting_values["model"]["weights"] = weights_file.suffix + compute_checksum(weights_file)
    return compute_digest(
        setting_values, settings.model.normalization, _list_code_versions(*settings.model.modules), training_digest
    )


def compute_user_code_digest(settings: TrainingSettings) -> str:
    """Returns a digest of the files that `settings` refers to: a custom builder's code, and a local weights file.

    The libraries that a builder imports are omitted, because an upgrade is not a change of recipe.
    """
    weights_file = _get_weights_file(settings)
    weights_checksum = compute_checksum(weights_file) if weights_file else None
    user_modules = settings.model.user_modules
    if not user_modules:
        return compute_digest([], weights_checksum)  # Stored records are compared with this exact value.
    builder_digest = compute_code_digest(*user_modules, include_libraries=False)
    return BUILDER_DIGEST_PREFIX + compute_digest(builder_digest, weights_checksum)


def _get_weights_file(settings: TrainingSettings) -> Path | None:
    weights = settings.model.starting_weights
    return Path(weights) if weights and is_weights_file(weights) else None


def _list_code_versions(*model_modules: str) -> list[str]:
    """Returns the digest of the training code, and the versions of TensorFlow and Keras."""
    library_versions = [importlib.metadata.version(name) for name in ("tensorflow", "keras")]
    return [compute_code_digest("trainer_module.fit", *model_modules), *library_versions]
