"""A loss that makes known outliers likelier under RMD's background Gaussian than under any class's."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from maha_jax.ood.gaussians import Gaussians, update_gaussians
from maha_jax.ood.linalg import divide_or_zero, matmul
from maha_jax.ood.loss import compute_discriminants

_DECAY = 0.9  # of the moving averages; short, so that they keep up with a fine-tuning of 120 steps
# Relative to the variance of the class means. It bounds the distances between them, even if every residual is 0.
_RIDGE = 0.01
# The temperature keeps the class means at most this far from their centre, in mean squared Mahalanobis distance.
_MAX_MEAN_DISTANCE = 8.0


def compute_background_loss(
    gaussians: Gaussians, features: jax.Array, labels: jax.Array, outlier_features: jax.Array, axis_name: str
) -> tuple[jax.Array, Gaussians]:
    """Updates the Gaussians with the labelled examples, and averages `compute_background_losses` over the outliers.

    The gradient with respect to a class's moving mean flows into that class's examples. With constant means, the
    steepest descent shrinks all features toward the centre, the means follow, and the features collapse.

    Args:
      gaussians: from `init_gaussians`, or from the previous call.
      features: [n, d], of labelled examples.
      labels: [n].
      outlier_features: [m, d].
      axis_name: the device axis.

    Returns:
      The mean loss over the global batch, and the updated Gaussians.
    """
    constant_features = jax.lax.stop_gradient(features)
    gaussians, _, _ = update_gaussians(gaussians, constant_features, labels, decay=_DECAY, axis_name=axis_name)
    one_hot_labels = jax.nn.one_hot(labels, len(gaussians.means), axis=0)
    class_sums, class_counts = jax.lax.psum(
        (matmul(one_hot_labels, features - constant_features), one_hot_labels.sum(axis=1)), axis_name
    )
    # This is 0, with the gradient of the batch's class means. The classes in the batch stand in for the absent ones.
    mean_offsets = divide_or_zero(class_sums, class_counts[:, None])
    mean_offsets *= jnp.sum(gaussians.mean_weights > 0) / jnp.sum(class_counts > 0)
    losses = compute_background_losses(gaussians._replace(means=gaussians.means + mean_offsets), outlier_features)
    return jax.lax.pmean(losses.mean(), axis_name), gaussians


def compute_background_losses(gaussians: Gaussians, features: jax.Array) -> jax.Array:
    """Computes −log p(background | z) by Bayes' rule over the k class Gaussians and the background Gaussian.

    The background has the mean and the covariance of the classes' equal mixture, Σ + MᵀM / k for the centred class
    means M. By Woodbury's identity, the log-likelihood ratio of class c to it needs only k×k matrices:

        r_c = u_c − G_cc / 2 − uᵀ(kI + G)⁻¹u / 2 + log det(I + G / k) / 2,    u = MΣ⁻¹(z − centre),  G = MΣ⁻¹Mᵀ

    The loss is log(1 + Σ_c exp(r_c / T)). T grows with the mean of G_cc: at a fixed T, well-separated classes leave
    no gradient for an outlier that is only just outside one of them.

    Args:
      gaussians: the class statistics, with at least one class seen. Unseen classes are ignored.
      features: [n, d], of outliers.

    Returns:
      The losses [n].
    """
    seen_mask = gaussians.mean_weights > 0
    seen_count = seen_mask.sum()
    between_class_variance = jnp.var(gaussians.means, axis=0, where=seen_mask[:, None]).mean()
    ridge = _RIDGE * between_class_variance * jnp.eye(len(gaussians.covariance))
    centre, weights, bias = compute_discriminants(
        gaussians._replace(covariance=gaussians.covariance + ridge), gaussians.means
    )
    weights *= seen_mask
    gram_matrix = matmul((gaussians.means - centre) * seen_mask[:, None], weights)
    projections = matmul(features - centre, weights)
    cholesky_factor = jnp.linalg.cholesky(jnp.eye(len(bias)) + gram_matrix / seen_count)
    whitened_projections = solve_triangular(cholesky_factor, projections.T, lower=True)
    offsets = jnp.log(jnp.diag(cholesky_factor)).sum() - jnp.sum(whitened_projections**2, axis=0) / (2 * seen_count)
    log_ratios = projections + bias + offsets[:, None]
    temperature = jnp.maximum(jnp.trace(gram_matrix) / seen_count / _MAX_MEAN_DISTANCE, 1)
    return jax.nn.softplus(jax.nn.logsumexp(jnp.where(seen_mask, log_ratios / temperature, -jnp.inf), axis=1))
