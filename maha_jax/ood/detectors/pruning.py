"""Exact nearest-neighbour search in NumPy, which skips the rows of the bank that a lower bound excludes.

A row x is embedded as e(x): its coordinates along the bank's principal directions, then the L2 norm of its residual.
As ‖e(q) − e(b)‖ ≤ ‖q − b‖, a row b is no neighbour of q if that bound exceeds the distances from q to k other rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.ood.detectors.inputs import sample_rows
from maha_jax.ood.detectors.threads import map_in_threads

_MIN_BANK_SIZE = 8192
_MIN_EXPLAINED_VARIANCE = 0.6  # with less in the embedding, the bound excludes too few rows
_DIM_REDUCTION = 16
_PCA_SAMPLE_SIZE = 1024
_CHUNK_SIZE = 1024  # of the bank, so that intermediate results stay in cache
_BLOCK_SIZE = 64  # about this many similar queries share their candidates, so that the distances are one product
_MIN_SEED_COUNT = 1024
_MAX_CANDIDATE_FRACTION = 0.4
_ROUNDING_MARGIN = 2e-5  # of half a squared distance; many times float32's error for rows of unit norm


class BankIndex(NamedTuple):
    """A bank of m rows, and its embedding in r dimensions."""

    bank: np.ndarray  # [m, d + 1], as from `fit_knn`
    embed: Callable[[np.ndarray], np.ndarray]  # [n, d] -> [n, r]
    embedding: np.ndarray  # [r + 2, m]: e(b), −‖e(b)‖² / 2 and 1


def build_index(bank: np.ndarray, k: int) -> BankIndex | None:
    """Embeds `bank` [m, d + 1]. Returns None if it is too small or too isotropic for pruning to save time."""
    if len(bank) < max(_MIN_BANK_SIZE, 32 * k):
        return None
    sample = bank[sample_rows(len(bank), _PCA_SAMPLE_SIZE), :-1]
    centre = sample.mean(axis=0)
    sample -= centre
    # Any orthonormal basis gives a valid bound, so a few steps of subspace iteration replace an eigendecomposition.
    basis = sample[: max(len(centre) // _DIM_REDUCTION, min(len(centre), 16))].T
    for _ in range(3):
        basis = np.linalg.qr(sample.T @ (sample @ basis).astype(np.float64)).Q.astype(np.float32)
    if np.sum((sample @ basis) ** 2) <= _MIN_EXPLAINED_VARIANCE * np.sum(sample**2):
        return None

    def embed_chunk(rows: np.ndarray) -> np.ndarray:
        residuals = rows - centre
        coordinates = residuals @ basis
        residuals -= coordinates @ basis.T
        return np.column_stack([coordinates, np.sqrt(_compute_squared_norms(residuals))])

    def embed(rows: np.ndarray) -> np.ndarray:
        return np.vstack(map_in_threads(embed_chunk, [rows[chunk] for chunk in iterate_chunk_slices(len(rows), 256)]))

    embedding = embed(bank[:, :-1])
    extra_rows = [-_compute_squared_norms(embedding) / 2, np.ones(len(bank), np.float32)]
    return BankIndex(bank, embed, np.vstack([np.ascontiguousarray(embedding.T), *extra_rows]))


def search_index(index: BankIndex, queries: np.ndarray, k: int) -> np.ndarray:
    """Returns the squared distance [n] from finite `queries` [n, d], of norm 1 or 0, to their k-th neighbour.

    It is NaN where the bound excludes too few rows, since a search of the whole bank is then faster.
    """
    embedded_queries = index.embed(queries)
    distances = np.full(len(queries), np.nan, np.float32)
    failed_blocks: list[int] = []

    def search_block(block_index: int) -> None:
        if len(failed_blocks) > 4 + block_index / 2:  # the bound does not suit these queries
            failed_blocks.append(block_index)
            return
        rows = blocks[block_index]
        block = np.pad(queries[rows], [(0, 0), (0, 1)], constant_values=1)
        candidate_rows = _find_candidates(index, block, embedded_queries[rows], k)
        if len(candidate_rows) > _MAX_CANDIDATE_FRACTION * len(index.bank):
            failed_blocks.append(block_index)
            return
        kth_rows = candidate_rows[np.argpartition(_compute_similarities(block, index, candidate_rows), -k)[:, -k]]
        distances[rows] = _compute_squared_norms(queries[rows] - index.bank[kth_rows, :-1])

    blocks = list(_group_similar_rows(embedded_queries))
    map_in_threads(search_block, range(len(blocks)))
    return distances


def _find_candidates(index: BankIndex, block: np.ndarray, embedded_block: np.ndarray, k: int) -> np.ndarray:
    """Returns bank rows that include the k nearest neighbours of every query in `block` [b, d + 1]."""
    seed_count = max(_MIN_SEED_COUNT, 4 * k)
    centre_similarities = np.append(embedded_block.mean(axis=0), np.float32([1, 0])) @ index.embedding
    seed_rows = np.argpartition(centre_similarities, -seed_count)[-seed_count:]
    kth_similarities = np.partition(_compute_similarities(block, index, seed_rows), -k)[:, -k]
    # Half of the squared distance to the k-th nearest seed, which is an upper bound for the k-th neighbour.
    radii = _compute_squared_norms(block[:, :-1]) / 2 - kth_similarities + _ROUNDING_MARGIN
    offsets = radii - _compute_squared_norms(embedded_block) / 2
    weights = np.column_stack([embedded_block, np.ones_like(offsets), offsets])  # the product is radius − bound
    chunks = iterate_chunk_slices(len(index.bank), _CHUNK_SIZE)
    return np.flatnonzero(np.hstack([(weights @ index.embedding[:, chunk]).max(axis=0) for chunk in chunks]) >= 0)


def _compute_similarities(block: np.ndarray, index: BankIndex, bank_rows: np.ndarray) -> np.ndarray:
    """Returns q·b − ‖b‖² / 2 for each query and each of `bank_rows`."""
    chunks = iterate_chunk_slices(len(bank_rows), 256)
    return np.hstack([block @ index.bank[bank_rows[chunk]].T for chunk in chunks])


def _group_similar_rows(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yields blocks of indices into `points` [n, r], from one step of k-means."""
    centres = points[sample_rows(len(points), len(points) // _BLOCK_SIZE + 1)]
    for _ in range(2):
        cluster_ids = np.argmax(points @ centres.T - _compute_squared_norms(centres) / 2, axis=1)
        clusters = [np.flatnonzero(cluster_ids == cluster_id) for cluster_id in np.unique(cluster_ids)]
        centres = np.array([points[rows].mean(axis=0) for rows in clusters])
    for cluster_index in np.random.default_rng(0).permutation(len(clusters)):  # so that early blocks are typical
        rows = clusters[cluster_index]
        yield from np.array_split(rows, len(rows) // (2 * _BLOCK_SIZE) + 1)


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", rows, rows)
