"""Decode any image to the network's input, uint8 RGB [size, size, 3]: the same for training and prediction."""

import contextlib
import io
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile

from maha_jax.base.errors import InputError
from maha_jax.base.lazy import RowArray
from maha_jax.data.decoding import (
    FORMATS,
    MAX_PIXELS,
    MIN_16_BIT_MAXIMUM,
    LoadedImage,
    check_size,
    convert_to_rgb,
    is_truncated_by_pillow,
    load_file,
    load_pillow_image,
)
from maha_jax.data.intensity import IntensityRange

CHANNEL_COUNTS = (1, 3, 4)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_DRAFT_MARGIN = 1.5  # JPEG's built-in downscaling is coarse, so the resampling filter does the last part
_LOAD_LOCK = threading.Lock()  # a lazily opened image is not thread-safe, and a caller may pass the same one twice

type RawImage = Path | bytes | np.ndarray | Image.Image  # an array must pass `check_image_array`
Box = tuple[float, float, float, float]  # left, top, right, bottom
BoxFunction = Callable[[int, int, int], Box]  # (image width, image height, output size) -> the crop


class Preprocessing(NamedTuple):
    """How an image is converted to a network's input."""

    size: int
    fit: str = "crop"  # "crop" resizes the short side and crops the centre; "whole" resizes both sides
    interpolation: str = "bilinear"  # or "bicubic"
    intensity_range: IntensityRange | None = None  # for high-bit-depth images; None takes the high byte

    @property
    def draft_size(self) -> int | None:
        """The minimum side length to which a JPEG may be reduced while it decodes; None if it will be cropped."""
        return math.ceil(_DRAFT_MARGIN * self.size) if self.fit == "whole" else None


def compute_centre_box(width: int, height: int, size: int) -> Box:
    """Return the region that remains after resizing the short side to `size` and centre-cropping, as in OpenOOD."""
    spans = []
    for length in (width, height):
        resized_length = length * size // min(width, height)
        start = round((resized_length - size) / 2)
        spans.append((start * length / resized_length, (start + size) * length / resized_length))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def decode_image(image: RawImage, preprocessing: Preprocessing, box_fn: BoxFunction | None = None) -> np.ndarray:
    """Decode and preprocess one image.

    Args:
      image: a path, encoded bytes, an array, or a PIL image, whose current frame is read and left unchanged.
      preprocessing: the output size and the method of resizing.
      box_fn: selects a crop, in place of `preprocessing.fit`.

    Returns:
      uint8 [size, size, 3].

    Raises:
      InputError: if the image is unreadable. The message has only the reason; the caller names the image.
    """
    with load_image(image, preprocessing, allow_draft=box_fn is None) as loaded_image:
        return resize_image(loaded_image, preprocessing, box_fn)


@contextlib.contextmanager
def load_image(image: RawImage, preprocessing: Preprocessing, allow_draft: bool = True) -> Iterator[LoadedImage]:
    """Load and orient `image`, for use within the block. Any failure in the block is raised as an `InputError`.

    With `allow_draft`, a large JPEG that will not be cropped decodes at a reduced size.
    """
    with _translate_errors():
        if isinstance(image, np.ndarray):
            check_image_array(image[None], "The array")
            array = image[..., 0] if image.shape[2:] == (1,) else image
            yield Image.fromarray(array) if array.dtype == np.uint8 else array
        elif isinstance(image, Image.Image):
            yield _load_image_object(image, preprocessing)
        else:
            with load_file(image, preprocessing.draft_size if allow_draft else None) as loaded_image:
                yield loaded_image


def resize_image(image: LoadedImage, preprocessing: Preprocessing, box_fn: BoxFunction | None = None) -> np.ndarray:
    """Convert the result of `load_image` to uint8 RGB [size, size, 3], cropped by `box_fn` if that is given."""
    size, fit, interpolation, intensity_range = preprocessing
    image = convert_to_rgb(image, intensity_range)
    box_fn = box_fn or {"crop": compute_centre_box, "whole": None}[fit]
    # Resizing only the box gives the same pixels as cropping afterwards, at a cost independent of the aspect ratio.
    box = box_fn(*image.size, size) if box_fn else None
    return np.asarray(image.resize((size, size), _FILTERS[interpolation], box))


@contextlib.contextmanager
def open_image(file: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    """Open a file with Pillow alone, reading only its header. Any failure in the block is raised as an `InputError`."""
    with (
        _translate_errors(),
        Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as image,
    ):
        check_size(*image.size)
        yield image


def check_image_array(images: RowArray, source_name: object) -> None:
    """Raise `InputError` unless `images` is non-empty uint8 or uint16 [n, h, w], or [n, h, w, 1, 3 or 4]."""
    if not (images.ndim and images.size):
        raise InputError(f"{source_name} holds no images. Give a source with at least one.")
    if images.dtype.kind != "u" or images.dtype.itemsize > 2:
        dtype = "bfloat16 or other untyped" if images.dtype.kind == "V" else images.dtype
        raise InputError(f"{source_name} has {dtype} pixels. Convert them to uint8, from 0 to 255, or to uint16.")
    if images.ndim != 3 and not (images.ndim == 4 and images.shape[-1] in CHANNEL_COUNTS):
        raise InputError(
            f"{source_name} has images of shape {list(images.shape)}. "
            "Arrange them as [n, height, width, channels], with 1, 3 or 4 channels last."
        )


def is_preprocessed(shape: tuple[int, ...], dtype: np.dtype, preprocessing: Preprocessing) -> bool:
    """Return whether an image array of this `shape` and `dtype` is already a network's input."""
    return shape == (preprocessing.size, preprocessing.size, 3) and dtype == np.uint8


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise InputError("not an image in a known format; save it as JPEG or PNG") from None
    except Image.DecompressionBombError:
        raise InputError(f"its pixel count exceeds the limit of {MAX_PIXELS:,}; downscale it") from None
    except (InputError, MemoryError):  # running out of memory must not exclude the image as unreadable
        raise
    except Exception as error:  # decoders raise many exception types on corrupt files
        raise InputError(getattr(error, "strerror", None) or str(error) or "the file is corrupt") from error


def _load_image_object(image: Image.Image, preprocessing: Preprocessing) -> LoadedImage:
    check_size(*image.size)
    with _LOAD_LOCK:
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise InputError("the image was closed before it was read; keep it open, or give its path")
        if is_truncated_by_pillow(image) and (
            preprocessing.intensity_range or np.asarray(image.convert("RGB")).max() < MIN_16_BIT_MAXIMUM >> 8
        ):
            raise InputError("Pillow keeps only 8 bits of 16-bit colour; give the file's path or bytes instead")
        return load_pillow_image(image)
