"""The Mahalanobis loss of Mclaughlin, Matterer and Yee (2023), as this project interprets it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from maha_jax.base.errors import InputError
from maha_jax.base.types import ArrayLike
from maha_jax.ood.checks import check_labels, check_shape, convert_to_array, convert_to_labels
from maha_jax.ood.gaussians import Gaussians, update_gaussians
from maha_jax.ood.linalg import matmul

# The paper specifies neither. On CIFAR-10's validation split, decay 0.95 and temperature 1 were 3 points less accurate.
DEFAULT_DECAY = 0.99
DEFAULT_TEMPERATURE = 2.0
# Relative to the mean variance: about the minimum with which a singular float32 covariance has a Cholesky factor.
_RIDGE = 1e-4
_TEMPERATURE_FACTORS = 2 ** (np.arange(24, dtype=np.float32)[::-1] / 2)  # from 2,896 down to 1


def compute_discriminants(gaussians: Gaussians, means: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes the linear discriminant μᵀΣ⁻¹z − ½ μᵀΣ⁻¹μ of each mean μ.

    It equals −d(z) / 2, for the squared Mahalanobis distance d to μ, up to a term in zᵀΣ⁻¹z that is the same for every
    mean. Omitting that term leaves a linear system with only m right-hand sides.

    Args:
      gaussians: gives the covariance Σ and the centre.
      means: [m, d].

    Returns:
      (centre [d], weights [d, m], bias [m]). The discriminants of features z are (z − centre)·weights + bias.
    """
    seen_class_mask = gaussians.mean_weights[:, None] > 0
    # Centring changes no probability, and keeps both terms small.
    centre = jnp.mean(gaussians.means, axis=0, where=seen_class_mask)
    centred_means = means - centre
    dim = len(centre)
    between_class_variance = jnp.mean((gaussians.means - centre) ** 2, where=seen_class_mask)
    # The last two terms matter only while every residual is 0, as after one example of each class.
    scale = jnp.trace(gaussians.covariance) / dim + 1e-6 * between_class_variance + 1e-25
    cholesky_factor = jnp.linalg.cholesky(gaussians.covariance / scale + _RIDGE * jnp.eye(dim), symmetrize_input=False)
    weights = cho_solve((cholesky_factor, True), centred_means.T / scale)
    bias = -jnp.sum(centred_means.T * weights, axis=0) / 2
    return centre, weights, bias


def fit_batch_temperature(margins: jax.Array, min_temperature: float, axis_name: str | None) -> jax.Array:
    """Finds the temperature T ≥ `min_temperature` that minimises the mean of logsumexp(`margins` / T).

    The loss is convex in 1 / T, so its derivative has one root. Interpolating that root on a grid needs only one
    collective operation and, unlike an argmin, is continuous under rounding errors.

    Args:
      margins: [n, k], the logits minus the true class's logit. They may be −inf.
      min_temperature: the lower bound of T.
      axis_name: the device axis over which to take the mean, if any.

    Returns:
      The scalar T.
    """
    inverse_temperatures = 1 / (min_temperature * _TEMPERATURE_FACTORS)
    probabilities = jax.nn.softmax(inverse_temperatures[:, None, None] * margins)
    derivatives = jnp.sum(probabilities * jnp.where(jnp.isfinite(margins), margins, 0), axis=(1, 2))
    if axis_name is not None:
        derivatives = jax.lax.psum(derivatives, axis_name)
    root = jnp.interp(0.0, derivatives, inverse_temperatures)
    return jnp.where(derivatives[-1] > 0, 1 / root, min_temperature)


