"""The input pipeline: batches reach the devices as indices into a set in device memory, or as streamed inputs.

Both paths follow `get_batch_indices`, so a run is the same with either, on any number of hosts, and from any step.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from maha_jax.base import hosts
from maha_jax.base.lazy import concatenate_rows, get_bytes_per_row
from maha_jax.base.types import Array, Tree
from maha_jax.data.augment import CROP_SAMPLES_SHAPE, choose_random_crop_box
from maha_jax.data.batches import get_batch_indices, partition_batch_rows
from maha_jax.data.image_set import ImageSet, concatenate_image_sets
from maha_jax.data.prefetch import prefetch_image_batches
from maha_jax.training.mesh import BATCH_SHARDED, get_mesh_platform, put_on_mesh
from maha_jax.training.settings import TrainSettings

_OUTLIER_LABEL = -1
_MAX_STEPS_PER_DISPATCH = 64
_MAX_STREAMED_BYTES = 2**25  # per dispatch, unless a single batch is larger


class InputPipeline(NamedTuple):
    """The data arguments of the function that `make_train_steps` returns. A dispatch is one call of that function."""

    images: Array  # the training set, replicated on every device; None if it is streamed
    labels: Array  # replicated or None, like `images`
    dispatches: Iterator[Tree]  # the `batches` argument of each dispatch
    dispatch_step_count: int  # the training steps in each dispatch


def choose_steps_per_dispatch(platform: str, step_count: int, max_steps: int = _MAX_STEPS_PER_DISPATCH) -> int:
    """Choose the number of training steps in each call of the compiled function.

    Args:
        platform: "cpu", or an accelerator's name.
        step_count: The number of steps that remain.
        max_steps: An upper bound on the result, which is clipped to the range 1 to 64.

    Returns:
        The largest divisor of `step_count` within the bound, so that one compiled program runs all the steps. On the
        CPU, where compiled loops are slow, it is 1.
    """
    if platform == "cpu":
        return 1
    max_steps = min(max(max_steps, 1), _MAX_STEPS_PER_DISPATCH)
    return max(divisor for divisor in range(1, max_steps + 1) if step_count % divisor == 0)


def append_outliers(train_set: ImageSet, outliers: ImageSet) -> ImageSet:
    """Return one set for `make_input_pipeline`: `train_set`, and then `outliers` with the label −1.

    Either both have frozen activations, or neither has. The result is in memory if both are.
    """
    combined_set = concatenate_image_sets([train_set, outliers])
    is_in_memory = isinstance(train_set.images, np.ndarray) and isinstance(outliers.images, np.ndarray)
    has_activations = train_set.frozen_activations is not None
    return dataclasses.replace(
        combined_set,
        images=combined_set.images[:] if is_in_memory and not has_activations else combined_set.images,
        labels=np.pad(train_set.labels, (0, len(outliers)), constant_values=_OUTLIER_LABEL),
        frozen_activations=concatenate_rows([train_set.inputs, outliers.inputs]) if has_activations else None,
    )


def make_input_pipeline(settings: TrainSettings, train_set: ImageSet, mesh: Mesh, steps: range) -> InputPipeline:
    """Build the input pipeline.

    Args:
        settings: The training settings.
        train_set: Labelled images, or the result of `append_outliers`. They are streamed if they are not in memory,
            have frozen activations or need random resized crops. Otherwise they are copied to every device once.
        mesh: The data-parallel mesh.
        steps: The step numbers to supply batches for.

    Returns:
        The pipeline, whose arrays are on `mesh`.
    """
    platform = get_mesh_platform(mesh)
    is_in_memory = isinstance(train_set.images, np.ndarray)
    if is_in_memory and train_set.frozen_activations is None and settings.augmentation.crop_area == 1:
        dispatch_step_count = choose_steps_per_dispatch(platform, len(steps))
        images, labels = put_on_mesh((train_set.images, train_set.labels), mesh)
        get_host_indices = _make_index_sampler(settings, train_set, mesh.size)
        host_batches: Iterator[Tree] = (
            get_host_indices(range(step, step + dispatch_step_count)) for step in steps[::dispatch_step_count]
        )
    else:
        host_batch_bytes = len(_get_host_rows(settings, mesh.size)) * get_bytes_per_row(train_set.inputs)
        dispatch_step_count = choose_steps_per_dispatch(platform, len(steps), _MAX_STREAMED_BYTES // host_batch_bytes)
        images, labels = None, None
        host_batches = stream_batches(settings, train_set, steps, dispatch_step_count, mesh.size)
    dispatches = (put_on_mesh(batches, mesh, BATCH_SHARDED) for batches in host_batches)
    return InputPipeline(images, labels, dispatches, dispatch_step_count)


def _get_host_rows(settings: TrainSettings, device_count: int) -> np.ndarray:
    """Return the row indices [shard size] of this host's shard of a batch."""
    row_indices = partition_batch_rows(settings.batch_size, settings.outlier_batch_size, device_count).ravel()
    return row_indices[hosts.get_shard_range(len(row_indices))]


