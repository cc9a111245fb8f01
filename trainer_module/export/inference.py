"""Loads and runs an exported model with TensorFlow only.

The smoke test runs this module as a script, which prints the model's classes and probabilities as JSON:

    python -m trainer_module.export.inference MODEL IMAGE...
"""

import gc
import importlib
import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer_module.input.config import get_inference_batch_size
from trainer_module.input.geometry import InputGeometry
from trainer_module.postprocessing.decision import Decision, DecisionMatrices
from trainer_module.utils.files import create_glob_safe_path

# A batch ends as soon as its encoded images total this size.
MAX_BATCH_BYTES = 1 << 20
# TensorFlow 2.21 imports one of these on startup, and ignores an ImportError.
_KERAS_STARTUP_MODULES = ("keras.src.optimizers", "tf_keras.src.optimizers")


def import_tensorflow() -> Any:
    """Imports TensorFlow without Keras, which inference does not need and which adds about 70% to the import time.

    Keras can still be imported afterwards.
    """
    if threading.active_count() > 1:  # Blocking Keras in sys.modules would fail another thread's import of it.
        return importlib.import_module("tensorflow")
    blocked_modules = [name for name in _KERAS_STARTUP_MODULES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        return importlib.import_module("tensorflow")
    finally:
        for name in blocked_modules:
            del sys.modules[name]


@contextmanager
def _disable_op_fusion() -> Iterator[None]:
    """Disables Grappler's remapper for calls on this thread. The public option applies to the whole process."""
    from tensorflow.python.eager import context

    eager_context = context.context()
    previous_options = eager_context.function_call_options
    config = import_tensorflow().compat.v1.ConfigProto.FromString(previous_options.config_proto_serialized)
    config.graph_options.rewrite_options.remapping = "OFF"
    eager_context.function_call_options = context.FunctionCallOptions(previous_options.executor_type, config)
    try:
        yield
    finally:
        eager_context.function_call_options = previous_options


class Classifier:
    """A loaded SavedModel. Its methods take any number of encoded images, and batch them.

    A model from visiongate 0.1.0 has only the serving signature, and always predicts the most probable class.

    Attributes:
        classes: The class names, in the order of the probability columns.
        image_shape: The height and width that the model resizes each image to.
        from_pixels: The function that `converters` takes, or None for a model from 0.1.0.
        features_name: Equal for models whose `compute_features` is identical. Empty if the features are specific
            to this model.
        decision_matrices: The rule that selects a label from the probabilities.
    """

    def __init__(self, model_directory: Path) -> None:
        tf = import_tensorflow()
        with create_glob_safe_path(model_directory) as safe_path:
            self._model = tf.saved_model.load(safe_path)
        self._signature = self._model.signatures["serving_default"]
        self._convert_to_tensor = tf.constant
        self.classes: list[str] = [name.decode() for name in self._model.classes.numpy()]
        height, width = np.broadcast_to(self._model.side.numpy(), 2).tolist()  # Earlier exports store one number.
        self.image_shape: tuple[int, int] = height, width
        self._max_batch_size = get_inference_batch_size(height * width)
        self.from_pixels = getattr(self._model, "from_pixels", None)
        if self.from_pixels is None:
            self.features_name = ""
            self.decision_matrices = Decision().build_matrices(self.classes)
        else:
            self.features_name = self._model.features_name.numpy().decode()
            self.decision_matrices = DecisionMatrices(
                *(getattr(self._model, f"rule_{name}").numpy() for name in DecisionMatrices._fields)
            )

    @cached_property
    def geometry(self) -> InputGeometry | None:
        """The part of an image that `compute_heatmaps` covers, or None for an export without heatmaps."""
        if not hasattr(self._model, "explain"):
            return None
        height, width = self._model.crop_shape.numpy().tolist()
        return InputGeometry(self._model.fit.numpy().decode(), self.image_shape, (height, width))

    @property
    def signature_specs(self) -> dict[str, dict[str, Any]]:
        """The signature's `inputs` and `outputs`, each a TensorSpec by name."""
        return {"inputs": self._signature.structured_input_signature[1], "outputs": self._signature.structured_outputs}

    def compute_outputs(self, images: Iterable[bytes]) -> dict[str, np.ndarray]:
        """Returns the signature's `probabilities` and, if the model has it, the out-of-distribution `unfamiliar`."""
        batches_by_output: dict[str, list[np.ndarray]] = {
            "probabilities": [np.zeros((0, len(self.classes)), np.float32)]
        }
        if "unfamiliar" in self._signature.structured_outputs:
            batches_by_output["unfamiliar"] = [np.zeros(0, bool)]
        for batch in self._iterate_batches(images):
            with self._select_call_options(len(batch)):
                outputs = self._signature(self._convert_to_tensor(batch))
            for name, output_batches in batches_by_output.items():
                output_batches.append(outputs[name].numpy())
        return {name: np.concatenate(output_batches) for name, output_batches in batches_by_output.items()}

    def compute_probabilities(self, images: Iterable[bytes]) -> np.ndarray:
        """Returns calibrated probabilities of shape [images, classes]."""
        return self.compute_outputs(images)["probabilities"]

    def compute_features(self, images: Iterable[bytes]) -> np.ndarray:
        """Returns the input of `classify_features`, a row per image. For a model from 0.1.0, the probabilities."""
        if self.from_pixels is None:
            return self.compute_probabilities(images)
        rows: list[np.ndarray] = []
        for batch in self._iterate_batches(images):
            with self._select_call_options(len(batch)):
                rows.extend(self._model.features(self._convert_to_tensor(batch)).numpy())
        return np.array(rows)

    def classify_features(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the outputs of `compute_outputs` and, except from 0.1.0, `direction`: a unit-length embedding."""
        if self.from_pixels is None:
            return {"probabilities": features}
        return {name: values.numpy() for name, values in self._model.classify(features).items()}

    def compute_heatmaps(self, images: Iterable[bytes], class_indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields the evidence for each image's class, as a grid over the network's input. It needs `geometry`."""
        remaining_indices = iter(class_indices)
        for batch in self._iterate_batches(images):
            batch_indices = np.fromiter(remaining_indices, np.int32, len(batch))
            yield from self._model.explain(self._convert_to_tensor(batch), batch_indices).numpy()

    @cached_property
    def _has_slow_fusion(self) -> bool:
        """Whether the export predates `single_image`, and so reaches oneDNN's slow fused kernel at batch size 1."""
        library = self._signature.graph.as_graph_def().library
        op_types = {node.op for function in library.function for node in function.node_def}
        return "FusedBatchNormV3" in op_types and "Conv" not in op_types

    def _select_call_options(self, batch_size: int) -> AbstractContextManager[None]:
        return _disable_op_fusion() if batch_size == 1 and self._has_slow_fusion else nullcontext()

    def _iterate_batches(self, images: Iterable[bytes]) -> Iterator[list[bytes]]:
        batch = []
        batch_bytes = 0
        for image in images:
            batch.append(image)
            batch_bytes += len(image)
            if len(batch) == self._max_batch_size or batch_bytes >= MAX_BATCH_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
        if batch:
            yield batch


def _print_probabilities(model_directory: Path, image_paths: list[Path]) -> None:
    classifier = Classifier(model_directory)
    # One image at a time, because this process's memory adds to that of the run which started it.
    probabilities = np.concatenate([classifier.compute_probabilities([path.read_bytes()]) for path in image_paths])
    print(json.dumps({"classes": classifier.classes, "probabilities": probabilities.tolist()}), flush=True)


if __name__ == "__main__":
    gc.disable()  # This process is short-lived, and garbage collection is a large part of importing TensorFlow.
    _print_probabilities(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
    os._exit(0)