def compute_loss_with_diagnostics(
    gaussians: Gaussians,
    features: jax.Array,
    labels: jax.Array,
    *,
    decay: float,
    temperature: float,
    fit_temperature: bool,
    shrinkage: bool,
    statistics_gradient: bool,
    axis_name: str | None,
) -> tuple[jax.Array, Gaussians, dict[str, jax.Array]]:
    """Computes `mahalanobis_loss`, with the same arguments, on float32 inputs and without validating them.

    Returns:
      The loss, the updated Gaussians, and the batch's scalar metrics by name.
    """
    num_classes = len(gaussians.means)
    statistics_features = features if statistics_gradient else jax.lax.stop_gradient(features)
    gaussians, example_weights, diagnostics = update_gaussians(
        gaussians, statistics_features, labels, decay=decay, shrinkage=shrinkage, axis_name=axis_name
    )

    # With few examples per class, each one moves its class mean toward itself, and the loss would be 0 even on noise.
    # So its true class uses the leave-one-out mean. The only example of a class so far has none, and gets a loss of 0.
    valid_mask = example_weights < 1
    true_class_means = gaussians.means[labels]
    example_weights = jnp.where(valid_mask, example_weights, 0)[:, None]
    leave_one_out_factors = example_weights / (1 - example_weights)
    leave_one_out_means = true_class_means + leave_one_out_factors * (true_class_means - statistics_features)

    # The first k discriminants are those of the class means, and the other n those of the leave-one-out means.
    centre, weights, bias = compute_discriminants(gaussians, jnp.concatenate([gaussians.means, leave_one_out_means]))
    true_class_logits = jnp.sum((features - centre) * weights[:, num_classes:].T, axis=1) + bias[num_classes:]
    logits = matmul(features - centre, weights[:, :num_classes]) + bias[:num_classes]
    logits = jnp.where(gaussians.mean_weights > 0, logits, -jnp.inf)
    logits = jnp.where(jax.nn.one_hot(labels, num_classes, dtype=bool), true_class_logits[:, None], logits)
    margins = jnp.where(valid_mask[:, None], logits - true_class_logits[:, None], 0)

    batch_temperature = jnp.float32(temperature)
    if fit_temperature:
        # At a fixed T, the loss of confident errors falls fastest by scaling the features down, which stalls training.
        batch_temperature = fit_batch_temperature(jax.lax.stop_gradient(margins), temperature, axis_name)
    losses = jnp.where(valid_mask, jax.nn.logsumexp(margins / batch_temperature, axis=1), 0)
    # An out-of-range label cannot raise under jit. A NaN loss is easier to detect than a wrapped or clamped index.
    loss = jnp.where((labels >= 0) & (labels < num_classes), losses, jnp.nan).mean()
    if axis_name is not None:
        loss = jax.lax.pmean(loss, axis_name)
    metrics = {
        "shrinkage": diagnostics.shrinkage,
        "within_class_variance": diagnostics.within_class_variance,
        "temperature": batch_temperature,
    }
    return loss, jax.lax.stop_gradient(gaussians), metrics


def mahalanobis_loss(
    gaussians: Gaussians,
    features: ArrayLike,
    labels: ArrayLike,
    decay: float = DEFAULT_DECAY,
    axis_name: str | None = None,
    *,
    temperature: float = DEFAULT_TEMPERATURE,
    fit_temperature: bool = True,
    shrinkage: bool = True,
    statistics_gradient: bool = False,
) -> tuple[jax.Array, Gaussians]:
    """Updates the Gaussians with a batch, and computes the cross-entropy of softmax(−d_c(z) / 2T).

    d_c is the squared Mahalanobis distance to the mean of class c. For an example's true class, that mean excludes the
    example itself.

    Args:
      gaussians: from `init_gaussians`, or from the previous call.
      features: [n, d], the penultimate layer. The statistics are float32 whatever its dtype.
      labels: [n], integers in [0, k). Under `jit`, a label outside that range makes the loss NaN.
      decay: the decay of the moving averages, in [0, 1); 0 uses only this batch.
      axis_name: the device axis of an enclosing `pmap` or `shard_map`.
      temperature: the minimum of T.
      fit_temperature: whether to raise T to the value that minimises this batch's loss. No gradient flows through T.
      shrinkage: whether to apply Ledoit-Wolf shrinkage to each batch's covariance.
      statistics_gradient: whether the gradient also flows through this batch's contribution to the moving averages.

    Returns:
      The mean loss over the global batch, and the updated Gaussians.

    Raises:
      InputError: if a shape is wrong, or if `decay`, `temperature` or a label is out of range and not traced.
    """
    if not isinstance(decay, jax.core.Tracer) and not 0 <= decay < 1:
        raise InputError(f"decay must be at least 0 and below 1, not {decay}.")
    if not isinstance(temperature, jax.core.Tracer) and not temperature > 0:
        raise InputError(f"temperature must be above 0, not {temperature}.")
    num_classes, dim = gaussians.means.shape
    features = convert_to_array(features)
    labels = convert_to_labels(labels)
    check_shape("features", features, n=None, d=dim)
    check_labels(labels, len(features), num_classes)
    loss, gaussians, _ = compute_loss_with_diagnostics(
        gaussians,
        jnp.asarray(features, jnp.float32),
        jnp.asarray(labels),
        decay=decay,
        temperature=temperature,
        fit_temperature=fit_temperature,
        shrinkage=shrinkage,
        statistics_gradient=statistics_gradient,
        axis_name=axis_name,
    )
    return loss, gaussians
