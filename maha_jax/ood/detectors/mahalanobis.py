"""Detectors that use the squared Mahalanobis distance d_c(z) to class-conditional Gaussians with a tied covariance.

`DetectorSpec` documents the signatures of the fit and score functions.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.chunks import DEFAULT_CHUNK_SIZE, iterate_chunk_slices
from maha_jax.base.lazy import RowArray, concatenate_rows, transform_rows
from maha_jax.base.types import Options
from maha_jax.ood.detectors.inputs import DetectorArrays, GridScorer, TrainingSet
from maha_jax.ood.detectors.moments import ClassMoments, compute_class_moments
from maha_jax.ood.detectors.threads import map_in_threads
from maha_jax.ood.linalg import matmul, normalize_rows

_CACHED_ROW_COUNT = 128


def _compute_ridge_scale(moments: ClassMoments) -> float:
    """Returns the mean within-class variance or, if that is 0 (as with one example per class), that of the means."""
    centred_means = moments.means - moments.priors @ moments.means
    return moments.covariance.diagonal().mean() or np.mean(centred_means**2) or 1


def fit_whitening(moments: ClassMoments, ridge: float) -> DetectorArrays:
    """Fits the affine map (z − centre)·projection under which the tied covariance is the identity.

    Args:
      moments: from `compute_class_moments`.
      ridge: added to each eigenvalue of the covariance, as a fraction of the mean variance.

    Returns:
      `centre` [d], `projection` [d, d], and the whitened class `means` [k, d].
    """
    centre = moments.priors @ moments.means
    centred_means = moments.means - centre
    variances, eigenvectors = np.linalg.eigh(moments.covariance)
    projection = eigenvectors / np.sqrt(np.maximum(variances, 0) + ridge * _compute_ridge_scale(moments))
    return {"centre": centre, "projection": projection, "means": centred_means @ projection}


def _whiten_features(arrays: DetectorArrays, features: jax.Array) -> jax.Array:
    return matmul(features - arrays["centre"], arrays["projection"])


def _compute_min_distances(whitened_features: jax.Array, means: jax.Array) -> jax.Array:
    # The expanded form of the square only selects the class: its terms are large, and cancellation loses precision.
    nearest_classes = jnp.argmax(matmul(whitened_features, means.T) - jnp.sum(means**2, axis=1) / 2, axis=1)
    return jnp.sum((whitened_features - means[nearest_classes]) ** 2, axis=1)


def fit_md(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns the arrays of `fit_whitening` for the training set."""
    moments = compute_class_moments(train_set.features, train_set.labels, options["shrinkage_batch"])
    return fit_whitening(moments, options["ridge"])


