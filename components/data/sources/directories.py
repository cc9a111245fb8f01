"""Reads one directory per class, with optional split directories above or below the classes."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from components.data.names import (
    SPLIT_NAMES,
    infer_directory_splits,
    is_container_name,
    normalize_class_name,
    parse_split_name,
)
from components.data.sources.errors import SourceError
from components.data.sources.layout import (
    has_nested_splits,
    is_unlabeled_directory,
    reject_ambiguous_layout,
    skip_wrapper_directories,
)
from components.data.sources.records import ImageRecord, Source, has_image_suffix
from components.data.sources.scanner import (
    DirectoryEntry,
    DirectoryWalker,
    EntryKind,
    list_subdirectories,
    require_readable,
    scan_directory,
)
from components.findings import format_truncated_list

_SPLIT_PATTERN = "|".join(SPLIT_NAMES)
_CLASS_AND_SPLIT_PATTERN = re.compile(
    rf"(?P<leading_class>.+)[-_ ](?P<trailing_split>{_SPLIT_PATTERN})"
    rf"|(?P<leading_split>{_SPLIT_PATTERN})[-_ ](?P<trailing_class>.+)",
    re.IGNORECASE,
)


class _ClassEntry(NamedTuple):
    """An entry at the level of the class directories, with the split of the directory above it."""

    entry: DirectoryEntry
    split: str


def read_class_directories(root: Path, class_depth: int | None) -> Source:
    """Lists the images under `root`. An image outside every class directory gets an empty label.

    Args:
        root: The directory that contains the class directories or the split directories.
        class_depth: The depth of the class directories below `root` or below each split directory, from 1. None
            infers the layout.

    Raises:
        SourceError: The layout is ambiguous, or its split directories contain no classes.
    """
    entries = scan_directory(root)
    directory_splits = _find_split_directories(root, [entry for entry in entries if entry.is_directory])
    if directory_splits:
        source = _read_split_layout(root, entries, directory_splits, class_depth)
    else:
        source = _read_unsplit_layout(root, entries, class_depth)
    return source._replace(has_unconfirmed_labels=True)


def _find_split_directories(root: Path, directories: list[DirectoryEntry]) -> dict[DirectoryEntry, str]:
    """Returns the split of each split directory. The result is empty if `directories` are classes."""
    splits_by_name = infer_directory_splits([directory.name for directory in directories])
    directory_splits = {entry: splits_by_name[entry.name] for entry in directories if entry.name in splits_by_name}
    splits = set(directory_splits.values())
    # "train" can also be a class of vehicle, so the name alone does not identify a split directory.
    splits_with_classes = {split for entry, split in directory_splits.items() if list_subdirectories(entry.path)}
    has_only_split_names = bool(splits) and len(directory_splits) == len(directories)
    has_compound_name = any(name.lower() not in SPLIT_NAMES for name in splits_by_name)
    has_compound_split_pair = has_compound_name and "train" in splits and len(splits) > 1
    if not (splits_with_classes or has_only_split_names or has_compound_split_pair):
        return {}
    if "train" in splits_with_classes:
        return directory_splits
    for directory in directory_splits:
        require_readable(directory.path)
    if not splits_with_classes or "train" in splits:
        raise SourceError(
            root,
            "its split directories contain no class directories, and no table labels their images",
            "Use the layout SPLIT/CLASS/IMAGE, or add a table with the columns `path` and `label`.",
        )
    raise SourceError(
        root, f"it has a {min(splits_with_classes)} directory but no train directory that contains classes"
    )


def _read_split_layout(
    root: Path, entries: list[DirectoryEntry], directory_splits: dict[DirectoryEntry, str], class_depth: int | None
) -> Source:
    """Reads SPLIT/CLASS/IMAGE."""
    class_entries = [
        _ClassEntry(entry, split)
        for directory, split in directory_splits.items()
        for entry in scan_directory(skip_wrapper_directories(directory).path)
    ]
    unlabeled_directories = _list_unlabeled_directories(class_entries)
    class_entries = [class_entry for class_entry in class_entries if class_entry.entry not in unlabeled_directories]
    # An unusable link at the top level may be a split, so it gets a record and is reported.
    class_entries += [
        _ClassEntry(entry, "") for entry in entries if entry.kind in (EntryKind.BROKEN_LINK, EntryKind.DUPLICATE_LINK)
    ]
    if class_depth is None:
        train_directories = [entry for entry, split in class_entries if entry.is_directory and split == "train"]
        reject_ambiguous_layout(root, train_directories)
    records = _list_class_records(root, _descend_to_depth(class_entries, class_depth or 1))

    walker = DirectoryWalker()
    other_directories = [entry for entry in entries if entry.is_directory and entry not in directory_splits]
    for directory in other_directories + unlabeled_directories:
        unlabeled_records = (_create_record(leaf, "", "") for leaf in walker.iterate_leaves(directory))
        records += [record for record in unlabeled_records if record.is_declared_image]

    names = [
        entry.name if entry.name == split else f"{entry.name} ({split})" for entry, split in directory_splits.items()
    ]
    description = f"{_describe_layout(class_depth or 1)}, in the split directories {format_truncated_list(names)}"
    return Source(records=records, format_description=description)


def _read_unsplit_layout(root: Path, entries: list[DirectoryEntry], class_depth: int | None) -> Source:
    """Reads CLASS/IMAGE, CLASS/SPLIT/IMAGE, CLASS_SPLIT/IMAGE, or classes at a `class_depth` above 1."""
    class_entries = [_ClassEntry(entry, "") for entry in entries]
    if class_depth and class_depth > 1:
        records = _list_class_records(root, _descend_to_depth(class_entries, class_depth))
        records = list(_apply_parent_directories(root, records, class_depth))
        return Source(records=records, format_description=_describe_layout(class_depth))
    directories = [entry for entry in entries if entry.is_directory]
    if has_nested_splits(directories):
        records = [_apply_nested_split(root, record) for record in _list_class_records(root, class_entries)]
        return Source(records=records, format_description="one directory per class, with split directories inside")
    if class_depth is None:
        labels_and_splits = _parse_class_and_split_names([directory.name for directory in directories])
        if labels_and_splits:
            records = []
            for record in _list_class_records(root, class_entries):
                label, split = labels_and_splits.get(record.label, (record.label, record.split))
                records.append(record._replace(label=label, split=split))
            return Source(records=records, format_description="one directory per class and split")
        reject_ambiguous_layout(root, directories)
    return Source(records=_list_class_records(root, class_entries), format_description=_describe_layout(1))


def _describe_layout(class_depth: int) -> str:
    return "one directory per class" if class_depth == 1 else f"one directory per class, at depth {class_depth}"


def _descend_to_depth(class_entries: list[_ClassEntry], class_depth: int) -> list[_ClassEntry]:
    """Replaces each directory with its entries, `class_depth - 1` times."""
    for _ in range(class_depth - 1):
        class_entries = [
            _ClassEntry(child, split)
            for entry, split in class_entries
            for child in (scan_directory(entry.path) if entry.is_directory else [entry])
        ]
    return class_entries


def _list_unlabeled_directories(class_entries: list[_ClassEntry]) -> list[DirectoryEntry]:
    """Returns each directory, such as test/unknown, that is not a training class and is generic or has no sibling."""
    train_classes = {
        normalize_class_name(entry.name).casefold()
        for entry, split in class_entries
        if entry.is_directory and split == "train"
    }
    holdout_directories = [entry for entry, split in class_entries if entry.is_directory and split != "train"]
    parent_paths = [os.path.dirname(directory.path) for directory in holdout_directories]
    return [
        directory
        for directory in holdout_directories
        if normalize_class_name(directory.name).casefold() not in train_classes
        and (is_unlabeled_directory(directory.name) or parent_paths.count(os.path.dirname(directory.path)) == 1)
    ]


def _parse_class_and_split_names(names: list[str]) -> dict[str, tuple[str, str]]:
    """Returns the label and split of each name if all are like `cats_train` and `cats_test`, and otherwise {}."""
    labels_and_splits = {}
    for name in map(normalize_class_name, names):
        match = _CLASS_AND_SPLIT_PATTERN.fullmatch(name)
        if not match:
            return {}
        label = match["leading_class"] or match["trailing_class"]
        labels_and_splits[name] = (label, parse_split_name(match["trailing_split"] or match["leading_split"]))
    splits = {split for _, split in labels_and_splits.values()}
    labels = {label for label, _ in labels_and_splits.values()}
    train_labels = {label for label, split in labels_and_splits.values() if split == "train"}
    return labels_and_splits if len(splits) > 1 and len(labels) > 1 and labels == train_labels else {}


def _list_parent_names(root: Path, record: ImageRecord) -> list[str]:
    """Returns the names of the directories between `root` and the file of `record`."""
    return record.path[len(str(root)) :].split("/")[1:-1]


def _apply_nested_split(root: Path, record: ImageRecord) -> ImageRecord:
    parent_names = _list_parent_names(root, record)
    return record._replace(split=parse_split_name(parent_names[1]) if len(parent_names) > 1 else "")


def _apply_parent_directories(root: Path, records: list[ImageRecord], class_depth: int) -> Iterator[ImageRecord]:
    """Sets each record's split and `folder` slice from the directories above its class directory."""
    parse_cache: dict[tuple[str, ...], tuple[str, str]] = {}
    for record in records:
        parent_names = tuple(_list_parent_names(root, record)[: class_depth - 1])
        if parent_names not in parse_cache:
            parse_cache[parent_names] = _parse_split_and_slices(parent_names)
        split, slices = parse_cache[parent_names]
        yield record._replace(split=split, slices=slices)


