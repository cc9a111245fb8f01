"""The server's Prometheus metrics."""

import collections

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from components.scoring.prediction_batch import PredictionBatch


class ServerMetrics:
    """The latency and prediction metrics of the model `model_name`, in a private collector registry."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._version_gauge = Gauge(
            "visiongate_model_version", "The model version being served.", ["model"], registry=self._registry
        )
        self._latency_histogram = Histogram(
            "visiongate_request_latency_seconds",
            "The latency of predict requests.",
            ["model", "code"],
            registry=self._registry,
        )
        self._prediction_counter = Counter(
            "visiongate_predictions",
            "The number of images, by predicted class.",
            ["model", "version", "class"],
            registry=self._registry,
        )
        self._confidence_histogram = Histogram(
            "visiongate_confidence",
            "The probability of each image's predicted class.",
            ["model", "version"],
            buckets=(0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99),
            registry=self._registry,
        )
        self._ood_counter = Counter(
            "visiongate_unfamiliar",
            "The number of out-of-distribution images.",
            ["model", "version"],
            registry=self._registry,
        )

    def record_latency(self, status_code: int, latency_seconds: float) -> None:
        self._latency_histogram.labels(self._model_name, status_code).observe(latency_seconds)

    def record_predictions(self, version: int, predictions: PredictionBatch) -> None:
        """Updates the class, confidence and out-of-distribution metrics of the model `version`."""
        for label, image_count in collections.Counter(predictions.labels).items():
            self._prediction_counter.labels(self._model_name, version, label).inc(image_count)
        confidence_histogram = self._confidence_histogram.labels(self._model_name, version)
        for confidence in predictions.confidences:
            confidence_histogram.observe(confidence)
        if None not in predictions.unfamiliar:  # A model without an out-of-distribution detector gives None.
            self._ood_counter.labels(self._model_name, version).inc(predictions.unfamiliar.count(True))

    def render_text(self, current_version: int) -> bytes:
        """Sets the version gauge, and returns all metrics in Prometheus's text exposition format."""
        self._version_gauge.labels(self._model_name).set(current_version)
        return generate_latest(self._registry)
