"""Step 2: decode every record once, to find the unreadable ones and to compute hashes and descriptors.

The scan also decides where the preprocessed pixels are stored. A small set stays in memory. A larger one that needs
decoding goes to a temporary file. The largest are decoded again from their source at each read.
"""

import functools
import hashlib
import io
from typing import IO

import numpy as np

from maha_jax.base.array_files import open_lazy_array, open_temporary_file
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray, RowArray
from maha_jax.base.progress import create_progress_bar, log
from maha_jax.data.decoding import measure_intensity_range
from maha_jax.data.image_set import ImageSet, compute_content_hashes
from maha_jax.data.intensity import IntensityRange, fit_intensity_range
from maha_jax.data.notes import Note, format_items
from maha_jax.data.pixels import (
    BoxFunction,
    Preprocessing,
    RawImage,
    decode_image,
    is_preprocessed,
    load_image,
    resize_image,
)
from maha_jax.data.prefetch import get_chunk_size, map_with_prefetch
from maha_jax.data.records import NO_LABEL, ReadOptions, Records
from maha_jax.data.scan.cache import Columns, load_or_scan
from maha_jax.data.scan.descriptors import DESCRIPTOR_LENGTH, MIN_IMAGE_SIDE, compute_descriptors

MAX_TEMPORARY_FILE_BYTES = 16 * 2**30
_COMPARED_IMAGE_COUNT = 4  # between hosts


class UnreadableImagesError(InputError):
    """A source, or one of its classes, has no readable image."""


def scan_records(records: Records, options: ReadOptions) -> ImageSet:
    """Decode `records`, and attach their labels and groups to the readable images.

    Args:
      records: one split of a source.
      options: each process decodes its `options.shard`, so all must make the same call. Fitting the intensity range
        takes a second pass if there are high-bit-depth images.

    Returns:
      The readable images, grouped only by exact duplicates.

    Raises:
      InputError: if the source or a class has no readable image, or if the processes see different records.
    """
    if not records.record_count:
        raise InputError(f"{records.name} holds no images. Give a source with at least one.")
    if options.shard.shard_count > 1:
        _check_same_on_all_hosts(records, options)
    columns = options.shard.gather_rows(_scan_shard(records, options))

    image_ranges = columns["intensity_ranges"]
    if not len(image_ranges):
        return _build_image_set(records, columns, options)
    low, high = fit_intensity_range(image_ranges, has_8_bit_images=len(image_ranges) < len(columns["record_indices"]))
    del columns  # frees the pixels of the first pass
    preprocessing = options.preprocessing._replace(intensity_range=(low, high))
    image_set = scan_records(records, options._replace(preprocessing=preprocessing, fits_intensity_range=False))
    return image_set.add_notes(Note(f"High-bit-depth values from {low:g} to {high:g} map to 8 bits, in every image"))


def _build_image_set(records: Records, columns: Columns, options: ReadOptions) -> ImageSet:
    indices = columns["record_indices"]
    unreadable = tuple(columns["unreadable"].tolist())
    if not len(indices):
        raise UnreadableImagesError(
            f"None of the {records.record_count} images in {records.name} can be read. "
            f"The first, {format_items(unreadable[:1])}."
        )
    images = columns.get("images", _get_preprocessed_array(records, options.preprocessing))
    labels = columns["labels"] if records.labels is None else records.labels[indices]
    has_labels = options.requires_labels and labels.min() > NO_LABEL
    if has_labels and unreadable and options.requires_readable_classes:
        _check_classes_readable(records, indices, labels, unreadable)
    return ImageSet(
        images=_decode_lazily(records, indices, options.preprocessing) if images is None else images,
        content_hashes=columns["content_hashes"],
        descriptors=columns["descriptors"],
        record_indices=indices,
        decode_crop=functools.partial(_decode_record, records, options.preprocessing),
        preprocessing=options.preprocessing,
        group_ids=np.unique(columns["content_hashes"], return_inverse=True)[1],
        conflict_mask=np.zeros(len(indices), bool),
        labels=labels if has_labels else None,
        class_names=records.class_names if has_labels else (),
        paths=None if records.paths is None else records.paths[indices],
        group_names=None if records.group_names is None else records.group_names[indices],
        unreadable=unreadable,
    )


