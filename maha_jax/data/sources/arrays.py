"""Records and labels from arrays, for the sources that provide them."""

from collections.abc import Sequence

import numpy as np

from maha_jax.base.array_files import ChunkedArray, materialize_array
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import RowArray, iterate_row_chunks, transform_rows
from maha_jax.data.pixels import CHANNEL_COUNTS, check_image_array
from maha_jax.data.records import OUTLIER_LABEL, RawExample, ReadOptions, Records

_ROUNDING_TOLERANCE = 1e-3  # of floating-point pixels, beyond 0 and 1


def build_array_records(name: str, images: RowArray) -> Records:
    """Return unlabelled records of `images` [n, height, width, ...], which must pass `check_image_array`."""
    return Records(name, len(images), lambda index: RawExample(images[index]), image_array=images)


def convert_image_array(images: RowArray, source_name: object) -> RowArray:
    """Return a file's `images` with channels last, as uint8 or uint16. The result is lazy if `images` is.

    Raises:
      InputError: if the shape is not that of images, or the values are neither from 0 to 1 nor from 0 to 255.
    """
    is_channels_first = images.ndim == 4 and images.shape[1] in CHANNEL_COUNTS and images.shape[3] not in CHANNEL_COUNTS
    needs_scaling = images.dtype.kind in "biuf" and images.dtype.str[1:] not in ("u1", "u2")
    if images.ndim >= 3 and images.size and (is_channels_first or needs_scaling):
        scale = _find_pixel_scale(images, source_name) if needs_scaling else None

        def convert_rows(rows: np.ndarray) -> np.ndarray:
            if scale:
                rows = np.rint(rows.astype(np.float32) * scale).astype(np.uint8)
            return np.ascontiguousarray(np.moveaxis(rows, 1, 3) if is_channels_first else rows)

        converted = transform_rows(convert_rows, images)
        if isinstance(images, np.ndarray):
            chunks = map(convert_rows, iterate_row_chunks(images))
            images = materialize_array(ChunkedArray(converted.shape, converted.dtype, chunks), np.inf)
        else:
            images = converted
    check_image_array(images, source_name)
    return images


def _find_pixel_scale(images: RowArray, source_name: object) -> int:
    """Return the factor that maps the values of `images` to the range from 0 to 255."""
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in iterate_row_chunks(images)], float)
    low, high = extremes.min(), extremes.max()
    is_integer = images.dtype.kind in "iu"
    if not is_integer and low >= -_ROUNDING_TOLERANCE and high <= 1 + _ROUNDING_TOLERANCE:
        return 255
    # Floats with a smaller maximum have an unknown scale, and would be nearly black.
    if low >= 0 and high <= 255 and (is_integer or high >= 128):
        return 1
    raise InputError(
        f"{source_name} has {images.dtype} pixels from {low:g} to {high:g}. Undo any normalisation, and save them as "
        "floats from 0 to 1, as uint8 from 0 to 255, or as uint16."
    )


def attach_labels(records: Records, labels: np.ndarray, class_names: Sequence[str], options: ReadOptions) -> Records:
    """Return `records` with a file's `labels`, as for `parse_labels`; or only their outliers, if none are required."""
    if not options.requires_labels:
        is_index_array = labels.dtype.kind in "if" and labels.size == records.record_count
        return records._replace(outlier_mask=labels.ravel() == -1) if is_index_array else records
    if len(set(class_names)) < len(class_names):
        raise InputError(f"{records.name} lists a name twice in class_names. Give each class a unique name.")
    labels, class_names = parse_labels(labels, records.record_count, tuple(class_names), records.name)
    return records._replace(labels=labels, class_names=class_names)


def encode_labels(label_names: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return (labels, int32 [n]; the sorted class names) for the strings `label_names` [n]."""
    class_names, labels = np.unique(label_names, return_inverse=True)
    return labels.astype(np.int32), tuple(class_names.tolist())


def parse_labels(
    labels: np.ndarray, image_count: int, class_names: tuple[str, ...], source_name: object
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Validate and convert a user's labels.

    Args:
      labels: [n] or [n, 1], strings or integers of any dtype; or one-hot [n, k]. Integers are not renumbered, but -1
        becomes `OUTLIER_LABEL`.
      image_count: n.
      class_names: the names of integer labels; may be empty.
      source_name: for error messages.

    Returns:
      (labels, int32 [n]; the class names).

    Raises:
      InputError: if the shape is wrong, or a label is fractional or out of range.
    """
    if labels.ndim == 2 and len(labels) == image_count and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        invalid_rows = np.flatnonzero((np.count_nonzero(labels, axis=1) != 1) | (labels.max(axis=1) != 1))
        if invalid_rows.size:
            raise InputError(
                f"{source_name} has labels of shape {list(labels.shape)}, and row {invalid_rows[0]} is not one-hot. "
                "Give each image exactly one class."
            )
        labels = labels.argmax(axis=1)
    if labels.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"{source_name} has {image_count} images but labels of shape {list(labels.shape)}. Give one per image."
        )
    if labels.dtype.kind in "SU":
        return encode_labels(np.array(decode_strings(labels)))
    if labels.dtype.kind not in "biuf" or not np.array_equal(labels, np.floor(labels)):
        raise InputError(f"{source_name} has labels that are not whole numbers. Give integers, or names as text.")
    invalid_labels = labels[(labels.astype(float) < -1) | (labels.astype(float) >= (len(class_names) or OUTLIER_LABEL))]
    if invalid_labels.size:
        valid_range = f"from 0 to {len(class_names) - 1}" if class_names else "from 0"
        raise InputError(
            f"{source_name} has the label {invalid_labels[0]}, outside its classes, which are numbered {valid_range}. "
            "Relabel or remove those images, or give the labels as text."
        )
    labels = labels.reshape(image_count).astype(np.int32)
    return np.where(labels == -1, OUTLIER_LABEL, labels), class_names


def decode_strings(array: np.ndarray) -> list[str]:
    """Return the elements of `array` as a flat list of strings. Bytes are decoded as UTF-8."""
    values = array.ravel().tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
