"""Deletes the models of old versions, and keeps their records and other assets under retired-VERSION."""

import json
import re
from datetime import datetime

from components.registry.registry import DEPLOYED_NAMESPACE, PINNED_NAMESPACE, Registry
from components.registry.release_files import (
    RETIRED_PREFIX,
    compute_record_hash,
    is_asset,
    is_release_name,
    list_recorded_files,
    parse_version,
)

_PINNED_NAME_PATTERN = re.compile(r"(\d+)(-[0-9a-f]{12})?")


def delete_old_versions(registry: Registry, keep_count: int) -> int:
    """Retires the old versions of `registry`, and returns the bytes freed.

    It keeps the champion, the `keep_count` versions before it, the newest undamaged version and the deployed version.
    It deletes or moves only the files that a record of this registry lists, and never changes the champion.
    """
    store = registry.store
    release_names = list(filter(is_release_name, store.list_entries()))
    if not any(_list_owned_files(registry, name, parse_version(name)) for name in release_names):
        return 0  # It may be a backup or another program's directory, so not even a lock file is written.
    with store.lock_for_writing():
        versions = [
            version for version in registry.list_versions() if _list_owned_files(registry, str(version), version)
        ]
        deployed_version = _find_deployed_version(registry, versions)
        protected_versions = {
            _find_newest_undamaged_version(registry, versions),
            deployed_version,
            _find_legacy_deployed_version(registry, versions, deployed_version),
        }
        freed_bytes = 0
        for version in versions[: -keep_count - 1]:
            if version not in protected_versions:
                freed_bytes += _retire_version(registry, version)
        for name in release_names:
            if name.startswith(RETIRED_PREFIX):
                freed_bytes += _resume_retirement(registry, name)
        if deployed_version is not None and registry.list_resets():
            freed_bytes += _delete_orphaned_pins(registry, deployed_version)
        return freed_bytes


def _list_owned_files(registry: Registry, name: str, version: int) -> list[str]:
    """Returns the files that the record in the directory `name` lists, if it is this model's record of `version`.

    A user's copy of a release or of a whole registry has another directory name, so it gets [].
    """
    record_json = registry.store.read_record(name)
    paths = list_recorded_files(record_json)
    if not paths:
        return []
    record = json.loads(record_json)
    return paths if record.get("name") == registry.name and record.get("version") == version else []


def _find_newest_undamaged_version(registry: Registry, versions: list[int]) -> int | None:
    return next(
        (version for version in reversed(versions) if registry.get_release(version).passes_verification()), None
    )


def _find_deployed_version(registry: Registry, versions: list[int]) -> int | None:
    """Returns the highest of `versions` that has received all of a service's traffic."""
    marker_names = set(registry.store.list_markers(DEPLOYED_NAMESPACE))
    if not marker_names:
        return None
    return next(
        (version for version in reversed(versions) if registry.get_deployed_marker(version) in marker_names), None
    )


def _find_legacy_deployed_version(registry: Registry, versions: list[int], deployed_version: int | None) -> int | None:
    """Returns the highest of `versions` above `deployed_version` that has a marker without a record hash.

    Earlier versions of visiongate wrote such markers. One may belong to a release that was lost before a reset, so it
    protects its version in addition to `deployed_version`, and never instead of it.
    """
    marker_names = set(registry.store.list_markers(DEPLOYED_NAMESPACE))
    later_versions = (version for version in versions if version > (deployed_version or 0))
    return max((version for version in later_versions if str(version) in marker_names), default=None)


def _retire_version(registry: Registry, version: int) -> int:
    """Deletes the model of `version` and its pinned copy, unless foreign files block it. Returns the bytes freed."""
    store = registry.store
    retired_name = f"{RETIRED_PREFIX}{version}"
    paths = _list_owned_files(registry, str(version), version)
    _archive_previous_release(registry, version)
    if not store.can_retire(str(version), retired_name, paths):
        return 0
    freed_bytes = store.delete_pinned_copy(registry.get_pinned_entry(version))
    return freed_bytes + store.retire_entry(str(version), retired_name, paths)


def _archive_previous_release(registry: Registry, version: int) -> None:
    """Moves retired-VERSION to retired-VERSION-HASH if it is another release, which had this number before a reset."""
    store = registry.store
    retired_name = f"{RETIRED_PREFIX}{version}"
    asset_paths = list(filter(is_asset, _list_owned_files(registry, retired_name, version)))
    if not asset_paths:
        return
    record_json = store.read_record(retired_name)
    archive_name = f"{retired_name}-{compute_record_hash(record_json)}"
    if record_json != store.read_record(str(version)) and store.can_retire(retired_name, archive_name, asset_paths):
        store.retire_entry(retired_name, archive_name, asset_paths)


def _resume_retirement(registry: Registry, retired_name: str) -> int:
    """Deletes the model files that an interrupted `clean` left of a retired version. Returns the bytes freed."""
    version = parse_version(retired_name)
    paths = _list_owned_files(registry, retired_name, version)
    return registry.store.delete_residual_files(str(version), retired_name, paths) if paths else 0


def _delete_orphaned_pins(registry: Registry, deployed_version: int) -> int:
    """Deletes the pinned copies of releases that were lost before a reset. Returns the bytes freed.

    A service may still load such a copy until a later release has received all its traffic, so only the copies that
    were published before `deployed_version` are deleted.
    """
    store = registry.store
    deployed_time = _parse_release_time(store.read_record(str(deployed_version)))
    pinned_names = {path.partition("/")[0] for path in store.list_markers(PINNED_NAMESPACE)}
    freed_bytes = 0
    for match in filter(None, map(_PINNED_NAME_PATTERN.fullmatch, sorted(pinned_names))):
        version = int(match[1])
        pinned_entry = f".{PINNED_NAMESPACE}/{match[0]}/{version}"
        if not _list_owned_files(registry, pinned_entry, version):
            continue
        record_json = store.read_record(pinned_entry)
        if record_json == store.read_record(str(version)):
            continue
        release_time = _parse_release_time(record_json)
        if release_time and deployed_time and release_time < deployed_time:
            freed_bytes += store.delete_pinned_copy(pinned_entry)
    return freed_bytes


def _parse_release_time(record_json: bytes) -> datetime | None:
    try:
        return datetime.fromisoformat(json.loads(record_json)["when"])
    except (ValueError, KeyError, TypeError):
        return None