def score_md(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns −min_c d_c(z)."""
    return -_compute_min_distances(_whiten_features(arrays, features), arrays["means"])


def _compute_background_moments(train_set: TrainingSet, moments: ClassMoments, shrinkage_batch: int) -> ClassMoments:
    """Returns the moments of one Gaussian over all classes, given the class-conditional `moments`."""
    if shrinkage_batch:
        return compute_class_moments(train_set.features, np.zeros(len(train_set.labels), int), shrinkage_batch)
    centre = moments.priors @ moments.means
    centred_means = moments.means - centre
    return ClassMoments(
        np.ones(1), centre[None], moments.covariance + (centred_means.T * moments.priors) @ centred_means
    )


def fit_rmd(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Whitens the tied covariance, in the basis in which the background covariance is diagonal.

    By maximum likelihood the background covariance is the tied one plus that of the class means. Outside the k − 1
    directions between the means the two distances then cancel exactly, so those directions are dropped, unless the
    `background` option weights d_0 by less than 1. With `shrinkage_batch` each covariance is shrunk separately, and no
    direction cancels.

    Returns:
      `centre` [d], `projection` [d, r], `means` [k, r] and `background_precision` [r], for the r retained directions;
      and the arrays of `_fit_outlier_margin`.
    """
    shrinkage_batch = options["shrinkage_batch"]
    background_weight = options.get("background", 1)
    moments = compute_class_moments(train_set.features, train_set.labels, shrinkage_batch)
    whitening = fit_whitening(moments, options["ridge"])
    projection = whitening["projection"]
    if shrinkage_batch:
        background = _compute_background_moments(train_set, moments, shrinkage_batch)
        excess_covariance = projection.T @ (background.covariance - moments.covariance) @ projection
        excess_variances, basis = np.linalg.eigh(excess_covariance)
    else:
        is_full_rank = background_weight < 1
        weighted_means = np.sqrt(moments.priors)[:, None] * whitening["means"]
        _, singular_values, directions = np.linalg.svd(weighted_means, full_matrices=is_full_rank)
        singular_values = np.pad(singular_values, (0, len(directions) - len(singular_values)))
        rank = len(directions) if is_full_rank else max(len(moments.means) - 1, 1)
        excess_variances = singular_values[:rank] ** 2
        basis = directions[:rank].T
    return {
        "centre": whitening["centre"],
        "projection": projection @ basis,
        "means": whitening["means"] @ basis,
        "background_precision": background_weight / (1 + excess_variances),
        **_fit_outlier_margin(train_set, options),
    }


def _fit_outlier_margin(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Fits the term outlier_weight · min(d_out(z) − min_c d_c(z), 0). Returns no arrays without outliers or a weight.

    The outliers are one more class of a linear discriminant, and d_out is the distance to their mean. Training alone
    leaves outliers that resemble a class inside its Gaussian, even where one direction separates them from it.
    """
    outlier_features = train_set.outlier_features
    if outlier_features is None or not options.get("outlier_weight"):
        return {}
    classes = np.unique(train_set.labels)
    outlier_label = int(classes[-1]) + 1
    weights, bias = fit_discriminant_head(
        concatenate_rows([train_set.features, outlier_features]),
        np.pad(train_set.labels, (0, len(outlier_features)), constant_values=outlier_label),
        outlier_label + 1,
        options["ridge"],
    )
    scale = 2 * options["outlier_weight"]  # a discriminant is −d / 2
    return {
        "margin_weights": scale * (weights[:, classes] - weights[:, -1:]),
        "margin_bias": scale * (bias[classes] - bias[-1]),
    }


def score_rmd(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns d_0(z) − min_c d_c(z), where d_0 is the distance to one background Gaussian over all classes."""
    scores = _compute_relative_distances(arrays, _whiten_features(arrays, features))
    if "margin_weights" in arrays:
        margins = matmul(features, arrays["margin_weights"]) + arrays["margin_bias"]
        scores += jnp.minimum(margins.max(axis=1), 0)
    return scores


def score_rmd_in_bulk(arrays: DetectorArrays, features: RowArray, options: Options) -> np.ndarray:
    """Returns `score_rmd` [n]. NumPy whitens chunks that fit in cache, where XLA would copy each row several times."""
    centre, projection = np.asarray(arrays["centre"]), np.asarray(arrays["projection"])
    score_whitened = jax.jit(_compute_relative_distances)

    def score_chunk(chunk: slice) -> np.ndarray:
        rows = features[chunk]
        whitened = np.zeros((DEFAULT_CHUNK_SIZE, projection.shape[1]), np.float32)  # padded, to compile once
        with np.errstate(invalid="ignore", over="ignore"):
            for block in iterate_chunk_slices(len(rows), _CACHED_ROW_COUNT):
                whitened[block] = (rows[block] - centre) @ projection
                whitened[block][~np.isfinite(np.vecdot(rows[block], rows[block]))] = np.nan
        return np.asarray(score_whitened(arrays, whitened))[: len(rows)]

    return np.concatenate(map_in_threads(score_chunk, list(iterate_chunk_slices(len(features)))))


def _compute_relative_distances(arrays: DetectorArrays, whitened_features: jax.Array) -> jax.Array:
    background_distances = jnp.sum(whitened_features**2 * arrays["background_precision"], axis=1)
    return background_distances - _compute_min_distances(whitened_features, arrays["means"])


def fit_mahalanobis_grid(
    train_set: TrainingSet, candidates: list[Options], *, is_relative: bool, is_normalized: bool
) -> GridScorer:
    """Returns `score_rmd` or `score_md` for every candidate, from one eigendecomposition of each covariance."""
    train_set = _normalize_features(train_set) if is_normalized else train_set
    shrinkage_batch = candidates[0]["shrinkage_batch"]
    moments = compute_class_moments(train_set.features, train_set.labels, shrinkage_batch)
    ridges, ridge_indices = np.unique([options["ridge"] for options in candidates], return_inverse=True)
    ridges = ridges * _compute_ridge_scale(moments)
    terms = [(-np.ones(1), _fit_distances(moments, ridges))]
    if is_relative:
        background = _compute_background_moments(train_set, moments, shrinkage_batch)
        background_weights = np.array([options.get("background", 1) for options in candidates])
        terms.append((background_weights, _fit_distances(background, ridges)))

    def score_candidates(features: np.ndarray, logits: None) -> np.ndarray:
        features = normalize_rows(features) if is_normalized else features
        return np.sum([weights * compute(features)[:, ridge_indices] for weights, compute in terms], axis=0)

    return score_candidates


def _fit_distances(moments: ClassMoments, ridges: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from features [m, d] to min_c d_c(z) [m, r], in float64, for r absolute `ridges`."""
    centre = moments.priors @ moments.means
    variances, eigenvectors = np.linalg.eigh(moments.covariance)
    precisions = 1 / (np.maximum(variances, 0) + ridges[:, None])  # [r, d]
    means = (moments.means - centre) @ eigenvectors

    def compute_min_distances(features: np.ndarray) -> np.ndarray:
        rotated = (features - centre) @ eigenvectors
        class_terms = [
            (means**2 @ precision - 2 * (rotated @ (means * precision).T)).min(axis=1) for precision in precisions
        ]
        return rotated**2 @ precisions.T + np.stack(class_terms, axis=1)

    return compute_min_distances


def _normalize_features(train_set: TrainingSet) -> TrainingSet:
    outlier_features = train_set.outlier_features
    return train_set._replace(
        features=transform_rows(normalize_rows, train_set.features),
        outlier_features=None if outlier_features is None else transform_rows(normalize_rows, outlier_features),
    )


def add_l2_normalization(fit: Callable, score: Callable) -> tuple[Callable, Callable]:
    """Wraps a detector's `fit` and `score` functions so that both receive L2-normalised features."""

    def fit_normalized_features(train_set: TrainingSet, options: Options) -> DetectorArrays:
        return fit(_normalize_features(train_set), options)

    def score_normalized_features(
        arrays: DetectorArrays, features: jax.Array, logits: None, options: Options
    ) -> jax.Array:
        return score(arrays, normalize_rows(features), logits, options)

    return fit_normalized_features, score_normalized_features


def fit_discriminant_head(
    features: RowArray, labels: np.ndarray, num_classes: int, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a last layer by linear discriminant analysis: its logits are −d_c(z) / 2, up to a constant per example.

    Args:
      features: [n, d].
      labels: [n], in [0, `num_classes`). A class without examples is never predicted.
      num_classes: k.
      ridge: as in `fit_whitening`.

    Returns:
      (weights [d, k], bias [k]), in float32.
    """
    whitening = fit_whitening(compute_class_moments(features, labels), ridge)
    present_classes = np.unique(labels)
    weights = np.zeros((features.shape[1], num_classes))
    weights[:, present_classes] = whitening["projection"] @ whitening["means"].T
    bias = np.zeros(num_classes)
    bias -= whitening["centre"] @ weights
    bias[present_classes] -= np.sum(whitening["means"] ** 2, axis=1) / 2
    # An absent class gets the mean of the other logits minus 1, which is finite and never the maximum.
    absent_classes = np.setdiff1d(np.arange(num_classes), present_classes)
    weights[:, absent_classes] = weights[:, present_classes].mean(axis=1, keepdims=True)
    bias[absent_classes] = bias[present_classes].mean() - 1
    return weights.astype(np.float32), bias.astype(np.float32)
