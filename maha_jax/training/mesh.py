"""The device mesh, which has one data-parallel axis."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.base.types import Tree

BATCH_AXIS = "batch"
REPLICATED = PartitionSpec()
BATCH_SHARDED = PartitionSpec(None, BATCH_AXIS)  # for arrays [steps, batch_size, ...]


def make_mesh(batch_size: int, outlier_batch_size: int = 0) -> Mesh:
    """Return a mesh of all hosts' devices.

    Raises:
        InputError: If the device count does not divide `batch_size` or `outlier_batch_size`.
    """
    devices = hosts.get_ordered_devices()
    device_count = len(devices)
    if batch_size % device_count:
        nearest_batch_size = max(round(batch_size / device_count), 1) * device_count
        raise InputError(
            f"batch_size={batch_size} is not divisible by the device count, {device_count}. "
            f"Use a multiple of {device_count}, such as --config.batch_size={nearest_batch_size}."
        )
    if outlier_batch_size % device_count:
        raise InputError(
            f"loss.outlier_ratio gives {outlier_batch_size} outliers per batch, which is not divisible by the device "
            f"count, {device_count}. Use another ratio, such as --config.loss.outlier_ratio=1."
        )
    return Mesh(np.array(devices), (BATCH_AXIS,))


def get_mesh_platform(mesh: Mesh) -> str:
    """Return the platform of the mesh's devices, such as "cpu" or "gpu"."""
    return mesh.devices.flat[0].platform


def put_on_mesh(tree: Tree, mesh: Mesh, spec: PartitionSpec = REPLICATED) -> Tree:
    """Convert host arrays to global device arrays.

    Args:
        tree: A pytree of the data that this host's devices hold: full arrays if replicated, otherwise its shards.
        mesh: The devices.
        spec: How every leaf is partitioned over `mesh`.

    Returns:
        A pytree of `jax.Array`s with the same structure.
    """
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, leaf), tree)