def _check_classes_readable(
    records: Records, readable_indices: np.ndarray, readable_labels: np.ndarray, unreadable: tuple[str, ...]
) -> None:
    accepted_labels = {NO_LABEL, *readable_labels.tolist()}
    unreadable_indices = np.delete(np.arange(records.record_count), readable_indices).tolist()
    for index, reason in zip(unreadable_indices, unreadable, strict=True):
        label = records.read_example(index).label if records.labels is None else int(records.labels[index])
        if label not in accepted_labels:
            class_name = records.class_names[label] if records.class_names else label
            raise UnreadableImagesError(
                f"Class {class_name!r} in {records.name} has no readable image. The first, {format_items([reason])}. "
                "Convert its files, or remove the class."
            )


def _get_preprocessed_array(records: Records, preprocessing: Preprocessing) -> RowArray | None:
    """Return the source's array if it needs no preprocessing."""
    array = records.image_array
    return array if array is not None and is_preprocessed(array.shape[1:], array.dtype, preprocessing) else None


def _scan_shard(records: Records, options: ReadOptions) -> Columns:
    """Choose where the pixels are stored, and scan this process's records or load their cached scan."""
    array = _get_preprocessed_array(records, options.preprocessing)
    if isinstance(array, np.ndarray):  # the pixels are in memory already
        return _decode_shard(records, options, None)
    byte_count = records.record_count * options.preprocessing.size**2 * 3
    fits_in_memory = byte_count <= options.memory_limit
    fits_in_file = array is None and options.shard.shard_count == 1 and byte_count <= MAX_TEMPORARY_FILE_BYTES

    def compute_columns() -> Columns:
        if fits_in_memory:
            return _decode_shard(records, options, io.BytesIO())
        if fits_in_file:
            with open_temporary_file() as pixel_file:
                return _decode_shard(records, options, pixel_file)
        log.info(f"Checking the {records.record_count:,} images of {records.name}.")
        return _decode_shard(records, options, None)

    stores_pixels = fits_in_memory or fits_in_file
    if records.files and (records.cache_directory or not stores_pixels):
        return load_or_scan(records, options, stores_pixels, compute_columns)
    return compute_columns()


def _decode_shard(records: Records, options: ReadOptions, pixel_file: IO[bytes] | None) -> Columns:
    """The result has an "images" column only if there is a `pixel_file` to store it."""
    size = options.preprocessing.size
    indices = options.shard.get_index_range(records.record_count)
    chunk_size = get_chunk_size(size)
    index_chunks = (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))
    decode_chunk = functools.partial(_decode_chunk, records, options)
    # An empty chunk gives each column its dtype and shape, even if the shard is empty.
    column_chunks = {name: [column] for name, column in decode_chunk(range(0)).items() if name != "images"}
    with create_progress_bar("reading", total=len(indices)) as bar:
        for chunk in map_with_prefetch(decode_chunk, index_chunks):
            for name, chunks in column_chunks.items():
                if len(chunk[name]):
                    chunks.append(chunk[name])
            if pixel_file is not None:
                pixel_file.write(chunk["images"].tobytes())
            bar.update(len(chunk["record_indices"]) + len(chunk["unreadable"]))

    columns: Columns = {name: np.concatenate(chunks) for name, chunks in column_chunks.items()}
    shape = (len(columns["record_indices"]), size, size, 3)
    if isinstance(pixel_file, io.BytesIO):
        columns["images"] = np.frombuffer(pixel_file.getvalue(), np.uint8).reshape(shape)
    elif pixel_file is not None:
        columns["images"] = open_lazy_array(pixel_file, 0, shape, np.uint8)
    return columns


