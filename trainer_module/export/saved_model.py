"""Writes and relabels the SavedModel that is served: encoded images in, class names out, with TensorFlow only."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from trainer_module.errors import ConfigError
from trainer_module.export.heatmap import compute_heatmaps
from trainer_module.export.single_image import dispatch_by_batch_size, unfuse_batch_norm
from trainer_module.input.config import PreprocessConfig
from trainer_module.input.preprocessing import Preprocessor, TensorFunction
from trainer_module.models.layers import build_embedding_function, list_head_layers
from trainer_module.postprocessing.calibration import Calibration
from trainer_module.postprocessing.decision import Decision, DecisionMatrices
from trainer_module.postprocessing.ood import OodDetector
from trainer_module.training.frozen_features import compute_features_name
from trainer_module.utils.files import create_glob_safe_path


@dataclass(frozen=True)
class ExportSpec:
    """The preprocessing and postprocessing that are exported with a network.

    Attributes:
        features_key: For a pretrained network, a key that covers its code and preprocessing.
    """

    preprocessor: Preprocessor
    preprocess: PreprocessConfig
    classes: list[str]
    calibration: Calibration
    ood_detector: OodDetector
    features_key: str | None = None

    @property
    def mirror_flags(self) -> list[bool]:
        return self.preprocess.serving_mirror_flags


def export_saved_model(model: keras.Model, spec: ExportSpec, model_directory: Path) -> None:
    """Writes `model` as a SavedModel with these functions:

    - `features` maps encoded images to [images, views, features]. It is identical in models with the same
      `features_name`, so a later model can reuse cached features.
    - `classify` maps those features to `probabilities`, `unfamiliar` (out-of-distribution) and `direction`.
    - The signature `serving_default` composes the two, and selects the label.
    - `from_pixels` maps decoded images to probabilities, with only ops that ONNX and LiteRT support.
    - `explain` maps encoded images and a class index for each to heatmaps over the network's input.
    """
    preprocessor = spec.preprocessor
    ood_detector = spec.ood_detector
    backbone, head, features_name = _split_backbone_and_head(model, spec)
    module = tf.Module()
    for name, value in _build_label_variables(spec.classes, Decision()).items():
        setattr(module, name, tf.Variable(value, trainable=False, shape=[None] * value.ndim))

    def compute_view_features(images: tf.Tensor) -> tf.Tensor:
        views = (images[:, :, ::-1] if is_mirrored else images for is_mirrored in spec.mirror_flags)
        return tf.stack([backbone(view) for view in views], 1)

    encoded_spec = tf.TensorSpec([None], tf.string, "image_bytes")
    pixels_spec = tf.TensorSpec([None, *preprocessor.pixel_shape], tf.uint8, "image")
    cropped_spec = tf.TensorSpec(preprocessor.center_crop.get_concrete_function().output_shapes)
    traced_view_features = tf.function(compute_view_features, input_signature=[cropped_spec], autograph=False)
    features_spec = tf.TensorSpec([None, *traced_view_features.get_concrete_function().output_shapes[1:]])
    portable_center_crop = preprocessor.build_portable_center_crop()

    @tf.function(input_signature=[encoded_spec], autograph=False)
    def extract_features(image_bytes: tf.Tensor) -> tf.Tensor:
        images = preprocessor.center_crop(preprocessor.decode(image_bytes))
        return dispatch_by_batch_size(model, compute_view_features, traced_view_features, images)

    def compute_probabilities(features: tf.Tensor) -> tf.Tensor:
        logits = tf.add_n([head(view) for view in tf.unstack(features, axis=1)]) / len(spec.mirror_flags)
        return tf.nn.softmax(logits / spec.calibration.temperature + spec.calibration.offset.astype(np.float32))

    @tf.function(input_signature=[features_spec], autograph=False)
    def classify_features(features: tf.Tensor) -> dict[str, tf.Tensor]:
        embeddings = features[:, 0, : len(ood_detector.mean)]
        return {
            "probabilities": compute_probabilities(features),
            "unfamiliar": ood_detector.compute_ood_scores(embeddings, keras.ops) > ood_detector.threshold,
            "direction": ood_detector.normalize_features(embeddings, keras.ops),
        }

    @tf.function(input_signature=[encoded_spec], autograph=False)
    def serve_images(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = classify_features(extract_features(image_bytes))
        class_names = tf.ensure_shape(module.classes, [len(spec.classes)])
        matrices = DecisionMatrices(*(getattr(module, f"rule_{name}") for name in DecisionMatrices._fields))
        return {
            "label": tf.gather(class_names, tf.argmax(matrices.compute_class_scores(outputs["probabilities"]), 1)),
            "probabilities": outputs["probabilities"],
            "unfamiliar": outputs["unfamiliar"],
            # One row per image, as TF Serving's row format requires of every output.
            "class_names": tf.tile(class_names[None], [tf.shape(outputs["unfamiliar"])[0], 1]),
        }

    @tf.function(input_signature=[pixels_spec], autograph=False)
    def classify_pixels(image: tf.Tensor) -> tf.Tensor:
        return compute_probabilities(traced_view_features(portable_center_crop(image)))

    @tf.function(input_signature=[encoded_spec, tf.TensorSpec([None], tf.int32)], autograph=False)
    def explain_classes(image_bytes: tf.Tensor, class_indices: tf.Tensor) -> tf.Tensor:
        images = preprocessor.center_crop(preprocessor.decode(image_bytes))
        with unfuse_batch_norm(model):
            return compute_heatmaps(images, model(images, training=False), class_indices)

    # Tracks the variables and not the Keras model, which would also save its optimizer.
    module.weights = [variable.value for variable in model.weights]
    module.side = tf.Variable(preprocessor.pixel_shape[:2], trainable=False)
    module.crop_shape = tf.Variable(spec.preprocess.crop_shape, trainable=False)
    module.fit = tf.Variable(spec.preprocess.fit, trainable=False)
    with suppress(LookupError):  # A custom model may have an op with no gradient.
        explain_classes.get_concrete_function()
        module.explain = explain_classes
    module.features = extract_features
    module.classify = classify_features
    module.from_pixels = classify_pixels
    module.features_name = tf.Variable(features_name, trainable=False)
    # Nothing trains through the exported graph, and tracing its gradients would be slow.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(model_directory), {"serving_default": serve_images}, options)


def _split_backbone_and_head(model: keras.Model, spec: ExportSpec) -> tuple[TensorFunction, TensorFunction, str]:
    """Returns the backbone, the head and the `features_name`. The backbone's output starts with the embedding.

    Without `spec.features_key`, the backbone is the entire network: it appends the logits to the embedding, and the
    head only slices them out.
    """
    if spec.features_key:
        head_input = list_head_layers(model, model.layers[-1])[0].input
        backbone = keras.Model(model.inputs[0], head_input)
        head = keras.Model(head_input, model.outputs[0])
        features_name = compute_features_name(backbone, f"served {spec.mirror_flags}", spec.features_key)
        return partial(backbone, training=False), partial(head, training=False), features_name

    compute_embeddings_and_logits = build_embedding_function(model)

    def concatenate_outputs(images: tf.Tensor) -> tf.Tensor:
        return tf.concat(compute_embeddings_and_logits(images), 1)

    def slice_logits(features: tf.Tensor) -> tf.Tensor:
        return features[:, -len(spec.classes) :]

    return concatenate_outputs, slice_logits, ""


def _build_label_variables(classes: list[str], decision: Decision) -> dict[str, np.ndarray]:
    """Returns the values of the SavedModel variables that determine the `label` output, by attribute name."""
    matrices = {f"rule_{name}": value for name, value in decision.build_matrices(classes)._asdict().items()}
    return {"classes": np.array([name.encode() for name in classes], object)} | matrices


def relabel_saved_model(model_directory: Path, classes: list[str], decision: Decision) -> None:
    """Replaces a SavedModel's class names and decision rule in place. `classes` is in the model's column order."""
    new_values = {
        f"{name}/.ATTRIBUTES/VARIABLE_VALUE": value for name, value in _build_label_variables(classes, decision).items()
    }
    with create_glob_safe_path(model_directory) as safe_path:
        checkpoint_prefix = f"{safe_path}/variables/variables"
        reader = tf.train.load_checkpoint(checkpoint_prefix)
        if all(np.array_equal(reader.get_tensor(key), value) for key, value in new_values.items()):
            return
        keys = sorted(reader.get_variable_to_shape_map())
        tensors = [tf.constant(new_values[key] if key in new_values else reader.get_tensor(key)) for key in keys]
        tf.raw_ops.SaveV2(
            prefix=checkpoint_prefix, tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=tensors
        )


def load_warm_start_weights(model: keras.Model, classes: list[str], model_directory: Path) -> None:
    """Copies a SavedModel's weights into `model`, matching the last layer's columns by class name.

    A class that the SavedModel lacks keeps its initial column.

    Raises:
        ConfigError: The two architectures differ.
    """
    with create_glob_safe_path(model_directory) as safe_path:
        source_model = tf.saved_model.load(safe_path)
    source_column_by_class = {name.decode(): column for column, name in enumerate(source_model.classes.numpy())}
    target_columns = [column for column, name in enumerate(classes) if name in source_column_by_class]
    source_columns = [source_column_by_class[classes[column]] for column in target_columns]

    weights = model.get_weights()
    last_layer = [layer for layer in model.layers if layer.weights][-1]
    head_start = len(weights) - len(last_layer.weights)
    expected_shapes = [weight.shape for weight in weights[:head_start]]
    expected_shapes += [(*weight.shape[:-1], len(source_column_by_class)) for weight in weights[head_start:]]
    if expected_shapes != [tuple(variable.shape) for variable in source_model.weights]:
        raise ConfigError(
            "train.warm_start: the champion is a different network, with other weight shapes.",
            remedy="Set train.warm_start=false for this run.",
        )
    for index, variable in enumerate(source_model.weights):
        if index < head_start:
            weights[index] = variable.numpy()
        else:
            weights[index][..., target_columns] = np.take(variable, source_columns, -1)
    model.set_weights(weights)
