"""Goodness of fit of class-conditional Gaussians with a tied covariance, on held-out features."""

from typing import NamedTuple

import numpy as np

from maha_jax.base.lazy import RowArray, map_row_chunks
from maha_jax.ood.detectors.mahalanobis import fit_whitening
from maha_jax.ood.detectors.moments import compute_class_moments
from maha_jax.ood.detectors.table import DETECTORS


class Gaussianity(NamedTuple):
    """Goodness-of-fit statistics of m held-out examples."""

    # [m], squared Mahalanobis distances to the true class's mean: χ² with d degrees of freedom for Gaussian features.
    distances: np.ndarray
    log_likelihood: np.ndarray  # [m], log N(z; μ_label, Σ) / d
    # [m], the same for features scaled to a mean within-class variance of 1. Scaling the features down raises
    # `log_likelihood`, but not this.
    scale_free_log_likelihood: np.ndarray


def measure_gaussianity(
    train_features: RowArray, train_labels: np.ndarray, test_features: RowArray, test_labels: np.ndarray
) -> Gaussianity:
    """Fits the Gaussians on the training set, and evaluates them on the test set.

    Args:
      train_features: [n, d].
      train_labels: [n].
      test_features: [t, d].
      test_labels: [t].

    Returns:
      The statistics of the m ≤ t test examples whose class occurs in `train_labels`.
    """
    moments = compute_class_moments(train_features, train_labels)
    whitening = fit_whitening(moments, DETECTORS["md"].options["ridge"])
    train_classes = np.unique(train_labels)

    def compute_distances(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        known_class_mask = np.isin(labels, train_classes)
        whitened_features = (features[known_class_mask] - whitening["centre"]) @ whitening["projection"]
        true_class_means = whitening["means"][np.searchsorted(train_classes, labels[known_class_mask])]
        return np.sum((whitened_features - true_class_means) ** 2, axis=1)

    distances = map_row_chunks(compute_distances, test_features, test_labels)
    variances = 1 / np.sum(whitening["projection"] ** 2, axis=0)
    log_likelihood = -(distances / len(variances) + np.log(2 * np.pi * variances).mean()) / 2
    return Gaussianity(distances, log_likelihood, log_likelihood + np.log(variances.mean()) / 2)
