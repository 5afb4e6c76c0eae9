"""Images that the caller passes as objects: paths, encoded bytes, arrays or PIL images."""

import os
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np
from PIL import Image

from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.base.types import ArrayLike
from maha_jax.data.pixels import CHANNEL_COUNTS, RawImage, check_image_array
from maha_jax.data.records import RawExample, Records
from maha_jax.data.sources.arrays import build_array_records, parse_labels
from maha_jax.data.sources.files import fetch_image
from maha_jax.data.sources.walk import normalize_filename

MEMORY_SOURCE_NAME = "The input"
# The limits within which three axes are [n, height, width], and not the [height, width, bands] of one image.
_MIN_GREYSCALE_WIDTH = 8
_MAX_GREYSCALE_ASPECT_RATIO = 4


def list_memory_records(images: ArrayLike, labels: ArrayLike | None, groups: ArrayLike | None) -> Records:
    """List images in memory.

    Args:
      images: an iterable of n images, or one array [n, height, width, ...].
      labels: [n], integers or strings; or None.
      groups: [n], in which None and NaN mean no group; or None.

    Raises:
      InputError: if an argument has the wrong type or length, or a label is missing.
    """
    records = _list_images(images)
    if labels is not None:
        label_values = _convert_to_list(labels)
        for index, label in enumerate(label_values):
            if _is_missing(label) or label == "":
                raise InputError(f"{records.name} has no label for image #{index}. Give one per image.")
        labels, class_names = parse_labels(np.array(label_values), records.record_count, (), records.name)
        records = records._replace(labels=labels, class_names=class_names)
    if groups is not None:
        group_names = np.array(["" if _is_missing(group) else str(group) for group in _convert_to_list(groups)])
        if len(group_names) != records.record_count:
            raise InputError(
                f"{records.name} has {records.record_count} images but {len(group_names)} groups. Give one per image."
            )
        records = records._replace(group_names=group_names)
    return records


def convert_to_raw_image(image: ArrayLike) -> RawImage | AnyPath:
    """Convert one path, bytes-like object, PIL image or array for `fetch_image`; or raise `InputError`."""
    if isinstance(image, str | os.PathLike):
        return parse_path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    if not hasattr(image, "shape"):
        raise InputError(f"Cannot use a {type(image).__name__} as an image. Give paths, bytes, PIL images or arrays.")
    array = np.array(image)  # a copy, since a generator may reuse its buffer
    check_image_array(array[None], "An array")
    return array


def has_single_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is [height, width, channels], as opposed to a batch of greyscale images.

    Raises:
      InputError: if the last of three axes is too short for a width, and is not a supported channel count.
    """
    if len(shape) != 3:
        return False
    if shape[2] in CHANNEL_COUNTS:
        return True
    if shape[2] < min(shape[1], _MIN_GREYSCALE_WIDTH) or _MAX_GREYSCALE_ASPECT_RATIO * shape[2] <= min(shape[:2]):
        raise InputError(
            f"An array of shape {list(shape)} may be one image with {shape[2]} channels, or {shape[0]} greyscale "
            "images. Give [height, width, channels] with 1, 3 or 4 channels, or [n, height, width, 1] for several."
        )
    return False


def _list_images(images: ArrayLike) -> Records:
    if isinstance(images, str | bytes | os.PathLike) or not (isinstance(images, Iterable) or hasattr(images, "shape")):
        raise InputError(f"Cannot use one {type(images).__name__} as a set of images. Give a list, or a batch array.")
    if hasattr(images, "shape") and not isinstance(images, LazyArray):
        images = np.asarray(images)
    if isinstance(images, np.ndarray | LazyArray) and images.dtype.kind not in "OU":
        check_image_array(images, MEMORY_SOURCE_NAME)
        if has_single_image_shape(images.shape):
            raise InputError(f"An array of shape {list(images.shape)} is one image. Give a list, or a batch array.")
        return build_array_records(MEMORY_SOURCE_NAME, images)
    raw_images = [convert_to_raw_image(image) for image in images]
    return Records(
        MEMORY_SOURCE_NAME,
        len(raw_images),
        lambda index: RawExample(fetch_image(raw_images[index])),
        paths=_get_relative_paths(raw_images),
    )


def _convert_to_list(values: ArrayLike) -> list:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"Labels and groups need one value for each image, not one {type(values).__name__}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _is_missing(value: object) -> bool:
    return value is None or value != value  # NaN is unequal to itself


def _get_relative_paths(images: list) -> np.ndarray | None:
    """Return the paths relative to their common directory, or None unless every image is a path."""
    if not images or not all(isinstance(image, PurePath) for image in images):
        return None
    common_depth = len(os.path.commonprefix([path.parts[:-1] for path in images]))  # noqa: RUF071  (of tuples)
    return np.array([normalize_filename("/".join(path.parts[common_depth:]).lstrip("/")) for path in images])
