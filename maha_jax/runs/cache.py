"""The cache of a run's features, fold ids and fold networks, on the leader's disk."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from maha_jax.base import hosts
from maha_jax.base.array_files import ChunkedArray, read_arrays, write_arrays
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import RowArray
from maha_jax.base.paths import get_local_directory
from maha_jax.base.types import Array
from maha_jax.data.image_set import ImageSet
from maha_jax.evaluation.cross_validation import TrainFn
from maha_jax.evaluation.passes import Passes, make_passes
from maha_jax.models.network import Network
from maha_jax.runs.provenance import describe_provenance
from maha_jax.runs.run_directory import FEATURES_DIRNAME, Run

# KEY-FINGERPRINT.npz: the key identifies the computation, and the fingerprint its image set.
_ENTRY_FILENAME_PATTERN = re.compile(r"(?P<key>[0-9a-f]{16})-\d+(-[0-9a-f]{12}){2}\.npz")

type NamedArrays = dict[str, Array]


class RunCache(NamedTuple):
    """Cached computations. Every host must make the same calls to `passes` and `load_or_compute`."""

    passes: Passes  # only the leader gets features; the other hosts get 0 rows
    # (name, images, compute_arrays) -> arrays, on every host
    load_or_compute: Callable[[str, ImageSet, Callable[[], NamedArrays]], NamedArrays]
    remove_unused_entries: Callable[[], None]  # those whose key no call has used since `open_cache`


def open_cache(run: Run) -> RunCache:
    """Return the cache in the `features/` directory of `run`. A missing or corrupt entry is recomputed."""
    cache_directory = get_local_directory(run.directory) / FEATURES_DIRNAME
    model_provenance = describe_provenance(("models/*.py",))
    used_keys: set[str] = set()

    def get_entry_path(computation_id: object, images: ImageSet) -> Path:
        key = hashlib.sha256(repr(computation_id).encode()).hexdigest()[:16]
        used_keys.add(key)
        return cache_directory / f"{key}-{images.fingerprint}.npz"

    def read_entry(path: Path) -> NamedArrays | None:
        with contextlib.suppress(InputError):  # missing or corrupt
            return read_arrays(path, ["features"], run.settings.data.memory_mb * 2**20, verify=True)
        return None

    def load_features(network_key: str, images: ImageSet, compute_features: Callable[[], ChunkedArray]) -> RowArray:
        path = get_entry_path((network_key, model_provenance), images)
        entry = hosts.run_on_leader(lambda: read_entry(path))
        if hosts.broadcast_leader_result(lambda: entry is None):
            features = compute_features()
            hosts.run_on_leader(lambda: write_arrays(path, {"features": features}))
            for _ in features.row_chunks:  # the pass is collective, so the other hosts must consume the iterator too
                pass
            entry = hosts.run_on_leader(lambda: read_entry(path))
        if entry is None:
            return np.empty((0, run.settings.train.backbone.dim), np.float32)
        return entry["features"]

    def load_or_compute(name: str, images: ImageSet, compute_arrays: Callable[[], NamedArrays]) -> NamedArrays:
        path = get_entry_path(
            (name + run.outlier_fingerprint, sorted(run.settings.get_training_config().items())), images
        )
        if cached_arrays := hosts.broadcast_arrays(hosts.run_on_leader(lambda: read_entry(path))):
            return cached_arrays
        arrays = hosts.broadcast_arrays(compute_arrays())
        hosts.run_on_leader(lambda: write_arrays(path, arrays))
        return arrays

    def remove_unused_entries() -> None:
        for path in cache_directory.glob("*.npz"):
            match = _ENTRY_FILENAME_PATTERN.fullmatch(path.name)
            if match and match["key"] not in used_keys:
                path.unlink()

    return RunCache(make_passes(load_features), load_or_compute, remove_unused_entries)


def cache_networks(cache: RunCache, train_fn: TrainFn, template: Network) -> TrainFn:
    """Wrap `train_fn`, so that each training set is trained on at most once.

    Args:
      cache: stores the trainable variables of each network.
      train_fn: trains a new network on an image set.
      template: supplies the frozen layers. With one class nothing trains, and it is the result for every set.
    """
    backbone = template.backbone

    def get_trainable_variables(network: Network) -> tuple:
        params = backbone.implementation.select_trainable_params(backbone, network.variables["params"])
        return params, network.variables["batch_stats"], network.head

    def load_or_train_network(train_set: ImageSet) -> Network:
        if len(train_set.class_names) == 1:
            return template

        def compute_trained_leaves() -> NamedArrays:
            leaves = jax.tree.leaves(get_trainable_variables(train_fn(train_set)))
            return {str(index): leaf for index, leaf in enumerate(leaves)}

        arrays = cache.load_or_compute("network", train_set, compute_trained_leaves)
        leaves = [arrays[str(index)] for index in range(len(arrays))]
        structure = jax.tree.structure(get_trainable_variables(template))
        params, batch_stats, head = jax.tree.unflatten(structure, leaves)
        variables = {"params": template.variables["params"] | params, "batch_stats": batch_stats}
        return template._replace(variables=variables, head=head)

    return load_or_train_network
