"""Temperature scaling of class probabilities, and the confidence threshold that meets an accuracy target."""

import math

import numpy as np
import scipy

from maha_jax.base.errors import InputError
from maha_jax.ood.calibration import compute_min_calibration_size

# Each pass of the temperature search covers [T / factor, T × factor] around the best T of the previous pass.
# The clipped loss has local minima, in which `scipy.optimize.minimize_scalar` can stop.
_SEARCH_FACTORS = (1000, 2, 1.08)
_SEARCH_GRID_SIZE = 21


def compute_fraction_interval(mask: np.ndarray) -> tuple[float, float]:
    """Returns the 95% Clopper-Pearson interval of the fraction of true values in `mask` [n]; (0, 1) if n is 0."""
    # `scipy.stats.binomtest` gives the same interval, but importing it takes 0.5 s, and it raises for n = 0.
    true_count = int(mask.sum())
    false_count = len(mask) - true_count
    lower_bound = scipy.special.betaincinv(true_count, false_count + 1, 0.025) if true_count else 0
    upper_bound = scipy.special.betaincinv(true_count + 1, false_count, 0.975) if false_count else 1
    return float(lower_bound), float(upper_bound)


def compute_confidences(logits: np.ndarray, temperature: float) -> np.ndarray:
    """Returns the largest probability [n] in each row of softmax(`logits` [n, k] / `temperature`)."""
    shifted_logits = logits - logits.max(axis=1, keepdims=True)
    return 1 / np.exp(shifted_logits / temperature).sum(axis=1)


def fit_temperature(logits: np.ndarray, correct_mask: np.ndarray) -> float:
    """Fits temperature scaling (Guo et al., 2017) on the log-loss of the predicted class being correct.

    The targets are smoothed away from 0 and 1 (Platt, 1999), so that a set without errors has a finite optimum.

    Args:
      logits: [n, k], of held-out examples.
      correct_mask: [n], whether each example is classified correctly.

    Returns:
      The temperature by which to divide the logits.
    """
    logits = logits.astype(np.float64)
    correct_count = correct_mask.sum()
    error_count = len(correct_mask) - correct_count
    correct_target = (correct_count + 1) / (correct_count + 2)
    error_target = min(1 / (error_count + 2), 1 / (correct_count + 2))
    targets = np.where(correct_mask, correct_target, error_target)

    def compute_log_loss(temperature: float) -> float:
        probabilities = compute_confidences(logits, temperature).clip(1e-12, 1 - 1e-12)
        return -np.mean(targets * np.log(probabilities) + (1 - targets) * np.log1p(-probabilities))

    mean_logit_range = float(np.ptp(logits, axis=1).mean())
    temperature = mean_logit_range or 1.0
    for factor in _SEARCH_FACTORS:
        candidates = temperature * np.geomspace(1 / factor, factor, _SEARCH_GRID_SIZE)
        temperature = min(candidates, key=compute_log_loss)
    return float(temperature)


def compute_calibration_error(confidence: np.ndarray, correct_mask: np.ndarray, bin_count: int = 15) -> float:
    """Computes the expected calibration error (Naeini et al., 2015).

    Args:
      confidence: [n], the probability of each predicted class.
      correct_mask: [n], whether each prediction is correct.
      bin_count: the number of equal-width confidence bins.

    Returns:
      |accuracy − mean confidence| of each bin, averaged with the bin sizes as weights.
    """
    bin_indices = np.minimum(confidence * bin_count, bin_count - 1).astype(int)
    bin_differences = np.bincount(bin_indices, correct_mask - confidence)
    return float(np.abs(bin_differences).sum() / len(correct_mask))


def compute_min_confidence(confidence: np.ndarray, correct_mask: np.ndarray, target_accuracy: float) -> float:
    """Finds the lowest confidence threshold at which the accepted held-out examples reach `target_accuracy`.

    The accuracy counts one additional error, which represents the next example, as in conformal prediction.

    Args:
      confidence: [n], the probability of each predicted class.
      correct_mask: [n], whether each prediction is correct.
      target_accuracy: in (0, 1).

    Returns:
      The minimum confidence to accept, or 0 if the target is met with every example accepted.

    Raises:
      InputError: if `target_accuracy` is out of range, or no threshold reaches it.
    """
    if not 0 < target_accuracy < 1:
        raise InputError(
            f"The accuracy target must be above 0 and below 1, such as 0.98 for 98%, not {target_accuracy}."
        )
    negated_thresholds, threshold_indices = np.unique(-confidence, return_inverse=True)
    accepted_counts = np.cumsum(np.bincount(threshold_indices))
    correct_counts = np.cumsum(np.bincount(threshold_indices, correct_mask))
    feasible_indices = np.flatnonzero(correct_counts >= (target_accuracy - 1e-9) * (accepted_counts + 1))
    if feasible_indices.size:
        last_index = feasible_indices[-1]
        is_all_accepted = last_index == len(negated_thresholds) - 1
        return 0.0 if is_all_accepted else float(-negated_thresholds[last_index])

    max_accuracy = math.floor(1000 * np.max(correct_counts / (accepted_counts + 1), initial=0)) / 1000
    images_per_error = compute_min_calibration_size(1 - target_accuracy)
    raise InputError(
        f"An accuracy target of {target_accuracy:g} needs at least {images_per_error} accepted held-out images that "
        f"are classified correctly, and {images_per_error} more per misclassified one. These {len(correct_mask)} "
        f"images ({np.sum(~correct_mask)} misclassified) support {max_accuracy:g}. Add images, or lower the target."
    )
