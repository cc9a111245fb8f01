"""Infers from the names and nesting of directories which of them are classes, and rejects ambiguous layouts."""

import os
import re
from collections import Counter
from pathlib import Path

from components.data.names import (
    are_batch_names,
    infer_directory_splits,
    is_container_name,
    is_unlabeled_name,
    list_non_split_words,
    parse_split_name,
    split_words,
)
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.records import has_image_suffix
from components.data.sources.scanner import DirectoryEntry, EntryKind, list_subdirectories, scan_directory, walk_tree
from components.findings import format_truncated_list

# Inside a class directory, a date or a name such as `batch_2` denotes an acquisition batch and not a class.
_BATCH_NAME_PATTERN = re.compile(
    r"(\d{4}([-_. ]?\d\d){1,2}.*|(batch|part|day|night|week|session|run|video|clip|scene|patient|subject)[\W_]*\d+)",
    re.IGNORECASE,
)
# Unlike `subject_2` or `day_2`, these are never the classes.
_UPLOAD_NAME_PATTERN = re.compile(r"(batch|part|chunk|shard|upload|export)[\W_]*\d+|\d{4}-\d\d-\d\d", re.IGNORECASE)
# A repository keeps illustrations and results in these.
_NON_CLASS_NAMES = {
    "example", "examples", "sample", "samples", "demo", "doc", "docs", "assets", "figs", "figures", "plots", "results",
    "output", "outputs", "predictions", "readme", "notebooks", "thumbnails", "images", "img", "imgs",
}  # fmt: skip
# These can be classes, but not beside a directory that itself contains classes.
_ILLUSTRATION_NAMES = {"screenshots", "media", "resources", "gallery"}
_MAX_INCIDENTAL_FRACTION = 0.1
_MIN_DOMINANT_FRACTION = 0.8
_ANNOTATION_NAMES = {"annotation", "annotations", "mask", "masks", "labels", "segmentations", "thumbnails"}
_METADATA_NAMES = {"meta", "metadata", "splits", "lists", "imagesets", "main"}
_FIRST_LEVEL = Suggestion("class_depth", 1)
_MASK_NAMES = ["masks", "mask", "Masks"]


def contains_images(directory: Path | str) -> bool:
    """Returns whether an entry directly in `directory` has an image suffix."""
    return any(has_image_suffix(entry.path) for entry in scan_directory(directory))


def contains_image_files(directory: Path | str) -> bool:
    """Returns whether a file at any depth in `directory` has an image suffix."""
    return any(has_image_suffix(entry.path) for entry in walk_tree(directory))


def list_shard_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Returns the files with `suffixes` among `path`, its entries, and those of its split and `data` directories."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith(suffixes) else []
    entries = scan_directory(path)
    for subdirectory in list_subdirectories(path):
        if parse_split_name(subdirectory.name) or subdirectory.name == "data":
            entries += scan_directory(subdirectory.path)
    return [Path(file) for file, kind, _ in entries if kind is EntryKind.FILE and file.lower().endswith(suffixes)]


def is_unlabeled_directory(name: str) -> bool:
    """Returns whether `name`, such as `images` or `no_label`, denotes images that have no class."""
    return is_container_name(name) or is_unlabeled_name(name) or name.lower() == "dummy"


def is_auxiliary_directory(name: str) -> bool:
    """Returns whether `name`, such as `data` or `annotations`, denotes a directory that may contain tables."""
    return is_container_name(name) or name.lower() in _ANNOTATION_NAMES or name.lower() in _METADATA_NAMES


def find_wrapper_directory(root: Path) -> Path | None:
    """Returns the single subdirectory that contains all the data, as in many archives, or None."""
    candidates = list_subdirectories(root)
    for candidate in candidates:
        if not (parse_split_name(candidate.name) or contains_images(candidate.path)) and all(
            _is_incidental(other, candidate) for other in candidates if other != candidate
        ):
            return Path(candidate.path)
    return None


def _is_incidental(directory: DirectoryEntry, data_directory: DirectoryEntry) -> bool:
    """Returns whether `directory` is neither a class nor a split beside `data_directory`, such as code or figures."""
    name = directory.name
    is_container = is_container_name(data_directory.name)
    if is_container and is_auxiliary_directory(name) and not is_container_name(name):
        return True
    if parse_split_name(name):
        return False
    is_illustration = _is_non_class_name(name) or name.lower() in _ILLUSTRATION_NAMES
    if not (is_container or is_illustration or is_unlabeled_name(name)):
        has_only_other_files = not any(_may_be_image(entry.path) for entry in walk_tree(directory.path))
        return has_only_other_files and bool(scan_directory(directory.path)) and _count_images(data_directory) > 0
    image_count = _count_images(directory)
    data_image_count = _count_images(data_directory)
    child_names = {child.name for child in list_subdirectories(directory.path) if contains_image_files(child.path)}
    if not data_image_count:  # It may have files that embed images.
        return is_container and not child_names
    if is_unlabeled_name(name) or (is_illustration and not child_names and image_count <= data_image_count):
        return True
    has_same_classes = any(child.name in child_names for child in list_subdirectories(data_directory.path))
    return not has_same_classes and image_count <= _MAX_INCIDENTAL_FRACTION * data_image_count


