import pandas as pd

from components.data.validation.arrivals import PendingArrivals, assign_arrivals
from components.data.validation.label_snapshot import LabelSnapshot

NO_ARRIVALS = PendingArrivals.from_bytes(b"")
LARGE_ID = 2**62 + 1  # A float64 cannot represent it.


def run_night(labels_by_id, snapshot, pending):
    """Returns the images with their arrivals, and the pending arrivals as the next run would read them."""
    ids = [LARGE_ID + image_id for image_id in labels_by_id]
    images = pd.DataFrame({"id": ids, "picture": ids, "label": list(labels_by_id.values())})
    images = images.join(snapshot.look_up_images(images, {})) if snapshot else images.assign(is_new=True, arrival=0)
    images["arrival"], pending = assign_arrivals(images, snapshot, pending)
    return images, PendingArrivals.from_bytes(pending.to_bytes())


def test_each_run_numbers_only_the_images_that_it_sees_first():
    first_images, _ = run_night({1: "cat", 2: "dog"}, None, NO_ARRIVALS)
    snapshot = LabelSnapshot.from_table(first_images)
    _, pending = run_night({1: "cat", 2: "dog", 3: "cat"}, snapshot, NO_ARRIVALS)
    _, pending = run_night({1: "cat", 2: "dog", 4: "cat"}, snapshot, pending)
    labels = {1: "cat", 2: "cat", 3: "dog", 4: "cat", 5: "cat"}  # Relabels 2, and restores and relabels 3.
    images, pending = run_night(labels, snapshot, pending)
    assert images["arrival"].tolist() == [1, 4, 2, 3, 4]
    assert run_night(labels, snapshot, pending)[0]["arrival"].tolist() == [1, 4, 2, 3, 4]

    images, pending = run_night(labels | {6: "dog"}, LabelSnapshot.from_table(images), pending)
    assert images["arrival"].tolist() == [1, 4, 2, 3, 4, 5]
    assert pending.rows["id"].tolist() == [LARGE_ID + 6]


def test_images_of_a_release_without_arrivals_are_the_oldest():
    snapshot = LabelSnapshot(pd.DataFrame({"id": [LARGE_ID + 1], "picture": [7], "label": "cat", "shortfall": [0.1]}))
    images, _ = run_night({1: "cat", 2: "cat"}, snapshot, NO_ARRIVALS)
    assert images["arrival"].tolist() == [0, 1]
    assert images["shortfall"].fillna(-1).tolist() == [0.1, -1]
