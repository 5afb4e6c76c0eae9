"""Find duplicates and near-duplicates from image content, in about linear time."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import scipy

from maha_jax.base.lazy import RowArray
from maha_jax.data.assignment.alignment import is_near_duplicate
from maha_jax.data.scan.descriptors import HISTOGRAM_LENGTH, correlate_spectra, get_spectra, make_thumbnail

_LEAF_SIZE = 2048  # descriptors that are compared exhaustively
_SHORTLIST_SIZE = 24  # nearest by histogram
_NEIGHBOUR_COUNT = 3  # best of the shortlist by spectrum
_MAX_ROUNDS = 4
_MAX_FAILURES_PER_IMAGE = 2  # failed verifications, after which an image is assumed to have no more duplicates
# Every pair above _HIGH_CORRELATION is verified. Pairs down to _MIN_CORRELATION, such as zoomed frames, are verified
# until _BASE_FAILURE_BUDGET pairs, plus one per four images, have failed: in a large set, most images have an unrelated
# neighbour that close.
_HIGH_CORRELATION = 0.95
_MIN_CORRELATION = 0.5
_BASE_FAILURE_BUDGET = 1000


def find_near_duplicates(content_hashes: np.ndarray, descriptors: np.ndarray, images: RowArray) -> np.ndarray:
    """Find the connected components of the near-duplicate relation.

    Args:
      content_hashes: [n].
      descriptors: int8 [n, DESCRIPTOR_LENGTH]. An image whose descriptor is zero has only exact duplicates.
      images: uint8 [n, size, size, 3], read only for the candidate pairs.

    Returns:
      Component ids [n]: the rank of the component's smallest hash, so they do not depend on the order of the rows.
    """
    _, first_rows, hash_ranks = np.unique(content_hashes, return_index=True, return_inverse=True)
    descriptors = descriptors[first_rows]
    search_indices = np.flatnonzero(descriptors.any(axis=1))
    if len(search_indices) < 2:
        return hash_ranks
    get_thumbnail = functools.lru_cache(maxsize=4096)(lambda index: make_thumbnail(images[first_rows[index]]))
    components = scipy.cluster.hierarchy.DisjointSet(search_indices.tolist())
    failed_pairs: set[tuple[int, int]] = set()
    failure_counts = np.zeros(len(first_rows), int)
    failure_budget = _BASE_FAILURE_BUDGET + len(first_rows) // 4
    # In a long burst, a frame's nearest neighbours may all be in one static segment. Later rounds merge the segments.
    for _ in range(_MAX_ROUNDS):
        pairs, correlations = _find_candidate_pairs(descriptors[search_indices])
        for (first, second), correlation in zip(search_indices[pairs].tolist(), correlations, strict=True):
            if correlation < _HIGH_CORRELATION and len(failed_pairs) >= failure_budget:
                break
            is_exhausted = min(failure_counts[first], failure_counts[second]) >= _MAX_FAILURES_PER_IMAGE
            if is_exhausted or (first, second) in failed_pairs or components.connected(first, second):
                continue
            if is_near_duplicate(get_thumbnail(first), get_thumbnail(second), descriptors[[first, second]]):
                components.merge(first, second)
            else:
                failed_pairs.add((first, second))
                failure_counts[[first, second]] += 1
        component_ids = get_component_ids(components, len(first_rows))
        roots = np.unique(component_ids[search_indices])
        if len(roots) in (1, len(search_indices)):
            break
        search_indices = roots
    return component_ids[hash_ranks]


def get_component_ids(components: "scipy.cluster.hierarchy.DisjointSet", element_count: int) -> np.ndarray:
    """Map each integer below `element_count` to the smallest member of its subset, or to itself if it is in none."""
    component_ids = np.arange(element_count)
    for subset in components.subsets():
        component_ids[list(subset)] = min(subset)
    return component_ids


def _find_candidate_pairs(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (index pairs [m, 2], their correlations [m]), highest first, from random projection trees."""
    image_count = len(descriptors)
    rng = np.random.RandomState(0)
    depth = max(math.ceil(math.log2(image_count / _LEAF_SIZE)), 0)
    pair_keys = np.empty(0, np.int64)
    correlations = np.empty(0, np.float32)
    # Each split separates about 10% of near-duplicate pairs, so build 1 + depth trees to preserve recall.
    for _ in range(1 + depth):
        leaves = _split_into_leaves(descriptors, np.arange(image_count), rng)
        leaf_keys, leaf_correlations = zip(*(_find_neighbours(descriptors, leaf) for leaf in leaves), strict=True)
        pair_keys, first_indices = np.unique(np.concatenate([pair_keys, *leaf_keys]), return_index=True)
        correlations = np.concatenate([correlations, *leaf_correlations])[first_indices]
        best_indices = np.argsort(-correlations, kind="stable")[: _NEIGHBOUR_COUNT * image_count]
        pair_keys, correlations = pair_keys[best_indices], correlations[best_indices]
    return np.column_stack(np.divmod(pair_keys, image_count)), correlations


def _split_into_leaves(
    descriptors: np.ndarray, indices: np.ndarray, rng: np.random.RandomState
) -> Iterator[np.ndarray]:
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    # The data varies most along the line between two of its points, so the split separates few close pairs.
    direction = np.subtract(*_get_histograms(descriptors, rng.choice(indices, 2)))
    chunks = np.array_split(indices, math.ceil(len(indices) / 2**16))
    projections = np.concatenate([_get_histograms(descriptors, chunk) @ direction for chunk in chunks])
    for half in np.array_split(indices[np.argsort(projections, kind="stable")], 2):
        yield from _split_into_leaves(descriptors, half, rng)


def _find_neighbours(descriptors: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each of `indices` with its nearest among them. Return (one integer key per pair, the correlations)."""
    histograms = _get_histograms(descriptors, indices)
    spectra = get_spectra(descriptors[indices])
    shortlist_size = min(_SHORTLIST_SIZE, len(indices) - 1)
    # Histograms match shifted frames, but unrelated images too. Spectra separate those, but are too slow for all pairs.
    distances = (histograms**2).sum(axis=1) / 2 - histograms @ histograms.T.copy()
    np.fill_diagonal(distances, np.inf)
    shortlist = distances.argpartition(shortlist_size - 1)[:, :shortlist_size]
    correlations = np.column_stack([correlate_spectra(spectra, spectra[column]).max(axis=1) for column in shortlist.T])
    best_columns = np.argsort(-correlations, kind="stable")[:, :_NEIGHBOUR_COUNT]
    neighbours = indices[np.take_along_axis(shortlist, best_columns, 1)]
    correlations = np.take_along_axis(correlations, best_columns, 1)
    pair_keys = np.minimum(indices[:, None], neighbours) * len(descriptors) + np.maximum(indices[:, None], neighbours)
    keep_mask = correlations >= _MIN_CORRELATION
    return pair_keys[keep_mask], correlations[keep_mask]


def _get_histograms(descriptors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return descriptors[indices, :HISTOGRAM_LENGTH].astype(np.float32)
