"""Computes TFDV statistics of images, and tests two sets of statistics for drift and schema anomalies.

`statistics`, `schema` and `anomalies` are TensorFlow Metadata's DatasetFeatureStatisticsList, Schema and Anomalies.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import stats

import components.patches  # noqa: F401
from components.data.config import DRIFT_FEATURES
from components.examples import MEASURES
from components.findings import Finding, format_truncated_list

import tensorflow_data_validation as tfdv  # isort: skip


STATISTICS_COLUMNS = ("label", "width", "height", *MEASURES)
MIN_DIVERGENCE = 0.01
FALSE_POSITIVE_RATE = 1e-4  # For each feature in each comparison.
_MAX_DRIFT_EXAMPLES = 12
# These two names are stored in releases' statistics.
_EFFECTIVE_SAMPLE_SIZE_NAME = "independent_images"
_BUCKET_FEATURE_SUFFIX = "_band"


def compute_statistics(table: pd.DataFrame) -> Any:
    """Returns the statistics of a table that has STATISTICS_COLUMNS and the split group id, `group`.

    Each numeric feature also appears as a categorical feature of fixed buckets, on which drift is measured. TFDV's
    numeric histograms span each sample's extremes, so a single outlier would register as drift.
    """
    columns = {feature: pa.array(table[feature]) for feature in STATISTICS_COLUMNS}
    columns |= {_get_bucket_feature_name(feature): _bucketize_feature(table, feature) for feature in DRIFT_FEATURES}
    offsets = pa.array(np.arange(len(table) + 1, dtype=np.int32))
    batch = pa.record_batch({name: pa.ListArray.from_arrays(offsets, column) for name, column in columns.items()})
    statistics = tfdv.statistics.stats_impl.generate_statistics_in_memory(batch)
    # A group's images are correlated, so a sample of groups has the variance of a smaller sample of images.
    effective_sample_size = len(table) ** 2 / (table["group"].value_counts() ** 2).sum()
    _get_feature_statistics(statistics, "label").custom_stats.add(
        name=_EFFECTIVE_SAMPLE_SIZE_NAME, num=effective_sample_size
    )
    return statistics


def rename_classes(statistics: Any, schema: Any, renames: dict[str, str]) -> None:
    """Applies `renames` in place to a release's statistics and schema, so that a renamed class is not drift."""
    if not renames:
        return
    label_statistics = _get_feature_statistics(statistics, "label").string_stats
    class_counts = Counter[str]()
    for bucket in label_statistics.rank_histogram.buckets:
        class_counts[renames.get(bucket.label, bucket.label)] += bucket.sample_count
    label_statistics.ClearField("rank_histogram")
    label_statistics.unique = len(class_counts)
    for rank, (label, count) in enumerate(class_counts.most_common()):
        label_statistics.rank_histogram.buckets.add(low_rank=rank, high_rank=rank, label=label, sample_count=count)
    for domain in schema.string_domain:
        if domain.name == "label":
            domain.value[:] = sorted({renames.get(label, label) for label in domain.value})


def detect_anomalies(statistics: Any, reference_statistics: Any, schema: Any) -> Any:
    """Validates `statistics` against `schema`, and tests each of DRIFT_FEATURES for drift from the reference.

    The threshold is MIN_DIVERGENCE plus the divergence that sampling noise exceeds with FALSE_POSITIVE_RATE.
    """
    schema = type(schema).FromString(schema.SerializeToString())  # A copy, since the thresholds are written to it.
    samples = (statistics, reference_statistics)
    inverse_size_sum = sum(1 / _get_effective_sample_size(sample) for sample in samples)
    for feature_name in DRIFT_FEATURES:
        feature = tfdv.get_feature(schema, _get_bucket_feature_name(feature_name))
        if feature_name != "label":
            feature.ClearField("domain_info")  # A new class violates the schema, but a new bucket does not.
        bucket_count = max(_get_feature_statistics(sample, feature.name).string_stats.unique for sample in samples)
        # Between samples of one distribution, the Jensen-Shannon divergence is a scaled chi-squared variable.
        critical_value = stats.chi2.isf(FALSE_POSITIVE_RATE, max(bucket_count - 1, 1))
        sampling_noise = critical_value * inverse_size_sum / (8 * np.log(2))
        feature.drift_comparator.jensen_shannon_divergence.threshold = MIN_DIVERGENCE + sampling_noise
    return tfdv.validate_statistics(statistics, schema, previous_statistics=reference_statistics)


