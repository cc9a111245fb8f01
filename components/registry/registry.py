"""Lists, publishes and pins the releases of one model. The highest version is the champion."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from components.registry.record import ReleaseRecord
from components.registry.release import Release
from components.registry.release_files import (
    ASSETS_DIRECTORY,
    OPTIONAL_ASSETS,
    RECORD_FILE,
    REQUIRED_ASSETS,
    compute_record_hash,
    is_asset,
    is_release_name,
    parse_version,
)
from components.registry.smoke_test import SmokeTestError, run_smoke_test
from components.registry.store import ReleaseStore, create_release_store
from components.storage.buckets import StoragePath
from components.storage.checksums import compute_checksums, list_files
from trainer_module.errors import CorruptDataError, VisiongateError

# Each namespace is stored as the directory `.NAMESPACE`.
PINNED_NAMESPACE = "pinned"
DEPLOYED_NAMESPACE = "deployed"
_RESETS_NAMESPACE = "resets"
_COMPARISONS_NAMESPACE = "tries"
_ARRIVALS_NAMESPACE = "arrivals"
_ARRIVALS_MARKER = "pending.parquet"


class VersionConflictError(VisiongateError):
    """Another run published the version that this run was about to publish."""

    def __init__(self) -> None:
        super().__init__("The champion changed after this model was compared with it.")


@dataclass(frozen=True)
class Registry:
    """The releases in `directory`, which is SERVING_DIR/MODEL_NAME on disk or in a bucket."""

    directory: StoragePath

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def serving_dir(self) -> StoragePath:
        return self.directory.parent

    @property
    def store(self) -> ReleaseStore:
        return create_release_store(self.directory)

    @property
    def pinned_directory(self) -> StoragePath:
        return self.directory.absolute() / f".{PINNED_NAMESPACE}"

    def get_version_uri(self, version: int) -> str:
        """Returns the absolute path or bucket URL of `version`."""
        return str(self.directory.absolute() / str(version))

    def list_versions(self) -> list[int]:
        """Returns the unretired versions in ascending order."""
        return sorted(int(name) for name in self.store.list_entries() if name.isdecimal())

    def get_next_version(self) -> int:
        """Returns the number after the highest version that is published or has a pending commit."""
        return max([*self.store.list_pending_versions(), *self.list_versions()], default=0) + 1

    def find_champion(self) -> Release | None:
        """Returns the highest version, or None if the registry is empty."""
        versions = self.list_versions()
        return self.get_release(versions[-1]) if versions else None

    def get_champion(self) -> Release:
        """Returns the highest version of a registry that is not empty."""
        return self.get_release(max(self.list_versions()))

    def get_release(self, version: int) -> Release:
        """Returns the unretired release `version`, without listing the registry or checking that it exists."""
        return _open_release(self.store, str(version))

    def get_record_version(self, version: int) -> str:
        """Returns a value that changes when the record of `version` is replaced, without reading the record."""
        return self.store.get_record_version(str(version))

    def list_releases(self) -> dict[int, Release]:
        """Returns every release by version in ascending order, including retired ones."""
        release_names = self._list_release_names()
        store = self.store.cache_listing()
        return {version: _open_release(store, name) for version, name in release_names.items()}

    def iterate_newest_first(self) -> Iterator[Release]:
        """Yields every release, including retired ones. A record in a bucket is downloaded only when it is read."""
        for name in reversed(self._list_release_names().values()):
            yield _open_release(self.store, name)

    def read_records(self) -> dict[int, ReleaseRecord]:
        """Returns the record of every release by version, skipping damaged records."""
        records = {}
        for version, release in self.list_releases().items():
            with suppress(CorruptDataError):
                records[version] = release.record
        return records

    def pin_version(self, version: int) -> StoragePath:
        """Returns a directory that contains only `version`, because TF Serving loads the highest version it finds."""
        pinned_entry = self.get_pinned_entry(version)
        self.store.pin_entry(str(version), pinned_entry)
        return (self.directory.absolute() / pinned_entry).parent

    def get_pinned_entry(self, version: int) -> str:
        """Returns the path in the store of the pinned copy of `version`, which need not exist.

        It is `.pinned/VERSION/VERSION`. For a reused version number it is `.pinned/VERSION-HASH/VERSION`, because
        KServe reloads a model only from a new URI.
        """
        record_json = self.store.read_record(str(version))
        default_entry = f".{PINNED_NAMESPACE}/{version}/{version}"
        hashed_entry = f".{PINNED_NAMESPACE}/{version}-{compute_record_hash(record_json)}/{version}"
        if self.store.read_record(default_entry) in (b"", record_json) and not self.store.read_record(hashed_entry):
            return default_entry
        return hashed_entry

    def was_deployed(self) -> bool:
        """Returns whether any release has been pinned for an InferenceService."""
        return bool(self.store.list_markers(PINNED_NAMESPACE))

    def mark_deployed(self, version: int) -> None:
        """Records that `version` received all of a service's traffic.

        It may receive traffic until a later version is marked, so `clean` keeps it until then.
        """
        self.store.write_marker(DEPLOYED_NAMESPACE, self.get_deployed_marker(version))

    def get_deployed_marker(self, version: int) -> str:
        """Returns VERSION-HASH, which does not match another release that reuses the version number."""
        return f"{version}-{compute_record_hash(self.store.read_record(str(version)))}"

    def add_reset(self) -> None:
        """Records that a user has accepted the loss of releases, so that running servers may load a lower version."""
        self.store.write_marker(_RESETS_NAMESPACE, uuid.uuid4().hex)

    def list_resets(self) -> list[str]:
        """Returns the id of each reset."""
        return self.store.list_markers(_RESETS_NAMESPACE)

    def add_comparison(self, network_id: str, comparison_number: int, comparison_id: str) -> None:
        """Records that a candidate was compared with the champion whose network is `network_id`."""
        self.store.write_marker(f"{_COMPARISONS_NAMESPACE}/{network_id}", f"{comparison_number:06}-{comparison_id}")

    def list_comparisons(self, network_id: str) -> list[str]:
        """Returns the id of each comparison with the champion whose network is `network_id`, oldest first."""
        marker_names = self.store.list_markers(f"{_COMPARISONS_NAMESPACE}/{network_id}")
        return [marker_name.partition("-")[2] for marker_name in marker_names]

    @property
    def arrivals_file(self) -> StoragePath:
        return self.directory / f".{_ARRIVALS_NAMESPACE}" / _ARRIVALS_MARKER

    def write_arrivals(self, content: bytes) -> None:
        """Replaces the record of the images that have arrived since the champion's release."""
        self.store.write_marker(_ARRIVALS_NAMESPACE, _ARRIVALS_MARKER, content)

    def read_arrivals(self) -> bytes:
        """Returns what `write_arrivals` last wrote, or b""."""
        return self.store.read_marker(_ARRIVALS_NAMESPACE, _ARRIVALS_MARKER)

    def finish_pending_pushes(self) -> None:
        """Finishes each push to a bucket that was committed before its process was killed."""
        self.store.finish_pending_commits()

    def publish_release(
        self,
        model_directory: Path,
        assets_directory: Path,
        record: ReleaseRecord,
        smoke_test_directory: Path | None = None,
        tested_checksums: dict[str, str] | None = None,
    ) -> ReleaseRecord:
        """Atomically publishes a model as `record.version`, and returns the stored record. A retry has no effect.

        Args:
            model_directory: The SavedModel.
            assets_directory: Contains the files for assets.extra.
            record: The release's record, without checksums.
            smoke_test_directory: Contains the output of `save_smoke_test_images`, if there is any.
            tested_checksums: The checksums of a model that has just passed the smoke test. The test is skipped if
                the staged copy has exactly these.

        Raises:
            VersionConflictError: `record.version` is not the next version.
            SmokeTestError: The staged copy fails the smoke test, or one of its assets is damaged.
            VisiongateError: The registry cannot be written.
        """
        try:
            with self.store.lock_for_writing():
                if record.kind != "rollback":  # A rollback supersedes an unfinished push, which must not serve first.
                    self.finish_pending_pushes()
                if not self._is_published(record):
                    self._commit_release(
                        model_directory, assets_directory, record, smoke_test_directory, tested_checksums
                    )
        except OSError as error:
            if not self._is_published(record):
                cause = _describe_write_error(error)
                message = f"Cannot push to {self.directory}: {cause}. The champion is unchanged."
                raise VisiongateError(message, path=self.directory, cause=cause) from error
        return self._find_record(record.version) or self.get_release(record.version).record

    def _commit_release(
        self,
        model_directory: Path,
        assets_directory: Path,
        record: ReleaseRecord,
        smoke_test_directory: Path | None,
        tested_checksums: dict[str, str] | None,
    ) -> None:
        """Stages, tests and commits a release. See `publish_release`."""
        asset_names = [*REQUIRED_ASSETS, *(name for name in OPTIONAL_ASSETS if (assets_directory / name).exists())]
        paths = [*list_files(model_directory), *(f"{ASSETS_DIRECTORY}/{name}" for name in asset_names), RECORD_FILE]
        with self.store.create_staging_directory(paths) as staging_directory:
            shutil.copytree(model_directory, staging_directory, ignore=shutil.ignore_patterns(ASSETS_DIRECTORY))
            (staging_directory / ASSETS_DIRECTORY).mkdir()
            for name in asset_names:
                shutil.copyfile(assets_directory / name, staging_directory / ASSETS_DIRECTORY / name)
            checksums = compute_checksums(staging_directory)
            record_json = record.copy_as_published(checksums).model_dump_json(indent=1)
            (staging_directory / RECORD_FILE).write_text(record_json, "utf-8")

            staged_release = Release(staging_directory, record.version)
            _validate_assets(staged_release, assets_directory)
            model_checksums = {path: checksum for path, checksum in checksums.items() if not is_asset(path)}
            if model_checksums != tested_checksums:
                _validate_model(staged_release, model_directory, smoke_test_directory)

            if self.get_next_version() != record.version:
                raise VersionConflictError
            if not self.store.commit_if_absent(staging_directory, str(record.version)):
                raise VersionConflictError

    def _list_release_names(self) -> dict[int, str]:
        """Returns each version's directory name in ascending order. An unretired directory takes precedence."""
        names = filter(is_release_name, self.store.list_entries())
        sorted_names = sorted(names, key=lambda name: (parse_version(name), name.isdecimal()))
        return {parse_version(name): name for name in sorted_names}

    def _find_record(self, version: int) -> ReleaseRecord | None:
        """Returns the record of `version`, retired or not, or None if it is missing or damaged."""
        name = self._list_release_names().get(version)
        if name is not None:
            with suppress(CorruptDataError):
                return _open_release(self.store, name).record
        return None

    def _is_published(self, record: ReleaseRecord) -> bool:
        """Returns whether the same run has already published this model as this version, as before a retry."""
        stored_record = self._find_record(record.version)
        return (
            stored_record is not None
            and stored_record.run_id == record.run_id
            and stored_record.kind == record.kind
            and stored_record.model_id == record.model_id
        )


