"""Means and covariances of a training set, accumulated in float64 one chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.lazy import RowArray
from maha_jax.ood.detectors.threads import map_in_threads
from maha_jax.ood.gaussians import shrink_covariance
from maha_jax.ood.linalg import matmul


class ClassMoments(NamedTuple):
    """Statistics of the k classes that occur in a training set, in ascending order of label."""

    priors: np.ndarray  # [k], the fraction of the examples in each class
    means: np.ndarray  # [k, d]
    covariance: np.ndarray  # [d, d], tied


def compute_second_moment(compute_residuals: Callable[[slice], np.ndarray], row_count: int, dim: int) -> np.ndarray:
    """Computes eᵀe / n for residuals e [n, d], one chunk at a time.

    Args:
      compute_residuals: maps a slice to those float32 rows of e.
      row_count: n.
      dim: d.

    Returns:
      [d, d], in float64.
    """
    # With few rows the matrix is nearly singular, and float32 rounding errors would exceed its small eigenvalues.
    dtype = np.float32 if row_count >= 32 * dim else np.float64

    def compute_scatter(chunks: list[slice]) -> np.ndarray:
        scatter = np.zeros((dim, dim))
        for chunk in chunks:
            residuals: np.ndarray = compute_residuals(chunk).astype(dtype, copy=False)
            scatter += residuals.T @ residuals
        return scatter

    chunks = list(iterate_chunk_slices(row_count))
    halves = [half for half in (chunks[::2], chunks[1::2]) if half]
    return np.asarray(sum(map_in_threads(compute_scatter, halves))) / row_count


@jax.jit
def _estimate_shrunk_covariance(residuals: jax.Array) -> jax.Array:
    fourth_moment = jnp.mean(jnp.sum(residuals**2, axis=1) ** 2)
    sample_covariance = matmul(residuals.T, residuals) / len(residuals)
    shrunk_covariance, _ = shrink_covariance(sample_covariance, fourth_moment, len(residuals))
    return shrunk_covariance


def _average_shrunk_covariances(
    compute_residuals: Callable[[np.ndarray], np.ndarray], row_count: int, batch_size: int
) -> np.ndarray:
    """Averages the Ledoit-Wolf estimates [d, d] of one shuffled epoch of full batches, like the loss's moving average.

    `compute_residuals` maps row indices to those float32 residuals.
    """
    batch_size = min(batch_size, row_count)
    batch_count = row_count // batch_size
    permutation = np.random.RandomState(0).permutation(row_count)
    batches = np.sort(permutation[: batch_count * batch_size].reshape(batch_count, batch_size))
    estimates = (np.asarray(_estimate_shrunk_covariance(compute_residuals(batch)), np.float64) for batch in batches)
    return np.asarray(sum(estimates)) / batch_count


def compute_feature_mean(features: RowArray) -> np.ndarray:
    """Returns the float64 mean [d] of `features` [n, d]."""
    chunk_sums = [features[chunk].sum(axis=0, dtype=np.float64) for chunk in iterate_chunk_slices(len(features))]
    return np.sum(chunk_sums, axis=0) / len(features)


def compute_class_moments(features: RowArray, labels: np.ndarray, shrinkage_batch: int = 0) -> ClassMoments:
    """Computes the class priors, class means and tied covariance, in two passes to avoid catastrophic cancellation.

    Args:
      features: [n, d], float32.
      labels: [n].
      shrinkage_batch: 0 for the maximum-likelihood covariance. Otherwise the covariance is the mean of the Ledoit-Wolf
        estimates on batches of this size.
    """
    example_count, dim = features.shape
    _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    class_sums = np.zeros((len(class_counts), dim))
    for chunk in iterate_chunk_slices(example_count):
        chunk_size = len(class_indices[chunk])
        one_hot_labels = scipy.sparse.csc_array(
            (np.ones(chunk_size, np.float32), class_indices[chunk], np.arange(chunk_size + 1)),
            shape=(len(class_counts), chunk_size),
        )
        class_sums += one_hot_labels @ features[chunk]
    means = class_sums / class_counts[:, None]
    float32_means = means.astype(np.float32)

    def compute_residuals(row_indices: slice | np.ndarray) -> np.ndarray:
        return features[row_indices] - float32_means[class_indices[row_indices]]

    if shrinkage_batch:
        covariance = _average_shrunk_covariances(compute_residuals, example_count, shrinkage_batch)
    else:
        covariance = compute_second_moment(compute_residuals, example_count, dim)
    return ClassMoments(class_counts / example_count, means, covariance)
