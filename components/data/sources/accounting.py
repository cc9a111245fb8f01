"""Accounts for every file in a data directory: it is used, it is skipped for a stated reason, or it stops the run."""

import os
from pathlib import Path

from components.data.config import DataConfig
from components.data.names import SPLIT_NAMES, make_printable, split_words
from components.data.sources.errors import SourceError, Suggestion
from components.data.sources.records import ImageRecord, Source, has_image_suffix
from components.data.sources.references import find_foreign_label_files, find_referring_files
from components.findings import Finding, format_count, format_truncated_list

_SPLIT_WORDS = {*SPLIT_NAMES, "split", "splits", "partition", "partitions", "holdout", "fold", "folds"}
_NO_LABEL_REASON = "it has no label"


def account_for_files(source: Source, files: list[str], root: Path, config: DataConfig) -> Source:
    """Returns `source` with an unlabeled record for each other image among `files`, and a finding on the rest.

    Raises:
        SourceError: A file that was not read names the images, and may therefore have their labels or splits.
    """
    known_files = {record.file for record in source.records} | set(map(str, source.files))
    other_files = [file for file in files if file not in known_files]
    skipped_links = tuple(f"{record.file}/" for record in source.records if record.listing_error) if other_files else ()
    other_files = [file for file in other_files if not file.startswith(skipped_links)]
    unused_files = [file for file in other_files if not has_image_suffix(file)]
    if not config.class_depth:
        _reject_unread_label_files(source, unused_files, root)
    findings = list(source.findings)
    if unused_files:
        names = format_truncated_list([os.path.relpath(file, root) for file in unused_files])
        message = f"Did not use {format_count(len(unused_files), 'file')}, in no format of images or labels: {names}."
        findings.append(Finding(kind="unused_file", message=message, paths=unused_files))
    unlabeled_records = [
        ImageRecord(file, "", "", file, is_declared_image=False, listing_error=_NO_LABEL_REASON)
        for file in other_files
        if has_image_suffix(file)
    ]
    return source._replace(records=[*source.records, *unlabeled_records], findings=findings)


def _reject_unread_label_files(source: Source, unused_files: list[str], root: Path) -> None:
    read_stems = {os.path.splitext(file)[0] for file in source.files if file not in source.table_errors}
    candidates = [*map(str, source.table_errors), *unused_files]
    candidates += [record.file for record in source.records if not (record.is_declared_image or record.listing_error)]
    # train.json beside train.txt is another form of it.
    unread_files = [
        file
        for file in dict.fromkeys(candidates)
        if os.path.splitext(file)[0] not in read_stems and not file.endswith("/")
    ]
    if not source.has_unconfirmed_labels:
        has_splits = any(record.split for record in source.records)
        unread_files = [] if has_splits else [file for file in unread_files if _has_split_word(file)]
    if not unread_files:
        return
    image_files = [record.file for record in source.records if record.label and record.is_declared_image]
    referring_files = find_referring_files(unread_files, image_files)
    if source.has_unconfirmed_labels and not referring_files:
        class_names = {record.label for record in source.records if record.label and record.is_declared_image}
        referring_files = find_foreign_label_files(unread_files, class_names) if class_names else []
    if referring_files:
        raise _create_unread_file_error(source, referring_files, root)


def _has_split_word(file: str) -> bool:
    return not _SPLIT_WORDS.isdisjoint(split_words(os.path.basename(file)))


def _create_unread_file_error(source: Source, referring_files: list[str], root: Path) -> SourceError:
    file = Path(referring_files[0])
    subject = "it seems to describe the images"
    if len(referring_files) > 1:
        other_name = make_printable(os.path.relpath(referring_files[1], root))
        subject = f"it and others, such as {other_name}, seem to describe the images"
    if source.has_unconfirmed_labels:
        consequence = "so it may have other labels or splits than the directories give"
        suggestion = Suggestion("class_depth", 1)
    else:
        consequence = "so it may define their splits"
        suggestion = Suggestion("exclude", referring_files)
    error = source.table_errors.get(file) or SourceError(
        file,
        "it is not a label file that can be used here",
        "To use it, convert it to a CSV file with the columns `path` and `label`.",
    )
    return SourceError(
        file,
        f"{error.cause}, and {subject}, {consequence}",
        error.remedy,
        error.location,
        [*error.suggestions, suggestion],
    )
