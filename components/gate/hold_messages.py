"""Renders the reasons that hold a candidate, or that lift a hold."""

from components.findings import format_count
from components.gate.drift_evidence import Corrections


def describe_suspect_batch(
    label: str | None, predicted_label: str, error_count: int, image_count: int, old_error_rate: float
) -> str:
    """Describes newly labeled images that the champion disputes. `predicted_label` is its most frequent error."""
    if label is None:
        images = format_count(image_count, "newly labeled image")
    else:
        images = f"{format_count(image_count, 'image')} newly labeled {label}"
    return (
        f"The champion disagrees with {error_count:,} of {images}, most often predicting {predicted_label}, but with "
        f"only {old_error_rate:.0%} of older ones. The test images do not show drift, so the labels may be wrong."
    )


def describe_drift(corrections: Corrections) -> str:
    return (
        "The new images have drifted: the champion misclassifies them far more often than older ones. The candidate "
        f"corrects {corrections.corrected_count:,} of {format_count(corrections.disputed_count, 'such error')} on the "
        f"test images, where wrong labels would explain {corrections.expected_rate:.0%}."
    )


def describe_shortcut(confounder_name: str) -> str:
    return (
        f"The candidate's score may rest on a shortcut: {confounder_name} nearly determines the label, and the test "
        f"images do not show that the candidate recognizes that label equally well without {confounder_name}."
    )
