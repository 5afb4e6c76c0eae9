import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maha_jax import InputError, calibrate
from maha_jax.ood.drift import detect_drift
from maha_jax.ood.thresholds import build_thresholds, group_by_label


def assert_calibration_groups(labels, expected_masks, seed, allows_overlap=False):
    """Asserts that the threshold of class c equals that of `calibrate` on the scores in `expected_masks[c]`."""
    rng = np.random.default_rng(seed)
    class_count = len(expected_masks)
    scores = np.float32(rng.normal(size=len(labels)) - 3 * labels)
    test_scores = np.float32(rng.normal(size=50) - np.arange(50) / 5)
    calibration = group_by_label(scores, labels, class_count)._replace(allows_overlap=allows_overlap)
    thresholds = build_thresholds(calibration, np.zeros(class_count), 0.05)
    for label, expected_mask in enumerate(expected_masks):
        abstainer = calibrate(scores[expected_mask])
        p_values, accept_mask = thresholds.apply_thresholds(test_scores, np.full(50, label))
        np.testing.assert_allclose(p_values, abstainer.p_values(test_scores), rtol=1e-6)
        np.testing.assert_array_equal(accept_mask, abstainer.accepts(test_scores))
        np.testing.assert_array_equal(accept_mask, test_scores >= thresholds.get_min_scores()[label])


@given(st.integers(0, 2**16))
def test_build_thresholds_pools_only_small_classes(seed):
    labels = np.repeat(range(5), [40, 19, 10, 9, 0])
    pool_mask = labels > 1
    assert_calibration_groups(labels, [labels == 0, labels == 1, pool_mask, pool_mask, pool_mask], seed)


def test_build_thresholds_merges_small_pool_with_smallest_class_unless_overlap_is_allowed():
    labels = np.repeat(range(3), [40, 25, 5])
    assert_calibration_groups(labels, [labels == 0, labels > 0, labels > 0], seed=0)
    assert_calibration_groups(labels, [labels == 0, labels == 1, labels >= 0], seed=0, allows_overlap=True)


def test_build_thresholds_never_pools_scores_of_different_detectors():
    calibration = group_by_label(np.arange(60.0), np.repeat(range(4), 15), 4)
    thresholds = build_thresholds(calibration, np.array([0, 0, 1, 1]), 0.05)
    _, accept_mask = thresholds.apply_thresholds(np.array([10.0, 10, np.nan]), np.array([1, 2, 1]))
    assert accept_mask.tolist() == [True, False, False]
    with pytest.raises(InputError, match="at least 19"):
        build_thresholds(calibration, np.array([0, 0, 0, 1]), 0.05)


@pytest.mark.parametrize("priors", [[0.88, 0.12], [0.5, 0.4, 0.1], [0.6, 0.19, 0.19, 0.02], [0.1] * 10])
def test_build_thresholds_meets_reject_rate_on_average_over_calibration_sets(priors):
    """Rarer classes score lower. Class c's scores are uniform on [−c, 1 − c], so the true reject rate is exact."""
    rng = np.random.default_rng(0)
    class_count = len(priors)
    reject_rates = []
    for _ in range(1000):
        labels = rng.choice(class_count, 100, p=priors)
        calibration = group_by_label(rng.random(100) - labels, labels, class_count)
        min_scores = build_thresholds(calibration, np.zeros(class_count), 0.05).get_min_scores()
        class_reject_rates = np.clip(min_scores + np.arange(class_count), 0, 1)
        reject_rates.append(class_reject_rates @ priors)
    standard_error = np.std(reject_rates) / len(reject_rates) ** 0.5
    assert 0.03 < np.mean(reject_rates) < 0.05 + 2 * standard_error


@pytest.mark.parametrize("batch_size", [1, 10, 100, 2000])
def test_detect_drift_has_low_false_positive_rate_and_detects_shift(batch_size):
    """With 39 calibration scores, a model's fraction of p-values of at most 0.05 is distributed as Beta(2, 38)."""
    rng = np.random.default_rng(0)
    low_counts, frequencies = np.unique(rng.binomial(batch_size, rng.beta(2, 38, 200)), return_counts=True)
    detections = [detect_drift(low_count, batch_size, 0.05) for low_count in low_counts]
    assert np.average(detections, weights=frequencies) < 0.05
    assert detect_drift(batch_size // 2 + 1, batch_size, 0.05) == (batch_size > 1)
