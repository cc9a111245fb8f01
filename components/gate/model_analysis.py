"""Computes one model's metrics from its predictions: overall, by class, by slice and by confidence."""

from collections import defaultdict
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa

import components.patches  # noqa: F401
from components.gate.schemas import ClassMetrics, GroupMetrics, Metrics
from trainer_module.utils.files import create_glob_safe_path

# isort: split
import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.proto import config_pb2

_CONFIDENCE_BIN_COUNT = 10
_COVERAGE_THRESHOLDS = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
_BATCH_SIZE = 2048
_CONFUSION_FEATURES = ("label", "predicted")
# TFMA's output files store these feature names.
_BIN_FEATURE = "band"
_CORRECT_FEATURE = "right"
_WEIGHT_FEATURE = "weight"
# TFMA's results, by the feature keys of a slicing spec and then by their values.
_SlicedMetrics = dict[tuple[str, ...], dict[tuple[str, ...], GroupMetrics]]


def compute_metrics(
    predictions: pd.DataFrame, slices: pd.DataFrame, output_directory: Path, beam_args: list[str]
) -> Metrics:
    """Runs TFMA, which writes its files to `output_directory`, and returns the metrics without latency and size.

    Args:
        predictions: A row for each image, with the columns `label`, `predicted`, `confidence`, `unfamiliar` and
            `weight`. Rates are weighted, and counts are not.
        slices: The manifest columns to slice by, with the same index. An empty value is in no slice.
        output_directory: An existing directory.
        beam_args: Beam pipeline options. If empty, TFMA runs in this process.
    """
    if predictions.empty:
        return Metrics(
            images=0, accuracy=None, classes=[], slices=[], calibration=[], calibration_error=0, confusion=[]
        )
    features = _build_features(predictions, slices)
    slicing_keys = [(), _CONFUSION_FEATURES, (_BIN_FEATURE,), *((f"slice:{column}",) for column in slices)]
    sliced_metrics = _run_tfma(features, slicing_keys, output_directory, beam_args)
    overall_metrics = sliced_metrics[()][()]
    confidence_bins = [metrics for _, metrics in sorted(sliced_metrics[_BIN_FEATURE,].items())]
    bin_weights = features.groupby(_BIN_FEATURE)[_WEIGHT_FEATURE].sum()
    bin_errors = [abs(entry.accuracy - entry.confidence) for entry in confidence_bins]
    has_ood_flags = predictions["unfamiliar"].notna().all()
    return Metrics(
        images=overall_metrics.images,
        accuracy=overall_metrics.accuracy,
        classes=compute_class_metrics(predictions["label"], predictions["predicted"], predictions["weight"]),
        slices=[
            metrics.model_copy(update={"name": f"{column}={value}"})
            for column in slices
            for (value,), metrics in sorted(sliced_metrics[f"slice:{column}",].items())
            if value
        ],
        calibration=confidence_bins,
        calibration_error=np.average(bin_errors, weights=bin_weights),
        confusion=[
            (label, predicted_label, metrics.images)
            for (label, predicted_label), metrics in sorted(sliced_metrics[_CONFUSION_FEATURES].items())
        ],
        coverage=_compute_coverage(features),
        unfamiliar_share=_compute_weighted_mean(predictions, "unfamiliar") if has_ood_flags else None,
    )


def compute_class_metrics(labels: pd.Series, predicted_labels: pd.Series, weights: pd.Series) -> list[ClassMetrics]:
    """Returns the precision, recall and F1 score of each class that occurs in either series, sorted by name."""
    # A run that reuses a verdict imports this module without calling this function, so the import is deferred.
    from sklearn.metrics import precision_recall_fscore_support

    # scikit-learn sorts its inputs several times, which is slow for strings.
    classes = pd.Index(sorted({*labels, *predicted_labels}))
    label_indices = classes.get_indexer(labels)
    precisions, recalls, f1_scores, _ = precision_recall_fscore_support(
        label_indices, classes.get_indexer(predicted_labels), sample_weight=weights, zero_division=np.nan
    )
    supports = np.bincount(label_indices, minlength=len(classes))
    return [
        ClassMetrics(
            name=name,
            images=support,
            precision=None if np.isnan(precision) else precision,
            recall=recall if support else None,
            f1=f1_score if support else None,
        )
        for name, precision, recall, f1_score, support in zip(
            classes, precisions, recalls, f1_scores, supports, strict=True
        )
    ]


