"""Convert a predictor's inputs to a stream of decoded images."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.base.types import ArrayLike
from maha_jax.data.pixels import Preprocessing, RawImage, check_image_array, decode_image, is_preprocessed
from maha_jax.data.prefetch import map_with_prefetch
from maha_jax.data.sources.files import fetch_image
from maha_jax.data.sources.memory import convert_to_raw_image, has_single_image_shape
from maha_jax.data.sources.walk import find_image_files
from maha_jax.ood.checks import convert_to_array


class DecodedImage(NamedTuple):
    """An image's pixels, or the reason that it is unreadable."""

    path: str  # "" for an image that is not a file
    pixels: np.ndarray | None  # uint8 [size, size, 3]
    error: str = ""


def iterate_images(images: ArrayLike) -> Iterator[RawImage | AnyPath]:
    """Yield the single images in `images`: an image, a file object, a directory, a batch, or an iterable of those.

    Raises:
      InputError: for an empty path, an array of an ambiguous shape or a wrong dtype, or an unsupported type.
    """
    if isinstance(images, str | os.PathLike):
        if not os.fspath(images):
            raise InputError("The path is empty. Give the path of an image or a directory.")
        path = parse_path(images)
        yield from find_image_files(path) if path.is_dir() else [path]
    elif hasattr(images, "read"):
        yield images.read()
    elif isinstance(images, bytes | bytearray | memoryview | Mapping):  # iterable, but not over images
        yield convert_to_raw_image(images)
    elif hasattr(images, "shape"):
        array = convert_to_array(images)
        yield from iterate_images(iter(images)) if array.dtype.kind in "OU" else _convert_to_batch(array)
    elif isinstance(images, Iterable):
        for item in images:
            yield from iterate_images(item)
    else:
        yield convert_to_raw_image(images)


def decode_image_batches(
    images: ArrayLike, preprocessing: Preprocessing, batch_size: int
) -> Iterator[list[DecodedImage]]:
    """Yield the images of `iterate_images` in lists of up to `batch_size`, decoded by threads a few batches ahead."""
    decode_input = functools.partial(_decode_input, preprocessing)
    may_reuse_buffers = _may_reuse_buffers(images)

    def capture_image(image: RawImage | AnyPath) -> RawImage | AnyPath | DecodedImage:
        """A generator may overwrite its buffer or its file for the next image, so its images are read immediately."""
        if isinstance(image, np.ndarray) and is_preprocessed(image.shape, image.dtype, preprocessing):
            return DecodedImage("", image.copy())
        return decode_input(image) if may_reuse_buffers else image

    batches = itertools.batched(map(capture_image, iterate_images(images)), batch_size)
    return map_with_prefetch(lambda batch: list(map(decode_input, batch)), batches)


def _convert_to_batch(array: np.ndarray) -> np.ndarray:
    is_batch = array.ndim in (3, 4) and not has_single_image_shape(array.shape)
    if is_batch and array.ndim == 3 and len(array) in (3, 4):
        raise InputError(
            f"An array of shape {list(array.shape)} may be one image with its channels first, or several greyscale "
            "images. Give [height, width, channels] for one image, or [n, height, width, 1] for several."
        )
    batch = array if is_batch else array[None]
    if len(batch):
        check_image_array(batch, "The array")
    return batch


def _decode_input(preprocessing: Preprocessing, image: RawImage | AnyPath | DecodedImage) -> DecodedImage:
    if isinstance(image, DecodedImage):
        return image
    path = str(image) if isinstance(image, PurePath) else ""
    raw_image = fetch_image(image)
    try:
        return DecodedImage(path, decode_image(raw_image, preprocessing))
    except InputError as error:
        return DecodedImage(path, None, str(error))


def _may_reuse_buffers(images: ArrayLike) -> bool:
    if isinstance(images, list | tuple):
        return any(map(_may_reuse_buffers, images))
    return isinstance(images, Iterable) and not isinstance(images, str | bytes | np.ndarray)
