"""Batched, data-parallel inference over many images."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maha_jax.base import hosts
from maha_jax.base.array_files import ChunkedArray, materialize_array
from maha_jax.base.chunks import choose_chunk_size, map_padded_chunks
from maha_jax.base.errors import InputError, RunError
from maha_jax.base.lazy import RowArray
from maha_jax.base.progress import create_progress_bar
from maha_jax.base.types import Tree
from maha_jax.data.image_set import ImageSet
from maha_jax.data.prefetch import prefetch_image_batches
from maha_jax.models.backbones import BACKBONES, BackboneSettings, ForwardMode
from maha_jax.models.network import Network

MAX_IN_MEMORY_BYTES = 2**28  # larger outputs are written to a temporary file
_BATCHES_PER_ALL_GATHER = 8
_IMAGE_AXIS = "images"

PostprocessFn = Callable[..., Tree]
FrozenActivationsFn = Callable[
    [Network, ImageSet], ImageSet
]  # `precompute_frozen_activations`, or a version of it with a cache


def get_inference_batch_size(backbone: BackboneSettings) -> int:
    """Return the inference batch size, summed over the local devices.

    Each device takes 128 images of 32×32 pixels on the CPU and 512 on an accelerator, and fewer of a larger size.
    """
    is_transformer = BACKBONES[backbone.architecture].patch_size > 0
    if jax.default_backend() != "cpu":
        min_size, max_size = 64, 512
    elif is_transformer:
        min_size, max_size = 1, 1  # the fastest size, which also leaves only one shape to compile
    else:
        min_size, max_size = 8, 128
    scaled_size = max_size * 32**2 // backbone.image_size**2
    return min(max(scaled_size, min_size), max_size) * jax.local_device_count()


def compute_features(
    backbone: BackboneSettings, variables: Tree, inputs: jax.Array, platform: str
) -> tuple[jax.Array, jax.Array | None]:
    """Run the backbone in inference mode on one batch.

    Args:
        backbone: The backbone's settings.
        variables: Its `params` and `batch_stats`.
        inputs: uint8 pixels [n, h, w, 3], or their frozen activations.
        platform: "cpu", or an accelerator's name.

    Returns:
        The features [n, d], and the frozen features [n, d] or None if the backbone has none.
    """
    activations = inputs
    if inputs.dtype == np.uint8:
        activations = backbone.implementation.apply_frozen_layers(backbone, variables, inputs)
    features, _ = backbone.implementation.apply_backbone(backbone, variables, activations, ForwardMode(platform))
    if not backbone.implementation.has_frozen_features(backbone):
        return features, None
    return features, backbone.implementation.pool_frozen_activations(activations)


def _compute_activations_to_cache(backbone: BackboneSettings, variables: Tree, pixels: jax.Array) -> jax.Array:
    """Return the frozen activations as float16, which halves their size and changes a feature by about 0.001."""
    activations = backbone.implementation.apply_frozen_layers(backbone, variables, pixels)
    return pixels if activations is pixels else activations.astype(np.float16)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run_sharded_batch(
    backbone: BackboneSettings,
    postprocess: PostprocessFn | None,
    frozen_only: bool,
    mesh: Mesh,
    constants: Tree,
    inputs: jax.Array,
) -> Tree:
    def run_shard(constants: Tree, inputs: jax.Array) -> Tree:
        variables, postprocess_arrays = constants
        if frozen_only:
            return _compute_activations_to_cache(backbone, variables, inputs)
        features, frozen_features = compute_features(backbone, variables, inputs, jax.default_backend())
        return postprocess(postprocess_arrays, features, frozen_features) if postprocess else features

    sharded = PartitionSpec(_IMAGE_AXIS)
    run_batch = jax.shard_map(run_shard, mesh=mesh, in_specs=(PartitionSpec(), sharded), out_specs=sharded)
    return run_batch(constants, inputs)


def make_extractor(
    network: Network,
    postprocess: PostprocessFn | None = None,
    postprocess_arrays: Tree = None,
    batch_size: int | None = None,
    frozen_only: bool = False,
) -> Callable[[RowArray], Tree]:
    """Build a function that runs `network` on all local devices.

    Args:
        network: The network to run.
        postprocess: If set, `postprocess(postprocess_arrays, features, frozen_features)` is compiled with the
            backbone, and its result replaces the features.
        postprocess_arrays: A pytree of arrays, which is copied to the devices once.
        batch_size: The images per compiled call. By default each device takes a power of two, chosen from the
            number of inputs.
        frozen_only: Whether to return the frozen activations instead of the features.

    Returns:
        A function from uint8 pixels [n, h, w, 3], or their frozen activations, to NumPy features [n, d].

    Raises:
        InputError: If this process was forked after JAX was initialised.
    """
    check_not_forked()
    mesh = Mesh(np.array(jax.local_devices()), (_IMAGE_AXIS,))
    constants = jax.device_put((network.variables, postprocess_arrays), NamedSharding(mesh, PartitionSpec()))
    run_batch = functools.partial(_run_sharded_batch, network.backbone, postprocess, frozen_only, mesh, constants)

    def run_network(inputs: RowArray) -> Tree:
        padded_batch_size = batch_size or _choose_batch_size(len(inputs), network.backbone, mesh.size)
        return map_padded_chunks(run_batch, inputs, chunk_size=padded_batch_size)

    return run_network


def _choose_batch_size(image_count: int, backbone: BackboneSettings, device_count: int) -> int:
    images_per_device = math.ceil(image_count / device_count)
    max_images_per_device = get_inference_batch_size(backbone) // device_count
    return device_count * choose_chunk_size(images_per_device, max_images_per_device)


def check_not_forked() -> None:
    """Raise InputError if this process was forked after JAX was initialised."""
    if _is_forked:
        raise InputError("JAX hangs in a forked process. Start workers with multiprocessing.get_context('spawn').")


def _record_fork() -> None:
    # No public function reports this without initialising the backends.
    from jax._src.xla_bridge import backends_are_initialized

    global _is_forked
    _is_forked = backends_are_initialized()


_is_forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def stream_feature_chunks(network: Network, inputs: RowArray, frozen_only: bool = False) -> ChunkedArray:
    """Compute features lazily, one chunk at a time and in input order.

    Each host computes its shard of a chunk and receives the other shards, so each image is processed exactly once.

    Args:
        network: The network to run.
        inputs: uint8 pixels [n, h, w, 3], or their frozen activations.
        frozen_only: Whether to return the frozen activations instead of the features.

    Returns:
        The chunks of the features [n, d].

    Raises:
        RunError: During iteration, if an output is not finite.
    """
    backbone = network.backbone
    batch_size = get_inference_batch_size(backbone)
    shard_size = max(_BATCHES_PER_ALL_GATHER * batch_size, 32)
    chunk_size = shard_size * hosts.get_host_count()
    chunk_count = math.ceil(len(inputs) / chunk_size)
    if frozen_only:
        compute_activations = functools.partial(_compute_activations_to_cache, backbone)
        row_spec = jax.eval_shape(compute_activations, network.variables, inputs[:1])
    else:
        row_spec = jax.ShapeDtypeStruct((1, backbone.dim), np.float32)

    def read_inputs(chunk_index: int, shard_slice: slice) -> np.ndarray:
        shard_start = chunk_index * chunk_size + hosts.get_shard_range(chunk_size).start
        return inputs[shard_start + shard_slice.start : shard_start + shard_slice.stop]

    def generate_chunks() -> Iterator[np.ndarray]:
        run_network = make_extractor(network, batch_size=batch_size, frozen_only=frozen_only)
        with create_progress_bar("features", total=len(inputs)) as progress_bar:
            for shard in prefetch_image_batches(read_inputs, chunk_count, shard_size, backbone.image_size):
                features = hosts.gather_rows({"features": run_network(shard)})["features"]
                if not np.isfinite(features).all():
                    raise RunError(
                        "The network's features are not finite. Train again with a lower optimizer.learning_rate."
                    )
                progress_bar.update(len(features))
                yield features

    return ChunkedArray((len(inputs), *row_spec.shape[1:]), row_spec.dtype, generate_chunks())


def extract_image_features(network: Network, inputs: RowArray) -> RowArray:
    """Compute the features of preprocessed images.

    Args:
        network: The network to run.
        inputs: uint8 pixels [n, h, w, 3], or their frozen activations.

    Returns:
        The features [n, d]. Above 256 MiB they are read on demand from a temporary file.

    Raises:
        RunError: If a feature is not finite.
    """
    return materialize_array(stream_feature_chunks(network, inputs), MAX_IN_MEMORY_BYTES)


def precompute_frozen_activations(network: Network, image_set: ImageSet) -> ImageSet:
    """Return `image_set` with the activations of `network`'s frozen layers, if the backbone has any to cache."""
    if image_set.frozen_activations is not None or not network.backbone.frozen_stages:
        return image_set
    activation_chunks = stream_feature_chunks(network, image_set.images, frozen_only=True)
    if activation_chunks.dtype == np.uint8:  # the backbone returns its pixels unchanged
        return image_set
    return replace(image_set, frozen_activations=materialize_array(activation_chunks, MAX_IN_MEMORY_BYTES))
