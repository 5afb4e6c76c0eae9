"""Decode an image file to RGB, before any resizing.

This module imports nothing from `maha_jax`, so that a server without JAX can use a copy of it, as
examples/serve_onnx.py does. Pillow decodes every format but HEIF, and the high bit depths that it would truncate.
"""

import contextlib
import functools
import io
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin

MAX_PIXELS = 150_000_000
MAX_PHONE_PIXELS = 250_000_000  # for JPEG and HEIF; also the limit for all the files that threads decode at once
# Pillow supports more formats, but opens some of them by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
MIN_16_BIT_MAXIMUM = 2**14  # an image whose values are all lower may have 10, 12 or 14 significant bits
_MAX_16_BIT_MINIMUM = 2**16 - 2**12  # the same for an inverted image
_LARGE_JPEG_DRAFT_SIZE = 1024
_CHUNK_ROW_COUNT = 64
_ORIENTATION_TAG = 0x0112
_BITS_PER_SAMPLE_TAG = 258
_REDUCED_OR_MASK_BITS = 0b101  # these subfile types mark a TIFF page that is not a separate image
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]|\Z")  # any marker but a restart
_JPEG_READ_AHEAD_BYTES = 8
_JPEG_2000_SIZ_MARKER = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH_OFFSET = 42  # from that marker to the first component's bit depth, minus 1

type LoadedImage = Image.Image | np.ndarray  # EXIF-oriented, not resized; an array if its bit depth is above 8
type _PendingImage = tuple[int, Callable[[], LoadedImage]]  # the pixel count, and the function that decodes them

_active_pixel_counts: list[int] = []
_active_pixels_changed = threading.Condition()
_pillow_limit_lock = threading.Lock()


@contextlib.contextmanager
def load_file(file: Path | bytes, draft_size: int | None = None) -> Iterator[LoadedImage]:
    """Decode and orient an image file. Its pixels count towards `MAX_PHONE_PIXELS` until the block exits.

    Args:
      file: a path, or the encoded bytes.
      draft_size: if given, a JPEG decodes at the lowest scale, down to 1/8, at which both sides are at least this long.

    Raises:
      ValueError: if the file is too large, or is not a single image. Decoders raise other types for a corrupt file.
    """
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        signature = stream.read(4)
        stream.seek(0)
        if signature.startswith(_JPEG_SIGNATURE):
            pixel_count, decode = _open_jpeg(stream, draft_size)
        else:
            pixel_count, decode = (_open_tiff if signature in _TIFF_SIGNATURES else _open_other_format)(stream)
        with _reserve_pixels(pixel_count):
            yield decode()


def load_pillow_image(image: Image.Image) -> LoadedImage:
    """Decode and orient the current frame of `image`."""
    image.load()
    with contextlib.suppress(Exception):  # malformed EXIF raises many exception types; only the rotation is lost
        if _get_orientation(image) != 1:
            image = ImageOps.exif_transpose(image)
    return np.asarray(image) if image.mode == "F" or image.mode.startswith("I") else image


def convert_to_rgb(image: LoadedImage, intensity_range: tuple[float, float] | None = None) -> Image.Image:
    """Convert `image` to 8-bit RGB. `intensity_range` has the high-bit-depth values that map to 0 and 255.

    Raises:
      ValueError: if a high-bit-depth image has no `intensity_range`, and its values do not clearly span 16 bits.
    """
    if isinstance(image, np.ndarray):
        if intensity_range is None:
            _check_16_bit_range(image)
        image = Image.fromarray(
            np.concatenate([_convert_to_uint8(rows, intensity_range) for rows in _iterate_row_chunks(image)])
        )
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        from PIL import ImageCms  # rarely needed, and some builds of Pillow lack it

        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:  # composite on white, as viewers do, so that transparent pixels have no effect
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def measure_intensity_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the extreme values that fill a 2×2 block of `pixels` [h, w] or [h, w, c], to ignore dead pixels and lines.

    Raises:
      ValueError: if no block is finite.
    """
    lows, highs = [], []
    for rows in _iterate_row_chunks(_drop_alpha(pixels), overlap=1):
        corners = [rows[1:, 1:], rows[1:, :-1], rows[:-1, 1:], rows[:-1, :-1]] if min(pixels.shape[:2]) > 1 else [rows]
        maxima, minima = np.max(corners, 0).astype(float), np.min(corners, 0).astype(float)
        lows.append(maxima.min(where=np.isfinite(maxima), initial=np.inf))
        highs.append(minima.max(where=np.isfinite(minima), initial=-np.inf))
    low, high = sorted([float(min(lows)), float(max(highs))])
    if not np.isfinite([low, high]).all():
        raise ValueError("none of its pixels is a finite number")
    return low, high


def check_size(width: int, height: int, max_pixels: int = MAX_PIXELS) -> int:
    """Return the pixel count, or raise `ValueError` if it is 0 or above `max_pixels`."""
    if width * height > max_pixels:
        raise ValueError(f"{width}x{height} pixels exceeds the limit of {max_pixels:,}; downscale it")
    if not width * height:
        raise ValueError("it has no pixels")
    return width * height


def is_truncated_by_pillow(image: Image.Image) -> bool:
    """Return whether `image`, not yet loaded, has 16-bit colour or alpha, of which Pillow would keep 8 bits."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp and image.mode in ("RGB", "RGBA", "LA")):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(_BITS_PER_SAMPLE_TAG, 1)) > 8)
    if image.format == "JPEG2000":
        content = _read_from_start(image.fp)
        return content[content.index(_JPEG_2000_SIZ_MARKER) + _JPEG_2000_DEPTH_OFFSET] == 15
    return image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B", ("RGB", 65535))  # PNG's raw modes, and PPM's


