"""Activation shaping detectors: the energy score of the logits of modified features z.

`DetectorSpec` documents the signatures of the fit and score functions.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from maha_jax.base.types import Options
from maha_jax.ood.detectors.inputs import DetectorArrays, GridScorer, TrainingSet, apply_head, sample_rows, store_head
from maha_jax.ood.linalg import divide_or_zero

# Keeps SCALE's exp() finite on features with negative entries, for which its exponent is unbounded.
_MAX_EXPONENT = 50
_MAX_ACTIVATIONS = 2**25  # the sample size for ReAct's percentile; it covers CIFAR's 50,000 × 512


def _compute_energy(arrays: DetectorArrays, features: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(apply_head(arrays, features), axis=1)


def _count_top_activations(dim: int, percentile: float) -> int:
    return max(dim - round(dim * percentile / 100), 1)


def _find_top_activations(features: jax.Array, percentile: float) -> tuple[jax.Array, jax.Array]:
    """Returns the values and column indices of each row's activations above `percentile` (at least one)."""
    return jax.lax.top_k(features, _count_top_activations(features.shape[1], percentile))


def _sample_activations(train_set: TrainingSet) -> np.ndarray:
    example_count, dim = train_set.features.shape
    return train_set.features[sample_rows(example_count, max(_MAX_ACTIVATIONS // dim, 1))]


def fit_react(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns the last layer's `weights` and `bias`, and the `percentile` of the training activations as `ceiling`."""
    ceiling = np.percentile(_sample_activations(train_set), options["percentile"], overwrite_input=True)
    return store_head(train_set, options) | {"ceiling": ceiling}


def score_react(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns the energy score after clipping z at `ceiling`."""
    return _compute_energy(arrays, jnp.minimum(features, arrays["ceiling"]))


def score_ash(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns the energy score after setting the m activations above `percentile` to Σz / m, the rest to 0 (ASH-B)."""
    _, top_indices = _find_top_activations(features, options["percentile"])
    fill_values = features.sum(axis=1, keepdims=True) / top_indices.shape[1]
    zeros = jnp.zeros_like(features)
    row_indices = jnp.arange(features.shape[0])[:, None]
    return _compute_energy(arrays, zeros.at[row_indices, top_indices].set(fill_values))


def score_scale(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns the energy score after multiplying z by exp(Σz / the sum of the activations above `percentile`)."""
    top_activations, _ = _find_top_activations(features, options["percentile"])
    exponents = divide_or_zero(features.sum(axis=1), top_activations.sum(axis=1))
    return _compute_energy(arrays, features * jnp.exp(jnp.minimum(exponents, _MAX_EXPONENT))[:, None])


def _make_grid_scorer(train_set: TrainingSet, shape: Callable[[np.ndarray], Iterator[np.ndarray]]) -> GridScorer:
    """Returns the energy score of each array of modified features [m, d] that `shape` yields."""

    def score_candidates(features: np.ndarray, logits: None) -> np.ndarray:
        shaped_logits = (shaped @ train_set.weights + train_set.bias for shaped in shape(features))
        return np.stack([scipy.special.logsumexp(values, axis=1) for values in shaped_logits], axis=1)

    return score_candidates


def fit_react_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_react` for every candidate, from one partition of the training activations."""
    percentiles = [options["percentile"] for options in candidates]
    ceilings = np.percentile(_sample_activations(train_set), percentiles, overwrite_input=True).astype(np.float32)
    return _make_grid_scorer(train_set, lambda features: (np.minimum(features, ceiling) for ceiling in ceilings))


def fit_ash_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_ash` for every candidate, from one sort of each row."""

    def binarize_features(features: np.ndarray) -> Iterator[np.ndarray]:
        sorted_columns = np.argsort(-features, axis=1, kind="stable")  # breaks ties as `jax.lax.top_k` does
        for options in candidates:
            top_count = _count_top_activations(features.shape[1], options["percentile"])
            shaped = np.zeros_like(features)
            np.put_along_axis(shaped, sorted_columns[:, :top_count], features.sum(axis=1, keepdims=True) / top_count, 1)
            yield shaped

    return _make_grid_scorer(train_set, binarize_features)


def fit_scale_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_scale` for every candidate, from one sort of each row."""

    def scale_features(features: np.ndarray) -> Iterator[np.ndarray]:
        sorted_features = np.sort(features, axis=1)
        for options in candidates:
            top_count = _count_top_activations(features.shape[1], options["percentile"])
            top_sums = sorted_features[:, -top_count:].sum(axis=1)
            exponents = features.sum(axis=1) / np.where(top_sums == 0, np.inf, top_sums)
            yield features * np.exp(np.minimum(exponents, _MAX_EXPONENT))[:, None]

    return _make_grid_scorer(train_set, scale_features)
