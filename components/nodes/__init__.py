"""The TFX components, one per file. A node opens its input artifacts, makes one call, and fills its outputs."""

import components.patches  # noqa: F401
