"""Nearest-neighbour detectors, with exact search in a bank of at most `bank_size` training features.

`DetectorSpec` documents the signatures of the fit and score functions.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.lazy import RowArray
from maha_jax.base.types import Options
from maha_jax.ood.detectors.inputs import DetectorArrays, GridScorer, TrainingSet, UnsuitableLogitsError, sample_rows
from maha_jax.ood.detectors.logits import sample_spaced_rows
from maha_jax.ood.detectors.pruning import build_index, search_index
from maha_jax.ood.detectors.threads import map_in_threads
from maha_jax.ood.linalg import matmul, normalize_rows

MAX_SIMILARITY_COUNT = 2**24  # bounds the [chunk size, bank size] similarity matrix
_COLUMNS_PER_GROUP = 32
_PRUNED_CHUNK_SIZE = 2**14
_MAX_NEGATIVE_ENERGY_FRACTION = 0.02


def _find_top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the `k` largest values of each row (all of them if there are fewer) and their column indices.

    They lie within the k groups of columns whose maxima are largest. The maximum is vectorised and top-k is not, so
    searching only those groups is several times faster than `jax.lax.top_k` on long rows.
    """
    row_count, column_count = values.shape
    group_count = column_count // _COLUMNS_PER_GROUP
    if group_count < 4 * k:
        return jax.lax.top_k(values, min(k, column_count))
    # Group g has the columns g, g + group_count, ... The remaining columns are in no group, and are always candidates.
    grouped_count = group_count * _COLUMNS_PER_GROUP
    group_maxima = values[:, :grouped_count].reshape(row_count, _COLUMNS_PER_GROUP, group_count).max(axis=1)
    _, top_groups = jax.lax.top_k(group_maxima, k)
    group_columns = top_groups[:, None, :] + group_count * jnp.arange(_COLUMNS_PER_GROUP)[:, None]
    group_columns = group_columns.reshape(row_count, -1)
    remaining_columns = jnp.arange(grouped_count, column_count)
    remaining_columns = jnp.broadcast_to(remaining_columns, (row_count, len(remaining_columns)))
    candidate_columns = jnp.concatenate([group_columns, remaining_columns], axis=1)
    candidate_values = jnp.take_along_axis(values, candidate_columns, axis=1, mode="promise_in_bounds")
    top_values, top_indices = jax.lax.top_k(candidate_values, k)
    return top_values, jnp.take_along_axis(candidate_columns, top_indices, axis=1)


def fit_knn(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns `bank` [m, d + 1]: m sampled, L2-normalised training features b, each followed by −‖b‖² / 2."""
    example_count, dim = train_set.features.shape
    row_indices = sample_rows(example_count, options["bank_size"])
    bank = np.empty((len(row_indices), dim + 1), np.float32)

    def fill_chunk(chunk: slice) -> None:
        normalized_features = normalize_rows(train_set.features[row_indices[chunk]])
        bank[chunk, :-1] = normalized_features
        # With this extra column, one matrix product ranks by distance even if the bank contains zero vectors.
        bank[chunk, -1] = -np.einsum("nd,nd->n", normalized_features, normalized_features) / 2

    map_in_threads(fill_chunk, list(iterate_chunk_slices(len(row_indices), 512)))
    return {"bank": bank}


def score_knn(arrays: DetectorArrays, features: jax.Array, logits: None, options: Options) -> jax.Array:
    """Returns the negated squared distance from the L2-normalised features to their k-th nearest neighbour."""
    queries = normalize_rows(features)
    similarities = matmul(jnp.pad(queries, [(0, 0), (0, 1)], constant_values=1), arrays["bank"].T)
    top_similarities, neighbour_indices = _find_top_k(similarities, options["k"])
    # Slicing the last column instead of using argmin makes XLA sort entire rows, which is 100 times slower.
    kth_indices = jnp.take_along_axis(neighbour_indices, top_similarities.argmin(axis=1, keepdims=True), axis=1)[:, 0]
    return -jnp.sum((queries - arrays["bank"][kth_indices, :-1]) ** 2, axis=1)


def score_knn_by_pruning(arrays: DetectorArrays, features: RowArray, options: Options) -> np.ndarray:
    """Returns `score_knn` [n] where a pruned search is faster, and NaN for the other rows."""
    scores = np.full(len(features), np.nan, np.float32)
    if index := build_index(np.asarray(arrays["bank"]), options["k"]):
        for chunk in iterate_chunk_slices(len(features), _PRUNED_CHUNK_SIZE):
            rows = features[chunk]
            finite_mask = np.isfinite(np.einsum("nd,nd->n", rows, rows))
            if finite_mask.any():
                scores[chunk][finite_mask] = -search_index(index, normalize_rows(rows[finite_mask]), options["k"])
    return scores


def fit_knn_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_knn` for every candidate, from one neighbour search."""
    bank = fit_knn(train_set, candidates[0])["bank"]
    ks = np.array([options["k"] for options in candidates])

    def score_candidates(features: np.ndarray, logits: None) -> np.ndarray:
        queries = np.pad(normalize_rows(features), [(0, 0), (0, 1)], constant_values=1)
        scores = np.empty((len(queries), len(ks)), np.float32)
        for chunk in iterate_chunk_slices(len(queries), max(MAX_SIMILARITY_COUNT // len(bank), 1)):
            similarities = queries[chunk] @ bank.T
            similarities.partition(-ks.max(), axis=1)
            scores[chunk] = 2 * np.sort(similarities[:, -ks.max() :], axis=1)[:, -ks]
        return scores - queries[:, :-1].any(axis=1, keepdims=True)  # the squared norm of a query is 1 or 0

    return score_candidates


def check_nnguide(train_set: TrainingSet, options: Options) -> None:
    """Raises `UnsuitableLogitsError` if over 2% of the training energies are negative, which inverts their scores."""
    negative_fraction = np.mean(scipy.special.logsumexp(sample_spaced_rows(train_set.logits), axis=1) < 0)
    if negative_fraction > _MAX_NEGATIVE_ENERGY_FRACTION:
        raise UnsuitableLogitsError(
            "nnguide",
            f"logits with a positive logsumexp; it is negative in {negative_fraction:.0%} of training rows",
        )


def fit_nnguide(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns `bank` [m, d]: m sampled, L2-normalised training features, each multiplied by its energy score."""
    example_count = len(train_set.features)
    requested_size = max(round(options["bank_fraction"] * example_count), options["k"])
    row_indices = sample_rows(example_count, min(requested_size, options["bank_size"]))
    normalized_features = normalize_rows(train_set.features[row_indices])
    energies = scipy.special.logsumexp(train_set.logits[row_indices], axis=1, keepdims=True)
    return {"bank": normalized_features * energies}


def score_nnguide(arrays: DetectorArrays, features: jax.Array, logits: jax.Array, options: Options) -> jax.Array:
    """Returns the energy score times the mean of the k largest inner products of z / ‖z‖ with the bank."""
    top_similarities, _ = _find_top_k(matmul(normalize_rows(features), arrays["bank"].T), options["k"])
    return jax.nn.logsumexp(logits, axis=1) * top_similarities.mean(axis=1)
