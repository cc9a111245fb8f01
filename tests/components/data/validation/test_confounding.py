import json

import pandas as pd
import pytest

from components.data.validation.confounding import check_confounding

CLASSES = ["bag", "coat", "sandal", "shirt", "sneaker"]


def find_confounders(*batches, mapped_classes=()):
    """Each batch is its image count for each of its classes, those classes, a path pattern, and its metadata."""
    rows = [
        {
            "path": f"/data/{pattern.format(label)}/{batch_index}-{index}.png",
            "label": label,
            "slices": json.dumps(slices),
        }
        for batch_index, (count, labels, pattern, slices) in enumerate(batches)
        for label in labels
        for index in range(count)
    ]
    images = pd.DataFrame(rows).assign(group=range(len(rows)))
    return list(check_confounding(images, mapped_classes))


def test_value_with_one_class_is_reported_with_the_missing_combinations():
    (finding,) = find_confounders((100, CLASSES, "{}", {"rig": "A"}), (60, ["shirt"], "{}", {"rig": "B"}))
    assert (finding.kind, len(finding.paths), set(finding.causes.values())) == ("confounded", 60, {"rig=B"})
    assert "60 of its 60 images are shirt, and it has few or none of bag, coat, sandal, sneaker" in finding.message


@pytest.mark.parametrize("pattern", ["{}/second", "second/{}"])
def test_source_directory_with_one_class_is_reported(pattern):
    (finding,) = find_confounders((100, CLASSES, "train/{}", {}), (60, ["shirt"], f"train/{pattern}", {}))
    assert set(finding.causes.values()) == {"directory=second"}


def test_camera_for_each_class_is_reported():
    (finding,) = find_confounders((100, ["ok"], "{}", {"camera": "A"}), (100, ["defect"], "{}", {"camera": "B"}))
    assert set(finding.causes.values()) == {"camera=A", "camera=B"}


def test_camera_that_is_named_only_on_its_own_rows_is_reported():
    (finding,) = find_confounders((100, CLASSES, "{}", {}), (60, ["shirt"], "{}", {"camera": "B"}))
    assert set(finding.causes.values()) == {"camera=B"}


def test_rare_class_that_mostly_comes_from_one_source_is_reported():
    (finding,) = find_confounders(
        (1000, ["ok"], "{}", {"line": "1"}),
        (30, ["defect"], "{}", {"line": "1"}),
        (200, ["defect"], "{}", {"line": "2"}),
    )
    assert "line=2" in finding.causes.values()


@pytest.mark.parametrize(
    "batches",
    [
        pytest.param([(100, CLASSES[:2], "{}", {"genus": "x"}), (100, ["shirt"], "{}", {"genus": "y"})], id="genus"),
        pytest.param([(50, [label], "{}", {"breed": label + kind}) for label in CLASSES for kind in "12"], id="breed"),
        pytest.param([(50, [label], f"{{}}/{label}{kind}", {}) for label in CLASSES for kind in "12"], id="subclass"),
        pytest.param([(50, CLASSES, "{}", {"breed": "unknown"}), (50, ["bag"], "{}", {"breed": "tote"})], id="unknown"),
        pytest.param([(100, CLASSES, "{}", {"camera": "A"}), (20, CLASSES, "{}", {"camera": "B"})], id="all classes"),
        pytest.param([(100, CLASSES, "{}", {"camera": "A"}), (10, ["bag"], "{}", {"camera": "B"})], id="few images"),
        pytest.param(
            [*((146, [label], "{}", {"aisle": label[0]}) for label in CLASSES), (4, CLASSES, "{}", {"aisle": "other"})],
            id="taxonomy with exceptions",
        ),
        pytest.param(
            [(90 if guess == label else 3, [label], "{}", {"guess": guess}) for label in CLASSES for guess in CLASSES],
            id="predictions",
        ),
        pytest.param([(100, CLASSES, "train/{}", {}), (50, ["bag"], "test/{}", {})], id="split"),
        pytest.param(
            [(900, ["ok"], "{}", {"day": "1"}), (20, ["bad"], "{}", {"day": "1"}), (40, ["ok"], "{}", {"day": "2"})],
            id="chance",
        ),
    ],
)
def test_harmless_column_is_not_reported(batches):
    assert find_confounders(*batches) == []


def test_directory_of_a_merged_class_is_not_reported():
    assert find_confounders((100, CLASSES, "{}", {}), (60, ["shirt"], "blouse", {}), mapped_classes=["blouse"]) == []