def _is_non_class_name(name: str) -> bool:
    words = split_words(name)
    is_numbered = any(map(str.isdigit, name))
    return (
        bool(words)
        and not is_numbered
        and words[0] in _NON_CLASS_NAMES
        and not list_non_split_words(" ".join(words[1:]))
    )


def _may_be_image(path: str) -> bool:
    return has_image_suffix(path) or "." not in os.path.basename(path)


def _count_images(directory: DirectoryEntry) -> int:
    return sum(has_image_suffix(entry.path) for entry in walk_tree(directory.path))


def skip_wrapper_directories(directory: DirectoryEntry) -> DirectoryEntry:
    """Descends through single subdirectories, as in `train/images` or `seg_train/seg_train`, to reach the classes."""
    while True:
        children = list_subdirectories(directory.path)
        if len(children) != 1 or not _is_wrapper(children[0], directory.name):
            return directory
        directory = children[0]


def _is_wrapper(directory: DirectoryEntry, parent_name: str) -> bool:
    if contains_images(directory.path) or not list_subdirectories(directory.path):
        return False
    words = list_non_split_words(directory.name)
    repeats_parent_name = bool(words) and words == list_non_split_words(parent_name)
    return is_container_name(directory.name) or bool(parse_split_name(directory.name)) or repeats_parent_name


def has_nested_splits(class_directories: list[DirectoryEntry]) -> bool:
    """Returns whether the layout is CLASS/SPLIT/IMAGE."""
    splits: set[str] = set()
    for directory in class_directories:
        children = list_subdirectories(directory.path)
        child_splits = {parse_split_name(child.name) for child in children}
        if "" in child_splits or (not children and contains_images(directory.path)):
            return False
        if any(list_subdirectories(child.path) and not contains_images(child.path) for child in children):
            return False
        splits |= child_splits
    return "train" in splits and len(splits) > 1


def reject_ambiguous_layout(root: Path, class_directories: list[DirectoryEntry]) -> None:
    """Raises SourceError if the presumed `class_directories` under `root` could well be something else."""
    class_names = sorted({directory.name for directory in class_directories})
    _reject_nested_data_set(class_directories, class_names)
    _reject_mask_directories(root, class_directories)
    is_generic = [is_container_name(name) or name.lower() in _ANNOTATION_NAMES for name in class_names]
    if not all(is_generic):
        _reject_non_class_directories(root, class_directories)
    _reject_repeated_subdirectories(root, class_directories, class_names)
    if len(class_names) > 1 and (all(is_generic) or all(map(_UPLOAD_NAME_PATTERN.fullmatch, class_names))):
        raise SourceError(
            root,
            f"its directories ({format_truncated_list(class_names)}) do not look like classes, "
            "and no table labels their images",
            "Add a table with the columns `path` and `label`.",
            suggestions=[_FIRST_LEVEL],
        )
    _reject_dominant_subtree(root, class_directories)


def _reject_non_class_directories(root: Path, class_directories: list[DirectoryEntry]) -> None:
    directories = [
        directory
        for directory in class_directories
        if (_is_non_class_name(directory.name) or (len(class_directories) > 2 and _is_holdout_name(directory.name)))
        and contains_image_files(directory.path)
    ]
    if directories and len(class_directories) > 1:
        names = format_truncated_list([directory.name for directory in directories])
        suggestions = [Suggestion("exclude", [directory.path for directory in directories]), _FIRST_LEVEL]
        raise SourceError(root, f"some of its directories may not be classes: {names}", suggestions=suggestions)


def _is_holdout_name(name: str) -> bool:
    return parse_split_name(name) not in ("", "train") and name.lower() != "valid"