def _make_index_sampler(
    settings: TrainSettings, train_set: ImageSet, device_count: int
) -> Callable[[range], np.ndarray]:
    """Return a function from steps to the example indices of this host's shard of each, [len(steps), shard size]."""
    host_rows = _get_host_rows(settings, device_count)
    outlier_count = int(np.sum(train_set.labels == _OUTLIER_LABEL))
    labelled_count = len(train_set) - outlier_count

    def get_host_indices(steps: range) -> np.ndarray:
        indices = get_batch_indices(settings.seed, steps, labelled_count, settings.batch_size)
        if outlier_count:  # they have epochs of their own
            outlier_indices = get_batch_indices(settings.seed, steps, outlier_count, settings.outlier_batch_size)
            indices = np.hstack([indices, labelled_count + outlier_indices])
        return indices[:, host_rows]

    return get_host_indices


def _sample_crop_uniforms(seed: int, step: int, index_in_batch: int) -> np.ndarray:
    """Return the samples from [0, 1) for one `choose_random_crop_box`.

    Each index in each global batch has its own counter-based stream, so the result depends on no host or thread.
    """
    bit_generator = np.random.Philox(seed, counter=[0, 0, index_in_batch, step])
    return (bit_generator.random_raw(CROP_SAMPLES_SHAPE) >> 11) / 2**53


def stream_batches(
    settings: TrainSettings, train_set: ImageSet, steps: range, dispatch_step_count: int, device_count: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Read this host's shard of each batch, with prefetching.

    Args:
        settings: The training settings. If `augmentation.crop_area` is below 1, images get a random resized crop.
        train_set: Labelled images, or the result of `append_outliers`.
        steps: The step numbers to supply batches for.
        dispatch_step_count: The number of steps in each item. It must divide `len(steps)`.
        device_count: The number of devices on all hosts.

    Yields:
        Inputs [dispatch_step_count, shard size, ...] and labels [dispatch_step_count, shard size].
    """
    assert train_set.labels is not None
    host_rows = _get_host_rows(settings, device_count).tolist()
    get_host_indices = _make_index_sampler(settings, train_set, device_count)
    shard_size = len(host_rows)
    min_area_fraction = settings.augmentation.crop_area

    @functools.lru_cache(maxsize=64)
    def get_dispatch_indices(dispatch_index: int) -> np.ndarray:
        start = dispatch_index * dispatch_step_count
        return get_host_indices(steps[start : start + dispatch_step_count])

    def read_inputs(dispatch_index: int, row_slice: slice) -> np.ndarray:
        example_indices = get_dispatch_indices(dispatch_index).ravel()[row_slice]
        if min_area_fraction == 1:
            return train_set.inputs[example_indices]
        crops = []
        for row_index, source_index in enumerate(train_set.record_indices[example_indices].tolist(), row_slice.start):
            step_offset, index_in_shard = divmod(row_index, shard_size)
            step = steps[dispatch_index * dispatch_step_count + step_offset]
            uniform_samples = _sample_crop_uniforms(settings.seed, step, host_rows[index_in_shard])
            choose_box = functools.partial(choose_random_crop_box, uniform_samples, min_area_fraction)
            crops.append(train_set.decode_crop(source_index, choose_box))
        return np.stack(crops)

    dispatch_count = len(steps) // dispatch_step_count
    image_size = train_set.images.shape[1]
    dispatch_inputs = prefetch_image_batches(read_inputs, dispatch_count, dispatch_step_count * shard_size, image_size)
    for dispatch_index, inputs in enumerate(dispatch_inputs):
        labels = train_set.labels[get_dispatch_indices(dispatch_index)]
        yield inputs.reshape(dispatch_step_count, shard_size, *inputs.shape[1:]), labels
