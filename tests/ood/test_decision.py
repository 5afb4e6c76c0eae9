import numpy as np
import pytest
from scipy.special import softmax

from maha_jax import InputError
from maha_jax.ood.decision import (
    compute_calibration_error,
    compute_confidences,
    compute_min_confidence,
    fit_temperature,
)


def test_fit_temperature_recovers_true_temperature():
    rng = np.random.default_rng(0)
    logits = 60 * rng.normal(size=(20_000, 4))
    cumulative_probabilities = softmax(logits / 25, axis=1).cumsum(axis=1)
    labels = (cumulative_probabilities < rng.random((20_000, 1))).sum(axis=1)
    correct_mask = logits.argmax(axis=1) == labels
    temperature = fit_temperature(logits, correct_mask)
    assert temperature == pytest.approx(25, rel=0.05)
    assert compute_calibration_error(compute_confidences(logits, temperature), correct_mask) < 0.015
    assert compute_calibration_error(compute_confidences(logits, 1), correct_mask) > 0.2


def test_fit_temperature_keeps_confidence_below_one_without_errors():
    logits = np.tile([5.0, 0], (48, 1))
    temperature = fit_temperature(logits, np.ones(48, bool))
    assert compute_confidences(logits, temperature)[0] == pytest.approx(49 / 50, abs=1e-3)


def test_calibration_error_matches_worked_example():
    error = compute_calibration_error(np.array([0.5, 0.5, 1, 1]), np.array([1, 1, 1, 0]), bin_count=4)
    assert error == pytest.approx((1 + 1) / 4)


def test_min_confidence_meets_accuracy_target_on_average():
    rng = np.random.default_rng(0)
    test_confidence = 1 - np.linspace(0, 1, 1000) ** 4 / 2
    test_accuracies = []
    for _ in range(300):
        confidence = 1 - rng.random(400) ** 4 / 2
        correct_mask = rng.random(400) < confidence
        threshold = compute_min_confidence(confidence, correct_mask, 0.95)
        test_accuracies.append(test_confidence[test_confidence >= threshold].mean())
    assert 0.95 <= np.mean(test_accuracies) < 0.96


def test_min_confidence_reports_required_count_for_unreachable_target():
    assert compute_min_confidence(np.linspace(0.9, 1, 49), np.ones(49, bool), 0.98) == 0
    with pytest.raises(InputError, match=r"at least 49 .* support 0.979"):
        compute_min_confidence(np.linspace(0.9, 1, 48), np.ones(48, bool), 0.98)
