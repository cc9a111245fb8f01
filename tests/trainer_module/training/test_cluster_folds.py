import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer_module.training.cluster_folds import Folds, split_by_cluster
from trainer_module.training.feature_weighting import compute_backbone_scales


def simulate_features(seed=0):
    """Each class has two backgrounds of its own. Returns labels, noisy object features and clean background ones."""
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(8), 40)
    backgrounds = 2 * labels + generator.integers(2, size=len(labels))
    object_features = 0.5 * generator.normal(size=(8, 30))[labels] + generator.normal(size=(len(labels), 30))
    background_features = generator.normal(size=(16, 30))[backgrounds] + 0.2 * generator.normal(size=(len(labels), 30))
    return labels, object_features, background_features


def build_folds(labels, features):
    return Folds(labels, np.ones(len(labels)), split_by_cluster(labels, np.arange(len(labels)), features))


def test_only_cluster_folds_prefer_the_object_to_the_background():
    labels, object_features, background_features = simulate_features()
    for features, expected_winner in ((None, 1), (np.hstack([object_features, background_features]), 0)):
        folds = build_folds(labels, features)
        scores = [folds.score_logits(folds.compute_ridge_logits(x)) for x in (object_features, background_features)]
        assert scores[expected_winner].is_better_than(scores[1 - expected_winner], standard_errors=2)


def test_backbone_weights_suppress_the_background():
    labels, *parts = simulate_features()
    features = np.hstack(parts)
    scales = compute_backbone_scales(features, build_folds(labels, features), second_start=30)
    assert scales[0] > 10 * scales[-1]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=60), st.booleans())
def test_a_group_is_in_one_fold(rows, has_features):
    labels, group_ids = np.array(rows).T
    features = np.random.default_rng(0).integers(2, size=(len(rows), 2)) if has_features else None
    is_second = split_by_cluster(labels, group_ids, features)
    assert not set(group_ids[is_second]) & set(group_ids[~is_second])


def test_an_outlier_is_not_a_fold_of_its_own():
    features = np.random.default_rng(0).normal(size=(60, 5))
    features[0] += 100
    assert 20 <= split_by_cluster(np.zeros(60, int), np.arange(60), features).sum() <= 40


def test_settings_that_all_classes_share_do_not_make_the_folds_unpredictable():
    generator = np.random.default_rng(0)
    labels = np.repeat([0, 1], 100)
    settings = 3 * generator.normal(size=(2, 40))[np.arange(200) % 2] * (1 + labels[:, None] * 0.01)
    features = settings + generator.normal(size=(200, 40)) + 0.4 * generator.normal(size=(2, 40))[labels]
    accuracies = []
    for first_rows in (slice(None), slice(1, None)):  # Each class's larger cluster is in another fold.
        folds = Folds.from_clusters(
            labels[first_rows], np.ones(200)[first_rows], np.arange(200)[first_rows], [features[first_rows]]
        )
        accuracies.append(folds.score_logits(folds.compute_ridge_logits(features[first_rows])).accuracy)
    assert min(accuracies) > 0.7


def test_folds_do_not_depend_on_the_order_of_the_feature_sets():
    labels, *feature_sets = simulate_features()
    first, second = (
        Folds.from_clusters(labels, np.ones(len(labels)), np.arange(len(labels)), ordered_sets).is_second
        for ordered_sets in (feature_sets, feature_sets[::-1])
    )
    assert np.array_equal(first, second)
