"""A coarse detector of unrelated images, on the frozen features, which fine-tuning does not change.

Fine-tuning maps every image toward some class, so a blank frame can score as high as a hard in-distribution image. In
the frozen features it stays far from every class.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from maha_jax.base.lazy import RowArray, take_rows
from maha_jax.base.types import Array
from maha_jax.ood.detectors import Detector, fit_detector
from maha_jax.ood.folds import list_folds

UNRELATED_SCORE = -1e6  # the maximum score of an unrelated image
_RIDGE = 1.0
_DISTANCE_FACTOR = 2.0
_EXCLUSION_MARGIN = 1.25  # excluding a training example needs more evidence than rejecting an image


class Guard(NamedTuple):
    """Marks an image as unrelated if its distance to the nearest class mean exceeds a per-class limit."""

    detector: Detector  # `md`, on the frozen features
    max_distances: np.ndarray  # [k], indexed by the image's predicted class


def fit_guard(
    features: RowArray, labels: np.ndarray, fold_ids: np.ndarray, class_count: int
) -> tuple[Guard, np.ndarray]:
    """Fits a `Guard`, with its distance limits from cross-validation.

    A class's limit is twice the 90th percentile of all out-of-fold distances, which is robust while under 10% of the
    examples are unrelated. For a class with a larger spread than the others, it is twice that class's 75th percentile.

    Args:
      features: [n, d], the frozen features of the training set.
      labels: [n], in [0, `class_count`).
      fold_ids: [n], from `assign_folds`. If no example is held out, the limits are infinite.
      class_count: k.

    Returns:
      The guard, and the mask [n] of the unrelated training examples, which its detector is fitted without.
    """

    def fit_on_subset(subset_mask: np.ndarray) -> Detector:
        return fit_detector("md", take_rows(features, np.flatnonzero(subset_mask)), labels[subset_mask], ridge=_RIDGE)

    distances = np.zeros(len(labels))
    for fold_mask in list_folds(fold_ids):
        distances[fold_mask] = -fit_on_subset(~fold_mask).score(take_rows(features, np.flatnonzero(fold_mask)))

    held_out_mask = fold_ids >= 0
    overall_quantile = np.quantile(distances[held_out_mask], 0.9) if held_out_mask.any() else np.inf
    reference_distances = np.full(class_count, overall_quantile)
    for label in np.unique(labels[held_out_mask]):
        class_quantile = np.quantile(distances[held_out_mask & (labels == label)], 0.75)
        reference_distances[label] = max(overall_quantile, class_quantile)
    max_distances = (_DISTANCE_FACTOR * reference_distances).astype(np.float32)
    unrelated_mask = distances > _EXCLUSION_MARGIN * max_distances[labels]
    return Guard(fit_on_subset(~unrelated_mask), max_distances), unrelated_mask


def apply_guard(guard: Guard | None, scores: Array, frozen_features: Array, labels: Array) -> Array:
    """Lowers the scores of the images that are too far from every class to below `UNRELATED_SCORE`.

    Args:
      guard: from `fit_guard`. With None, `scores` is returned unchanged.
      scores: [n].
      frozen_features: [n, d].
      labels: [n], the predicted classes.

    Returns:
      Scores [n].
    """
    if guard is None:
        return scores
    distances = -guard.detector.score(frozen_features)
    distance_ratios = distances / jnp.asarray(guard.max_distances)[labels]
    return jnp.where(distance_ratios > 1, jnp.minimum(scores, UNRELATED_SCORE * distance_ratios), scores)