@contextlib.contextmanager
def _reserve_pixels(pixel_count: int) -> Iterator[None]:
    """Block until `pixel_count` more pixels fit, so that peak memory does not grow with the thread count."""
    with _active_pixels_changed:
        _active_pixels_changed.wait_for(lambda: sum(_active_pixel_counts) + pixel_count <= MAX_PHONE_PIXELS)
        _active_pixel_counts.append(pixel_count)
    try:
        yield
    finally:
        with _active_pixels_changed:
            _active_pixel_counts.remove(pixel_count)
            _active_pixels_changed.notify_all()


def _open_jpeg(stream: IO[bytes], draft_size: int | None) -> _PendingImage:
    """The previews and depth maps that follow the first image of a phone's MPO file are ignored."""
    image = _read_jpeg_header(stream)
    scan_offset = stream.tell()
    pixel_count = check_size(*image.size, MAX_PHONE_PIXELS)
    draft_size = draft_size or (_LARGE_JPEG_DRAFT_SIZE if pixel_count > MAX_PIXELS else None)
    draft_sides = (draft_size, draft_size) if draft_size else None
    image.draft(None, draft_sides)

    def decode() -> LoadedImage:
        try:
            return load_pillow_image(image)
        except OSError:
            # Some phones append data with no end-of-image marker before it. No marker is added here: libjpeg would
            # then fill a truncated image with grey.
            content = _read_from_start(stream)
            scan_end = next(_JPEG_SCAN_END.finditer(content, scan_offset)).start()
            stripped_image = _read_jpeg_header(io.BytesIO(content[:scan_end] + bytes(_JPEG_READ_AHEAD_BYTES)))
            stripped_image.draft(None, draft_sides)
            return load_pillow_image(stripped_image)

    # A progressive JPEG buffers its coefficients at full size, whatever the scale.
    return pixel_count if image.info.get("progressive") else image.width * image.height, decode