def _parse_split_and_slices(names: tuple[str, ...]) -> tuple[str, str]:
    split = next(filter(None, map(parse_split_name, names)), "")
    slice_names = [
        normalize_class_name(name) for name in names if not parse_split_name(name) and not is_container_name(name)
    ]
    return split, json.dumps({"folder": "/".join(slice_names)} if slice_names else {})


def _list_class_records(root: Path, class_entries: list[_ClassEntry]) -> list[ImageRecord]:
    """Returns a record for everything under the class directories, and an unlabeled one for each image next to them."""
    walker = DirectoryWalker()
    class_directories = [class_entry for class_entry in class_entries if class_entry.entry.is_directory]
    class_directories.sort(key=lambda class_entry: _compute_claim_order(root, class_entry))
    claimed_entries = {entry: walker.claim_directory(entry) for entry, _ in class_directories}
    records = []
    for entry, split in class_entries:
        if not entry.is_directory and has_image_suffix(entry.name):
            records.append(_create_record(entry, "", split))
        elif entry.kind not in (EntryKind.FILE, EntryKind.SPECIAL_FILE):
            label = normalize_class_name(entry.name)
            leaves = list(walker.iterate_leaves(claimed_entries.get(entry, entry)))
            if not leaves:  # The trailing slash marks an empty class directory.
                leaves = [DirectoryEntry(f"{entry.path}/", EntryKind.DIRECTORY)]
            records += [_create_record(leaf, label, split) for leaf in leaves]
    return records


def _compute_claim_order(root: Path, class_entry: _ClassEntry) -> tuple[bool, int, int, bool]:
    """Returns a sort key that decides which of several overlapping class directories gets the images.

    A real directory precedes a link. Then come the deepest target, the path most like its target's, and train.
    """
    link_path = root.resolve() / Path(class_entry.entry.path).relative_to(root)
    real_path = link_path.resolve()
    common_suffix = os.path.commonprefix([link_path.parts[::-1], real_path.parts[::-1]])
    return real_path != link_path, -len(real_path.parts), -len(common_suffix), class_entry.split != "train"


def _create_record(entry: DirectoryEntry, label: str, split: str) -> ImageRecord:
    # An unreadable directory may contain images, so it counts as an unreadable image.
    is_declared_image = entry.kind is EntryKind.UNREADABLE_DIRECTORY or has_image_suffix(entry.path)
    return ImageRecord(
        entry.path, label, split, entry.path, is_declared_image=is_declared_image, listing_error=entry.error
    )
