"""Online estimates of class means and one tied covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array
from maha_jax.ood.linalg import divide_or_zero, matmul


class Gaussians(NamedTuple):
    """Debiased exponential moving averages. A weight is 1 − decay^updates, so 0 means never updated."""

    means: jax.Array  # [k, d]
    covariance: jax.Array  # [d, d]
    mean_weights: jax.Array  # [k]
    covariance_weight: jax.Array  # []


class Diagnostics(NamedTuple):
    """Scalar statistics of one batch."""

    shrinkage: jax.Array  # the Ledoit-Wolf coefficient, in [0, 1]
    within_class_variance: jax.Array  # a steady decrease toward 0 indicates feature collapse


def init_gaussians(num_classes: int, dim: int) -> Gaussians:
    """Creates the initial state of `mahalanobis_loss`.

    Args:
      num_classes: k, the number of classes.
      dim: d, the number of features.

    Returns:
      Zero means [k, d], an identity covariance [d, d], and zero weights.

    Raises:
      InputError: if `num_classes` or `dim` is below 1.
    """
    if num_classes < 1 or dim < 1:
        raise InputError(f"num_classes and dim must be at least 1, not {num_classes} and {dim}.")
    return Gaussians(
        means=jnp.zeros((num_classes, dim), jnp.float32),
        covariance=jnp.eye(dim, dtype=jnp.float32),
        mean_weights=jnp.zeros(num_classes, jnp.float32),
        covariance_weight=jnp.zeros((), jnp.float32),
    )


def shrink_covariance(covariance: Array, fourth_moment: Array, example_count: Array) -> tuple[jax.Array, jax.Array]:
    """Shrinks a sample covariance S toward the target (tr S / d)·I (Ledoit and Wolf, 2004).

    Args:
      covariance: [d, d], S = eᵀe / n for residuals e [n, d].
      fourth_moment: the mean of ‖e‖⁴.
      example_count: n.

    Returns:
      The shrunk covariance [d, d], and the shrinkage coefficient, which is the target's weight in it.
    """
    dim = len(covariance)
    target = jnp.trace(covariance) / dim * jnp.eye(dim)
    distance_to_target = jnp.sum((covariance - target) ** 2)
    sampling_error = (fourth_moment - jnp.sum(covariance**2)) / example_count
    coefficient = divide_or_zero(jnp.clip(sampling_error, 0, distance_to_target), distance_to_target)
    return _interpolate_linearly(covariance, target, coefficient), coefficient


def update_gaussians(
    gaussians: Gaussians,
    features: jax.Array,
    labels: jax.Array,
    *,
    decay: float,
    shrinkage: bool = True,
    axis_name: str | None = None,
) -> tuple[Gaussians, jax.Array, Diagnostics]:
    """Updates the moving averages with one batch.

    Args:
      gaussians: the current state.
      features: [n, d].
      labels: [n].
      decay: the decay of the moving averages, in [0, 1).
      shrinkage: whether to apply `shrink_covariance` to the batch's covariance.
      axis_name: the device axis, if any. Sums are reduced over it before any non-linear operation, so the result does
        not depend on how the batch is sharded.

    Returns:
      The new state, each example's weight [n] in the new mean of its class, and the batch's diagnostics.
    """

    def sum_across_devices(*local_sums: jax.Array) -> tuple[jax.Array, ...]:
        return local_sums if axis_name is None else jax.lax.psum(local_sums, axis_name)

    num_classes, dim = gaussians.means.shape
    one_hot_labels = jax.nn.one_hot(labels, num_classes, dtype=jnp.float32, axis=0)
    class_sums, class_counts = sum_across_devices(matmul(one_hot_labels, features), one_hot_labels.sum(axis=1))
    mean_weights = jnp.where(class_counts > 0, decay * gaussians.mean_weights + (1 - decay), gaussians.mean_weights)
    mean_step_sizes = divide_or_zero((1 - decay) * (class_counts > 0), mean_weights)
    batch_means = divide_or_zero(class_sums, class_counts[:, None])
    means = _interpolate_linearly(gaussians.means, batch_means, mean_step_sizes[:, None])

    # Residuals from `batch_means` would be 0 when most classes occur only once in the batch.
    residuals = features - means[labels]
    scatter, fourth_power_sum = sum_across_devices(
        matmul(residuals.T, residuals), jnp.sum(jnp.sum(residuals**2, axis=1) ** 2)
    )
    example_count = class_counts.sum()
    batch_covariance = scatter / example_count
    within_class_variance = jnp.trace(batch_covariance) / dim
    if shrinkage:
        fourth_moment = fourth_power_sum / example_count
        batch_covariance, shrinkage_coefficient = shrink_covariance(batch_covariance, fourth_moment, example_count)
    else:
        shrinkage_coefficient = jnp.zeros(())

    covariance_weight = decay * gaussians.covariance_weight + (1 - decay)
    covariance = _interpolate_linearly(gaussians.covariance, batch_covariance, (1 - decay) / covariance_weight)
    # The first step size must be exactly 1, or rounding leaves a remainder of the initial identity matrix.
    covariance = jnp.where(gaussians.covariance_weight > 0, covariance, batch_covariance)
    # Likewise for a class's first batch: the loss identifies the only example of a class by a weight of exactly 1.
    exact_step_sizes = jnp.where(gaussians.mean_weights > 0, mean_step_sizes, 1)
    example_weights = divide_or_zero(exact_step_sizes, class_counts)[labels]
    diagnostics = Diagnostics(shrinkage_coefficient, within_class_variance)
    return Gaussians(means, covariance, mean_weights, covariance_weight), example_weights, diagnostics


def _interpolate_linearly(start: jax.Array, end: jax.Array, weight: jax.Array) -> jax.Array:
    return (1 - weight) * start + weight * end
