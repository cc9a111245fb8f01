"""Decides whether the labels of a directory's images come from its tables or from its class directories."""

import os
from collections import defaultdict
from pathlib import Path

from components.data.config import NO_COLUMN, ColumnsConfig, DataConfig
from components.data.names import (
    are_batch_names,
    find_file_split,
    infer_directory_splits,
    is_container_name,
    make_printable,
)
from components.data.sources.directories import read_class_directories
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.label_values import build_label_map
from components.data.sources.layout import contains_image_files, find_wrapper_directory
from components.data.sources.records import Source
from components.data.sources.scanner import list_subdirectories
from components.data.sources.tables.agreement import (
    agrees_with,
    are_labels_consistent,
    drop_redundant_tables,
    name_class_indices,
    pair_labels,
)
from components.data.sources.tables.columns import is_label_header
from components.data.sources.tables.discovery import list_table_files
from components.data.sources.tables.manifest import Manifest, read_manifest
from components.data.sources.tables.readers import TABLE_SUFFIXES
from components.data.sources.tables.single_table import (
    create_missing_images_error,
    create_path_resolver,
    read_explicit_manifest,
    report_unused_tables,
)
from components.data.sources.tables.split_lists import apply_split_lists, select_split_lists
from components.data.sources.tables.table import NoImageColumnError, NoLabelColumnError
from components.findings import format_truncated_list

_EXPLICIT_MANIFEST_NAMES = ("manifest.csv", "manifest.tsv")


def find_table_source(path: Path, config: DataConfig) -> Source | None:
    """Returns the source for a table or for a directory that contains tables, or None for any other path."""
    if not path.is_dir():
        return read_explicit_manifest(path, config) if path.suffix.lower() in TABLE_SUFFIXES else None
    table_files = list_table_files(path)
    for file in table_files:
        if file.parent == path and file.name.lower() in _EXPLICIT_MANIFEST_NAMES:
            other_files = [other_file for other_file in table_files if other_file != file]
            return _ManifestSelector(path, config).extend_source(read_explicit_manifest(file, config), other_files)
    if not table_files:
        return None
    return _ManifestSelector(path, config).select_source(table_files)


