"""Conversion and validation of array arguments. A `name` parameter is the argument's name in error messages."""

import sys

import numpy as np

from maha_jax.base.chunks import iterate_chunk_slices
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray, transform_rows
from maha_jax.base.types import Array, ArrayLike

_MAX_MAGNITUDE = 1e15  # sums of squares of such values still fit in float32


def _is_tracer(value: ArrayLike) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)  # `predict` may run without JAX


def convert_to_array(value: ArrayLike) -> Array:
    """Converts a NumPy, JAX or PyTorch array to NumPy. Lazy arrays and tracers are returned unchanged."""
    if _is_tracer(value) or isinstance(value, LazyArray):
        return value
    if hasattr(value, "detach"):
        # NumPy converts neither a tensor that requires gradients nor PyTorch's bfloat16.
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    return np.asarray(value)


def convert_to_float32(name: str, value: ArrayLike, **axis_sizes: int | None) -> Array:
    """Converts `value` to float32, after `check_shape`. Lazy arrays and memory maps are converted lazily."""
    array = convert_to_array(value)
    check_shape(name, array, **axis_sizes)
    if array.dtype == np.float32:
        return array
    if isinstance(array, LazyArray) or isinstance(value, np.memmap):
        return transform_rows(lambda rows: rows.astype(np.float32), array)
    return array.astype(np.float32)


def convert_to_finite_float32(name: str, value: ArrayLike, **axis_sizes: int | None) -> Array:
    """Like `convert_to_float32`, and also checks that every value is finite and below 1e15 in magnitude.

    A lazy array is checked as its rows are read, which saves one pass over it.

    Raises:
      InputError: if the shape or a value is invalid, or the array is empty.
    """
    array = convert_to_float32(name, value, **axis_sizes)
    if not isinstance(array, LazyArray) or array.size == 0:
        check_finite(name, array, _MAX_MAGNITUDE)
        return array

    def read_and_check_rows(row_indices: np.ndarray) -> np.ndarray:
        rows = array[row_indices]
        valid_mask = (np.abs(rows) < _MAX_MAGNITUDE).all(axis=1)
        if not valid_mask.all():
            raise _build_invalid_row_error(name, row_indices[valid_mask.argmin()], array)
        return rows

    return LazyArray(array.shape, array.dtype, read_and_check_rows)


def convert_to_labels(value: ArrayLike) -> Array:
    """Converts labels [n], a column of them [n, 1] or one-hot rows [n, k] to signed integers [n].

    Comparing or indexing with a small integer dtype would overflow. Any other input is left to `check_labels`.
    """
    labels = convert_to_array(value)
    is_traced = _is_tracer(labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind not in ("biu" if is_traced else "biuf"):
        return labels
    if labels.ndim == 2 and not is_traced and np.all((labels.sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)):
        return labels.argmax(axis=1)
    if labels.dtype.kind == "f" and not np.all(np.isfinite(labels) & (labels == labels.round())):
        return labels
    return labels.astype(int)


def check_shape(name: str, array: Array, **axis_sizes: int | None) -> None:
    """Raises `InputError` unless `array` is numeric and has one axis per keyword, of that size (None allows any)."""
    if array.dtype.kind in "OSU" or array.dtype.type is np.void:  # an .npz file stores bfloat16 as untyped bytes
        raise InputError(f"{name} must have a numeric dtype, such as float32, not {array.dtype}.")
    has_expected_shape = array.ndim == len(axis_sizes) and all(
        expected in (None, actual) for expected, actual in zip(axis_sizes.values(), array.shape, strict=True)
    )
    if not has_expected_shape:
        expected_shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axis_sizes.items())
        raise InputError(f"{name} must have shape [{expected_shape}], not {list(array.shape)}.")


def check_finite(name: str, array: np.ndarray, max_magnitude: float = np.inf) -> None:
    """Raises `InputError` if `array` is empty, or contains NaN or a magnitude of at least `max_magnitude`."""
    _check_not_empty(name, array)
    for chunk in iterate_chunk_slices(len(array)):
        rows = array[chunk]
        if not -max_magnitude < rows.min() <= rows.max() < max_magnitude:
            invalid_indices = np.argwhere(~(np.abs(rows) < max_magnitude))
            raise _build_invalid_row_error(name, chunk.start + invalid_indices[0, 0], array)


def check_integer_labels(labels: Array, example_count: int) -> None:
    """Raises `InputError` unless `labels` are `example_count` integers."""
    check_shape("labels", labels, n=example_count)
    if labels.dtype.kind not in "iu":
        raise InputError(f"labels must be integers, not {labels.dtype}.")


def check_labels(labels: Array, example_count: int, num_classes: int | None) -> None:
    """Raises `InputError` unless `labels` are `example_count` integers in [0, `num_classes`).

    With `num_classes=None` there is no upper bound. The values of a tracer are not checked.
    """
    check_integer_labels(labels, example_count)
    _check_not_empty("labels", labels)
    if _is_tracer(labels):
        return
    min_label, max_label = labels.min(), labels.max()
    if min_label < 0 or (num_classes is not None and max_label >= num_classes):
        valid_range = "from 0" if num_classes is None else f"from 0 to {num_classes - 1}"
        raise InputError(
            f"labels range from {min_label} to {max_label}, but the classes are numbered {valid_range}. Relabel them."
        )


def _check_not_empty(name: str, array: Array) -> None:
    if array.size == 0:
        raise InputError(f"{name} is empty. Pass at least one row.")


def _build_invalid_row_error(name: str, row_index: int, array: Array) -> InputError:
    if np.isfinite(array[row_index]).all():
        return InputError(
            f"{name} holds magnitudes above {_MAX_MAGNITUDE:g}, first in row {row_index}. Scale them down."
        )
    return InputError(f"{name} holds NaN or infinity, first in row {row_index}. Remove or recompute such rows.")
