"""Recognise what an array passed as `logits` contains, and compare it with the last layer.

Every function decides from a sample of the rows, so that its cost does not grow with n.
"""

import jax
import numpy as np
import scipy

from maha_jax.base.lazy import RowArray, transform_rows
from maha_jax.base.types import Array, ArrayLike
from maha_jax.ood.checks import check_shape, convert_to_array
from maha_jax.ood.detectors.inputs import TrainingSet

_SAMPLE_SIZE = 256
_ROUNDING_TOLERANCE = 0.02  # relative; several times the rounding error of bfloat16
# Fewer rows of true logits could resemble probabilities by chance, so they must match to float32 precision.
_MIN_CONCLUSIVE_ROW_COUNT = 8
_MIN_ACCURATE_LOG_PROBABILITY = -5  # smaller probabilities may have been rounded to 0


def sample_spaced_rows(array: RowArray) -> np.ndarray:
    """Returns at most 256 evenly spaced rows of `array`, in float64."""
    row_indices = np.linspace(0, len(array) - 1, min(len(array), _SAMPLE_SIZE)).astype(int)
    return array[row_indices].astype(np.float64)


def _sample_finite_rows(array: RowArray) -> np.ndarray:
    rows = sample_spaced_rows(array)
    return rows[np.isfinite(rows).all(axis=1)]


def _is_zero_within_rounding(row_errors: np.ndarray) -> bool:
    tolerance = _ROUNDING_TOLERANCE if len(row_errors) >= _MIN_CONCLUSIVE_ROW_COUNT else 1e-6
    return bool(len(row_errors) and np.abs(row_errors).max() <= tolerance)


def expand_binary_output(array: Array) -> Array:
    """Converts a binary classifier's logits, weights or bias x [..., 1] to those of two classes, [−x / 2, x / 2].

    [0, x] has the same softmax, but its energy would rank the confident examples of class 0 as outliers.
    """
    return array * np.float32([-0.5, 0.5])


def _compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    probabilities = probabilities.astype(np.float64)
    if probabilities.shape[1] == 1:
        probabilities = np.hstack([1 - probabilities, probabilities])
    return np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))


def convert_to_logits(value: ArrayLike) -> ArrayLike:
    """Converts a classifier's outputs [n, k] to logits whose softmax gives the class probabilities.

    Probabilities become their logarithms, lazily, and a single column l becomes [−l / 2, l / 2]. Anything else is
    returned unchanged. The values of a tracer are unknown, and are taken to be logits.

    Raises:
      InputError: if `value` is not a numeric matrix.
    """
    array = convert_to_array(value)
    check_shape("logits", array, n=None, k=None)
    is_binary = array.shape[1] == 1
    if isinstance(array, jax.core.Tracer):
        return expand_binary_output(array) if is_binary else array
    rows = _sample_finite_rows(array)
    if np.all((rows >= 0) & (rows <= 1)) and (
        len(rows) >= _MIN_CONCLUSIVE_ROW_COUNT if is_binary else _is_zero_within_rounding(rows.sum(axis=1) - 1)
    ):
        return transform_rows(_compute_log_probabilities, array)
    return transform_rows(expand_binary_output, array) if is_binary else value


def is_row_normalized(logits: RowArray) -> bool:
    """Returns whether each row of `logits` [n, k] has had its logsumexp or its maximum subtracted."""
    rows = _sample_finite_rows(logits)
    if not rows.any(axis=0).all():  # all-zero logits, or a binary classifier's [0, l] with l < 0, would match below
        return False
    return _is_zero_within_rounding(scipy.special.logsumexp(rows, axis=1)) or not rows.max(axis=1).any()


def compare_with_head(examples: TrainingSet) -> tuple[float, np.ndarray]:
    """Compares `logits` with `features @ weights + bias`, in units of the tolerance for rounding errors.

    Returns:
      The RMS difference that no constant per row explains, and that constant [m] for each of m sampled rows.
    """
    logits = sample_spaced_rows(examples.logits)
    head_logits = sample_spaced_rows(examples.features) @ examples.weights + examples.bias
    # The second term covers float32 cancellation between the product and the bias.
    tolerance = _ROUNDING_TOLERANCE * np.sqrt(np.mean(head_logits**2)) + 1e-5 * (1 + np.abs(examples.bias).max())
    min_log_probability = _MIN_ACCURATE_LOG_PROBABILITY if is_row_normalized(examples.logits) else -np.inf
    actual, expected = (
        np.maximum(scipy.special.log_softmax(rows, axis=1), min_log_probability) for rows in (logits, head_logits)
    )
    error = np.sqrt(np.var(actual - expected, axis=1).mean())
    return error / tolerance, (logits - head_logits).mean(axis=1) / tolerance
