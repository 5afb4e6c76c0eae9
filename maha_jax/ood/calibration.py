"""Split conformal calibration: from scores to accept/reject decisions with a guaranteed reject rate."""

import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array, ArrayLike
from maha_jax.ood.checks import check_finite, check_shape, convert_to_array


class Abstainer(NamedTuple):
    """Rejects at most a fraction `reject_rate` of the examples that are exchangeable with its calibration set.

    The guarantee holds on average over calibration sets, and does not bound the fraction of outliers accepted.
    """

    scores: np.ndarray  # [n], the calibration scores in ascending order
    reject_rate: float

    def p_values(self, scores: ArrayLike) -> Array:
        """Returns (1 + #{calibration scores ≤ s}) / (n + 1) for each s in `scores`, or 0 if s is not finite."""
        return self._compute_ranks(scores) / (len(self.scores) + 1)

    def accepts(self, scores: ArrayLike) -> Array:
        """Returns the mask of the `scores` whose p-value is above `reject_rate`."""
        # Compare integer ranks, so that float32 inside jit gives exactly the same decisions as NumPy.
        return self._compute_ranks(scores) > count_rejected_ranks(len(self.scores), self.reject_rate)

    def _compute_ranks(self, scores: ArrayLike) -> Array:
        scores = convert_to_array(scores)
        xp: ModuleType = jnp if isinstance(scores, jax.core.Tracer) else np
        return xp.where(xp.isfinite(scores), 1 + xp.searchsorted(self.scores, scores, side="right"), 0)


def count_rejected_ranks(calibration_size: int, reject_rate: float) -> int:
    """Counts the ranks from 1 to `calibration_size` + 1 whose p-value is at most `reject_rate`."""
    p_values = np.arange(1, calibration_size + 2) / (calibration_size + 1)
    return int(np.sum(p_values <= reject_rate))


def compute_min_calibration_size(reject_rate: float) -> int:
    """Returns the size of the smallest calibration set that can reject an example at `reject_rate`.

    Raises:
      InputError: if `reject_rate` is outside (0, 1).
    """
    if not 0 < reject_rate < 1:
        raise InputError(f"The reject rate must be above 0 and below 1, such as 0.05 for 5%, not {reject_rate}.")
    return max(math.ceil(1 / reject_rate - 1 - 1e-9), 1)


def check_calibration_size(calibration_size: int, reject_rate: float) -> None:
    """Raises `InputError` if `calibration_size` scores are too few to reject an example at `reject_rate`."""
    min_size = compute_min_calibration_size(reject_rate)
    if calibration_size >= min_size:
        return
    remedy = "Add images"
    if calibration_size:
        min_reject_rate = math.ceil(1000 / (calibration_size + 1)) / 1000
        remedy += f", or raise the rate to {min_reject_rate:g}"
    raise InputError(
        f"A reject rate of {reject_rate:g} needs at least {min_size} distinct held-out images to calibrate on, "
        f"and there are {calibration_size}. {remedy}."
    )


def calibrate(held_out_id_scores: ArrayLike, reject_rate: float = 0.05) -> Abstainer:
    """Calibrates an accept/reject decision by split conformal prediction.

    Args:
      held_out_id_scores: [n], of in-distribution examples that were not used for training, fitting or selection.
      reject_rate: the target fraction of in-distribution examples to reject, in (0, 1).

    Returns:
      The `Abstainer` for these scores and this rate.

    Raises:
      InputError: if `reject_rate` is out of range, n is below 1 / `reject_rate` − 1, or the scores are not a finite
        vector.
    """
    scores = convert_to_array(held_out_id_scores)
    check_shape("held_out_id_scores", scores, n=None)
    check_calibration_size(len(scores), reject_rate)
    check_finite("held_out_id_scores", scores)
    return Abstainer(np.sort(scores.astype(np.float64)), float(reject_rate))
