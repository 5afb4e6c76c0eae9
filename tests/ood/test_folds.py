import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maha_jax.ood import folds
from maha_jax.ood.folds import NEVER_HELD_OUT, assign_folds, find_clusters
from maha_jax.ood.guard import UNRELATED_SCORE, apply_guard, fit_guard


def make_near_duplicate_features(seed):
    """Returns (features [144, 64], labels [144]): 3 classes of 12 clusters, each of 4 consecutive near-duplicates."""
    rng = np.random.default_rng(seed)
    cluster_ids = np.arange(144) // 4
    labels = cluster_ids // 12
    features = 3 * rng.normal(size=(3, 64))[labels] + rng.normal(size=(36, 64))[cluster_ids]
    return np.float32(features + 0.1 * rng.normal(size=(144, 64))), labels


@given(st.integers(0, 2**16), st.sampled_from([1e-3, 1, 1e3]))
def test_assign_folds_keeps_clusters_together_and_balances_classes_for_any_scale_and_order(seed, scale):
    features, labels = make_near_duplicate_features(seed)

    def compute_fold_ids(permutation):
        cluster_ids = find_clusters(scale * features[permutation], labels[permutation], permutation, np.ones(144, bool))
        return assign_folds(labels[permutation], cluster_ids)[np.argsort(permutation)]

    fold_ids = compute_fold_ids(np.arange(144))
    assert (fold_ids.reshape(-1, 4) == fold_ids[::4, None]).all()
    assert np.abs(np.bincount(3 * labels + fold_ids) - 16).max() <= 4
    np.testing.assert_array_equal(compute_fold_ids(np.random.default_rng(seed).permutation(144)), fold_ids)


@given(st.integers(0, 2**16), st.sampled_from([1e-3, 1, 1e3]))
def test_cluster_features_separates_fixed_camera_examples_and_merges_near_duplicates(seed, scale):
    rng = np.random.default_rng(seed)
    class_mean = rng.normal(size=64)
    cluster_offsets = rng.normal(size=(20, 64))
    noise = 1e-3 * rng.normal(size=(40, 64))

    def count_clusters(offset_count, spread):
        features = scale * (class_mean + spread * cluster_offsets[np.arange(40) % offset_count] + noise)
        return len(np.unique(folds.cluster_features(features)))

    assert count_clusters(5, spread=0.03) == 40
    assert count_clusters(5, spread=0.3) <= 5
    assert count_clusters(20, spread=0.03) <= 20  # similar objects, each photographed twice


def test_find_clusters_separates_few_clusters_when_chunking_a_large_class(monkeypatch):
    monkeypatch.setattr(folds, "_MAX_CLUSTERED_ROWS", 24)
    features, labels = make_near_duplicate_features(0)
    group_ids = np.random.default_rng(0).permutation(144)
    cluster_ids = find_clusters(features, labels, group_ids, np.ones(144, bool)).reshape(-1, 4)
    assert np.sum(np.ptp(cluster_ids, axis=1) > 0) <= 9  # random chunks would separate about 32 of the 36 clusters


def test_assign_folds_keeps_multi_class_groups_together_and_never_holds_out_a_single_group_class():
    labels = np.array([0, 1, 0, 1, 0, 1, 2, 2])
    group_ids = np.array([5, 5, 6, 6, 7, 7, 8, 8])
    fold_ids = assign_folds(labels, find_clusters(np.zeros((8, 2)), labels, group_ids, np.zeros(8, bool)))
    assert fold_ids.tolist() == [0, 0, 1, 1, 2, 2, NEVER_HELD_OUT, NEVER_HELD_OUT]


def test_guard_flags_unrelated_examples_but_not_a_small_high_variance_class():
    rng = np.random.default_rng(0)
    labels = np.repeat(range(3), [140, 140, 20])
    standard_deviations = np.array([1, 1, 3])[labels, None]
    features = np.float32(5 * np.eye(3, 64)[labels] + standard_deviations * rng.normal(size=(300, 64)))
    features[:5] = 6 * rng.normal(size=(5, 64))
    guard, unrelated_mask = fit_guard(features, labels, np.arange(300) % 3, 3)
    assert np.flatnonzero(unrelated_mask).tolist() == [0, 1, 2, 3, 4]
    scores = np.asarray(apply_guard(guard, np.ones(300, np.float32), features, labels))
    assert scores[:5].max() <= UNRELATED_SCORE
    assert scores[5:] == pytest.approx(1)
