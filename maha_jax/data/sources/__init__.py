"""Step 1: list a source's records. Each format is one module and one row of `SOURCE_READERS`."""

from collections.abc import Callable
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.paths import get_absolute_path, parse_path
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources import (
    cifar,
    digits,
    directories,
    formats,
    image_lists,
    metadata,
    npy,
    npz,
    parquet,
    svhn,
    tables,
    tfds,
)


def _parse_path(text: str) -> tuple[str, str]:
    return str(get_absolute_path(parse_path(text))), ""


def _get_file_stem(location: str) -> str:
    return parse_path(location).stem


class SourceReader(NamedTuple):
    """Everything that differs between types of source."""

    matches_source: Callable[[str], bool]  # from the source's text
    list_records: Callable[[Source, ReadOptions], Listing]  # decodes no image
    parse_text: Callable[[str], tuple[str, str]] = _parse_path  # text -> (location, split expression)
    get_set_name: Callable[[str], str] = _get_file_stem  # location -> the name of an outlier set
    is_published: bool = False  # a benchmark: its classes and its test set are used unchanged
    may_download: bool = False
    may_contain_masks: bool = False  # true if the user did not list the images one by one
    fits_intensity_range: bool = True


# The first row that matches reads the source.
SOURCE_READERS = {
    "digits": SourceReader(
        digits.matches_source,
        digits.list_records,
        parse_text=lambda text: (text, ""),
        get_set_name=tfds.get_dataset_name,
        is_published=True,
    ),
    "parquet": SourceReader(parquet.matches_source, parquet.list_records, get_set_name=parquet.get_set_name),
    "cifar": SourceReader(cifar.matches_source, cifar.list_records, get_set_name=cifar.get_set_name),
    "directory": SourceReader(
        directories.matches_source,
        directories.list_records,
        get_set_name=lambda location: parse_path(location).name,
        may_contain_masks=True,
    ),
    "table": SourceReader(tables.matches_source, tables.list_records),
    "metadata": SourceReader(metadata.matches_source, metadata.list_records),
    "image_list": SourceReader(image_lists.matches_source, image_lists.list_records, parse_text=image_lists.parse_text),
    "npz": SourceReader(npz.matches_source, npz.list_records),
    "npy": SourceReader(npy.matches_source, npy.list_records),
    "svhn": SourceReader(svhn.matches_source, svhn.list_records),
    "tfds_directory": SourceReader(
        tfds.matches_directory,
        tfds.list_directory_records,
        parse_text=tfds.parse_directory_text,
        get_set_name=tfds.get_directory_name,
        is_published=True,
        fits_intensity_range=False,
    ),
    "tfds": SourceReader(
        tfds.matches_name,
        tfds.list_named_records,
        parse_text=tfds.parse_text,
        get_set_name=tfds.get_dataset_name,
        is_published=True,
        may_download=True,
        fits_intensity_range=False,
    ),
}


def get_reader(source: Source) -> SourceReader:
    """Return the row of `SOURCE_READERS` for `source`."""
    return SOURCE_READERS[source.source_type]


def parse_source(text: str) -> Source:
    """Determine the type and location of the source `text`, without reading it; or raise `InputError`."""
    if not text:  # as a path, it would mean the working directory
        raise InputError("The source is empty. Give a directory, a .csv table or an .npz file.")
    if text.lower().endswith(tables.WORKBOOK_SUFFIXES) and not parse_path(text).is_dir():
        raise InputError(f"{text} is a workbook. Save its sheet as CSV, and give that.")
    for source_type, reader in SOURCE_READERS.items():
        if reader.matches_source(text):
            return Source(source_type, *reader.parse_text(text))
    if tfds.is_prepared_directory(text):
        raise InputError(f"{text} is a prepared tfds directory. Add the split, as in {text}:test")
    if parse_path(text).is_file():
        raise formats.make_unknown_format_error(parse_path(text))
    raise InputError(
        f"{text} does not exist. A source is {formats.SUPPORTED_FORMATS}, "
        "or a tensorflow-datasets name with a split, such as cifar100:test."
    )
