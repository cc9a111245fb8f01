"""The request and response bodies of the Open Inference Protocol (KServe's REST v2)."""

import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.server.request_body import (
    InvalidRequestError,
    ResponseOptions,
    check_image_count,
    decode_base64,
    parse_json,
)

# With this header, the body is that many bytes of JSON, followed by the input's elements in binary.
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_INPUT_NAME = "image_bytes"
_OUTPUT_DATATYPES = {
    "label": "BYTES",
    "probabilities": "FP32",
    "unfamiliar": "BOOL",
    "class_names": "BYTES",
    "heatmap": "FP32",
}
_PER_CLASS_OUTPUTS = ("probabilities", "class_names")
_MAX_REQUEST_ID_LENGTH = 1024
_ELEMENT_LENGTH = struct.Struct("<I")
_BASE64_PATTERN = re.compile(rb"[\w+/=\s-]*")
_FORMAT_MESSAGE = (
    f'Send JSON of the form {{"inputs": [{{"name": "{_INPUT_NAME}", "datatype": "BYTES", "shape": [1], '
    '"data": ["<base64>"]}]}.'
)


def parse_infer_request(body: bytes | bytearray, json_length: int | None) -> tuple[ResponseOptions, list[bytes]]:
    """Returns what the request asks for, and its encoded images. Raises InvalidRequestError."""
    payload = parse_json(body if json_length is None else body[:json_length], _FORMAT_MESSAGE)
    match payload:
        case {"inputs": [{"datatype": "BYTES", "data": list(elements)}]}:
            check_image_count(len(elements))
            images = [_decode_element(element, index) for index, element in enumerate(elements)]
        case {"inputs": [{"datatype": "BYTES"}]} if json_length is not None:
            images = list(_iterate_binary_elements(memoryview(body)[json_length:]))
            check_image_count(len(images))
        case _:
            raise InvalidRequestError(_FORMAT_MESSAGE)
    request_id = payload.get("id")
    if request_id is not None and not (isinstance(request_id, str) and len(request_id) <= _MAX_REQUEST_ID_LENGTH):
        raise InvalidRequestError(f"The id must be a string of at most {_MAX_REQUEST_ID_LENGTH:,} characters.")
    return ResponseOptions(request_id=request_id, output_names=_parse_output_names(payload.get("outputs"))), images


def _decode_element(element: Any, image_index: int) -> bytes:
    if isinstance(element, list) and len(element) == 1:  # The shape is [images, 1], and the data is nested.
        (element,) = element
    return decode_base64(element, f"Image {image_index} is not a base64 string.")


def _iterate_binary_elements(data: memoryview) -> Iterator[bytes]:
    """Yields the images. Each is base64, or the file itself: no image format uses only that alphabet."""
    offset = 0
    image_count = 0
    while offset < len(data):
        image_count += 1
        check_image_count(image_count)
        start = offset + _ELEMENT_LENGTH.size
        offset = start + (_ELEMENT_LENGTH.unpack_from(data, offset)[0] if start <= len(data) else 0)
        if offset > len(data):
            raise InvalidRequestError(f"The binary data ends inside image {image_count - 1}.")
        element = bytes(data[start:offset])
        yield _decode_element(element.decode(), image_count - 1) if _BASE64_PATTERN.fullmatch(element) else element


def _parse_output_names(outputs: Any) -> tuple[str, ...]:
    try:
        names = tuple(dict.fromkeys(output["name"] for output in outputs or ()))
    except (TypeError, KeyError):
        raise InvalidRequestError('The outputs must be a list of {"name": NAME}.') from None
    if not set(names) <= _OUTPUT_DATATYPES.keys():
        raise InvalidRequestError(f"The only outputs are {', '.join(_OUTPUT_DATATYPES)}.")
    return names


def format_model_metadata(name: str, version: int, output_names: list[str], class_count: int) -> dict[str, Any]:
    """Returns the body of a model metadata response."""
    outputs = [
        {"name": key, "datatype": datatype, "shape": [-1, class_count] if key in _PER_CLASS_OUTPUTS else [-1]}
        for key, datatype in _OUTPUT_DATATYPES.items()
        if key in output_names
    ]
    inputs = [{"name": _INPUT_NAME, "datatype": "BYTES", "shape": [-1]}]
    return {
        "name": name,
        "versions": [str(version)],
        "platform": "tensorflow_savedmodel",
        "inputs": inputs,
        "outputs": outputs,
    }


def format_infer_response(
    name: str, version: int, columns: dict[str, list[Any]], options: ResponseOptions
) -> dict[str, Any]:
    """Returns the body of an inference response. An output that the model lacks, whose values are None, is omitted."""
    outputs = []
    for key in options.output_names or columns:
        values = np.array(columns[key], object)
        if values.flat[0] is not None:
            tensor = {"name": key, "datatype": _OUTPUT_DATATYPES[key], "shape": values.shape}
            outputs.append(tensor | {"data": values.ravel().tolist()})
    request_id = {} if options.request_id is None else {"id": options.request_id}
    return {"model_name": name, "model_version": str(version), **request_id, "outputs": outputs}
