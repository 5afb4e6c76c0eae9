"""Reproduce the training sets of released runs: their labels, their hold-out rules and their decoders."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ImageFile, ImageOps

from maha_jax.base.errors import InputError
from maha_jax.base.paths import parse_path
from maha_jax.data.assignment import get_split_columns, select_held_out_mask
from maha_jax.data.assignment.groups import assign_group_ids
from maha_jax.data.image_set import ImageSet
from maha_jax.data.intensity import IntensityRange
from maha_jax.data.pixels import RawImage, open_image
from maha_jax.data.records import Listing, RawExample, ReadOptions, Records, Source
from maha_jax.data.sources import directories, get_reader, tables
from maha_jax.data.sources.columns import identify_columns
from maha_jax.data.sources.walk import walk_directory


def list_released_records(source: Source, options: ReadOptions) -> Listing:
    """List `source` as version 0.4.0 did: a directory only by its subdirectories, and a table without validation."""
    if source.source_type == "directory":
        root = parse_path(source.location)
        return directories.list_class_directories(root, list(walk_directory(root)), options)[0]
    if source.source_type != "table" or not parse_path(source.location).is_file():
        return get_reader(source).list_records(source, options)

    def strip_decimals(cell: str) -> str:
        return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)

    from charset_normalizer import from_bytes  # slow to import

    path = parse_path(source.location)
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    table = tables.parse_table(path, str(text or ""))
    rows = tables.select_columns(table, identify_columns(table, options.requires_labels))
    rows = (row._replace(label=strip_decimals(row.label), group=strip_decimals(row.group)) for row in rows)
    return tables.build_sorted_listing(path, rows, options.requires_labels, ())


_16_BIT_COLOUR_MODE = re.compile(r"RGB[AX]?;16[BLN]")
_PLANAR_CONFIGURATION_TAG = 284


def derive_held_out_masks(image_set: ImageSet, holdout_fraction: float, has_test_set: bool) -> Iterator[np.ndarray]:
    """Yield each hold-out mask [n] that a run without splits.json may have used, the most likely first.

    Args:
      image_set: the whole training source, with group ids.
      holdout_fraction: the run's `data.holdout`.
      has_test_set: whether there is a predefined test set, which may have been added after training.

    Raises:
      InputError: after the last mask, if a hold-out is needed and a class is too small to split.
    """
    if has_test_set or not holdout_fraction:
        yield np.zeros(len(image_set), bool)
    if not holdout_fraction:
        return
    for regrouped_set in _iterate_groupings(image_set):
        with contextlib.suppress(InputError):
            yield select_held_out_mask(get_split_columns(regrouped_set), holdout_fraction, image_set.class_names)
    if not has_test_set:  # raises if even the finest grouping leaves a class too small, which explains the mismatch
        finest_columns = get_split_columns(group_exact_duplicates(image_set))
        select_held_out_mask(finest_columns, holdout_fraction, image_set.class_names)


def _iterate_groupings(image_set: ImageSet) -> Iterator[ImageSet]:
    yield image_set
    yield group_exact_duplicates(image_set)
    yield assign_group_ids([image_set])[0]  # without the test set: one that was added later may link separate groups


def group_exact_duplicates(image_set: ImageSet) -> ImageSet:
    """Return `image_set` grouped as in version 0.2: by content hash only, and with no label conflicts."""
    group_ids = np.unique(image_set.content_hashes, return_inverse=True)[1]
    return replace(image_set, group_ids=group_ids, conflict_mask=np.zeros(len(image_set), bool))


def iterate_released_decodings(
    splits: dict[str, Records], intensity_range: IntensityRange | None
) -> Iterator[dict[str, Records]]:
    """Yield `splits` of image files as each earlier decoder read them, the latest first. All used Pillow alone."""
    for decode in (_decode_as_format_4, functools.partial(_decode_as_version_0_2, intensity_range)):
        yield {name: _replace_decoder(records, decode) for name, records in splits.items()}


def _replace_decoder(records: Records, decode: Callable[[Path | bytes, ImageFile.ImageFile], RawImage]) -> Records:
    def read_example(index: int) -> RawExample:
        example = records.read_example(index)
        if not isinstance(example.image, Path | bytes):
            return example
        try:
            with open_image(example.image) as image:
                return example._replace(image=decode(example.image, image))
        except InputError:
            return example._replace(image=b"")  # the scan excludes it as unreadable

    return records._replace(read_example=read_example, files=())  # bypasses the scan cache


def _decode_as_format_4(file: Path | bytes, image: ImageFile.ImageFile) -> RawImage:
    """Only interleaved 16-bit colour in PNG and TIFF kept its low byte. Return `file` where nothing has changed."""
    has_16_bit_colour = any(_16_BIT_COLOUR_MODE.search(str(tile.args)) for tile in image.tile[:1])
    image.load()
    if has_16_bit_colour and image.format == "TIFF" and image.getexif().get(_PLANAR_CONFIGURATION_TAG) == 2:
        return np.asarray(image).astype(np.uint16) * 257  # the high byte was read twice
    return file if has_16_bit_colour or image.format == "JPEG" or getattr(image, "is_animated", False) else image


def _decode_as_version_0_2(
    intensity_range: IntensityRange | None, file: Path | bytes, image: ImageFile.ImageFile
) -> RawImage:
    """The first of several pages, no malformed EXIF, and the high byte of 16 bits whatever their range."""
    oriented_image = ImageOps.exif_transpose(image)
    if intensity_range is None and oriented_image.mode.startswith("I"):
        return (np.asarray(oriented_image).clip(0, 65535) >> 8).astype(np.uint8)
    return oriented_image
