"""Polls the registry, and reloads the served model when the champion changes."""

import threading
import time
from dataclasses import dataclass

from PIL import Image

from components.data.images.codec import encode_image
from components.data.images.intensity import IntensityRanges
from components.registry.registry import Registry
from components.storage.buckets import is_bucket
from trainer_module.errors import VisiongateError
from trainer_module.export.inference import Classifier
from trainer_module.utils import console

_LOCAL_POLL_INTERVAL_SECONDS = 0.5
_BUCKET_POLL_INTERVAL_SECONDS = 5


@dataclass(frozen=True)
class LoadedModel:
    version: int
    model: Classifier
    intensity_ranges: IntensityRanges


class ModelWatcher(threading.Thread):
    """A daemon thread that loads each new champion while the previous one serves, so no request blocks or fails.

    Attributes:
        registry: The registry to poll. It must have a release when the watcher is created.
        current: The model to serve. It is replaced atomically.
    """

    def __init__(self, registry: Registry) -> None:
        super().__init__(daemon=True)
        self.registry = registry
        self._load_version(max(registry.list_versions()))

    def run(self) -> None:
        """Polls forever, and prints an error only when it differs from that of the previous poll."""
        is_remote = is_bucket(self.registry.directory)
        interval_seconds = _BUCKET_POLL_INTERVAL_SECONDS if is_remote else _LOCAL_POLL_INTERVAL_SECONDS
        last_error_message = ""
        while True:
            time.sleep(interval_seconds)
            try:
                self.poll_registry()
                last_error_message = ""
            except Exception as error:  # No failure of the registry may stop the loaded model from serving.
                if str(error) != last_error_message:
                    last_error_message = str(error)
                    console.print_message(f"Still serving version {self.current.version}: {error}")

    def poll_registry(self) -> None:
        """Loads the champion if it is a different release, even under the same version number.

        Raises VisiongateError if the registry is empty, or if its latest version has decreased without a
        `visiongate models reset`. Both mean that releases were lost.
        """
        version = max(self.registry.list_versions(), default=0)
        if not version:
            raise VisiongateError(f"{self.registry.directory} has no release.", remedy="Check that it is mounted.")
        if version < self.current.version and set(self.registry.list_resets()) <= self._reset_ids:
            raise VisiongateError(
                f"{self.registry.directory} has gone back to version {version}.",
                remedy=f"Restore its later releases, or restart the server to serve version {version}.",
            )
        if version != self.current.version or self._get_record_version(version) != self._record_version:
            self._load_version(version)
            console.print_message(f"Now serving version {version}")

    def _load_version(self, version: int) -> None:
        # The reset ids and the stamp are read before the model, so the next poll detects a change during the load.
        reset_ids = set(self.registry.list_resets())
        release = self.registry.get_release(version)
        record_version = self._get_record_version(version)
        model = release.load_model()
        warmup_image = encode_image(Image.new("RGB", (8, 8)), "BMP")
        model.compute_probabilities([warmup_image])  # The first call is slow.
        self.current = LoadedModel(version, model, release.get_intensity_ranges())
        self._record_version = record_version
        self._reset_ids = reset_ids

    def _get_record_version(self, version: int) -> str | None:
        try:
            return self.registry.get_record_version(version)
        except FileNotFoundError:  # Loading the release reports the missing record.
            return None
