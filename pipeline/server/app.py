"""The Flask routes: TensorFlow Serving's REST API, the Open Inference Protocol, health checks and metrics."""

import importlib.metadata
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import flask
from prometheus_client import CONTENT_TYPE_LATEST
from werkzeug.exceptions import BadRequest, HTTPException, NotFound, ServiceUnavailable

from components.scoring.heatmaps import compute_heatmaps
from components.scoring.prediction_batch import PredictionBatch, predict_batch
from pipeline.server import open_inference
from pipeline.server.decoder_pool import TieredDecoderPool
from pipeline.server.decoder_worker import DecodeOptions
from pipeline.server.metrics import ServerMetrics
from pipeline.server.model_watcher import LoadedModel, ModelWatcher
from pipeline.server.request_body import ResponseOptions
from trainer_module.errors import ConfigError
from trainer_module.input.config import WORKING_SIDE

_Columns = dict[str, list[Any]]  # Each output has a value for each image.


def create_app(model_watcher: ModelWatcher, decoder_pool: TieredDecoderPool, model_name: str) -> flask.Flask:
    """Returns a WSGI app that serves the current model of `model_watcher`, and decodes images in `decoder_pool`."""
    app = flask.Flask(__name__, static_folder=None)
    metrics = ServerMetrics(model_name)

    def get_loaded_model(name: str, version: int | None) -> LoadedModel:
        loaded_model = model_watcher.current
        if name != model_name or version not in (None, loaded_model.version):
            raise NotFound(f"Only {model_name} version {loaded_model.version} is being served.")
        return loaded_model

    @app.get("/v1/models/<name>")
    @app.get("/v1/models/<name>/versions/<int:version>")
    def get_model_status(name: str, version: int | None = None) -> dict[str, Any]:
        version_status = {
            "version": str(get_loaded_model(name, version).version),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
        # KServe's client reads `ready`, and TF Serving's clients read `model_version_status`.
        return {"name": name, "ready": True, "model_version_status": [version_status]}

    @app.get("/v1/models/<name>/metadata")
    @app.get("/v1/models/<name>/versions/<int:version>/metadata")
    def get_model_metadata(name: str, version: int | None = None) -> dict[str, Any]:
        loaded_model = get_loaded_model(name, version)
        signature: dict[str, Any] = {"method_name": "tensorflow/serving/predict"}
        for direction, tensor_specs in loaded_model.model.signature_specs.items():
            signature[direction] = {key: _format_tensor_info(key, spec) for key, spec in tensor_specs.items()}
        return {
            "model_spec": {"name": name, "signature_name": "", "version": str(loaded_model.version)},
            "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
        }

    @app.get("/health")
    @app.get("/healthz")
    def get_health() -> dict[str, Any]:
        return {"status": "ok", "model": model_name, "version": model_watcher.current.version}

    @app.get("/metrics")
    @app.get("/monitoring/prometheus/metrics")
    def get_metrics() -> flask.Response:
        return flask.Response(metrics.render_text(model_watcher.current.version), content_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    def get_server_status() -> dict[str, Any]:
        return {"status": "alive", "live": True, "ready": True}  # The server listens only once a model is loaded.

    @app.get("/v2")
    def get_server_metadata() -> dict[str, Any]:
        return {"name": "visiongate", "version": importlib.metadata.version("visiongate"), "extensions": []}

    @app.get("/v2/models/<name>/ready")
    @app.get("/v2/models/<name>/versions/<int:version>/ready")
    def get_model_readiness(name: str, version: int | None = None) -> dict[str, Any]:
        get_loaded_model(name, version)
        return {"name": name, "ready": True}

    @app.get("/v2/models/<name>")
    @app.get("/v2/models/<name>/versions/<int:version>")
    def get_tensor_metadata(name: str, version: int | None = None) -> dict[str, Any]:
        loaded_model = get_loaded_model(name, version)
        output_names = list(loaded_model.model.signature_specs["outputs"])
        class_count = len(loaded_model.model.classes)
        return open_inference.format_model_metadata(name, loaded_model.version, output_names, class_count)

    def classify_request(
        loaded_model: LoadedModel, format_response: Callable[[_Columns, ResponseOptions], Any], **body_options: Any
    ) -> flask.Response:
        """Decodes and classifies the current request's images. `body_options` are fields of DecodeOptions."""
        classifier = loaded_model.model

        def build_response(response_options: ResponseOptions, images: Iterable[bytes]) -> flask.Response:
            image_sizes = response_options.image_sizes
            if image_sizes:
                images = list(images)
            predictions = predict_batch(classifier, images)
            columns = _build_columns(predictions)
            if image_sizes:
                heatmaps = compute_heatmaps(classifier, images, predictions.label_indices, image_sizes)
                columns["heatmap"] = [heatmap.tolist() for heatmap in heatmaps]
            metrics.record_predictions(loaded_model.version, predictions)
            return flask.jsonify(format_response(columns, response_options))

        short_side = max(*classifier.image_shape, WORKING_SIDE)
        has_heatmaps = flask.request.args.get("heatmaps", "false").lower() not in ("false", "0")
        options = DecodeOptions(
            short_side, loaded_model.intensity_ranges or None, has_heatmaps=has_heatmaps, **body_options
        )
        # Waitress has spooled a large body to disk, where it stays until a decoder is available.
        body_size = flask.request.content_length or 0
        return decoder_pool.process_request(flask.request.input_stream, body_size, options, build_response)

    @app.post("/v1/models/<name>:predict")
    @app.post("/v1/models/<name>/versions/<int:version>:predict")
    def predict_images(name: str, version: int | None = None) -> flask.Response:
        body_format = "image" if flask.request.mimetype.startswith("image/") else "predict"
        return classify_request(get_loaded_model(name, version), _format_predictions, body_format=body_format)

    @app.post("/v2/models/<name>/infer")
    @app.post("/v2/models/<name>/versions/<int:version>/infer")
    def infer_images(name: str, version: int | None = None) -> flask.Response:
        loaded_model = get_loaded_model(name, version)
        format_response = partial(open_inference.format_infer_response, name, loaded_model.version)
        return classify_request(loaded_model, format_response, body_format="infer", json_length=_get_json_length())

    @app.before_request
    def start_timer() -> None:
        flask.g.start_time = time.perf_counter()

    @app.after_request
    def record_latency(response: flask.Response) -> flask.Response:
        if flask.request.endpoint in (predict_images.__name__, infer_images.__name__):
            metrics.record_latency(response.status_code, time.perf_counter() - flask.g.start_time)
        return response

    @app.errorhandler(HTTPException)
    def format_http_error(error: HTTPException) -> tuple[dict[str, Any], int, dict[str, str]]:
        headers = {"Retry-After": "1"} if isinstance(error, ServiceUnavailable) else {}
        return {"error": error.description}, error.code or 500, headers

    @app.errorhandler(ConfigError)
    def format_unsupported_request(error: ConfigError) -> tuple[dict[str, Any], int]:
        return {"error": str(error)}, BadRequest.code

    return app


def _get_json_length() -> int | None:
    if open_inference.JSON_LENGTH_HEADER not in flask.request.headers:
        return None
    json_length = flask.request.headers.get(open_inference.JSON_LENGTH_HEADER, -1, int)
    if not 0 <= json_length <= (flask.request.content_length or 0):
        raise BadRequest(f"{open_inference.JSON_LENGTH_HEADER} must be a number of bytes within the body.")
    return json_length


def _build_columns(predictions: PredictionBatch) -> _Columns:
    return {
        "label": predictions.labels,
        "probabilities": predictions.probabilities.tolist(),
        "unfamiliar": predictions.unfamiliar,
        "class_names": [predictions.classes] * len(predictions.probabilities),
    }


def _format_predictions(columns: _Columns, options: ResponseOptions) -> dict[str, Any]:
    """Returns the body of a predict response, in TensorFlow Serving's columnar format or its row format."""
    if options.is_columnar:
        return {"outputs": columns}
    rows = zip(*columns.values(), strict=True)
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}


def _format_tensor_info(name: str, tensor_spec: Any) -> dict[str, Any]:
    """Returns a tf.TensorSpec as the TensorInfo JSON of TensorFlow Serving's metadata."""
    dimensions = [{"size": str(-1 if size is None else size), "name": ""} for size in tensor_spec.shape]
    dtype_name = "FLOAT" if tensor_spec.dtype.name == "float32" else tensor_spec.dtype.name.upper()
    return {"dtype": f"DT_{dtype_name}", "tensor_shape": {"dim": dimensions, "unknown_rank": False}, "name": name}
