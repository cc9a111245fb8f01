"""Selects the test images that a report displays. They stay in the workspace and are never part of a release."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from components.data.images.codec import decode_image, to_data_uri
from components.examples import Examples
from components.scoring.heatmaps import compute_heatmaps, draw_overlay
from trainer_module.export.inference import Classifier

_SAMPLES_PER_CATEGORY = 16
_MISTAKE_SIDE = 480  # In pixels.


def select_sample_images(
    predictions: pd.DataFrame, examples: Examples, load_model: Callable[[], Classifier]
) -> dict[str, list[dict[str, Any]]]:
    """Returns the candidate's most confident predictions in each category, with a thumbnail as `image`.

    `predictions` comes from `join_predictions`. The categories, which `figures.json` stores, are:

    - `mistakes`: the candidate is wrong. These images are larger, and have the `heatmap` of the predicted class.
    - `fixed`: only the candidate is correct.
    - `broken`: only the champion is correct.
    """
    table = predictions[predictions["usable"]]
    candidate_correct = table["predicted"] == table["label"]
    champion_correct = table["champion"] == table["label"] if "champion" in table else candidate_correct
    category_masks = {
        "mistakes": ~candidate_correct,
        "fixed": candidate_correct & ~champion_correct,
        "broken": champion_correct & ~candidate_correct,
    }
    columns = ["path", "label", "predicted", "confidence", "champion"]
    rows_by_category = {}
    for category, mask in category_masks.items():
        rows = table[mask].drop_duplicates("picture").nlargest(_SAMPLES_PER_CATEGORY, "confidence")
        rows_by_category[category] = rows.reindex(columns=columns, fill_value="").to_dict("index")
    encoded_images = examples.pick("test", (index for rows in rows_by_category.values() for index in rows))
    for category, rows in rows_by_category.items():
        for index, row in rows.items():
            image = decode_image(encoded_images[index]).rgb
            row["image"] = to_data_uri(image, _MISTAKE_SIDE) if category == "mistakes" else to_data_uri(image)
    if mistakes := rows_by_category["mistakes"]:
        _add_heatmaps(list(mistakes.values()), [encoded_images[index] for index in mistakes], load_model())
    return {category: list(rows.values()) for category, rows in rows_by_category.items()}


def _add_heatmaps(rows: list[dict[str, Any]], encoded_images: list[bytes], classifier: Classifier) -> None:
    if classifier.geometry is None:  # The network was copied from an earlier release, or a user's node exported it.
        return
    images = [decode_image(encoded_image).rgb for encoded_image in encoded_images]
    class_indices = [classifier.classes.index(row["predicted"]) for row in rows]
    heatmaps = compute_heatmaps(classifier, encoded_images, class_indices, [image.size for image in images])
    for row, image, heatmap in zip(rows, images, heatmaps, strict=True):
        row["heatmap"] = to_data_uri(draw_overlay(image, heatmap), _MISTAKE_SIDE)
