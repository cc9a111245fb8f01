"""The `data` section of the config."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from components.data.names import normalize_class_name
from components.storage.buckets import is_bucket
from trainer_module.utils.base_config import BaseConfig, Fraction

DriftFeature = Literal["label", "width", "height", "brightness", "contrast", "red", "green", "blue", "saturation"]
DRIFT_FEATURES = get_args(DriftFeature)
NO_GROUPS = "none"  # The value of data.group_by that disables grouping.
NO_COLUMN = "none"  # The value of data.columns.label or data.columns.split that disables the column.
DIGITS = "builtin:digits"  # The value of data.path that selects scikit-learn's digits data set.
# The archive name and SHA-256 checksum of each data set that data.path can name.
DOWNLOADS = {
    "cifar10": ("cifar-10-python.tar.gz", "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"),
    "cifar100": ("cifar-100-python.tar.gz", "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"),
}


class ColumnsConfig(BaseConfig):
    """Explicit manifest columns. A column that is None is inferred from the table."""

    path: str | None = Field(None, min_length=1)
    label: str | None = Field(None, min_length=1)
    split: str | None = Field(None, min_length=1)
    folder: str | None = Field(None, min_length=1)  # The image directory, relative to the table.


class DataConfig(BaseConfig):
    """The location of the data, its split fractions and its validation thresholds."""

    path: str = Field(DIGITS, min_length=1)
    mirror: str = "https://www.cs.toronto.edu/~kriz/"  # The base URL of DOWNLOADS.
    columns: ColumnsConfig = ColumnsConfig()
    exclude: list[Annotated[str, Field(min_length=1, pattern="^[^!#]")]] = []  # Patterns, as in .gitignore.
    class_depth: int | None = Field(None, ge=1, le=16)
    levels: tuple[float, float] | None = None  # The black and white values of high-bit-depth images.
    test_share: float = Field(0.2, gt=0, lt=1)
    validation_share: float = Field(0.1, gt=0, lt=1)
    group_by: str | None = Field(None, min_length=1)
    class_map: dict[str, Annotated[str, Field(min_length=1)]] = {}
    max_unreadable: Fraction = 0.05
    allow_missing_classes: bool = False
    block_on_drift: bool | list[DriftFeature] = False

    @property
    def is_local(self) -> bool:
        """Whether `path` is a file system path, and not a built-in data set, a download or a bucket URL."""
        return self.path != DIGITS and self.path not in DOWNLOADS and not is_bucket(self.path)

    @field_validator("exclude", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, patterns: object) -> object:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("class_map")
    @classmethod
    def _normalize_class_map(cls, class_map: dict[str, str]) -> dict[str, str]:
        return {
            normalize_class_name(old_name): normalize_class_name(new_name) for old_name, new_name in class_map.items()
        }

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.test_share + self.validation_share >= 1:
            raise ValueError(
                "test_share and validation_share together must be less than 1, "
                f"but they are {self.test_share:g} and {self.validation_share:g}"
            )
        if self.levels and self.levels[0] >= self.levels[1]:
            raise ValueError(f"levels must be [black, white] with black < white, but it is {list(self.levels)}")
        return self