def _build_features(predictions: pd.DataFrame, slices: pd.DataFrame) -> pd.DataFrame:
    columns = [*_CONFUSION_FEATURES, "confidence", _WEIGHT_FEATURE]
    features = pd.concat([predictions[columns], slices.add_prefix("slice:")], axis=1)
    bin_indices = np.minimum(predictions["confidence"] * _CONFIDENCE_BIN_COUNT // 1, _CONFIDENCE_BIN_COUNT - 1)
    features[_BIN_FEATURE] = (bin_indices / _CONFIDENCE_BIN_COUNT).map("{:.1f}".format)
    features[_CORRECT_FEATURE] = (predictions["label"] == predictions["predicted"]).astype(float)
    return features


def _compute_coverage(features: pd.DataFrame) -> list[GroupMetrics]:
    """Returns the accuracy of the predictions at or above each confidence threshold that any of them reaches."""
    coverage = []
    for threshold in _COVERAGE_THRESHOLDS:
        confident_rows = features[features["confidence"] >= threshold]
        if not confident_rows.empty:
            metrics = GroupMetrics(
                name=f"{threshold:g}",
                images=len(confident_rows),
                accuracy=_compute_weighted_mean(confident_rows, _CORRECT_FEATURE),
                confidence=_compute_weighted_mean(confident_rows, "confidence"),
            )
            coverage.append(metrics)
    return coverage


def _compute_weighted_mean(rows: pd.DataFrame, column: str) -> float:
    return float(np.average(rows[column].astype(float), weights=rows[_WEIGHT_FEATURE]))


def _run_tfma(
    features: pd.DataFrame, slicing_keys: list[tuple[str, ...]], output_directory: Path, beam_args: list[str]
) -> _SlicedMetrics:
    """Runs TFMA with correctness as the label and confidence as the prediction, so that `mean_label` is accuracy."""
    count_spec = config_pb2.MetricsSpec(
        metrics=[config_pb2.MetricConfig(class_name="ExampleCount")], example_weights={"unweighted": True}
    )
    mean_spec = config_pb2.MetricsSpec(
        metrics=[config_pb2.MetricConfig(class_name=name) for name in ("MeanLabel", "MeanPrediction")],
        example_weights={"weighted": True},
    )
    model_spec = config_pb2.ModelSpec(
        label_key=_CORRECT_FEATURE, prediction_key="confidence", example_weight_key=_WEIGHT_FEATURE
    )
    eval_config = config_pb2.EvalConfig(
        model_specs=[model_spec],
        slicing_specs=[config_pb2.SlicingSpec(feature_keys=keys) for keys in slicing_keys],
        metrics_specs=[count_spec, mean_spec],
    )
    eval_config.options.disabled_outputs.values.extend(["plots", "attributions", "validations"])
    batches = [
        _to_record_batch(features[start : start + _BATCH_SIZE]) for start in range(0, len(features), _BATCH_SIZE)
    ]
    with create_glob_safe_path(output_directory) as glob_safe_directory:
        with beam.Pipeline(argv=[*beam_args, "--no_pipeline_type_check"]) as pipeline:
            _ = (
                pipeline
                | beam.Create(batches, reshuffle=bool(beam_args))
                | tfma.ExtractEvaluateAndWriteResults(eval_config=eval_config, output_path=str(output_directory))
            )
        return _load_sliced_metrics(glob_safe_directory)


def _load_sliced_metrics(directory: str) -> _SlicedMetrics:
    sliced_metrics: _SlicedMetrics = defaultdict(dict)
    for result in tfma.load_metrics(directory, "tfrecord"):
        slice_key = dict(sorted((key.column, key.bytes_value.decode()) for key in result.slice_key.single_slice_keys))
        values = {metric.key.name: metric.value.double_value.value for metric in result.metric_keys_and_values}
        sliced_metrics[tuple(slice_key)][tuple(slice_key.values())] = GroupMetrics(
            name="".join(slice_key.values()),
            images=round(values["example_count"]),
            accuracy=values["mean_label"],
            confidence=values["mean_prediction"],
        )
    return sliced_metrics


def _to_record_batch(features: pd.DataFrame) -> pa.RecordBatch:
    """Wraps each value in a list of length 1, which is TFMA's input format."""
    offsets = pa.array(np.arange(len(features) + 1, dtype=np.int32))
    return pa.record_batch({name: pa.ListArray.from_arrays(offsets, pa.array(features[name])) for name in features})