class _ManifestSelector:
    """Reads every table of a directory, and selects the tables or the class directories as the source of labels."""

    def __init__(self, root: Path, config: DataConfig) -> None:
        self._root = root
        self._config = config
        self._resolver = create_path_resolver(root, config)
        self._directory_splits = infer_directory_splits([entry.name for entry in list_subdirectories(root)])
        self._manifests: list[Manifest] = []
        self._unlabeled_manifests: list[Manifest] = []
        self._errors: dict[Path, SourceError] = {}
        self._unused_reasons: dict[str, str] = {}

    def select_source(self, table_files: list[Path]) -> Source | None:
        """Returns the selected source, or None if the data may be inside a wrapper directory."""
        # The training table is read first, because it determines the label column of the other splits.
        for file in sorted(table_files, key=lambda file: (self._get_table_split(file) != "train", _rank_format(file))):
            self._load_manifest(file)
        directory_source, directory_error = self._read_directory_source()
        used_manifests = [] if self._config.class_depth else self._select_manifests(directory_source)
        self._raise_blocking_error(used_manifests, directory_source)
        if used_manifests:
            source = self._merge_manifests(used_manifests, directory_source)
        elif directory_source:
            source = directory_source
        elif self._has_wrapper or self._config.class_depth:
            return None
        else:
            raise self._select_error(directory_error)
        return self._apply_other_tables(source._replace(files=table_files), used_manifests)

    def extend_source(self, source: Source, table_files: list[Path]) -> Source:
        """Returns `source`, whose labels are final, with any splits that `table_files` define."""
        for file in table_files:
            self._load_manifest(file)
        return self._apply_other_tables(source._replace(files=[*source.files, *table_files]), [])

    def _apply_other_tables(self, source: Source, used_manifests: list[Manifest]) -> Source:
        """Applies the split lists, and marks each table as unread unless it is used or adds nothing to `source`."""
        used_files = _get_files(used_manifests)
        other_manifests = [manifest for manifest in self._manifests if manifest.file not in used_files]
        has_other_tables = other_manifests or self._unlabeled_manifests
        labels_by_file = {record.file: record.label for record in source.records if has_other_tables and record.label}
        agreeing_manifests = [manifest for manifest in other_manifests if agrees_with(manifest, labels_by_file)]
        # The unlabeled test.csv beside a labeled train.csv lists other images, whose ids may be the same.
        if not any(manifest.file_split for manifest in used_manifests):
            split_lists = select_split_lists([*self._unlabeled_manifests, *agreeing_manifests], source)
            source = apply_split_lists(split_lists, source) if split_lists else source
            used_manifests = used_manifests + split_lists
        index_manifests = [
            manifest
            for manifest in self._unlabeled_manifests
            if manifest.is_only_index and labels_by_file.keys() <= {record.file for record in manifest.records}
        ]
        for manifest in other_manifests:
            self._unused_reasons[str(manifest.file)] = "set data.path to this table to use it"
            self._errors[manifest.file] = SourceError(manifest.file, "it matches neither the labels nor the splits")
        read_files = _get_files([*used_manifests, *agreeing_manifests, *index_manifests])
        for file in _get_files(used_manifests):
            self._unused_reasons.pop(str(file), None)
        table_paths = set(map(str, source.files))
        return source._replace(
            records=[record for record in source.records if record.is_declared_image or record.file not in table_paths],
            findings=report_unused_tables(self._unused_reasons),
            has_unconfirmed_labels=source.has_unconfirmed_labels and not agreeing_manifests,
            table_errors={file: error for file, error in self._errors.items() if file not in read_files},
        )

    def _select_error(self, directory_error: SourceError | None) -> SourceError:
        """Prefers the error of a table that may list images, and among those one that has suggestions."""
        errors = [*self._errors.values(), *filter(None, [directory_error])]
        errors.sort(
            key=lambda error: (isinstance(error, NoImageColumnError), error is directory_error, not error.suggestions)
        )
        return errors[0] if errors else SourceError(self._root, "it contains no labeled images")

    def _get_table_split(self, file: Path) -> str:
        if file.parent != self._root and file.parent.name in self._directory_splits:
            return self._directory_splits[file.parent.name]
        return find_file_split(file.stem)

    def _find_train_manifest(self) -> Manifest | None:
        return next((manifest for manifest in self._manifests if manifest.file_split == "train"), None)

    def _load_manifest(self, file: Path) -> None:
        if "submission" in file.name.lower():
            self._unused_reasons[str(file)] = "a sample submission contains no real labels"
            return
        split = self._get_table_split(file)
        columns = self._config.columns
        try:
            try:
                self._manifests.append(
                    self._read_manifest(file, columns, self._find_train_manifest() if split else None)
                )
            except NoLabelColumnError as error:
                self._record_error(file, error)
                unlabeled_columns = columns.model_copy(update={"label": NO_COLUMN})
                self._unlabeled_manifests.append(self._read_manifest(file, unlabeled_columns, None))
        except SourceError as error:
            self._record_error(file, error)

    def _read_manifest(self, file: Path, columns: ColumnsConfig, train_manifest: Manifest | None) -> Manifest:
        manifest = read_manifest(file, columns, self._resolver, self._get_table_split(file), train_manifest)
        if not manifest.has_images():
            raise create_missing_images_error(manifest)
        return manifest

    def _record_error(self, file: Path, error: SourceError) -> None:
        self._errors[file] = error
        self._unused_reasons[str(file)] = error.describe_cause()

    def _raise_blocking_error(self, selected_manifests: list[Manifest], directory_source: Source | None) -> None:
        """Raises the error of an invalid table if ignoring that table would drop a split or leave no labels."""
        for file, error in self._errors.items():
            if isinstance(error, NoImageColumnError | NoLabelColumnError):
                continue
            drops_split = selected_manifests and self._get_table_split(file)
            if drops_split and file.suffix in {manifest.file.suffix for manifest in selected_manifests}:
                raise error
            if not (selected_manifests or directory_source or self._config.class_depth or self._has_wrapper):
                raise self._select_error(None)

    @property
    def _has_wrapper(self) -> bool:
        """Whether a wrapper directory may have labels of its own, in tables or in files that embed the images."""
        directory = find_wrapper_directory(self._root)
        while directory:
            if list_table_files(directory) or not contains_image_files(directory):
                return True
            directory = find_wrapper_directory(directory)
        return False

    def _read_directory_source(self) -> tuple[Source | None, SourceError | None]:
        """Returns the class directories if they define at least two classes, and any error from reading them."""
        root = self._root
        while wrapper_directory := find_wrapper_directory(root):
            root = wrapper_directory
        try:
            source = read_class_directories(root, self._config.class_depth)
        except SourceError as error:
            return None, error
        labels = {record.label for record in source.records if record.is_declared_image and record.label}
        labels -= {label for label, name in build_label_map(labels, self._config.class_map).items() if not name}
        if len(labels) < 2 or (any(map(is_container_name, labels)) and not self._config.class_depth):
            return None, None
        return source, None

    def _select_manifests(self, directory_source: Source | None) -> list[Manifest]:
        """Prefers one table per split if there is a training table, and otherwise the table without a split."""
        split_manifests = [manifest for manifest in self._manifests if manifest.file_split]
        unsplit_manifests = [manifest for manifest in self._manifests if not manifest.file_split]
        manifests = split_manifests if self._find_train_manifest() or not unsplit_manifests else unsplit_manifests
        manifests = drop_redundant_tables(manifests)
        if directory_source:
            manifests = self._select_informative_tables(manifests, directory_source)
        files_by_role = defaultdict(list)
        for manifest in manifests:
            files_by_role[manifest.file_split, manifest.file.parent].append(str(manifest.file))
        if len(files_by_role) < len(manifests):
            suggestions = [
                Suggestion(
                    "exclude",
                    [file for files in files_by_role.values() for file in files if file != files[index % len(files)]],
                )
                for index in range(2)
            ]
            cause = f"several tables label its images: {self._format_table_names(manifests)}"
            raise SourceError(self._root, cause, "data.path may also name one table.", suggestions=suggestions)
        return manifests

    def _select_informative_tables(self, manifests: list[Manifest], directory_source: Source) -> list[Manifest]:
        """Returns `manifests` if they add labels or splits to the class directories, and otherwise [].

        Raises:
            SourceError: A table's labels contradict directories that may be classes.
        """
        if self._config.columns.label:
            return manifests
        directory_records = {record.file: record for record in directory_source.records if record.label}
        label_pairs = pair_labels(manifests, {file: record.label for file, record in directory_records.items()})
        if label_pairs and not are_labels_consistent(label_pairs):
            if are_batch_names({label for label, _ in label_pairs}) and all(map(_has_label_header, manifests)):
                return manifests
            raise self._create_label_conflict_error(manifests, label_pairs)
        adds_labels = any(
            sum(record.file in directory_records for record in manifest.records) < len(manifest.records) / 2
            for manifest in manifests
        )
        table_splits = {
            record.split or manifest.file_split for manifest in manifests for record in manifest.records if record.label
        }
        has_directory_splits = any(record.split for record in directory_records.values())
        adds_splits = not has_directory_splits and len(table_splits - {""}) > 1
        if adds_labels or adds_splits:
            return [name_class_indices(manifest, label_pairs) for manifest in manifests]
        return []

    def _create_label_conflict_error(
        self, manifests: list[Manifest], label_pairs: list[tuple[str, str]]
    ) -> SourceError:
        directory_labels = format_truncated_list(sorted({label for label, _ in label_pairs}))
        table_labels = format_truncated_list(sorted({label for _, label in label_pairs}))
        label_columns = manifests[0].column_mapping.labels
        suggestions = [Suggestion("columns.label", label_columns[0])] if len(label_columns) == 1 else []
        return SourceError(
            self._root,
            f"the classes could be its directories ({directory_labels}) "
            f"or the labels in {self._format_table_names(manifests)} ({table_labels})",
            "" if suggestions else "For the table's labels, set data.path to it.",
            suggestions=[*suggestions, Suggestion("class_depth", 1)],
        )

    def _merge_manifests(self, manifests: list[Manifest], directory_source: Source | None) -> Source:
        """Returns the records of `manifests`, and those of the class directories of any split without a table."""
        noun = "table" if len(manifests) == 1 else "tables"
        column_description = manifests[-1].column_mapping.format_description()
        description = f"the {noun} {self._format_table_names(manifests)}, with {column_description}"
        table_splits = {manifest.file_split for manifest in manifests}
        records = []
        if directory_source and all(table_splits):
            # A split without a table may have class directories, as in Tiny ImageNet.
            records = [
                record
                for record in directory_source.records
                if record.label and record.split not in ("", *table_splits)
            ]
            if records:
                description += f", and otherwise {directory_source.format_description}"
        for manifest in manifests:
            # A lone train.csv defines no split, so its images are split automatically.
            split = manifest.file_split if len(table_splits) > 1 or records else ""
            records += [
                record._replace(split=split) if split and not record.split else record for record in manifest.records
            ]
        return Source(records=records, format_description=description)

    def _format_table_names(self, manifests: list[Manifest]) -> str:
        relative_paths = [os.path.relpath(manifest.file, self._root) for manifest in manifests]
        return format_truncated_list([make_printable(path) for path in relative_paths])


def _get_files(manifests: list[Manifest]) -> set[Path]:
    return {manifest.file for manifest in manifests}


def _rank_format(file: Path) -> int:
    return TABLE_SUFFIXES.index(file.suffix.lower())


def _has_label_header(manifest: Manifest) -> bool:
    """Returns False if the label column was only inferred by elimination."""
    label_columns = manifest.column_mapping.labels
    return len(label_columns) > 1 or is_label_header(label_columns[0])
