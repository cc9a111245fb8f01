"""The validation rules that refuse training data."""

from collections.abc import Iterator

from components.data.config import DataConfig
from components.data.validation.checks import format_unreadable_cause
from components.findings import DataRefusedError, DataSummary, Finding, format_count, format_truncated_list


def enforce_data_rules(
    audit_summary: DataSummary, validation_summary: DataSummary, champion_classes: list[str], config: DataConfig
) -> DataSummary:
    """Returns ImageAudit's summary with the findings of the rules and of ExampleValidator added.

    Raises DataRefusedError if any finding refuses the data.
    """
    summary = audit_summary.model_copy(update={"renamed": validation_summary.renamed})
    rule_findings = list(check_data_rules(summary, champion_classes, config))
    summary.findings = [*audit_summary.findings, *rule_findings, *validation_summary.findings]
    summary.thumbnails = audit_summary.thumbnails | validation_summary.thumbnails
    refusal_messages = [finding.message for finding in summary.findings if finding.refuses]
    if refusal_messages:
        raise DataRefusedError(" ".join(refusal_messages), summary)
    return summary


def check_data_rules(summary: DataSummary, champion_classes: list[str], config: DataConfig) -> Iterator[Finding]:
    """Yields a finding for each rule that the data violates. `champion_classes` is empty if there is no champion."""
    yield from _check_unreadable_fraction(summary, config)
    yield from _check_minimum_size(summary)
    yield from _check_class_overlap(summary)
    yield from _check_class_map(summary, champion_classes, config)
    yield from _check_champion_classes(summary, champion_classes, config)


def _check_unreadable_fraction(summary: DataSummary, config: DataConfig) -> Iterator[Finding]:
    unreadable_count = sum(len(finding.paths) for finding in summary.findings if finding.kind == "unreadable")
    if unreadable_count > config.max_unreadable * summary.files_tried:
        message = (
            f"{unreadable_count:,} of {summary.files_tried:,} files are unreadable, more than data.max_unreadable "
            f"({config.max_unreadable:.0%}). {format_unreadable_cause(summary.findings)} Repair or remove them."
        )
        yield Finding(kind="too_many_unreadable", message=message, refuses=True)


def _check_minimum_size(summary: DataSummary) -> Iterator[Finding]:
    """Requires two classes, and an image in every split."""
    empty_splits = [split for split, count in summary.counts.items() if not count]
    if len(summary.classes) < 2:
        class_list = format_truncated_list(summary.classes) or "none"
        message = (
            f"The training data has {format_count(len(summary.classes), 'class')} ({class_list}), and needs at "
            "least 2. Give each class its own directory or label."
        )
        leak_finding = _get_finding(summary, "leak")
        if leak_finding:
            message += f" Data leakage may be the cause: {leak_finding.message}"
        yield Finding(kind="too_few_classes", message=message, refuses=True)
    elif empty_splits:
        message = f"There are too few unrelated images to hold out any for {' or '.join(empty_splits)}. Add more."
        regrouped_finding = _get_finding(summary, "regrouped")
        if regrouped_finding:
            message += f" {regrouped_finding.message}"
        yield Finding(kind="too_few_images", message=message, refuses=True)


def _check_class_overlap(summary: DataSummary) -> Iterator[Finding]:
    test_classes = [label for label, counts in summary.class_counts.items() if counts["test"]]
    if test_classes and summary.classes and set(test_classes).isdisjoint(summary.classes):
        message = (
            f"The test split's classes ({format_truncated_list(test_classes)}) are none of the training split's "
            f"({format_truncated_list(summary.classes)}). If they are other names for them, set data.class_map."
        )
        yield Finding(kind="no_shared_class", message=message, refuses=True)


def _check_class_map(summary: DataSummary, champion_classes: list[str], config: DataConfig) -> Iterator[Finding]:
    unused_keys = sorted(config.class_map.keys() - {*summary.mapped, *champion_classes})
    if unused_keys:
        message = (
            "data.class_map names classes that neither the data nor the champion has: "
            f"{format_truncated_list(unused_keys, 20)}."
        )
        yield Finding(kind="unused_class_map", message=message)


def _check_champion_classes(summary: DataSummary, champion_classes: list[str], config: DataConfig) -> Iterator[Finding]:
    missing_classes = [label for label in champion_classes if summary.renamed.get(label, label) not in summary.classes]
    if not missing_classes:
        return
    message = f"Classes of the champion have no training images: {format_truncated_list(sorted(missing_classes), 20)}."
    if not config.allow_missing_classes:
        message += (
            " If they were renamed or merged, set data.class_map to {old: new}. Otherwise restore the images, "
            "use another `name`, or set data.allow_missing_classes."
        )
    yield Finding(kind="vanished_class", message=message, refuses=not config.allow_missing_classes)


def _get_finding(summary: DataSummary, kind: str) -> Finding | None:
    return next((finding for finding in summary.findings if finding.kind == kind), None)