def _decode_chunk(records: Records, options: ReadOptions, indices: range) -> Columns:
    preprocessing = options.preprocessing
    size = preprocessing.size
    intensity_ranges, unreadable = [], []
    array = _get_preprocessed_array(records, preprocessing)
    if array is not None:
        images = array[indices.start : indices.stop]
        readable_indices = list(indices)
        labels = [NO_LABEL] * len(indices)
        long_sides = [size] * len(indices)
    else:
        resized_images, readable_indices, labels, long_sides = [], [], [], []
        for index in indices:
            example = records.read_example(index)
            try:
                pixels, long_side, intensity_range = _scan_image(example.image, options)
            except InputError as error:
                unreadable.append(f"{records.get_display_name(index)}: {error}")
            else:
                readable_indices.append(index)
                labels.append(example.label)
                resized_images.append(pixels)
                long_sides.append(long_side)
                if intensity_range:
                    intensity_ranges.append(intensity_range)
        images = np.array(resized_images, np.uint8).reshape(-1, size, size, 3)
    comparable_mask = (np.array(long_sides) > MIN_IMAGE_SIDE) & (size >= MIN_IMAGE_SIDE)
    descriptors = np.zeros((len(images), DESCRIPTOR_LENGTH), np.int8)
    descriptors[comparable_mask] = compute_descriptors(images[comparable_mask])
    return {
        "images": images,
        "record_indices": np.array(readable_indices, int),
        "content_hashes": compute_content_hashes(images),
        "descriptors": descriptors,
        "labels": np.array(labels, np.int32),
        "intensity_ranges": np.array(intensity_ranges, float).reshape(-1, 2),
        "unreadable": np.array(unreadable, str),
    }


def _scan_image(raw_image: RawImage, options: ReadOptions) -> tuple[np.ndarray, int, IntensityRange | None]:
    """Return (the preprocessed pixels, the long side before resizing, the intensity range if one is being fitted)."""
    intensity_range = None
    with load_image(raw_image, options.preprocessing) as image:
        if options.fits_intensity_range and isinstance(image, np.ndarray):
            intensity_range = measure_intensity_range(image)
            image = np.zeros((1, 1), np.uint16)  # a placeholder until the second pass
        long_side = max(image.shape[:2] if isinstance(image, np.ndarray) else image.size)
        return resize_image(image, options.preprocessing), long_side, intensity_range


def _check_same_on_all_hosts(records: Records, options: ReadOptions) -> None:
    """Each host may have its own copy of the source, and relies on the other hosts' scans of theirs."""
    digest = hashlib.sha256(b"" if records.paths is None else records.paths.tobytes())
    for index in np.linspace(0, records.record_count - 1, _COMPARED_IMAGE_COUNT, dtype=int).tolist():
        image = records.read_example(index).image
        try:
            digest.update(decode_image(image, options.preprocessing).tobytes())
        except InputError:  # the scan reports it
            continue
    summaries = options.shard.gather_json([records.record_count, digest.hexdigest()])
    for host, summary in enumerate(summaries):
        if summary != summaries[0]:
            raise InputError(
                f"{records.name} is not the same on host {host} ({summary[0]:,} images) as on host 0 "
                f"({summaries[0][0]:,}). Give every host the same files."
            )


def _decode_record(
    records: Records, preprocessing: Preprocessing, index: int, box_fn: BoxFunction | None = None
) -> np.ndarray:
    image = records.read_example(index).image
    try:
        return decode_image(image, preprocessing, box_fn)
    except InputError as error:
        raise InputError(
            f"{records.get_display_name(index)} in {records.name} can no longer be read ({error}). "
            "Restore it, and run the command again."
        ) from error


def _decode_lazily(records: Records, record_indices: np.ndarray, preprocessing: Preprocessing) -> LazyArray:
    def read_rows(rows: np.ndarray) -> np.ndarray:
        return np.stack([_decode_record(records, preprocessing, index) for index in record_indices[rows].tolist()])

    return LazyArray((len(record_indices), preprocessing.size, preprocessing.size, 3), np.dtype(np.uint8), read_rows)