def _reject_dominant_subtree(root: Path, class_directories: list[DirectoryEntry]) -> None:
    """Rejects a directory that has nearly all the images, in what may be the real class directories."""
    nested_directories = [directory for directory in class_directories if not contains_images(directory.path)]
    if not nested_directories or len(class_directories) < 2:
        return
    image_counts = {directory: _count_images(directory) for directory in class_directories}
    largest = max(nested_directories, key=image_counts.__getitem__)
    names = [child.name for child in list_subdirectories(largest.path) if not _BATCH_NAME_PATTERN.fullmatch(child.name)]
    is_dominant = image_counts[largest] > _MIN_DOMINANT_FRACTION * sum(image_counts.values())
    if (is_dominant or is_container_name(largest.name)) and len(names) > 1 and not are_batch_names(names):
        other_paths = [directory.path for directory in class_directories if directory != largest]
        raise SourceError(
            root,
            f"the classes could be its directories, or those in {largest.name}",
            suggestions=[Suggestion("exclude", other_paths), _FIRST_LEVEL],
        )


def _reject_nested_data_set(class_directories: list[DirectoryEntry], class_names: list[str]) -> None:
    for directory in class_directories:
        # Probing three names avoids listing every class directory.
        if not _has_any_subdirectory(directory, class_names[:3]):
            continue
        child_names = {child.name for child in list_subdirectories(directory.path)}
        repeated_names = sorted(child_names.intersection(class_names) - {directory.name})
        if len(repeated_names) > 1:
            raise SourceError(
                directory.path,
                f"it is next to the classes {format_truncated_list(repeated_names)}, "
                "and contains directories with the same names",
                "data.path may also name it.",
                suggestions=[Suggestion("exclude", [directory.path]), _FIRST_LEVEL],
            )


def _reject_mask_directories(root: Path, class_directories: list[DirectoryEntry]) -> None:
    names = [directory.name for directory in class_directories if _has_any_subdirectory(directory, _MASK_NAMES)]
    if len(names) > 1:
        mask_paths = [f"{directory.path}/{name}" for directory in class_directories for name in _MASK_NAMES]
        mask_paths = list(filter(os.path.isdir, mask_paths))
        raise SourceError(
            root,
            f"class directories such as {names[0]} contain a directory of masks, which would be used for training",
            suggestions=[Suggestion("exclude", mask_paths), _FIRST_LEVEL],
        )


def _reject_repeated_subdirectories(
    root: Path, class_directories: list[DirectoryEntry], class_names: list[str]
) -> None:
    """Rejects a layout such as SITE/CLASS/IMAGE, where most top-level directories have the same subdirectories."""
    min_repeat_count = max(2, len(class_directories) / 2)
    name_counts: Counter[str] = Counter()
    depths = set()
    parent_count = 0
    for index, directory in enumerate(class_directories):
        remaining_count = len(class_directories) - index
        if parent_count + remaining_count < min_repeat_count:
            break  # No name can reach `min_repeat_count`.
        children, depth = _find_nested_class_candidates(directory)
        if children:
            name_counts.update({child.name for child in children if not _BATCH_NAME_PATTERN.fullmatch(child.name)})
            depths.add(depth)
            parent_count += 1
    repeated_names = sorted(
        name for name, count in name_counts.items() if count >= min_repeat_count and not is_container_name(name)
    )
    if len(repeated_names) > 1 and len(repeated_names) >= len(name_counts) / 2:
        has_one_depth = len(depths) == 1
        raise SourceError(
            root,
            f"the classes could be {format_truncated_list(class_names)}, "
            f"or the subdirectories that repeat inside those: {format_truncated_list(repeated_names)}",
            "" if has_one_depth else "For the second, move those directories to one depth.",
            suggestions=[_FIRST_LEVEL, Suggestion("class_depth", min(depths))] if has_one_depth else [_FIRST_LEVEL],
        )


def _has_any_subdirectory(directory: DirectoryEntry, names: list[str]) -> bool:
    if not any(os.path.isdir(os.path.join(directory.path, name)) for name in names):
        return False
    return any(child.name in names for child in list_subdirectories(directory.path))  # It may be filtered out.


def _find_nested_class_candidates(directory: DirectoryEntry) -> tuple[list[DirectoryEntry], int]:
    """Returns the descendants of `directory` that could be classes, and their depth, where `directory` has depth 1."""
    entries = scan_directory(directory.path)
    depth = 2
    while True:
        subdirectories = [entry for entry in entries if entry.is_directory]
        if sum(has_image_suffix(entry.path) for entry in entries) > len(subdirectories):
            return [], depth
        names = [subdirectory.name for subdirectory in subdirectories]
        is_wrapper_level = len(names) == 1 and is_container_name(names[0])
        if not is_wrapper_level and not infer_directory_splits(names):
            return subdirectories, depth
        entries = [entry for subdirectory in subdirectories for entry in scan_directory(subdirectory.path)]
        depth += 1
