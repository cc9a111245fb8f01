"""Resolves a table's cell to an image file: by its path, by a suffix of its path, or by its name without extension."""

import os
import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from components.data.names import infer_directory_splits, normalize_class_name, parse_split_name
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.records import has_image_suffix, sample_evenly
from components.data.sources.scanner import EntryKind, walk_tree
from components.storage.bucket_cache import BucketCache
from components.storage.buckets import is_bucket

_SAMPLE_SIZE = 40
_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")  # Label Studio prepends this to the name of an uploaded file.


class _FileMatch(NamedTuple):
    file: str  # Empty if no file matches.
    is_full_match: bool  # The file's path ends with all the components of the cell.


class ImagePathResolver:
    """Finds images under `root`. The tree is scanned lazily, only if the cells are not plain relative paths."""

    def __init__(self, root: Path) -> None:
        self.root = str(root)
        self._bucket_cache = BucketCache.find_enclosing_cache(root)

    @cached_property
    def image_files(self) -> list[str]:
        """The path of every image under `root`."""
        entries = walk_tree(self.root)
        return [entry.path for entry in entries if entry.kind is EntryKind.FILE and has_image_suffix(entry.path)]

    @cached_property
    def _files_by_path_suffix(self) -> dict[str, list[str]]:
        files_by_path_suffix = defaultdict(list)
        for file in self.image_files:
            for path_suffix in _list_path_suffixes(file[len(self.root) :]):
                files_by_path_suffix[path_suffix].append(file)
        return files_by_path_suffix

    @cached_property
    def _files_by_upload_name(self) -> dict[str, list[str]]:
        files_by_upload_name = defaultdict(list)
        for file in self.image_files:
            files_by_upload_name[_format_upload_name(file)].append(file)
        return files_by_upload_name

    @cached_property
    def _stems(self) -> set[str]:
        return {file[file.rfind("/") + 1 : file.rfind(".")] for file in self.image_files}

    @cached_property
    def _top_level_splits(self) -> dict[str, str]:
        top_level_names = {file[len(self.root) + 1 :].partition("/")[0] for file in self.image_files}
        return infer_directory_splits(list(top_level_names))

    def is_image_column(self, base_directory: Path, cells: list[str]) -> bool:
        """Returns whether a sample of `cells` is mostly distinct, and mostly resolves to images."""
        sample = sample_evenly(cells, _SAMPLE_SIZE)
        if len(set(sample)) < len(sample) / 2:
            return False
        match_count = sum(
            _is_existing_file(self._join_path(base_directory, cell)) or bool(self._match_path_suffix(cell)[0])
            for cell in sample
        )
        return match_count > len(sample) / 2

    def resolve_paths(self, base_directory: Path, cells: list[str], splits: list[str], labels: list[str]) -> list[str]:
        """Returns the file for each of `cells`. A cell without a match is treated as relative to `base_directory`.

        Each row's split and label select among several files with the same name.

        Raises:
            SourceError: A cell matches several files equally well.
        """
        joined_paths = [self._join_path(base_directory, cell) for cell in cells]
        sample = sample_evenly(joined_paths, _SAMPLE_SIZE)
        if sum(map(os.path.lexists, sample)) >= len(sample) / 2:
            return joined_paths
        matches = [
            _FileMatch(path, is_full_match=True) if _is_existing_file(path) else self._select_file(cell, split, label)
            for path, cell, split, label in zip(joined_paths, cells, splits, labels, strict=True)
        ]
        # A partial match is discarded if another cell matches the same file, since it may be a different image.
        cell_counts = Counter(match.file for match, _ in set(zip(matches, cells, strict=True)))
        return [
            match.file if match.file and (match.is_full_match or cell_counts[match.file] == 1) else path
            for match, path in zip(matches, joined_paths, strict=True)
        ]

    def _infer_file_split(self, file: str) -> str:
        """Returns the split that the directories between `root` and `file` denote, or ""."""
        parent_names = file[len(self.root) + 1 :].split("/")[:-1]
        if not parent_names:
            return ""
        split = next(filter(None, map(parse_split_name, parent_names)), "")
        return split or self._top_level_splits.get(parent_names[0], "")

    def _join_path(self, base_directory: Path, cell: str) -> str:
        if cell.startswith(("s3://", "gs://")):
            return cell
        path = os.path.normpath(os.path.join(base_directory, cell.replace("\\", "/")))
        # Only the objects under `root` have been downloaded. Any other becomes a URL, and is downloaded later.
        if self._bucket_cache and not path.startswith(f"{self.root}/"):
            return self._bucket_cache.replace_paths_with_urls(path)
        return path

    def _match_path_suffix(self, cell: str) -> tuple[list[str], bool]:
        """Returns the files that share the longest path suffix with `cell`, and whether that suffix is all of it."""
        path = cell.replace("\\", "/")
        if "://" in path or path.startswith("/data/"):  # Label Studio puts a local file's path in the parameter `d`.
            path = unquote(path.partition("?d=")[2] or path.partition("?")[0])
        path_suffixes = _list_path_suffixes(path)
        if not path_suffixes:
            return [], False
        stem = path_suffixes[-1]
        # The index is expensive, and the cells of an unrelated table need not wait for it.
        for path_suffix in path_suffixes if stem in self._stems or not stem.isascii() else ():
            if path_suffix in self._files_by_path_suffix:
                return self._files_by_path_suffix[path_suffix], path_suffix == path_suffixes[0]
        if "/upload/" in path or _UPLOAD_PREFIX_PATTERN.match(stem):
            return self._files_by_upload_name.get(_UPLOAD_PREFIX_PATTERN.sub("", stem), []), False
        return [], False

    def _select_file(self, cell: str, split: str, label: str) -> _FileMatch:
        files, is_full_match = self._match_path_suffix(cell)
        if split:
            # Kaggle data sets number both their training and their test images from 0.
            allowed_splits = ("", split, "validation" if split == "test" else "train")
            files = [file for file in files if self._infer_file_split(file) in allowed_splits]
        if len(files) > 1:
            tie_breakers = (
                lambda file: self._infer_file_split(file) == (split or "train"),
                lambda file: file.endswith(os.path.splitext(cell)[1]),
                lambda file: normalize_class_name(os.path.basename(os.path.dirname(file))) == label,
            )
            for is_preferred in tie_breakers:
                files = list(filter(is_preferred, files)) or files
        if len(files) > 1:
            paths = [os.path.relpath(file, self.root) for file in files[:2]]
            raise SourceError(
                self.root,
                f"the table's cell {cell!r} matches both {paths[0]} and {paths[1]}",
                "Full paths in the table, with extensions, are never ambiguous.",
                suggestions=[Suggestion("columns.folder", os.path.dirname(path) or ".") for path in paths],
            )
        return _FileMatch(files[0], is_full_match) if files else _FileMatch("", is_full_match=False)


def _format_upload_name(file: str) -> str:
    """Returns the stem as Label Studio stores an upload: spaces become underscores, and punctuation is removed."""
    return re.sub(r"[^-\w.]", "", _list_path_suffixes(file)[-1].replace(" ", "_"))


def _is_existing_file(path: str) -> bool:
    """A bucket URL is assumed to exist, because a local file with the same name would be a different image."""
    return is_bucket(path) or os.path.isfile(path)


def _list_path_suffixes(path: str) -> list[str]:
    """Returns a/b/c, b/c and c for a/b/c.jpg."""
    if has_image_suffix(path):
        path = os.path.splitext(path)[0]
    parts = [part for part in normalize_class_name(path).split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]
