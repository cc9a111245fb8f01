"""Converts the JSON and XML exports of annotation tools to records with one image each."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from components.data.names import parse_split_name
from components.data.sources.tables.table import ANNOTATION_ID_COLUMN, NoImageColumnError

_Record = dict[str, Any]


def list_json_records(file: Path, document: Any) -> Iterator[_Record]:
    """Reads an array of records, Label Studio's tasks, COCO, FiftyOne's labels.json, or an object {PATH: LABEL}."""
    match document:
        case list():
            return (record for task in document for record in _iterate_label_studio_annotations(task))
        case {"images": list(), "annotations": list(), "categories": list()}:
            return _iterate_coco_images(document)
        case {"labels": dict()}:
            return _iterate_fiftyone_images(document)
        case dict() if len(document) > 1 and not any(isinstance(value, dict | list) for value in document.values()):
            return ({"key": key, "label": label} for key, label in document.items())
    raise _create_unknown_format_error(file)


def list_cvat_records(file: Path) -> Iterator[_Record]:
    """Reads CVAT's XML for images. An image without tags takes the labels of its shapes."""
    root = ElementTree.parse(file).getroot()
    if root.tag != "annotations" or root.find("image") is None:
        raise _create_unknown_format_error(file)
    splits = {parse_split_name(image.get("subset", "")) for image in root.iter("image")}
    for image in root.iter("image"):
        labels = {element.attrib["label"] for element in image.findall("tag") or image}
        split = {"split": parse_split_name(image.get("subset", ""))} if len(splits - {""}) > 1 else {}
        yield {"path": image.attrib["name"], "label": sorted(labels), **split}


def _create_unknown_format_error(file: Path) -> NoImageColumnError:
    remedy = "To use it, convert it to a CSV file with the columns `path` and `label`."
    return NoImageColumnError(file, "its structure is not that of a supported label file", remedy)


def _iterate_coco_images(document: _Record) -> Iterator[_Record]:
    class_names = {category["id"]: str(category["name"]) for category in document["categories"]}
    labels_by_image_id = defaultdict(set)
    for annotation in document["annotations"]:
        labels_by_image_id[annotation["image_id"]].add(class_names[annotation["category_id"]])
    for image in document["images"]:
        yield {"path": image["file_name"], "label": sorted(labels_by_image_id[image["id"]])}


def _iterate_fiftyone_images(document: _Record) -> Iterator[_Record]:
    names_by_index = dict(enumerate(document.get("classes") or ()))
    for image_id, value in document["labels"].items():
        entries = value if isinstance(value, list) else [] if value is None else [value]
        targets = [entry["label"] if isinstance(entry, dict) else entry for entry in entries]
        yield {"image_id": image_id, "label": sorted({str(names_by_index.get(target, target)) for target in targets})}


def _iterate_label_studio_annotations(task: _Record) -> Iterator[_Record]:
    """Converts a task of Label Studio's JSON export to its JSON-MIN form. Yields any other record unchanged."""
    if not isinstance(task.get("data"), dict):
        yield task
        return
    annotations = [annotation for annotation in task.get("annotations", []) if not annotation.get("was_cancelled")]
    for annotation in annotations or [{"result": []}]:
        choices = defaultdict(set)
        for result in annotation["result"]:
            if "choices" in result.get("value", {}):
                choices[result["from_name"]].update(result["value"]["choices"])
        yield task["data"] | {ANNOTATION_ID_COLUMN: ""} | {name: sorted(values) for name, values in choices.items()}
