"""The view of a data directory that the readers get: without the paths in `data.exclude`, and without masks."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from components.data.sources.masks import find_masks, has_mask_word
from components.data.sources.records import has_image_suffix
from components.data.sources.scanner import DirectoryEntry, EntryKind
from components.findings import Finding, format_count, format_truncated_list

# No real file has this name, so a pattern that matches it matches every entry of a directory.
_ANY_NAME = "\x01"


class FilteredTree:
    """Scans each directory under `root` once, and records what it leaves out.

    Attributes:
        excluded_paths: The files and directories that `patterns` match.
        mask_files: The segmentation masks, if `skips_masks` is set.
    """

    def __init__(
        self,
        root: Path,
        patterns: Sequence[str],
        read_directory: Callable[[str], list[DirectoryEntry]],
        skips_masks: bool = True,
    ) -> None:
        self.root = root
        self.excluded_paths: set[str] = set()
        self.mask_files: set[str] = set()
        self.scan_directory = functools.cache(self._scan_directory)
        self._patterns = [pattern.removeprefix(".") if pattern.startswith("./") else pattern for pattern in patterns]
        self._spec = GitIgnoreSpec.from_lines(self._patterns)
        self._read_directory = read_directory
        self._skips_masks = skips_masks

    def exclude_if_matched(self, path: str, is_directory: bool = False) -> bool:
        """Records `path` as excluded if a pattern matches it, and returns whether one does."""
        if not self._patterns:
            return False
        is_matched = self._spec.match_file(self._format_for_matching(path, is_directory))
        if is_matched:
            self.excluded_paths.add(path)
        return is_matched

    def format_pattern(self, path: Path | str) -> str:
        """Returns the pattern that matches only `path`."""
        return "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", os.path.relpath(path, self.root))

    def report_skipped_paths(self) -> Iterator[Finding]:
        if self.mask_files:
            message = f"Skipped {format_count(len(self.mask_files), 'segmentation mask')}."
            yield Finding(kind="mask", message=message, paths=sorted(self.mask_files))
        if self._patterns:
            paths = sorted(self.excluded_paths)
            message = f"data.exclude skipped {format_count(len(paths), 'path')}."
            relative_paths = [self._format_for_matching(path, os.path.isdir(path)) for path in paths]
            unused_patterns = [
                pattern
                for pattern in self._patterns
                if not any(GitIgnoreSpec.from_lines([pattern]).match_files(relative_paths))
            ]
            if unused_patterns:
                message += f" Nothing matches {format_truncated_list(unused_patterns)}."
            yield Finding(kind="excluded", message=message, paths=paths)

    def _format_for_matching(self, path: str, is_directory: bool) -> str:
        return path.removeprefix(f"{self.root}/") + (f"/{_ANY_NAME}" if is_directory else "")

    def _scan_directory(self, directory: str) -> list[DirectoryEntry]:
        entries = self._read_directory(directory)
        if self._patterns:
            entries = [entry for entry in entries if not self.exclude_if_matched(entry.path, entry.is_directory)]
        if not self._skips_masks:
            return entries
        image_files = [path for path, kind, _ in entries if kind is EntryKind.FILE and has_image_suffix(path)]
        hidden_paths = set(find_masks(image_files, self._is_in_mask_directory(directory)))
        self.mask_files |= hidden_paths
        if len(image_files) < len(entries):
            hidden_paths.update(
                entry.path for entry in entries if entry.is_directory and self._has_only_masks(entry.path)
            )
        return [entry for entry in entries if entry.path not in hidden_paths] if hidden_paths else entries

    def _is_in_mask_directory(self, directory: str) -> bool:
        relative_path = os.path.relpath(directory, self.root)
        return any(map(has_mask_word, relative_path.split("/")))

    def _has_only_masks(self, directory: str) -> bool:
        if not self._is_in_mask_directory(directory):
            return False
        return bool(self._read_directory(directory)) and not self.scan_directory(directory)
