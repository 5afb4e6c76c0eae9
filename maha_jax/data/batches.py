"""The order of training examples. It is a function of (seed, step), so resuming needs no iterator state."""

import functools
import math

import numpy as np


def count_steps_per_epoch(example_count: int, batch_size: int) -> int:
    """Return the number of batches in an epoch, including a last partial one."""
    return math.ceil(example_count / batch_size)


@functools.lru_cache(maxsize=4)
def _shuffle_epoch(seed: int, epoch: int, example_count: int, batch_size: int) -> np.ndarray:
    """Return the example indices of one epoch, [steps per epoch, batch_size]."""
    # NumPy guarantees that RandomState's stream never changes, so an upgrade cannot reorder a resumed run.
    permutation = np.random.RandomState([seed, epoch]).permutation(example_count).astype(np.int32)
    # The last batch is padded from the start of the epoch, so no example is dropped and all batches have one shape.
    return np.resize(permutation, (count_steps_per_epoch(example_count, batch_size), batch_size))


def get_batch_indices(seed: int, steps: range, example_count: int, batch_size: int) -> np.ndarray:
    """Return the examples that each training step uses.

    Args:
        seed: The seed of each epoch's permutation.
        steps: Step numbers, counted from the start of training.
        example_count: The size of the training set.
        batch_size: The global batch size.

    Returns:
        int32 indices [len(steps), batch_size] into the training set.
    """
    steps_per_epoch = count_steps_per_epoch(example_count, batch_size)
    batches = []
    for step in steps:
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        batches.append(_shuffle_epoch(seed, epoch, example_count, batch_size)[step_in_epoch])
    return np.stack(batches)


def partition_batch_rows(batch_size: int, outlier_batch_size: int, device_count: int) -> np.ndarray:
    """Return each device's row indices, [device_count, shard size], in a batch of labelled images and then outliers.

    Every device has its labelled rows first, and then its outliers. `device_count` must divide both sizes.
    """
    row_indices = np.arange(batch_size + outlier_batch_size)
    return np.hstack([rows.reshape(device_count, -1) for rows in np.split(row_indices, [batch_size])])
