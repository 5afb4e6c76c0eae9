"""Arrays too large for memory: their rows are read, decoded or computed only when indexed."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.types import Array, ArrayLike

_MAX_CHUNK_BYTES = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose rows are produced on demand.

    Only axis 0 can be indexed: with a slice, a non-negative integer, a list or array of those integers, or a boolean
    mask [n]. Indexing returns a NumPy array. Converting the whole array with `np.asarray` raises `TypeError`.

    Attributes:
        shape: The full shape, [n, ...].
        dtype: The dtype of the rows.
        read: Maps a non-empty integer array of row indices [m] to those rows [m, ...].
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __getitem__(self, key: ArrayLike) -> np.ndarray:
        if not isinstance(key, slice | tuple) and np.ndim(key) == 0:
            return self[np.asarray(key)[None]][0]
        row_indices = _convert_to_row_indices(key, len(self))
        if row_indices.size == 0:
            return np.empty((0, *self.shape[1:]), self.dtype)
        min_index, max_index = row_indices.min(), row_indices.max()
        if not 0 <= min_index <= max_index < len(self):
            raise IndexError(f"Row indices must be in [0, {len(self) - 1}], but span [{min_index}, {max_index}].")
        return self.read(row_indices)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A LazyArray may not fit in memory. Index it a chunk at a time.")


type RowArray = np.ndarray | LazyArray


def _convert_to_row_indices(key: ArrayLike, row_count: int) -> np.ndarray:
    """Return the integer indices [m] that a slice, a mask or an index array selects; or raise `IndexError`."""
    if isinstance(key, slice):
        return np.arange(*key.indices(row_count))
    if not isinstance(key, tuple):  # NumPy applies the items of a tuple to separate axes
        indices = np.asarray(key)
        if indices.dtype == bool and indices.shape == (row_count,):
            return np.flatnonzero(indices)
        if indices.ndim == 1 and (indices.dtype.kind in "iu" or not indices.size):
            return indices.astype(np.intp, copy=False)
    raise IndexError(
        f"Index only axis 0 of a LazyArray, with an integer, a slice, a list of integers or a mask [{row_count}]."
    )


def get_bytes_per_row(array: RowArray) -> int:
    """Return the size of `array[0]` in bytes, without reading it."""
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def iterate_row_chunks(array: RowArray) -> Iterator[np.ndarray]:
    """Yield all rows of `array` in order, as C-contiguous chunks of at most 16 MiB or else of one row."""
    chunk_size = max(_MAX_CHUNK_BYTES // max(get_bytes_per_row(array), 1), 1)
    return (np.ascontiguousarray(array[chunk_slice]) for chunk_slice in iterate_chunk_slices(len(array), chunk_size))


def take_rows(array: RowArray, row_indices: np.ndarray) -> RowArray:
    """Return `array[row_indices]` for integers [m] or a mask [n]. The result is lazy if `array` is."""
    if isinstance(array, np.ndarray):
        return array[row_indices]
    row_indices = _convert_to_row_indices(row_indices, len(array))
    shape = (len(row_indices), *array.shape[1:])
    return LazyArray(shape, array.dtype, lambda requested_indices: array[row_indices[requested_indices]])


def transform_rows(function: Callable[[np.ndarray], Array], array: RowArray) -> LazyArray:
    """Return the row-wise `function` of `array`, lazily. It runs once on `array[:1]` to infer the shape and dtype."""

    def read_rows(row_indices: np.ndarray) -> np.ndarray:
        return np.asarray(function(array[row_indices]))

    first_output = np.asarray(function(array[:1]))
    return LazyArray((len(array), *first_output.shape[1:]), first_output.dtype, read_rows)


def concatenate_rows(arrays: Sequence[RowArray]) -> LazyArray:
    """Concatenate `arrays`, which have equal dtypes and row shapes, lazily along axis 0."""
    offsets = np.cumsum([0, *map(len, arrays)])
    row_shape = arrays[0].shape[1:]
    dtype = arrays[0].dtype

    def read_rows(row_indices: np.ndarray) -> np.ndarray:
        array_indices = np.searchsorted(offsets, row_indices, side="right") - 1
        result = np.empty((len(row_indices), *row_shape), dtype)
        for array_index in np.unique(array_indices):
            mask = array_indices == array_index
            result[mask] = arrays[array_index][row_indices[mask] - offsets[array_index]]
        return result

    return LazyArray((int(offsets[-1]), *row_shape), dtype, read_rows)


def concatenate_optional_rows(arrays: Sequence[Array]) -> LazyArray | None:
    """Return `concatenate_rows` of `arrays`, or None if any of them is None."""
    return None if any(array is None for array in arrays) else concatenate_rows(arrays)


def map_row_chunks(function: Callable[..., np.ndarray], *arrays: RowArray) -> np.ndarray:
    """Apply a row-wise function eagerly, one chunk at a time.

    Args:
        function: Maps one chunk [m, ...] of every array to a small output [m, ...], as `argmax(axis=1)` does.
        *arrays: Arrays [n, ...], which may be lazy.

    Returns:
        The concatenated outputs [n, ...].
    """
    row_count = max(len(arrays[0]), 1)  # empty arrays need one call too, for the output's shape and dtype
    outputs = [function(*(array[chunk_slice] for array in arrays)) for chunk_slice in iterate_chunk_slices(row_count)]
    return np.concatenate(outputs)
