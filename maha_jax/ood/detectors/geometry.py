"""Detectors that use the position of the features z relative to the last layer: ViM, fDBD and NCI.

In the formulas, l is the logits, w_c the weights of class c, y the predicted class and m the mean training feature.
`DetectorSpec` documents the signatures of the fit and score functions.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import map_row_chunks
from maha_jax.base.types import Options
from maha_jax.ood.detectors.inputs import (
    DetectorArrays,
    GridScorer,
    TrainingSet,
    UnsuitableLogitsError,
    apply_head,
    store_head,
)
from maha_jax.ood.detectors.logits import sample_spaced_rows
from maha_jax.ood.detectors.moments import compute_feature_mean, compute_second_moment
from maha_jax.ood.detectors.threads import map_in_threads
from maha_jax.ood.linalg import divide_or_zero, matmul, normalize_rows


def check_vim(train_set: TrainingSet, options: Options) -> None:
    """Raises `InputError` if the `dim` option is not below d, or if the residual's `scale` would be negative."""
    dim = train_set.features.shape[1]
    if options["dim"] >= dim:
        raise InputError(f"vim's dim must be below the number of features, {dim}, not {options['dim']}.")
    mean_max_logit = sample_spaced_rows(train_set.logits).max(axis=1).mean()
    if mean_max_logit < 0:
        raise UnsuitableLogitsError("vim", f"a positive mean maximum training logit, not {mean_max_logit:.3g}")


def fit_vim(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Finds the residual subspace, which is orthogonal to the first `dim` principal directions about ViM's origin.

    Returns:
      `centre` [d], the mean feature; `basis` [d, r] of the subspace; `offset` [r], the centre relative to the origin
      in that basis; and `scale`, the ratio of the mean maximum logit to the mean residual norm.
    """
    arrays, _ = _fit_residual_subspaces(train_set, [options["dim"]])
    return arrays | {"scale": arrays["scale"][0]}


def fit_vim_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_vim` for every candidate, from one eigendecomposition and one projection."""
    arrays, residual_dims = _fit_residual_subspaces(train_set, [options["dim"] for options in candidates])

    def score_candidates(features: np.ndarray, logits: np.ndarray) -> np.ndarray:
        energies = scipy.special.logsumexp(logits, axis=1, keepdims=True)
        return energies - arrays["scale"] * _compute_residual_norms(arrays, residual_dims, features)

    return score_candidates


def _fit_residual_subspaces(train_set: TrainingSet, principal_dims: list[int]) -> tuple[DetectorArrays, list[int]]:
    """Returns `fit_vim`'s arrays for the largest of c nested subspaces, with `scale` [c], and their dimensions."""
    example_count, dim = train_set.features.shape
    # A trained head is nearly singular, which can put the origin far from the features. So float32 arithmetic uses only
    # centred features, and the mean's offset from the origin is computed in float64.
    origin = -train_set.bias @ np.linalg.pinv(train_set.weights.astype(np.float64), rtol=1e-6)
    mean = compute_feature_mean(train_set.features)
    centre = mean.astype(np.float32)
    covariance = compute_second_moment(lambda chunk: train_set.features[chunk] - centre, example_count, dim)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance + np.outer(mean - origin, mean - origin))

    # The default must leave a non-zero training residual for `scale`, even with constant features or n < d.
    rank = int(np.sum(eigenvalues > 1e-9 * np.trace(covariance)))
    default_dim = dim // 2 if rank > dim // 2 else rank // 2
    residual_dims = [dim - (principal_dim or default_dim) for principal_dim in principal_dims]
    basis = eigenvectors[:, : max(residual_dims)]
    offset = (centre - origin) @ basis
    arrays = {"centre": centre, "basis": basis.astype(np.float32), "offset": offset.astype(np.float32)}

    chunks = list(iterate_chunk_slices(example_count, 512))
    norms = map_in_threads(
        lambda chunk: _compute_residual_norms(arrays, residual_dims, train_set.features[chunk]), chunks
    )
    mean_norms = np.vstack(norms).mean(axis=0, dtype=np.float64)
    max_logits = map_row_chunks(lambda logits: logits.max(axis=1), train_set.logits)
    return arrays | {"scale": max_logits.mean(dtype=np.float64) / np.where(mean_norms, mean_norms, 1)}, residual_dims


def _compute_residual_norms(arrays: DetectorArrays, residual_dims: list[int], features: np.ndarray) -> np.ndarray:
    residuals = (features - arrays["centre"]) @ arrays["basis"] + arrays["offset"]
    return np.stack([np.linalg.norm(residuals[:, :residual_dim], axis=1) for residual_dim in residual_dims], axis=1)


def score_vim(arrays: DetectorArrays, features: jax.Array, logits: jax.Array, options: Options) -> jax.Array:
    """Returns logsumexp(l) − scale·‖the projection of z − origin on the residual subspace‖."""
    residuals = matmul(features - arrays["centre"], arrays["basis"]) + arrays["offset"]
    return jax.nn.logsumexp(logits, axis=1) - arrays["scale"] * jnp.linalg.norm(residuals, axis=1)


def fit_head_and_centre(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns the last layer's `weights` [d, k] and `bias` [k], and the mean feature m as `centre` [d]."""
    return store_head(train_set, options) | {"centre": compute_feature_mean(train_set.features)}


def score_fdbd(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns the summed distance to the decision boundaries, Σ_c |l_y − l_c| / ‖w_y − w_c‖, divided by ‖z − m‖."""
    head_logits = apply_head(arrays, features)
    margins = head_logits.max(axis=1, keepdims=True) - head_logits
    # Computing ‖w_y − w_c‖ only for the predicted class y keeps the cost linear in the number of classes.
    weights = arrays["weights"] - arrays["weights"].mean(axis=1, keepdims=True)
    predicted_weights = weights.T[head_logits.argmax(axis=1)]
    squared_weight_distances = (
        jnp.sum(predicted_weights**2, axis=1, keepdims=True)
        + jnp.sum(weights**2, axis=0)
        - 2 * matmul(predicted_weights, weights)
    )
    boundary_distances = divide_or_zero(margins, jnp.sqrt(jnp.maximum(squared_weight_distances, 0)))
    return divide_or_zero(boundary_distances.sum(axis=1), jnp.linalg.norm(features - arrays["centre"], axis=1))


def score_nci(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns w_y·(z − m) / ‖z − m‖ + α‖z‖₁, where α is the `alpha` option."""
    predicted_labels = jnp.argmax(apply_head(arrays, features), axis=1)
    alignment = jnp.sum(arrays["weights"].T[predicted_labels] * normalize_rows(features - arrays["centre"]), axis=1)
    return alignment + options["alpha"] * jnp.abs(features).sum(axis=1)
