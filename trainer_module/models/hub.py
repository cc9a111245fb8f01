"""Downloads pretrained weights from Hugging Face. A `model_id` is REPOSITORY or REPOSITORY@REVISION."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_module.errors import VisiongateError, summarize_exception
from trainer_module.models.backbones import find_backbone_kind

WEIGHTS_FILE_NAME = "model.safetensors"
_COMMIT_PATTERN = re.compile("[0-9a-f]{40}")


def pin_revision(model_id: str) -> str:
    """Returns REPOSITORY@COMMIT. Resolving a branch or a tag to its current commit downloads the weights."""
    repository, revision = _parse_model_id(model_id)
    commit = revision if _COMMIT_PATTERN.fullmatch(revision) else download_weights(model_id).parent.name
    return f"{repository}@{commit}"


def download_weights(model_id: str) -> Path:
    """Returns the path of the weights file in Hugging Face's cache. Raises VisiongateError if the download fails."""
    import huggingface_hub

    repository, revision = _parse_model_id(model_id)
    with _translate_download_errors(model_id, WEIGHTS_FILE_NAME):
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE_NAME, revision=revision))


def download_optional_file(model_id: str, filename: str) -> Path | None:
    """Returns the path of `filename` from the pinned `model_id`, or None if the repository has no such file.

    A network failure raises VisiongateError, and is never treated as a missing file.
    """
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository, revision = _parse_model_id(model_id)
    with _translate_download_errors(model_id, filename):
        # hf_hub_download records a missing file in the cache, but does not read that record when offline.
        # The lookup returns a path, None for a cache miss, or a sentinel object for that record.
        cache_entry = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
        if not isinstance(cache_entry, str | None):
            return None
        try:
            return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
        except RemoteEntryNotFoundError:
            return None


@contextmanager
def _translate_download_errors(model_id: str, filename: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP and Xet clients' errors have no narrower common base class.
        cause = summarize_exception(error)
        backbone_kind = find_backbone_kind(model_id)
        kind_hint = f", and model.kind to {backbone_kind}" if backbone_kind else ""
        raise VisiongateError(
            f"Cannot download the weights {model_id} (file {filename}): {cause}.",
            cause=cause,
            remedy=f"Check the name, and run once with network access to cache {filename}. Alternatively, download "
            f"{WEIGHTS_FILE_NAME} and the repository's JSON files into one directory, and set model.weights to that "
            f"{WEIGHTS_FILE_NAME}{kind_hint}.",
        ) from error


def _parse_model_id(model_id: str) -> tuple[str, str]:
    repository, _, revision = model_id.partition("@")
    return repository, revision or "main"
