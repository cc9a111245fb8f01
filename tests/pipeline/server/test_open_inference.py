import json

import pytest

from pipeline.server.open_inference import format_infer_response, parse_infer_request
from pipeline.server.request_body import InvalidRequestError, ResponseOptions

TENSOR = {"name": "image_bytes", "datatype": "BYTES", "shape": [1]}


def parse_payload(payload, binary_data=None):
    header = json.dumps(payload).encode()
    return parse_infer_request(header + (binary_data or b""), None if binary_data is None else len(header))


def test_nested_data_and_requested_outputs_are_read():
    options, images = parse_payload({"inputs": [TENSOR | {"data": [["YQ=="], ["Yg"]]}], "outputs": [{"name": "label"}]})
    assert (options.output_names, images) == (("label",), [b"a", b"b"])


@pytest.mark.parametrize(
    ("payload", "binary_data", "expected_message"),
    [
        ([], None, "Send JSON"),
        ({"inputs": [TENSOR]}, None, "Send JSON"),
        ({"inputs": [TENSOR | {"datatype": "FP32", "data": [0.5]}]}, None, "Send JSON"),
        ({"inputs": [TENSOR | {"data": []}]}, None, "1 to 1024"),
        ({"inputs": [TENSOR | {"data": ["YQ==", 3]}]}, None, "Image 1 is not"),
        ({"inputs": [TENSOR | {"data": ["YQ=="]}], "id": {}}, None, "The id"),
        ({"inputs": [TENSOR | {"data": ["YQ=="]}], "outputs": [{"name": "logits"}]}, None, "only outputs"),
        ({"inputs": [TENSOR | {"data": ["YQ=="]}], "outputs": ["label"]}, None, "must be a list"),
        ({"inputs": [TENSOR]}, b"", "1 to 1024"),
        ({"inputs": [TENSOR]}, bytes(4 * 1025), "1 to 1024"),
        ({"inputs": [TENSOR]}, b"\x09\0\0\0short", "ends inside image 0"),
        ({"inputs": [TENSOR]}, b"\x01\0\0\0\xff\0", "ends inside image 1"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_invalid_request_names_the_cause(payload, binary_data, expected_message):
    with pytest.raises(InvalidRequestError, match=expected_message):
        parse_payload(payload, binary_data)


def test_response_omits_an_output_that_the_model_lacks():
    response = format_infer_response("model", 3, {"label": ["007"], "unfamiliar": [None]}, ResponseOptions())
    assert response["outputs"] == [{"name": "label", "datatype": "BYTES", "shape": (1,), "data": ["007"]}]
    assert "id" not in response
