"""A test for drift in a batch of p-values."""

import numpy as np

_PRIOR_SAMPLE_SIZE = 40
_SIGNIFICANCE_LEVEL = 0.01


def detect_drift(low_count: int, image_count: int, level: float) -> bool:
    """Tests whether a batch has more low p-values than in-distribution images would have.

    The calibration set is finite, so a given model's true fraction of low p-values differs from `level`. The null
    hypothesis is therefore that this fraction has a beta distribution with mean 2 × `level` and sample size 40.

    Args:
      low_count: the number of p-values that are at most `level`.
      image_count: the total number of p-values.
      level: the p-value cut-off, in (0, 1).

    Returns:
      Whether the null hypothesis is rejected at a significance level of 1%.
    """
    null_mean = min(2 * level, (1 + level) / 2)
    alpha = _PRIOR_SAMPLE_SIZE * null_mean
    beta = _PRIOR_SAMPLE_SIZE * (1 - null_mean)
    return _compute_beta_binomial_tail(low_count, image_count, alpha, beta) < _SIGNIFICANCE_LEVEL


def _compute_beta_binomial_tail(min_count: int, trial_count: int, alpha: float, beta: float) -> float:
    """Returns P(count ≥ `min_count`), like `scipy.stats.betabinom.sf`, which takes 0.5 s to import."""
    counts = np.arange(trial_count)
    ratios = (trial_count - counts) * (counts + alpha) / ((counts + 1) * (trial_count - counts - 1 + beta))
    log_masses = np.cumsum(np.log([1, *ratios]))  # `ratios` holds P(count + 1) / P(count)
    masses = np.exp(log_masses - log_masses.max())
    return float(masses[min_count:].sum() / masses.sum())
