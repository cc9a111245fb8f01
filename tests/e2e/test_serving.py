import base64
import io
import json
import socket
import struct
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
from PIL import ExifTags, Image

from tests.helpers import encode_test_image, make_image
from tests.pipeline.server.helpers import build_request_body, make_transparent_png, start_server


@pytest.fixture(scope="module")
def predict_url(first_run):
    with start_server(first_run.root) as (url, _):
        yield url


def request_probabilities(predict_url, **request_options):
    response = requests.post(predict_url, timeout=30, **request_options)
    assert response.status_code == 200, response.text
    return np.array([prediction["probabilities"] for prediction in response.json()["predictions"]])


@pytest.mark.parametrize(
    ("build_body", "expected_message"),
    [
        pytest.param(lambda: build_request_body(make_transparent_png(20_000, 10_000)), "too large", id="200 MP"),
        pytest.param(
            lambda: build_request_body(*[make_transparent_png(8000, 6000)] * 20), "too large together", id="20 x 48 MP"
        ),
        pytest.param(lambda: build_request_body(make_transparent_png(2_000_000, 1)), "pixels", id="extreme width"),
        pytest.param(lambda: b"[" * 10_000, "Send JSON", id="nested JSON"),
        pytest.param(lambda: b'{"instances": [' + b"[]," * 100_000 + b"[]]}", "too many values", id="many values"),
    ],
)
def test_predict_rejects_costly_request_with_reason(predict_url, build_body, expected_message):
    response = requests.post(predict_url, build_body(), timeout=30)
    assert response.status_code == 400
    assert expected_message in response.json()["error"]


def test_predict_accepts_url_safe_base64_with_or_without_padding(predict_url):
    encoded_images = (encode_test_image(make_image(seed)) for seed in range(20))
    image_needing_padding = next(encoded_image for encoded_image in encoded_images if len(encoded_image) % 3)
    url_safe_text = base64.urlsafe_b64encode(image_needing_padding).decode()
    encodings = {base64.b64encode(image_needing_padding).decode(), url_safe_text, url_safe_text.rstrip("=")}
    assert len(encodings) == 3
    probabilities = request_probabilities(predict_url, json={"instances": [{"b64": text} for text in encodings]})
    assert np.ptp(probabilities, axis=0).max() < 1e-6


def test_predict_applies_xmp_orientation_when_exif_has_none(predict_url):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "camera"
    rotated_jpeg = encode_test_image(make_image(0), "JPEG", exif=exif.tobytes(), xmp=b'<a tiff:Orientation="6"/>')
    upright_png = encode_test_image(Image.open(io.BytesIO(rotated_jpeg)).transpose(Image.Transpose.ROTATE_270))
    probabilities = request_probabilities(predict_url, data=build_request_body(rotated_jpeg, upright_png))
    assert np.ptp(probabilities, axis=0).max() < 1e-6


def test_predict_accepts_48_megapixel_jpeg_in_columnar_format(predict_url):
    jpeg = encode_test_image(Image.new("L", (8000, 6000)), "JPEG", progressive=True)
    payload = {"inputs": {"image_bytes": [{"b64": base64.b64encode(jpeg).decode()}]}}
    assert len(requests.post(predict_url, json=payload, timeout=30).json()["outputs"]["label"]) == 1


def test_raw_body_and_both_v2_encodings_give_the_predictions_of_v1(predict_url):
    images = [encode_test_image(make_image(seed), image_format) for seed, image_format in enumerate(["PNG", "TIFF"])]
    columns = requests.post(predict_url, build_request_body(*images).replace(b"instances", b"inputs"), timeout=30)
    expected = columns.json()["outputs"]
    raw_probabilities = request_probabilities(predict_url, data=images[1], headers={"Content-Type": "image/tiff"})
    assert raw_probabilities[0] == pytest.approx(expected["probabilities"][1], abs=1e-6)

    model_url = predict_url.replace("/v1/", "/v2/").removesuffix(":predict")
    tensor = {"name": "input", "datatype": "BYTES", "shape": [2]}
    payload = {"id": "7", "inputs": [tensor | {"data": [base64.b64encode(image).decode() for image in images]}]}
    header = json.dumps({"id": "7", "inputs": [tensor]}).encode()
    elements = [images[0], base64.b64encode(images[1])]
    binary_body = header + b"".join(struct.pack("<I", len(element)) + element for element in elements)
    for options in (
        {"json": payload},
        {"data": binary_body, "headers": {"Inference-Header-Content-Length": str(len(header))}},
    ):
        response = requests.post(f"{model_url}/infer", timeout=30, **options).json()
        assert (response["id"], response["model_version"]) == ("7", "1")
        outputs = {entry["name"]: np.reshape(entry["data"], entry["shape"]).tolist() for entry in response["outputs"]}
        assert outputs == expected
    metadata = requests.get(model_url, timeout=30).json()
    assert {entry["name"]: entry["shape"][1:] for entry in metadata["outputs"]} == {
        name: list(np.shape(values)[1:]) for name, values in expected.items()
    }


def test_sigterm_finishes_the_request_in_progress(first_run):
    image = encode_test_image(make_image(0))
    with start_server(first_run.root) as (url, process):
        address = ("127.0.0.1", urlsplit(url).port)
        with socket.create_connection(address) as idle_connection, socket.create_connection(address) as connection:
            headers = f"Host: localhost\r\nContent-Type: image/png\r\nContent-Length: {len(image)}\r\n\r\n"
            connection.sendall(f"POST {urlsplit(url).path} HTTP/1.1\r\n{headers}".encode() + image[:10])
            time.sleep(0.5)
            process.terminate()
            assert idle_connection.recv(1) == b""
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            connection.sendall(image[10:])
            assert b'"predictions"' in connection.makefile("rb").read()
        assert process.wait(10) == 0


def test_stalled_clients_do_not_block_other_requests(predict_url):
    server_address = ("127.0.0.1", urlsplit(predict_url).port)
    with ExitStack() as stack:
        for _ in range(120):
            stack.enter_context(socket.create_connection(server_address)).sendall(b"POST /")
        body = build_request_body(encode_test_image(make_image(0)))
        assert len(request_probabilities(predict_url, data=body)) == 1
