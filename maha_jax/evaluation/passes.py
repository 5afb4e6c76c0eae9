"""Forward passes over image sets, with cached features and shared activations of the frozen layers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maha_jax.base.array_files import ChunkedArray, materialize_array
from maha_jax.base.lazy import RowArray, iterate_row_chunks, take_rows
from maha_jax.data.image_set import ImageSet
from maha_jax.models.inference import (
    MAX_IN_MEMORY_BYTES,
    FrozenActivationsFn,
    precompute_frozen_activations,
    stream_feature_chunks,
)
from maha_jax.models.network import Network

# (a key that identifies the network, the images, a function that computes their features on a miss) -> features
type FeatureCache = Callable[[str, ImageSet, Callable[[], ChunkedArray]], RowArray]


class Passes(NamedTuple):
    """Forward-pass functions that share one cache. Every network passed to them must have the same frozen layers."""

    add_frozen_activations: FrozenActivationsFn
    extract_features: Callable[[Network, ImageSet], RowArray]
    extract_frozen_features: Callable[
        [Network, ImageSet], RowArray | None
    ]  # None if the backbone has no frozen features


def _make_memory_cache() -> FeatureCache:
    entries: dict[tuple[str, str], RowArray] = {}

    def get_or_compute_features(
        network_key: str, image_set: ImageSet, compute_chunks: Callable[[], ChunkedArray]
    ) -> RowArray:
        entry_key = (network_key, image_set.fingerprint)
        if entry_key not in entries:
            entries[entry_key] = materialize_array(compute_chunks(), MAX_IN_MEMORY_BYTES)
        return entries[entry_key]

    return get_or_compute_features


def _find_subset_rows(superset: ImageSet, subset: ImageSet) -> np.ndarray | None:
    """Returns the row in `superset` of each image of `subset`, by content hash, or None if any image is missing."""
    sort_order = np.argsort(superset.content_hashes)
    insertion_indices = np.searchsorted(superset.content_hashes, subset.content_hashes, sorter=sort_order)
    row_indices = sort_order[insertion_indices % len(sort_order)]
    return row_indices if np.array_equal(superset.content_hashes[row_indices], subset.content_hashes) else None


def make_passes(cache: FeatureCache | None = None) -> Passes:
    """Creates `Passes` that store features in `cache`, or by default in a new cache of this process."""
    cache = cache or _make_memory_cache()
    computed_sets: list[ImageSet] = []

    def add_frozen_activations(network: Network, image_set: ImageSet) -> ImageSet:
        if image_set.frozen_activations is not None or not len(image_set):
            return image_set
        for computed_set in computed_sets:
            row_indices = _find_subset_rows(computed_set, image_set)
            if computed_set.frozen_activations is not None and row_indices is not None:
                return dataclasses.replace(
                    image_set, frozen_activations=take_rows(computed_set.frozen_activations, row_indices)
                )
        computed_sets.append(precompute_frozen_activations(network, image_set))
        return computed_sets[-1]

    def extract_features(network: Network, image_set: ImageSet) -> RowArray:
        def compute_chunks() -> ChunkedArray:
            return stream_feature_chunks(network, add_frozen_activations(network, image_set).inputs)

        return cache(network.compute_fingerprint(), image_set, compute_chunks)

    def extract_frozen_features(network: Network, image_set: ImageSet) -> RowArray | None:
        backbone = network.backbone
        if not backbone.implementation.has_frozen_features(backbone):
            return None

        def compute_chunks() -> ChunkedArray:
            feature_chunks = map(
                backbone.implementation.pool_frozen_activations,
                iterate_row_chunks(add_frozen_activations(network, image_set).inputs),
            )
            return ChunkedArray((len(image_set), backbone.dim), np.dtype(np.float32), feature_chunks)

        return cache(f"frozen {network.compute_fingerprint()}", image_set, compute_chunks)

    return Passes(add_frozen_activations, extract_features, extract_frozen_features)
