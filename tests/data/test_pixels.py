import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from maha_jax import InputError
from maha_jax.data.decoding import measure_intensity_range
from maha_jax.data.intensity import fit_intensity_range
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.prefetch import map_with_prefetch

PREPROCESSING = Preprocessing(4, "whole")
RED_IMAGE = Image.new("RGB", (8, 8), "red")


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def test_decode_with_whole_fit_keeps_edges():
    strip = np.zeros((4, 64), np.uint8)
    strip[:, :24] = 200
    assert decode_image(strip, PREPROCESSING)[0, 0, 0] == 200
    assert decode_image(strip, Preprocessing(4)).max() == 0


def test_intensity_range_ignores_dead_pixels_and_outlier_frames_but_keeps_hot_spots():
    frame = np.full((20, 20), 7400, np.uint16)
    frame[0, 0] = 0
    frame[9, 9] = 65535
    frame[3:5, 3:5] = 7600
    image_ranges = np.array([measure_intensity_range(frame)] * 20 + [(65535, 65535)])
    assert fit_intensity_range(image_ranges, has_8_bit_images=False) == (7400, 7600)


def test_decode_keeps_low_byte_of_16_bit_colour():
    header = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(struct.pack(">B3H", 0, 1000, 1100, 1255)), b"IEND")
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in chunks:
        png += struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
    assert decode_image(png, PREPROCESSING._replace(intensity_range=(1000, 1255)))[0, 0].tolist() == [0, 100, 255]
    with pytest.raises(InputError, match="from 1000 to 1255"):
        decode_image(png, PREPROCESSING)


def test_decode_raises_for_multiple_pages_but_accepts_thumbnails_and_malformed_exif():
    with pytest.raises(InputError, match="2 pages"):
        decode_image(encode_image(RED_IMAGE, "TIFF", save_all=True, append_images=[RED_IMAGE]), PREPROCESSING)
    for content in (
        encode_image(RED_IMAGE, "TIFF", save_all=True, append_images=[Image.new("RGB", (2, 2))]),
        encode_image(RED_IMAGE, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
        encode_image(RED_IMAGE, "PNG", exif=b"Exif\0\0nonsense"),
    ):
        np.testing.assert_allclose(decode_image(content, PREPROCESSING)[0, 0], [255, 0, 0], atol=1)


def test_decode_raises_for_closed_image():
    image = Image.open(io.BytesIO(encode_image(RED_IMAGE, "PNG")))
    image.close()
    with pytest.raises(InputError, match="closed"):
        decode_image(image, PREPROCESSING)


def test_prefetch_is_lazy_and_ordered():
    assert list(itertools.islice(map_with_prefetch(str, itertools.count()), 3)) == ["0", "1", "2"]
