"""Parses a predict request in TensorFlow Serving's REST format, and the parts that other formats share with it."""

import base64
import json
from typing import Any, NamedTuple

MAX_IMAGES = 1024
MAX_HEATMAP_IMAGES = 16
_MAX_JSON_DELIMITERS = 16 * MAX_IMAGES
_FORMAT_MESSAGE = 'Send JSON of the form {"instances": [{"b64": "..."}]}.'
_IMAGE_COUNT_MESSAGE = f"Send a list of 1 to {MAX_IMAGES} images."


class InvalidRequestError(Exception):
    """The request is malformed, or too large for every decoder. The client receives the message."""


class ResponseOptions(NamedTuple):
    """What a request says about its response."""

    is_columnar: bool = False
    request_id: str | None = None
    output_names: tuple[str, ...] = ()  # Empty for every output.
    image_sizes: tuple[tuple[int, int], ...] = ()  # Each original's width and height, only if heatmaps are requested.


def parse_predict_request(body: bytes | bytearray) -> tuple[ResponseOptions, list[bytes]]:
    """Returns what the request asks for, and its encoded images. Raises InvalidRequestError."""
    payload = parse_json(body, _FORMAT_MESSAGE)
    if not isinstance(payload, dict) or ("instances" in payload) == ("inputs" in payload):
        raise InvalidRequestError(_FORMAT_MESSAGE)
    if payload.get("signature_name") not in (None, "", "serving_default"):
        raise InvalidRequestError("The only signature is serving_default.")
    is_columnar = "inputs" in payload
    instances = _unwrap_named_input(payload["inputs" if is_columnar else "instances"])
    if not isinstance(instances, list):
        raise InvalidRequestError(_IMAGE_COUNT_MESSAGE)
    check_image_count(len(instances))
    return ResponseOptions(is_columnar), [_decode_instance(instance, index) for index, instance in enumerate(instances)]


def parse_json(body: bytes | bytearray, error_message: str) -> Any:
    """Raises InvalidRequestError, with `error_message` if `body` is not JSON."""
    # A small JSON value takes many times its size once parsed. Base64 contains none of the counted delimiters.
    if len(body) > _MAX_JSON_DELIMITERS and _count_json_delimiters(body) > _MAX_JSON_DELIMITERS:
        raise InvalidRequestError(f"The JSON has too many values. {_IMAGE_COUNT_MESSAGE}")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(error_message) from error


def check_image_count(image_count: int) -> None:
    if not 0 < image_count <= MAX_IMAGES:
        raise InvalidRequestError(_IMAGE_COUNT_MESSAGE)


def decode_base64(text: Any, error_message: str) -> bytes:
    """Accepts both the standard and the URL-safe alphabet, with or without padding."""
    try:
        return base64.urlsafe_b64decode(text + "==")
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(error_message) from error


def _count_json_delimiters(body: bytes | bytearray) -> int:
    return len(body) - len(body.translate(None, b",[{"))


def _unwrap_named_input(value: Any) -> Any:
    """Returns X for {"image_bytes": X}, and any other value unchanged. The signature's input name is optional."""
    return value.get("image_bytes", value) if isinstance(value, dict) else value


def _decode_instance(instance: Any, image_index: int) -> bytes:
    instance = _unwrap_named_input(instance)
    text = instance.get("b64") if isinstance(instance, dict) else None
    return decode_base64(text, f'Image {image_index} is not of the form {{"b64": "<base64>"}}.')