def get_drifted_features(anomalies: Any) -> dict[str, float]:
    """Returns the Jensen-Shannon divergence of each feature that exceeds its threshold, in descending order."""
    divergences = {
        drift_info.path.step[0].removesuffix(_BUCKET_FEATURE_SUFFIX): measurement.value
        for drift_info in anomalies.drift_skew_info
        for measurement in drift_info.drift_measurements
        if measurement.value > measurement.threshold
    }
    return dict(sorted(divergences.items(), key=lambda item: -item[1]))


def select_drifted_rows(table: pd.DataFrame, feature: str, reference_statistics: Any) -> np.ndarray:
    """Returns the indices of a few rows in the bucket of `feature` whose frequency has increased the most."""
    feature_statistics = _get_feature_statistics(reference_statistics, _get_bucket_feature_name(feature))
    reference_size = reference_statistics.datasets[0].num_examples
    histogram = feature_statistics.string_stats.rank_histogram
    reference_frequencies = pd.Series(
        {bucket.label: bucket.sample_count / reference_size for bucket in histogram.buckets}
    )
    buckets = _bucketize_feature(table, feature).to_pandas()
    frequency_changes = buckets.value_counts(normalize=True).sub(reference_frequencies, fill_value=0)
    return np.flatnonzero(buckets == frequency_changes.idxmax())[:_MAX_DRIFT_EXAMPLES]


def report_anomalies(anomalies: Any, description: str, block_on_drift: bool | Sequence[str]) -> Iterator[Finding]:
    """Yields one `drift` finding if any feature has drifted, and then a `schema` finding for each other anomaly.

    `description` names the two data sets, and completes "Between ...". `block_on_drift` is data.block_on_drift.
    """
    divergences = get_drifted_features(anomalies)
    if divergences:
        feature_list = format_truncated_list(
            [f"{feature} {divergence:.2f}" for feature, divergence in divergences.items()], len(DRIFT_FEATURES)
        )
        message = f"Between {description}, these features drifted (Jensen-Shannon divergence, 0 to 1): {feature_list}."
        if isinstance(block_on_drift, bool):
            is_blocking = block_on_drift
        else:
            is_blocking = any(feature in divergences for feature in block_on_drift)
        if is_blocking:
            message += " data.block_on_drift refuses this."
        yield Finding(kind="drift", message=message, refuses=is_blocking)
    for feature, anomaly_info in anomalies.anomaly_info.items():
        for reason in anomaly_info.reason:
            if reason.type != anomaly_info.COMPARATOR_JENSEN_SHANNON_DIVERGENCE_HIGH:
                yield Finding(kind="schema", message=f"Between {description}, {feature}: {reason.description}")


def _get_feature_statistics(statistics: Any, feature: str) -> Any:
    return tfdv.get_feature_stats(statistics.datasets[0], tfdv.FeaturePath([feature]))


def _get_effective_sample_size(statistics: Any) -> float:
    """Returns the stored effective sample size, or the image count for an early release that stored none."""
    for statistic in _get_feature_statistics(statistics, "label").custom_stats:
        if statistic.name == _EFFECTIVE_SAMPLE_SIZE_NAME:
            return statistic.num
    return statistics.datasets[0].num_examples


def _bucketize_feature(table: pd.DataFrame, feature: str) -> pa.Array:
    """Returns each row's bucket as a string: half an octave of a size, 16 levels of a color statistic, or a label."""
    values = table[feature].to_numpy()
    if feature in ("width", "height"):
        values = np.round(2 * np.log2(values)).astype(int)
    elif feature != "label":
        values = (values // 16).astype(int)
    return pa.array(values).cast(pa.string())


def _get_bucket_feature_name(feature: str) -> str:
    return feature if feature == "label" else feature + _BUCKET_FEATURE_SUFFIX