def _open_release(store: ReleaseStore, name: str) -> Release:
    return Release(
        store.get_local_directory(name),
        parse_version(name),
        fetch_entry=cache(partial(store.fetch_entry, name)),
        refetch_entry=partial(store.refetch_entry, name),
        fetch_record=cache(partial(store.fetch_record, name)),
    )


def _validate_assets(staged_release: Release, source_directory: Path) -> None:
    """Raises SmokeTestError if an asset does not parse. It names the source file, since the staged copy is deleted."""
    try:
        staged_release.read_learned_ids()
        staged_release.read_ledger()
        staged_release.read_held_out()
        staged_release.read_schema()
        staged_release.read_statistics()
    except CorruptDataError as error:
        path = source_directory / error.path.name if error.path else source_directory
        message = f"Nothing was published, because {path} is damaged or missing ({error.cause})."
        raise SmokeTestError(message, path=path, cause=error.cause) from error


def _validate_model(staged_release: Release, source_directory: Path, smoke_test_directory: Path | None) -> None:
    """Runs the smoke test on the staged model. Its SmokeTestError names `source_directory`."""
    try:
        run_smoke_test(staged_release.directory, staged_release.record.training.classes, smoke_test_directory)
    except SmokeTestError as error:
        message = f"The model in {source_directory} was not published, because {error.cause}."
        raise SmokeTestError(message, path=source_directory, cause=error.cause) from error


def _describe_write_error(error: OSError) -> str:
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
        _, _, reason = error.args[0][0]  # `copytree` reports (source, destination, reason) for each failed file.
        return reason
    return error.strerror or str(error)
