"""SVHN's cropped digits: a MATLAB 5 file with `X`, uint8 [height, width, channels, n], and `y` [n, 1]."""

import math
import struct
import zlib
from typing import IO

import numpy as np
import scipy

from maha_jax.base.array_files import check_expanded_size, open_lazy_array, open_temporary_file
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray, transform_rows
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.data.pixels import check_image_array
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.arrays import attach_labels, build_array_records
from maha_jax.data.sources.tfds import layouts

_FILE_HEADER_BYTES = 128
_TAG = struct.Struct("<II")  # (type, byte count) of a data element
_UINT8_TYPE = 2
_COMPRESSED_TYPE = 15
_PIXEL_TAG_OFFSET = 56  # in X's element, after its tag, its flags, four dimensions and a one-letter name
_READ_BYTES = 2**16


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .mat."""
    return text.lower().endswith(".mat")


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the file as one split. Raise `InputError` if it is missing, corrupt, or not in SVHN's layout."""
    path = parse_path(source.location)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    with path.open("rb") as file:
        try:
            images = _open_images(path, file)
            labels = scipy.io.loadmat(file, variable_names=["y"]).get("y")
        except (InputError, MemoryError):
            raise
        except Exception as error:  # SciPy's parser raises many exception types on corrupt files
            raise InputError(
                f"{path} is not a readable .mat file in SVHN's layout ({error}). Download it again, "
                "or save its arrays with numpy.savez(path, image=..., label=...)."
            ) from error
    check_image_array(images, path)
    records = build_array_records(str(path), images)._replace(files=[path])
    if labels is not None:
        records = attach_labels(records, layouts.convert_svhn_labels(labels), layouts.DIGIT_NAMES, options)
    return Listing({"train": records})


def _open_images(path: AnyPath, file: IO[bytes]) -> LazyArray:
    """Copy `X` to a temporary file, as SciPy reads only whole arrays. In column-major order, an image is contiguous."""
    shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
    if len(shapes.get("X", ())) != 4:
        raise ValueError("it has no array X of shape [height, width, channels, n]")
    pixel_bytes = math.prod(shapes["X"])
    check_expanded_size(pixel_bytes, path)
    file.seek(_FILE_HEADER_BYTES)
    for _ in range(list(shapes).index("X")):
        _, element_bytes = _TAG.unpack(file.read(_TAG.size))
        file.seek(file.tell() + element_bytes)
    tag = file.read(_TAG.size)
    element_type, remaining_bytes = _TAG.unpack(tag)
    pixel_offset = _PIXEL_TAG_OFFSET + _TAG.size
    with open_temporary_file() as element_file:
        is_compressed = element_type == _COMPRESSED_TYPE
        expand = zlib.decompressobj().decompress if is_compressed else bytes
        element_file.write(b"" if is_compressed else tag)  # a compressed element contains its own tag
        while chunk := file.read(min(remaining_bytes, _READ_BYTES)):
            remaining_bytes -= len(chunk)
            element_file.write(expand(chunk))
            check_expanded_size(element_file.tell(), path)
        if element_file.tell() < pixel_offset + pixel_bytes:
            raise ValueError("it is truncated")
        element_file.seek(_PIXEL_TAG_OFFSET)
        if element_file.read(_TAG.size) != _TAG.pack(_UINT8_TYPE, pixel_bytes):
            raise ValueError("X is not uint8")
        transposed_images = open_lazy_array(element_file, pixel_offset, shapes["X"][::-1], np.uint8)
    return transform_rows(lambda rows: np.ascontiguousarray(rows.transpose(0, 3, 2, 1)), transposed_images)
