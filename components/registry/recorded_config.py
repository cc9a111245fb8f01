"""A typed view of the config that a release record stores.

Records outlive the config schema, so these models ignore unknown keys, and have defaults for the keys that older
records lack.
"""

from typing import Any

from pydantic import BaseModel

from trainer_module.input.config import PreprocessConfig


class RecordedData(BaseModel):
    path: str = ""
    group_by: str | None = None
    class_map: dict[str, str] = {}
    columns: dict[str, str | None] = {}
    class_depth: int | None = None


class RecordedGate(BaseModel):
    alpha: float = 0.05
    costs: dict[str, dict[str, float]] = {}
    require_approval: bool = False


class RecordedConfig(BaseModel):
    name: str = ""
    recipe: str | None = None
    seed: int = 0
    # The dotted keys that the user set. None means every key, as for a Config that was built directly.
    set_by_user: list[str] | None = []
    data: RecordedData = RecordedData()
    gate: RecordedGate = RecordedGate()
    # The keys of these sections depend on the model's kind and on the version that wrote the record.
    model: dict[str, Any] = {}
    preprocess: dict[str, Any] = {}
    train: dict[str, Any] = {}

    @property
    def decoded_shape(self) -> tuple[int, int]:
        """The height and width that images were resized to."""
        sizes = {key: self.preprocess[key] for key in ("size", "resize") if key in self.preprocess}
        return PreprocessConfig(**sizes).decoded_shape

    @property
    def preprocess_fit(self) -> str:
        """The value of `preprocess.fit`. Format 1 always cropped."""
        return self.preprocess.get("fit", "crop")
