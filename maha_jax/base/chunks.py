"""Processing arrays in chunks of rows, so that peak memory does not grow with the row count."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from maha_jax.base.types import Array, Tree

DEFAULT_CHUNK_SIZE = 2048


def iterate_chunk_slices(row_count: int, chunk_size: int = DEFAULT_CHUNK_SIZE) -> Iterator[slice]:
    """Yield consecutive slices of at most `chunk_size` rows that cover `range(row_count)`."""
    return (slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))


def choose_chunk_size(row_count: int, max_chunk_size: int = DEFAULT_CHUNK_SIZE) -> int:
    """Return `row_count` rounded up to a power of two, capped at `max_chunk_size`, so that few shapes are compiled."""
    next_power_of_two = 1 << max(row_count - 1, 0).bit_length()
    return min(max_chunk_size, next_power_of_two)


def map_padded_chunks(function: Callable[..., Tree], *inputs: Tree, chunk_size: int) -> Tree:
    """Apply a jitted row-wise function to zero-padded chunks of one size, so that it compiles once.

    Args:
        function: Maps one chunk of every input to a pytree of arrays [chunk_size, ...].
        *inputs: Pytrees of arrays [n, ...], which may be lazy.
        chunk_size: The number of rows in a call to `function`.

    Returns:
        The concatenated outputs without the padding, as a pytree of NumPy arrays [n, ...].
    """
    import jax  # imported lazily, so that `predict` can start without it

    row_count = len(jax.tree.leaves(inputs)[0])

    def read_padded_chunk(array: Array, chunk_slice: slice) -> np.ndarray:
        chunk = array[chunk_slice]
        if len(chunk) == chunk_size:
            return chunk
        return np.pad(chunk, [(0, chunk_size - len(chunk))] + [(0, 0)] * (chunk.ndim - 1))

    def process_chunk(chunk_slice: slice) -> Tree:
        arguments = jax.tree.map(lambda array: read_padded_chunk(array, chunk_slice), inputs)
        return jax.device_get(function(*arguments))

    if row_count <= chunk_size:
        return jax.tree.map(lambda output: output[:row_count].copy(), process_chunk(slice(0, row_count)))
    # Two chunks in flight keep the device busy, and bound the device memory that inputs use.
    with ThreadPoolExecutor(2) as pool:
        chunk_outputs = pool.map(process_chunk, iterate_chunk_slices(row_count, chunk_size))
        return jax.tree.map(lambda *outputs: np.concatenate(outputs)[:row_count], *chunk_outputs)
