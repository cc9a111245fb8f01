"""Converts an exported model to a single ONNX or LiteRT file that uses only built-in operators."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from trainer_module.errors import ConfigError, VisiongateError

# Maps uint8 pixels [batch, height, width, 3] to probabilities [batch, classes].
PredictFunction = Callable[[np.ndarray], np.ndarray]
_ONNX_OPSET = 17


def convert_to_onnx(from_pixels: Any) -> tuple[bytes, PredictFunction]:
    """Converts a SavedModel's `from_pixels` function to ONNX.

    Returns:
        The serialized model, and a function that runs it in ONNX Runtime.

    Raises:
        ConfigError: The `export` extra is not installed.
        VisiongateError: The model uses an operator that ONNX does not define.
    """
    tf2onnx = _import_optional_module("tf2onnx")
    onnxruntime = _import_optional_module("onnxruntime")
    onnx_definitions = _import_optional_module("onnx.defs")
    frozen_function = _freeze_function(from_pixels)
    (input_tensor,) = frozen_function.inputs
    (output_tensor,) = frozen_function.outputs
    model, _ = tf2onnx.convert.from_graph_def(
        frozen_function.graph.as_graph_def(),
        input_names=[input_tensor.name],
        output_names=[output_tensor.name],
        opset=_ONNX_OPSET,
        tensors_to_rename={input_tensor.name: "image", output_tensor.name: "probabilities"},
        custom_op_handlers={"Erfc": (_rewrite_erfc_node, [])},
    )
    unsupported_ops = {
        node.op_type for node in model.graph.node if node.domain or not onnx_definitions.has(node.op_type)
    }
    if unsupported_ops:
        op_names = ", ".join(sorted(unsupported_ops))
        raise VisiongateError(f"The model uses operators that ONNX does not support: {op_names}.")
    serialized_model = model.SerializeToString()
    session = onnxruntime.InferenceSession(serialized_model, providers=["CPUExecutionProvider"])

    def predict_probabilities(pixels: np.ndarray) -> np.ndarray:
        return session.run(None, {"image": pixels})[0]

    return serialized_model, predict_probabilities


def _rewrite_erfc_node(graph: Any, node: Any, *_: Any) -> None:
    """Rewrites Erfc(x) as 1 - Erf(x). TensorFlow's GELU uses Erfc, which ONNX lacks."""
    constant_node = graph.make_const(f"{node.name}/one", np.float32(1))
    erf_node = graph.make_node("Erf", node.input)
    node.type = "Sub"
    graph.replace_inputs(node, [constant_node.output[0], erf_node.output[0]])


def convert_to_litert(from_pixels: Any) -> tuple[bytes, PredictFunction]:
    """Converts a SavedModel's `from_pixels` function to LiteRT.

    Returns:
        The serialized model, and a function that runs it in LiteRT's interpreter.

    Raises:
        ConfigError: The `export` extra is not installed.
    """
    litert = _import_optional_module("ai_edge_litert.interpreter")
    converter = tf.lite.TFLiteConverter.from_concrete_functions([_freeze_function(from_pixels)])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    serialized_model = converter.convert()

    def predict_probabilities(pixels: np.ndarray) -> np.ndarray:
        interpreter = litert.Interpreter(model_content=serialized_model)
        (input_details,) = interpreter.get_input_details()
        (output_details,) = interpreter.get_output_details()
        interpreter.resize_tensor_input(input_details["index"], pixels.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_details["index"], pixels)
        interpreter.invoke()
        return interpreter.get_tensor(output_details["index"])

    return serialized_model, predict_probabilities


CONVERTERS = {"onnx": convert_to_onnx, "litert": convert_to_litert}


def _freeze_function(function: Any) -> Any:
    return convert_variables_to_constants_v2(function.concrete_functions[0])


def _import_optional_module(module_name: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"This export format requires the package {error.name}.",
            remedy="Install visiongate[export], as `make setup` does.",
        ) from error
