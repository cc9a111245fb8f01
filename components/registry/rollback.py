"""Selects an earlier version, and publishes its model again as a new version."""

from collections.abc import Iterable, Mapping

from components.registry.record import ReleaseRecord
from components.registry.registry import Registry
from components.registry.release_files import ASSETS_DIRECTORY
from components.registry.smoke_test import SmokeTestError
from trainer_module.errors import ConfigError, CorruptDataError


def select_rollback_version(
    champion_version: int, versions: Iterable[int], records: Mapping[int, ReleaseRecord]
) -> int | None:
    """Returns the version that a rollback restores by default, or None if there is none.

    That is the highest version below the one that first released the champion's model, excluding every version that
    an earlier rollback reverted. Consecutive rollbacks therefore go further back.

    Args:
        champion_version: The version that is serving.
        versions: Every version, including retired ones.
        records: The undamaged records, by version.
    """
    reverted_versions: set[int] = set()
    for version, record in records.items():
        if record.kind == "rollback":
            reverted_versions.update(range(record.replaced_version or version - 1, version))
    champion_record = records.get(champion_version)
    original_version = champion_version
    if champion_record and champion_record.restored_from:
        original_version = champion_record.restored_from
    return max((version for version in set(versions) - reverted_versions if version < original_version), default=None)


def publish_rollback(registry: Registry, reason: str, version: int | None = None) -> ReleaseRecord:
    """Publishes the model of `version` as a new version, and returns its record. The champion may be damaged.

    `version` defaults to the result of `select_rollback_version`.

    Raises:
        ConfigError: `version` is not an earlier version, or it is retired.
        CorruptDataError: `version` is damaged.
    """
    next_version = registry.get_next_version()
    releases = registry.list_releases()
    records = registry.read_records()
    unretired_versions = [release.version for release in releases.values() if not release.is_retired]
    champion_version = max(unretired_versions)
    if version is None:
        version = select_rollback_version(champion_version, releases, records)
    if version is None:
        raise ConfigError(f"There is no earlier version of {registry.name} to roll back to.")

    alternatives = [str(alternative) for alternative in unretired_versions[:-1] if alternative != version]
    remedy = f"Other versions to roll back to: {', '.join(alternatives) or 'none'}."
    if version not in releases or version == champion_version:
        raise ConfigError(f"Version {version} is not an earlier version of {registry.name}.", remedy=remedy)
    release = releases[version]
    if release.is_retired:
        raise ConfigError(f"`visiongate clean` has removed the model of version {version}.", remedy=remedy)

    try:
        release.verify_files()
        record = release.record.copy_with_new_author(
            version=next_version,
            replaced_version=champion_version,
            kind="rollback",
            why=reason,
            restored_from=release.record.restored_from or version,
            holds=_list_reverted_model_ids(records.get(champion_version)),
        )
        return registry.publish_release(release.directory, release.directory / ASSETS_DIRECTORY, record)
    except (CorruptDataError, SmokeTestError) as error:
        message = f"Version {version} is damaged, so version {champion_version} is still serving. {error.message}"
        raise CorruptDataError(message, path=error.path, cause=error.cause, remedy=remedy) from error


def _list_reverted_model_ids(champion_record: ReleaseRecord | None) -> list[str]:
    """Returns the champion's model id, after the ids that the champion reverted if it is itself a rollback."""
    if champion_record is None:
        return []
    earlier_ids = champion_record.holds if champion_record.kind == "rollback" else []
    return [*earlier_ids, champion_record.model_id]
