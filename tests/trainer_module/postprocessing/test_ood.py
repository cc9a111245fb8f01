import numpy as np
import pytest

from trainer_module.postprocessing.ood import OOD_FALSE_POSITIVE_RATE, OodDetector

FEATURE_COUNT = 32
CLUSTER_MEANS = 3 * np.random.default_rng(0).normal(size=(10, FEATURE_COUNT))


def sample_features(image_count, seed):
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=(image_count, FEATURE_COUNT))
    return (generator.choice(CLUSTER_MEANS, image_count) + noise).astype(np.float32)


def test_fit_calibrates_the_false_positive_rate_and_flags_outliers(capfd):
    detector = OodDetector.fit(sample_features(2000, seed=1), sample_features(2000, seed=2))
    is_false_positive = detector.compute_ood_scores(sample_features(5000, seed=3)) > detector.threshold
    assert is_false_positive.mean() == pytest.approx(OOD_FALSE_POSITIVE_RATE, abs=0.012)
    outliers = 3 * np.random.default_rng(4).normal(size=(500, FEATURE_COUNT))
    assert (detector.compute_ood_scores(outliers) > detector.threshold).all()
    np.testing.assert_allclose(np.linalg.norm(detector.centroids, axis=1), np.ones(128), atol=1e-5)
    assert capfd.readouterr().err == ""


def test_fit_is_deterministic():
    features = sample_features(300, seed=1)
    np.testing.assert_array_equal(
        OodDetector.fit(features, features).centroids, OodDetector.fit(features, features).centroids
    )


@pytest.mark.parametrize(
    "features",
    [sample_features(1, seed=1), sample_features(7, seed=1), np.ones((100, 2), np.float32)],
    ids=["one image", "one cluster", "constant features"],
)
def test_fit_gives_finite_values_for_degenerate_features(features):
    detector = OodDetector.fit(features, features)
    assert np.isfinite(detector.centroids).all()
    assert (detector.compute_ood_scores(features) <= detector.threshold).all()