def _read_jpeg_header(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow's pixel limit is process-wide, so it is lifted only for this call. The caller checks the size."""
    with _pillow_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _open_tiff(stream: IO[bytes]) -> _PendingImage:
    import tifffile

    pages: Any = tifffile.TiffFile(stream).pages
    page = pages.first
    width, height = page.imagewidth, page.imagelength
    pixel_count = check_size(width, height)
    page_count = 1 + sum(not _is_thumbnail(other_page, width, height) for other_page in pages[1:])
    if len(pages) > 1 and page.subfiletype & _REDUCED_OR_MASK_BITS:  # a raw file's preview
        page_count = len(pages)
    _check_frame_count(page_count * page.imagedepth)
    is_grey = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
    if (is_grey or page.photometric == tifffile.PHOTOMETRIC.RGB) and np.max(page.bitspersample) > 8:
        return pixel_count, functools.partial(_decode_tiff_page, page)
    return pixel_count, functools.partial(load_pillow_image, Image.open(stream, formats=["TIFF"]))


def _is_thumbnail(page: Any, width: int, height: int) -> bool:
    is_downscaled = 2 * page.imagewidth <= width and abs(page.imagewidth * height / width - page.imagelength) <= 1
    return is_downscaled or bool(page.subfiletype & _REDUCED_OR_MASK_BITS)


def _decode_tiff_page(page: Any) -> np.ndarray:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    has_alpha = page.samplesperpixel in (2, 4) and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
    # GDAL tags three bands as greyscale with two extra samples.
    colour_count = 3 if page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel - has_alpha
    if colour_count not in (1, 3) or page.dtype.kind not in "uif" or (has_alpha and page.bitspersample != 16):
        raise ValueError(f"it has {page.samplesperpixel} bands of {page.dtype}; save one band, or three as RGB")
    pixels = page.asarray(maxworkers=1, squeeze=False)[:, 0]  # [planes, height, width, samples]; one of those two is 1
    pixels = pixels.swapaxes(0, 3)[0] if len(pixels) > 1 else pixels[0]
    colours = pixels[..., :colour_count]
    if has_alpha and EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # the colours are premultiplied
        for rows in _iterate_row_chunks(pixels):
            rows[..., :-1] = (rows[..., :-1] * 65535.0 / rows[..., -1:].clip(1)).round().clip(max=65535)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        np.subtract(2**page.bitspersample - 1 if page.dtype.kind == "u" else 0, colours, out=colours)
    pixels = pixels[..., 0] if page.samplesperpixel == 1 else pixels[..., : colour_count + has_alpha]
    return _orient_array(pixels, page.tags.valueof(_ORIENTATION_TAG, 1))


def _open_other_format(stream: IO[bytes]) -> _PendingImage:
    try:
        image = Image.open(stream, formats=FORMATS)
    except Image.UnidentifiedImageError:
        if _read_from_start(stream, 8)[4:] != b"ftyp":
            raise
        from pillow_heif import HeifImageFile  # it selects the primary image, and applies the container's rotation

        stream.seek(0)
        image = HeifImageFile(stream)
        return check_size(*image.size, MAX_PHONE_PIXELS), functools.partial(load_pillow_image, image)
    pixel_count = check_size(*image.size)
    _check_frame_count(getattr(image, "n_frames", 1))
    if is_truncated_by_pillow(image):
        return pixel_count, functools.partial(_decode_16_bit_colour, image, stream)
    return pixel_count, functools.partial(load_pillow_image, image)


def _decode_16_bit_colour(image: ImageFile.ImageFile, stream: IO[bytes]) -> np.ndarray:
    import imagecodecs

    content = _read_from_start(stream)
    if image.format == "PPM":
        codec_name, _, offset, _ = image.tile[0]
        if codec_name == "ppm_plain":
            samples = np.fromstring(content[offset:], np.uint16, sep=" ")
        else:
            samples = np.frombuffer(content, ">u2", 3 * image.width * image.height, offset)
        return samples.reshape(image.height, image.width, 3)
    orientation = _get_orientation(image)
    pixels = imagecodecs.png_decode(content) if image.format == "PNG" else imagecodecs.jpeg2k_decode(content)
    return _orient_array(pixels[..., : len(image.getbands())], orientation)


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} pages or frames; save each as a separate file")


def _read_from_start(stream: IO[bytes], max_byte_count: int = -1) -> bytes:
    stream.seek(0)
    return stream.read(max_byte_count)


def _get_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(_ORIENTATION_TAG, 1)
    except Exception:  # malformed EXIF raises many exception types
        return 1


def _orient_array(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _iterate_row_chunks(pixels: np.ndarray, overlap: int = 0) -> Iterator[np.ndarray]:
    """Yield views of a few rows each, which bounds the size of temporary arrays."""
    return (pixels[row : row + _CHUNK_ROW_COUNT + overlap] for row in range(0, len(pixels), _CHUNK_ROW_COUNT))


def _drop_alpha(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :-1] if pixels.shape[2:] in ((2,), (4,)) else pixels


def _check_16_bit_range(pixels: np.ndarray) -> None:
    if pixels.dtype.kind == "f":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    low, high = measure_intensity_range(pixels)
    if MIN_16_BIT_MAXIMUM <= high < 2**16 and low < _MAX_16_BIT_MINIMUM:
        return
    colours = _drop_alpha(pixels)
    if high >= 2**16 or any((rows % 257).any() for rows in _iterate_row_chunks(colours)):  # 257 scales 8 bits to 16
        raise ValueError(
            f"its values range from {colours.min()} to {colours.max()}, but the model expects 0 to 255 in 8 bits or "
            "0 to 65535 in 16; rescale it, or train on such images"
        )


def _convert_to_uint8(pixels: np.ndarray, intensity_range: tuple[float, float] | None) -> np.ndarray:
    if intensity_range is None:
        return (pixels.clip(0, 65535) >> 8).astype(np.uint8)
    low, high = intensity_range
    scaled = (pixels.astype(np.float64).clip(low, high) - low) * (255 / (high - low))
    result = np.nan_to_num(scaled).round().astype(np.uint8)
    if pixels.shape[2:] in ((2,), (4,)):  # alpha is not an intensity
        result[..., -1] = pixels[..., -1] >> 8
    return result
