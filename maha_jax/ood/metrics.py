"""Metrics of how well scores separate in-distribution (ID) examples from outliers, with bootstrap intervals."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.errors import InputError
from maha_jax.base.types import ArrayLike
from maha_jax.ood.checks import check_finite, check_shape, convert_to_array

HEADLINE_METRICS = ("auroc", "fpr95_id_positive", "fpr95_ood_positive")
METRIC_NAMES = (*HEADLINE_METRICS, "aupr_in", "aupr_out")
_MAX_RESAMPLE_BATCH_SIZE = 2**23  # in int32 counts, over all sets


class RiskCoverage(NamedTuple):
    """A risk-coverage curve, with one point for each distinct score as the threshold, from the highest down."""

    coverage: np.ndarray  # the fraction of examples accepted
    risk: np.ndarray  # the error rate among the accepted examples
    aurc: float  # the area under the curve: the mean risk over all examples


def ood_metrics(id_scores: ArrayLike, ood_scores: ArrayLike) -> dict[str, float]:
    """Computes the five OOD detection metrics. A higher score means in-distribution.

    Args:
      id_scores: [n], of in-distribution examples.
      ood_scores: [m], of outliers.

    Returns:
      Fractions, by name:
      - `auroc`: the probability that an ID example scores higher than an outlier, with ties counting half.
      - `fpr95_id_positive`: the fraction of outliers accepted when at least 95% of ID examples are accepted.
      - `fpr95_ood_positive`: the fraction of ID examples rejected when at least 95% of outliers are rejected.
      - `aupr_in`, `aupr_out`: average precision, with the ID examples or the outliers as the positive class.

    Raises:
      InputError: if either argument is not a non-empty, finite vector.
    """
    id_scores = np.sort(_validate_scores("id_scores", id_scores))
    ood_scores = np.sort(_validate_scores("ood_scores", ood_scores))
    # The original sample is the resample that draws each score exactly once.
    id_resample = np.arange(len(id_scores) + 1)[None]
    ood_resample = np.arange(len(ood_scores) + 1)[None]
    metric_values = compute_resampled_metrics(id_scores, ood_scores, id_resample, ood_resample)
    return dict(zip(METRIC_NAMES, metric_values[:, 0].tolist(), strict=True))


def ood_intervals(
    id_scores: ArrayLike, ood_scores: ArrayLike, resamples: int = 1000, seed: int = 0
) -> dict[str, tuple[float, float]]:
    """Computes 95% percentile-bootstrap intervals of `ood_metrics`, resampling the two sets independently.

    Args:
      id_scores: [n], of in-distribution examples.
      ood_scores: [m], of outliers.
      resamples: the number of bootstrap resamples.
      seed: the seed of the resampling.

    Returns:
      (lower bound, upper bound) by metric name.

    Raises:
      InputError: if either set of scores is not a non-empty, finite vector, or `resamples` is below 2.
    """
    id_scores = np.sort(_validate_scores("id_scores", id_scores))
    ood_scores = np.sort(_validate_scores("ood_scores", ood_scores))
    if resamples < 2:
        raise InputError(f"resamples must be at least 2, not {resamples}.")
    metric_batches = [
        compute_resampled_metrics(id_scores, ood_scores, *batch)
        for batch in iterate_resample_batches([len(id_scores), len(ood_scores)], resamples, seed)
    ]
    return compute_percentile_intervals(np.hstack(metric_batches))


def iterate_resample_batches(set_sizes: Sequence[int], resample_count: int, seed: int) -> Iterator[list[np.ndarray]]:
    """Yields `draw_resamples` of each set, in batches whose memory does not grow with `resample_count`."""
    rng = np.random.default_rng(seed)
    batch_size = max(_MAX_RESAMPLE_BATCH_SIZE // sum(set_sizes), 1)
    for batch in iterate_chunk_slices(resample_count, batch_size):
        yield [draw_resamples(rng, set_size, batch.stop - batch.start) for set_size in set_sizes]


def draw_resamples(rng: np.random.Generator, score_count: int, resample_count: int) -> np.ndarray:
    """Draws bootstrap resamples of the ranks of `score_count` scores.

    Resampling ranks is equivalent to resampling examples, and lets every detector reuse the same resamples.

    Returns:
      Cumulative counts [resample_count, score_count + 1]. Column i counts the draws among the i lowest scores.
    """
    resamples = np.zeros((resample_count, score_count + 1), np.int32)
    for cumulative_counts in resamples:
        ranks = rng.integers(score_count, size=score_count)
        np.cumsum(np.bincount(ranks, minlength=score_count), out=cumulative_counts[1:])
    return resamples


def compute_percentile_intervals(metric_values: np.ndarray) -> dict[str, tuple[float, float]]:
    """Returns the 95% interval of each metric, by name, from the result [5, r] of `compute_resampled_metrics`."""
    lower_bounds, upper_bounds = np.percentile(metric_values, [2.5, 97.5], axis=1).tolist()
    return {name: (lower, upper) for name, lower, upper in zip(METRIC_NAMES, lower_bounds, upper_bounds, strict=True)}


def compute_resampled_metrics(
    id_scores: np.ndarray, ood_scores: np.ndarray, id_resamples: np.ndarray, ood_resamples: np.ndarray
) -> np.ndarray:
    """Computes the five metrics on each of r bootstrap resamples.

    Args:
      id_scores: [n], in ascending order.
      ood_scores: [m], in ascending order.
      id_resamples: [r, n + 1], from `draw_resamples`.
      ood_resamples: [r, m + 1], from `draw_resamples`.

    Returns:
      [5, r], in the order of `METRIC_NAMES`.
    """
    auroc, fpr95_id_positive, aupr_in = _compute_binary_metrics(id_scores, ood_scores, id_resamples, ood_resamples)
    # With outliers as the positive class the scores are negated, which reverses their ranks.
    _, fpr95_ood_positive, aupr_out = _compute_binary_metrics(
        positive_scores=-ood_scores[::-1],
        negative_scores=-id_scores[::-1],
        positive_resamples=len(ood_scores) - ood_resamples[:, ::-1],
        negative_resamples=len(id_scores) - id_resamples[:, ::-1],
    )
    return np.stack([auroc, fpr95_id_positive, fpr95_ood_positive, aupr_in, aupr_out])


def _compute_binary_metrics(
    positive_scores: np.ndarray,
    negative_scores: np.ndarray,
    positive_resamples: np.ndarray,
    negative_resamples: np.ndarray,
) -> np.ndarray:
    """Returns [3, r]: each resample's AUROC, FPR at 95% TPR, and average precision. Positives score higher."""
    positive_count = len(positive_scores)
    negative_count = len(negative_scores)
    thresholds, first_indices = np.unique(positive_scores, return_index=True)
    positive_boundaries = np.append(first_indices, positive_count)
    negatives_below = np.searchsorted(negative_scores, thresholds, "left")
    negatives_at_or_below = np.searchsorted(negative_scores, thresholds, "right")

    metric_values = np.empty((3, len(positive_resamples)))
    for index, (positive_cumsum, negative_cumsum) in enumerate(
        zip(positive_resamples, negative_resamples, strict=True)
    ):
        accepted_positives = positive_count - positive_cumsum.take(positive_boundaries).astype(np.float64)
        true_positives = accepted_positives[:-1]
        positives_at_threshold = true_positives - accepted_positives[1:]
        false_positives = negative_count - negative_cumsum.take(negatives_below).astype(np.float64)

        # A negative below the threshold is in both terms and a tied one in only one, so ties count half.
        doubled_true_negatives = negative_count - false_positives + negative_cumsum.take(negatives_at_or_below)
        auroc = np.sum(positives_at_threshold * doubled_true_negatives) / (2 * positive_count * negative_count)
        tpr95_index = np.count_nonzero(20 * true_positives >= 19 * positive_count) - 1
        fpr95 = false_positives[tpr95_index] / negative_count
        accepted_counts = np.maximum(true_positives + false_positives, 1)
        average_precision = np.sum(positives_at_threshold * true_positives / accepted_counts) / positive_count
        metric_values[:, index] = auroc, fpr95, average_precision
    return metric_values


def risk_coverage(scores: ArrayLike, errors: ArrayLike) -> RiskCoverage:
    """Computes the error rate among the accepted examples as the score threshold decreases.

    Args:
      scores: [n]. Higher scores are accepted first.
      errors: [n], whether each example is misclassified.

    Returns:
      (coverage [t], risk [t], aurc), for the t distinct scores.

    Raises:
      InputError: if `scores` is not a non-empty, finite vector, or `errors` has another shape.
    """
    scores = _validate_scores("scores", scores)
    errors = convert_to_array(errors)
    check_shape("errors", errors, n=len(scores))
    _, threshold_indices, tie_counts = np.unique(-scores, return_inverse=True, return_counts=True)
    accepted_counts = np.cumsum(tie_counts)
    risk = np.cumsum(np.bincount(threshold_indices, weights=errors)) / accepted_counts
    return RiskCoverage(accepted_counts / len(scores), risk, float(np.average(risk, weights=tie_counts)))


def _validate_scores(name: str, scores: ArrayLike) -> np.ndarray:
    """Returns `scores` as a finite float64 vector, or raises `InputError`."""
    array = convert_to_array(scores)
    check_shape(name, array, n=None)
    array = array.astype(np.float64)
    check_finite(name, array)
    return array
