"""The ledger: the identity and split of every image that a model's runs have seen. It contains no pixels.

Files in its directory:
    pictures.npy: One row of IMAGE_ROW_DTYPE per image file.
    validation-FRACTION-test-FRACTION.npy: The split assigned to each file under those split fractions.
    exposed.npy: The ids of files that a release learned from, which may be in no other file here.
    search.npz: The match cache of the near-duplicate search, which can be rebuilt.
    .turn: The cache token of the latest audit.

Only this module writes to a workspace's ledger. An audit works on a snapshot, which is then written back.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from components.data.images.perceptual_hash import HASH_BYTES
from components.data.splitting.assignment import TEST, VALIDATION
from components.data.splitting.identity import match_known_images
from components.storage.checksums import copy_files
from trainer_module.errors import translate_read_errors
from trainer_module.utils.files import open_atomic

# Ledgers and releases store these field names.
IMAGE_ROW_DTYPE = np.dtype(
    [
        ("id", "<i8"),  # A hash of the file's bytes.
        ("pixels_id", "<i8"),  # A hash of its pixels.
        ("name_id", "<i8"),  # A hash of its directory and name, without the extension.
        ("origin", "<i8"),  # Its pixels_id when it was first seen, before any re-encoding.
        ("picture", "<i8"),  # Its duplicate id: the lowest origin among its confirmed duplicates.
        ("named_group", "<i8"),  # A hash of the group that the user's data assigns it to, or 0.
        ("fingerprint", "u1", HASH_BYTES),  # Its perceptual hash.
    ]
)
_IMAGES_FILE_NAME = "pictures.npy"
_LEARNED_IDS_FILE_NAME = "exposed.npy"
_MATCH_CACHE_FILE_NAME = "search.npz"
_CACHE_TOKEN_FILE_NAME = ".turn"
_SPLITS_FILE_PATTERN = "validation-*.npy"


@dataclass(frozen=True)
class Ledger:
    """A ledger in `directory`, which need not exist yet. Its readers raise CorruptDataError for an unreadable file."""

    directory: Path

    @property
    def match_cache_file(self) -> Path:
        return self.directory / _MATCH_CACHE_FILE_NAME

    def load_images(self) -> np.ndarray:
        """Returns one row of IMAGE_ROW_DTYPE per file, sorted by id."""
        return self._load_array(_IMAGES_FILE_NAME, np.zeros(0, IMAGE_ROW_DTYPE))

    def add_images(self, rows: np.ndarray) -> None:
        """Inserts or replaces `rows`. Files that are no longer in the data keep sharing their duplicates' id."""
        stored_rows = self.load_images()
        duplicate_id_by_origin = pd.Series(rows["picture"], rows["origin"]).groupby(level=0).first()
        current_ids = duplicate_id_by_origin.reindex(stored_rows["origin"], fill_value=0).to_numpy()
        updated_ids = pd.Series(current_ids).groupby(stored_rows["picture"]).transform("max")
        stored_rows["picture"] = np.where(updated_ids, updated_ids, stored_rows["picture"])
        self._save_array(_IMAGES_FILE_NAME, _drop_duplicate_ids(np.concatenate([rows, stored_rows])))

    def load_splits(self, split_fractions: dict[int, float]) -> pd.Series:
        """Returns the split assigned to each file under `split_fractions`, indexed by file id."""
        return self._load_splits_file(_get_splits_file_name(split_fractions))

    def add_splits(self, split_fractions: dict[int, float], splits: pd.Series) -> None:
        """Inserts or replaces the assignments in `splits`, which is indexed by file id."""
        self._save_splits_file(_get_splits_file_name(split_fractions), splits, self.load_splits(split_fractions))

    def get_non_test_ids(self) -> np.ndarray:
        """Returns the ids of the files that some model may have learned from, under any split fractions."""
        id_arrays = [self._load_array(_LEARNED_IDS_FILE_NAME, np.zeros(0, np.int64))]
        for file_name in self._list_splits_files():
            splits = self._load_splits_file(file_name)
            id_arrays.append(splits.index[splits != TEST].to_numpy())
        return np.concatenate(id_arrays)

    def export_arrays(self, output_file: Path) -> None:
        """Writes an .npz file from which `merge_release_ledger` can restore the images and their splits."""
        arrays = {_IMAGES_FILE_NAME: self.load_images()}
        for file_name in self._list_splits_files():
            arrays[file_name] = self._load_array(file_name, np.zeros(0))
        with open_atomic(output_file) as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]

    def merge_release_ledger(self, release_arrays: dict[str, np.ndarray], learned_ids: np.ndarray) -> None:
        """Adds the images of a release that this ledger lacks, as in a new workspace.

        `release_arrays` is what `export_arrays` wrote, and `learned_ids` are the files that the release learned from.
        If both ledgers contain an image, in any encoding, the release's split takes precedence, because its model is
        already trained. Any change invalidates the cache token.
        """
        workspace_rows = self.load_images()
        release_rows = release_arrays.get(_IMAGES_FILE_NAME, np.zeros(0, IMAGE_ROW_DTYPE))
        non_test_ids = self.get_non_test_ids()
        unrecorded_ids = np.setdiff1d(learned_ids, np.concatenate([release_rows["id"], non_test_ids]))
        if np.isin(release_rows["id"], workspace_rows["id"]).all() and not len(unrecorded_ids):
            return
        (self.directory / _CACHE_TOKEN_FILE_NAME).unlink(missing_ok=True)

        release_origins = _match_release_origins(workspace_rows, release_rows)
        workspace_rows["origin"] = np.where(release_origins, release_origins, workspace_rows["origin"])
        overridden_ids = np.union1d(workspace_rows["id"][release_origins != 0], unrecorded_ids)
        release_file_names = {name for name in release_arrays if Path(name).match(_SPLITS_FILE_PATTERN)}
        for file_name in release_file_names.union(self._list_splits_files()):
            ids, split_codes = release_arrays.get(file_name, np.zeros((2, 0), np.int64))
            workspace_splits = self._load_splits_file(file_name)
            retained_splits = workspace_splits[~workspace_splits.index.isin(overridden_ids)]
            self._save_splits_file(Path(file_name).name, pd.Series(split_codes, ids), retained_splits)
        self._save_array(_LEARNED_IDS_FILE_NAME, np.union1d(unrecorded_ids, non_test_ids))
        self._save_array(_IMAGES_FILE_NAME, _drop_duplicate_ids(np.concatenate([release_rows, workspace_rows])))

    def get_or_create_cache_token(self, audit_key: str) -> str:
        """Returns the cache key of this ledger's snapshot for the audit `audit_key`.

        The token is stable across that audit's own write-back. It changes after another audit has requested one, or
        after `merge_release_ledger` has changed the ledger.
        """
        token_file = self.directory / _CACHE_TOKEN_FILE_NAME
        if not (token_file.exists() and token_file.read_bytes().startswith(audit_key.encode())):
            with open_atomic(token_file) as stream:
                stream.write(f"{audit_key} {uuid.uuid4().hex}".encode())
        return token_file.read_text(errors="replace")

    def save_snapshot(self, output_directory: Path) -> None:
        """Copies this ledger, without its cache token, to `output_directory`."""
        # Reading the files first makes a CorruptDataError name the original, which is the one to restore.
        self.load_images()
        self.get_non_test_ids()
        copy_files(self.directory, output_directory)

    @contextmanager
    def update_from_snapshot(self, snapshot_directory: Path, working_directory: Path) -> Iterator["Ledger"]:
        """Yields a copy of a snapshot in `working_directory`, and writes it to this ledger unless the block raises.

        The cache token is preserved, so a repeat of the same audit stays cached.
        """
        copy_files(snapshot_directory, working_directory)
        yield Ledger(working_directory)
        copy_files(working_directory, self.directory)

    def _list_splits_files(self) -> list[str]:
        return sorted(path.name for path in self.directory.glob(_SPLITS_FILE_PATTERN))

    def _load_splits_file(self, file_name: str) -> pd.Series:
        ids, split_codes = self._load_array(file_name, np.zeros((2, 0), np.int64))
        return pd.Series(split_codes, ids)

    def _save_splits_file(self, file_name: str, new_splits: pd.Series, stored_splits: pd.Series) -> None:
        """Saves the union of both assignments. `new_splits` takes precedence."""
        all_ids = np.concatenate([new_splits.index, stored_splits.index]).astype(np.int64)
        ids, first_indices = np.unique(all_ids, return_index=True)
        split_codes = np.concatenate([new_splits, stored_splits])[first_indices].astype(np.int64)
        self._save_array(file_name, np.stack([ids, split_codes]))

    def _load_array(self, file_name: str, default: np.ndarray) -> np.ndarray:
        path = self.directory / file_name
        remedy = "Restore it, or delete its directory, and the next run takes the splits from the champion's release."
        with translate_read_errors(path, remedy):
            return np.load(path) if path.exists() else default

    def _save_array(self, file_name: str, array: np.ndarray) -> None:
        with open_atomic(self.directory / file_name) as stream:
            np.save(stream, array)


def _get_splits_file_name(split_fractions: dict[int, float]) -> str:
    return f"validation-{split_fractions.get(VALIDATION, 0)}-test-{split_fractions.get(TEST, 0)}.npy"


def _match_release_origins(workspace_rows: np.ndarray, release_rows: np.ndarray) -> np.ndarray:
    """Returns the origin that the release has for each workspace row, or 0. Rows that share an origin get the same."""
    origins = match_known_images(workspace_rows, release_rows).origins
    release_origins = pd.Series(np.where(np.isin(origins, release_rows["origin"]), origins, 0))
    return release_origins.groupby(workspace_rows["origin"]).transform("max").to_numpy()


def _drop_duplicate_ids(rows: np.ndarray) -> np.ndarray:
    """Returns the first row for each file id, sorted by id."""
    return rows[np.unique(rows["id"], return_index=True)[1]]
