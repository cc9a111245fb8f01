"""Writes small sources, and summarizes how they are read."""

import re
import shlex
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from components.data.config import DataConfig
from components.data.sources.errors import SourceError
from components.data.sources.listing import SourceListing
from pipeline.config.overrides import load_overrides, parse_override
from tests.helpers import encode_test_image, make_image

PHOTO = encode_test_image(make_image(0), "JPEG")
MASK = encode_test_image(Image.fromarray(np.tri(32, dtype=np.uint8) * 255))
IMAGES = [
    {
        "index": index,
        "id": f"img_{index:03}",
        "label": ["cat", "dog"][index % 2],
        "number": index % 2,
        "site": ["north", "south"][index // 2 % 2],
        "batch": index // 2 % 2,
        "split": "train" if index < 8 else "test",
    }
    for index in range(12)
]
CLASSES = {("cat", ""): 6, ("dog", ""): 6}
NUMBERED_CLASSES = {("0", ""): 6, ("1", ""): 6}
SPLIT_CLASSES = {("cat", "train"): 4, ("dog", "train"): 4, ("cat", "test"): 2, ("dog", "test"): 2}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(root, template, content=PHOTO, images=IMAGES):
    for image in images:
        write_file(root / template.format(**image), content)


def format_rows(template, split=None):
    return "".join(template.format(**image) + "\n" for image in IMAGES if split in (None, image["split"]))


def create_listing(root, config=None, **settings):
    return SourceListing(root, root.parent / "workspace/unpacked", config or DataConfig(**settings))


def count_images(root, config=None, **settings):
    records = create_listing(root, config, **settings).list_records()
    return Counter((record.label, record.split) for record in records if record.label and record.is_declared_image)


def count_unlabeled(root):
    return sum(not record.label for record in create_listing(root).list_records())


def count_finding_paths(root, **settings):
    return {finding.kind: len(finding.paths) for finding in create_listing(root, **settings).build_summary().findings}


def follow_remedies(root, expected_text):
    """Asserts a refusal, and returns the images that each printed command-line setting gives."""
    with pytest.raises(SourceError, match=re.escape(expected_text)) as error_info:
        create_listing(root)
    results = []
    for options in re.findall(r"(--set .*?) to read", error_info.value.remedy):
        overrides = load_overrides(None, list(map(parse_override, shlex.split(options)[1::2])))
        results.append(count_images(root, overrides.build_config().data))
    return results
