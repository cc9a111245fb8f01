"""Detects classes that were renamed, merged or swapped since the champion, from data.class_map and from the labels.

Every mapping in this module is from a class name of the champion to its current name.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from components.data.config import DataConfig
from components.data.validation.label_snapshot import LabelSnapshot
from components.findings import DataSummary, Finding, format_truncated_list

# A class has moved if a single other label now has this fraction of its images, and at least this many.
_MIN_MOVED_FRACTION = 0.9
_MIN_MOVED_IMAGES = 3


@dataclass(frozen=True)
class ChampionLabels:
    """What the champion's release records about its labels."""

    classes: list[str]
    class_map: dict[str, str]  # Its data.class_map.
    snapshot: LabelSnapshot | None  # None for a release that stored none.


def detect_class_changes(
    champion_labels: ChampionLabels, current_snapshot: LabelSnapshot, current_classes: list[str], config: DataConfig
) -> DataSummary:
    """Returns a summary with only `renamed` and the findings on changes that data.class_map does not declare."""
    declared_renames = _resolve_declared_renames(champion_labels, config.class_map, current_classes)
    inferred_names = _infer_current_names(champion_labels, current_snapshot)
    undeclared_renames = {
        old_name: new_name
        for old_name, new_name in inferred_names.items()
        if declared_renames.get(old_name, old_name) != new_name
    }
    renames = {
        old_name: new_name for old_name, new_name in (declared_renames | inferred_names).items() if old_name != new_name
    }
    mapped_champion_classes = [renames.get(name, name) for name in champion_labels.classes]
    findings = _report_class_changes(undeclared_renames, mapped_champion_classes, current_classes, config)
    return DataSummary(renamed=renames, findings=list(findings))


def _resolve_declared_renames(
    champion_labels: ChampionLabels, class_map: dict[str, str], current_classes: list[str]
) -> dict[str, str]:
    """Returns the renames that the current `class_map` implies.

    The champion's classes are the output of its own class map, so `class_map` is applied to that map's inputs.
    """
    champion_map = champion_labels.class_map
    renames = {}
    for name in champion_labels.classes:
        raw_names = [raw_name for raw_name in [name, *champion_map] if champion_map.get(raw_name, raw_name) == name]
        mapped_names = [class_map.get(raw_name, raw_name) for raw_name in raw_names]
        current_names = [mapped_name for mapped_name in mapped_names if mapped_name in current_classes]
        if current_names and name not in current_names:
            renames[name] = current_names[0]
    return renames


def _infer_current_names(champion_labels: ChampionLabels, current_snapshot: LabelSnapshot) -> dict[str, str]:
    """Returns the label that nearly all images of each champion class now have, for the classes that have one."""
    if champion_labels.snapshot is None:
        return {}
    matches = champion_labels.snapshot.match_images(current_snapshot.rows)
    # An image that had two labels and still has both has not moved.
    is_unchanged = matches["label"] == matches["previous_label"]
    matches = matches[is_unchanged | ~matches["row"].isin(matches["row"][is_unchanged])]
    transition_counts = matches.groupby(["previous_label", "label"]).size()
    # New images count toward a class's size, so that a few corrections to a pruned class are not a move.
    new_image_counts = current_snapshot.rows["label"].drop(matches["row"].unique()).value_counts()
    previous_labels = transition_counts.index.get_level_values(0)
    class_sizes = (
        transition_counts.groupby(level=0).transform("sum")
        + new_image_counts.reindex(previous_labels, fill_value=0).to_numpy()
    )
    is_dominant = (transition_counts >= _MIN_MOVED_IMAGES) & (transition_counts >= _MIN_MOVED_FRACTION * class_sizes)
    return {
        old_name: new_name
        for old_name, new_name in transition_counts.index[is_dominant]
        if old_name in champion_labels.classes
    }


def _report_class_changes(
    undeclared_renames: dict[str, str],
    mapped_champion_classes: list[str],
    current_classes: list[str],
    config: DataConfig,
) -> Iterator[Finding]:
    renames = {}
    swaps = {}
    merges = {}
    for old_name, new_name in undeclared_renames.items():
        is_rename = old_name not in current_classes and mapped_champion_classes.count(new_name) == 1
        # data.class_map cannot declare a swap, because it would also apply to the images that now have the old name.
        is_swap = old_name in mapped_champion_classes
        if is_rename:
            renames[old_name] = new_name
        if is_swap:
            swaps[old_name] = new_name
        if not is_rename and not is_swap:
            merges[old_name] = new_name

    if renames:
        message = f"The images show that classes were renamed: {_format_renames(renames)}."
        yield Finding(kind="renamed_class", message=message)
    if swaps:
        message = (
            f"Entire classes were relabeled, and other classes now have their names: {_format_renames(swaps)}. "
            "A person should confirm that this is intended."
        )
        yield Finding(kind="exchanged_class", message=message)
    if merges:
        message = f"Nearly all the images of a class have moved to another: {_format_renames(merges)}."
        if not config.allow_missing_classes:
            suggested_map = json.dumps(config.class_map | merges, ensure_ascii=False)
            message += f" If that is intended, set data.class_map to {suggested_map}. If not, move them back."
        yield Finding(kind="merged_class", message=message, refuses=not config.allow_missing_classes)


def _format_renames(renames: dict[str, str]) -> str:
    return format_truncated_list([f"{old_name} to {new_name}" for old_name, new_name in renames.items()], 20)
