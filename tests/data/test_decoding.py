"""Image formats: each file is generated from an array, which is the reference."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import write_pattern_images
from PIL import Image, ImageOps

from maha_jax import InputError
from maha_jax.data import decoding
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.records import RawExample, ReadOptions, Records
from maha_jax.data.scan import cache, scan_records
from maha_jax.data.splits import load_image_set

SIZE = 16
PREPROCESSING = Preprocessing(SIZE)
COLOUR = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)
GREY = COLOUR[..., :1].repeat(3, axis=2)
COLOUR_12_BIT = COLOUR.astype(np.uint16) * 16
GREY_12_BIT = COLOUR_12_BIT[..., 0].copy()
PLANES = np.moveaxis(COLOUR_12_BIT, 2, 0)
OPAQUE = np.full((SIZE, SIZE), 65535, np.uint16)


def encode_tiff(array, photometric="rgb", **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, photometric=photometric, **options)
    return file.getvalue()


def encode_heif(mode, array, **options):
    file = io.BytesIO()
    pillow_heif.from_bytes(mode, array.shape[1::-1], array.tobytes()).save(file, quality=-1, chroma=444, **options)
    return file.getvalue()


def encode_jpeg(side, **options):
    file = io.BytesIO()
    Image.fromarray(COLOUR).resize((side, side)).save(file, "JPEG", **options)
    return file.getvalue()


FILES_OF_12_BIT_VALUES = {
    "tiff": (encode_tiff(COLOUR_12_BIT, byteorder=">"), COLOUR),
    "tiff_planar": (encode_tiff(PLANES, planarconfig="separate"), COLOUR),
    "tiff_planar_lzw": (encode_tiff(PLANES, planarconfig="separate", compression="lzw"), COLOUR),
    "tiff_grey_bands": (encode_tiff(PLANES, "minisblack", planarconfig="separate"), COLOUR),
    "tiff_packed": (encode_tiff(COLOUR_12_BIT, bitspersample=12), COLOUR),
    "tiff_signed": (encode_tiff(GREY_12_BIT.astype(np.int16), "minisblack"), GREY),
    "tiff_white_is_zero": (encode_tiff(65535 - GREY_12_BIT, "miniswhite"), GREY),
    "tiff_infrared_band": (encode_tiff(np.dstack([COLOUR_12_BIT, GREY_12_BIT]), extrasamples=[0]), COLOUR),
    "tiff_premultiplied": (encode_tiff(np.dstack([COLOUR_12_BIT, OPAQUE]), extrasamples=[1]), COLOUR),
    "ppm": (b"P6 16 16 65535\n" + COLOUR_12_BIT.astype(">u2").tobytes(), COLOUR),
    "ppm_plain": (b"P3 16 16 65535\n" + " ".join(map(str, COLOUR_12_BIT.flat)).encode(), COLOUR),
    "jpeg_2000": (bytes(imagecodecs.jpeg2k_encode(COLOUR_12_BIT)), COLOUR),
    "png_grey": (bytes(imagecodecs.png_encode(GREY_12_BIT)), GREY),
    "png_grey_alpha": (bytes(imagecodecs.png_encode(np.dstack([GREY_12_BIT, OPAQUE]))), GREY),
}


@pytest.mark.parametrize("name", FILES_OF_12_BIT_VALUES)
def test_decode_maps_12_bit_values_or_raises_without_intensity_range(name):
    content, expected = FILES_OF_12_BIT_VALUES[name]
    np.testing.assert_array_equal(decode_image(content, PREPROCESSING._replace(intensity_range=(0, 4080))), expected)
    with pytest.raises(InputError, match=f"from {16 * int(expected.min())} to {16 * int(expected.max())}"):
        decode_image(content, PREPROCESSING)


def test_decode_without_intensity_range_accepts_only_unambiguous_16_bit_values():
    dark_image = COLOUR // 8
    np.testing.assert_array_equal(decode_image(dark_image.astype(np.uint16) * 257, PREPROCESSING), dark_image)
    np.testing.assert_array_equal(decode_image(COLOUR_12_BIT * 16, PREPROCESSING), COLOUR)
    with_hot_pixel = GREY_12_BIT.copy()
    with_hot_pixel[5, 5] = 65535
    values_of_20_bits = encode_tiff(GREY_12_BIT.astype(np.uint32) * 256, "minisblack")
    for image in (COLOUR_12_BIT * 4, with_hot_pixel, 65535 - GREY_12_BIT, values_of_20_bits):
        with pytest.raises(InputError, match="values range from"):
            decode_image(image, PREPROCESSING)


def test_decode_raises_for_truncated_pillow_image_and_multispectral_tiff():
    with pytest.raises(InputError, match="only 8 bits"):
        decode_image(Image.open(io.BytesIO(FILES_OF_12_BIT_VALUES["tiff_planar"][0])), PREPROCESSING)
    with pytest.raises(InputError, match="6 bands"):
        decode_image(encode_tiff(np.vstack([PLANES, PLANES]), "minisblack", planarconfig="separate"), PREPROCESSING)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_orients_high_bit_depth_tiff_like_pillow(orientation):
    reference = Image.fromarray(COLOUR)
    reference.getexif()[0x0112] = orientation
    content = encode_tiff(COLOUR_12_BIT * 16, extratags=[(0x0112, "H", 1, orientation)])
    np.testing.assert_array_equal(decode_image(content, PREPROCESSING), ImageOps.exif_transpose(reference))


def test_decode_reads_heif_with_rotation_and_10_bits():
    exif = Image.Exif()
    exif[0x0112] = 6
    for content in (
        encode_heif("RGB", np.rot90(COLOUR), exif=exif.tobytes()),
        encode_heif("RGB;16", COLOUR_12_BIT * 16),
    ):
        np.testing.assert_allclose(decode_image(content, PREPROCESSING).astype(int), COLOUR, atol=2)


@pytest.mark.parametrize("fit", ["crop", "whole"])
def test_decode_ignores_data_after_unterminated_jpeg_but_raises_if_truncated(fit):
    content = encode_jpeg(128, restart_marker_rows=1)
    trailer = b"\0\0\0\x18ftypmp42\xff\x02" + np.random.default_rng(0).bytes(5000)
    preprocessing = Preprocessing(SIZE, fit)
    expected = decode_image(content, preprocessing)
    for unterminated_content in (content[:-2] + trailer, content[:-2]):
        np.testing.assert_array_equal(decode_image(unterminated_content, preprocessing), expected)
    for truncated_content in (content[:-500], encode_jpeg(128)[:-500] + trailer):
        with pytest.raises(InputError, match="truncated"):
            decode_image(truncated_content, preprocessing)


def test_load_file_reduces_only_jpegs_above_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # Pillow's own limit must not apply
    monkeypatch.setattr(decoding, "MAX_PIXELS", 64**2)
    monkeypatch.setattr(decoding, "MAX_PHONE_PIXELS", 128**2)
    monkeypatch.setattr(decoding, "_LARGE_JPEG_DRAFT_SIZE", 16)
    for side, expected_side in ((64, 64), (128, 16)):
        with decoding.load_file(encode_jpeg(side)) as image:
            assert image.size == (expected_side, expected_side)
    with pytest.raises(InputError, match="129x129 pixels exceeds the limit"):
        decode_image(encode_jpeg(129), PREPROCESSING)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_load_file_blocks_while_other_threads_hold_pixel_budget(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PHONE_PIXELS", 64**2)
    content = encode_jpeg(64)
    is_waiting = threading.Event()
    wait = decoding._active_pixels_changed.wait
    monkeypatch.setattr(decoding._active_pixels_changed, "wait", lambda timeout: (is_waiting.set(), wait(timeout)))
    with ThreadPoolExecutor(1) as pool, decoding.load_file(content):
        future = pool.submit(decode_image, content, PREPROCESSING)
        assert is_waiting.wait(30)
        assert not future.done()
    assert future.result().shape == (SIZE, SIZE, 3)


def test_scan_raises_for_class_with_no_readable_image(tmp_path):
    write_pattern_images(tmp_path, 6, 0)
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "0.cr3").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"Class 'raw' .* no readable image.*raw/0.cr3"):
        load_image_set(tmp_path, None, PREPROCESSING, requires_labels=True)
    assert len(load_image_set(tmp_path, None, PREPROCESSING, requires_labels=False)) == 6

    examples = [RawExample(COLOUR, 0), RawExample(b"junk", 0), RawExample(b"junk", 1)]
    with pytest.raises(InputError, match=r"Class 1 .*#2"):
        scan_records(Records("rows", 3, examples.__getitem__), ReadOptions(PREPROCESSING, 2**20))


def test_scan_cache_is_invalidated_by_decoder_version(tmp_path, monkeypatch):
    records = Records("rows", 1, [RawExample(COLOUR)].__getitem__, files=[Path(__file__)], cache_directory=tmp_path)
    changed_records = records._replace(read_example=[RawExample(GREY)].__getitem__)
    options = ReadOptions(PREPROCESSING, 2**20)
    scan_records(records, options)
    np.testing.assert_array_equal(scan_records(changed_records, options).images[:], [COLOUR])
    monkeypatch.setattr(cache, "_DECODER_VERSION", 0)
    np.testing.assert_array_equal(scan_records(changed_records, options).images[:], [GREY])
