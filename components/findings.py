"""The results of the data checks, Finding and DataSummary, and helpers that format their messages.

Both models are stored and printed as JSON, so their field names cannot change.
"""

from pathlib import Path

from pydantic import BaseModel

from trainer_module.errors import DataError
from trainer_module.utils.files import save_json

SPLITS = ("train", "validation", "test")
THUMBNAILS_PER_FINDING = 16
_MAJOR_FRACTION = 0.1
_NEVER_MAJOR_KINDS = {"not_an_image", "unused_file", "unused_table", "empty_class", "excluded"}
_SUMMARY_FILE_NAME = "summary.json"


class Finding(BaseModel):
    """One result of a data check. docs/data.md lists the kinds."""

    kind: str
    message: str
    paths: list[str] = []  # The affected files.
    groups: list[list[str]] = []  # `paths`, partitioned into related sets such as duplicates.
    causes: dict[str, str] = {}  # The reason that each path is listed.
    illustrations: list[str] = []  # The paths of example images, which are not themselves defective.
    refuses: bool = False  # The finding stops the run.


class DataSummary(BaseModel):
    """What a step has determined about a data set."""

    reading: str = ""  # The description of the source format. It completes "Read as ...".
    levels: dict[str, tuple[float, float]] = {}  # The IntensityRanges of high-bit-depth images.
    sizes: dict[str, tuple[int, int]] = {}  # The width and height of the smallest, median and largest image.
    digest: str = ""  # Covers all three splits.
    test_digest: str = ""  # Covers the test split, including its paths.
    training_digest: str = ""  # Covers the train and validation splits, excluding class names.
    classes: list[str] = []
    classes_as_met: list[str] = []  # The classes in order of their first training image, which a rename preserves.
    renamed: dict[str, str] = {}  # The current name of each of the champion's classes that was renamed or merged.
    group_columns: list[str] = []  # The manifest columns that name groups.
    mapped: list[str] = []  # The keys of data.class_map that occur in the data.
    counts: dict[str, int] = dict.fromkeys(SPLITS, 0)  # Images by split.
    class_counts: dict[str, dict[str, int]] = {}  # Images by class, then by split.
    files_tried: int = 0  # The number of labeled files that are or should be images.
    pictures_searched: int = 0  # The number of images that the near-duplicate search queried. The rest were cached.
    findings: list[Finding] = []
    thumbnails: dict[str, str] = {}  # Data URIs by path, for the first THUMBNAILS_PER_FINDING paths of each finding.

    def describe_source(self) -> str:
        """Returns sentences on the source format, the image sizes and the intensity ranges."""
        sentences = []
        if self.reading:
            sentences.append(f"Read as {self.reading}.")
        if self.sizes:
            min_size, median_size, max_size = (f"{width}x{height}" for width, height in self.sizes.values())
            if min_size == max_size:
                sentences.append(f"Images are {median_size} px.")
            else:
                sentences.append(f"Images range from {min_size} to {max_size} px, with a median of {median_size}.")
        for pixel_type, (black_level, white_level) in self.levels.items():
            sentences.append(
                f"In high-bit-depth {pixel_type} images, {black_level:g} is black and {white_level:g} is white."
            )
        return " ".join(sentences)

    def list_major_findings(self) -> list[Finding]:
        """Returns the findings that affect a large fraction of the images, other than those on files that are not."""
        min_count = max(_MAJOR_FRACTION * sum(self.counts.values()), 1)
        return [
            finding
            for finding in self.findings
            if finding.kind not in _NEVER_MAJOR_KINDS
            and (len(finding.paths) >= min_count or finding.kind == "confounded")
        ]

    def merge_findings(self, other: "DataSummary") -> "DataSummary":
        """Returns a copy that also has the findings and thumbnails of `other`."""
        return self.model_copy(
            update={"findings": self.findings + other.findings, "thumbnails": self.thumbnails | other.thumbnails}
        )

    def save(self, directory: Path) -> None:
        """Writes summary.json in `directory`."""
        save_json(directory / _SUMMARY_FILE_NAME, self)

    @staticmethod
    def exists_in(directory: Path) -> bool:
        """Returns whether `directory` has a summary.json."""
        return (directory / _SUMMARY_FILE_NAME).exists()

    @classmethod
    def load(cls, directory: Path) -> "DataSummary":
        """Reads summary.json in `directory`."""
        return cls.model_validate_json((directory / _SUMMARY_FILE_NAME).read_bytes())


class DataRefusedError(DataError):
    """The data failed a blocking check. `summary` carries the findings to the run's report."""

    def __init__(self, message: str, summary: DataSummary) -> None:
        super().__init__(message)
        self.summary = summary


def format_count(count: int, noun: str) -> str:
    """Returns the count and the noun in agreement, as in "1 class" and "1,200 classes"."""
    if count == 1:
        return f"{count:,} {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_truncated_list(names: list[str], max_items: int = 5) -> str:
    """Joins the first `max_items` names with commas and counts the rest, as in "cat, dog and 3 more"."""
    text = ", ".join(names[:max_items])
    if len(names) > max_items:
        text += f" and {len(names) - max_items:,} more"
    return text
