"""Hugging Face's Parquet layout: one file, or a directory of shards whose paths name their splits."""

import array
import contextlib
import json
import re
import threading
import weakref
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import numpy as np

from maha_jax.base.array_files import open_temporary_file
from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.data.notes import format_items, make_notes
from maha_jax.data.records import LayoutError, Listing, RawExample, ReadOptions, Records, Source
from maha_jax.data.sources.arrays import attach_labels
from maha_jax.data.sources.formats import list_data_files
from maha_jax.data.sources.split_names import guess_split_name

if TYPE_CHECKING:
    from pyarrow import Schema
    from pyarrow.parquet import ParquetFile

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_SHARD_SUFFIX = re.compile(r"(^|[-_])\d+(-of-(?P<shard_count>\d+))?(-[\da-f-]+)?$")
_BATCH_SIZE = 64
_BUFFER_BYTES = 2**20


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .parquet, or is a directory that has such files in place of images."""
    return bool(_list_shards(parse_path(text)))


def get_set_name(location: str) -> str:
    """Return the name of the directory, or of the file without its shard number."""
    name = parse_path(location).name
    return name if name == (stem := name.removesuffix(".parquet")) else _SHARD_SUFFIX.sub("", stem) or stem


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the splits. Raise `InputError` if a file is missing or corrupt, or the splits or columns are ambiguous."""
    root = parse_path(source.location)
    groups: dict[str, dict[str, list[AnyPath]]] = {}  # by split name, then by relative path without the shard number
    for path in _list_shards(root):
        parts = (*path.parts[len(root.parts) : -1], _SHARD_SUFFIX.sub("", path.stem))
        split_name = next(filter(None, map(guess_split_name, reversed(parts))), "")
        groups.setdefault(split_name, {}).setdefault("/".join(parts), []).append(path)
    unused_names = groups.pop("", {}) if len(groups) > 1 else {}
    notes = make_notes("Outside the splits, and not used", unused_names)
    splits = {}
    for split_name, shards_by_name in groups.items():
        if len(shards_by_name) > 1:
            raise InputError(
                f"{root} has several sets of Parquet files for one split: {format_items(list(shards_by_name))}. "
                "Give one file, or a directory that has one set."
            )
        ((name, paths),) = shards_by_name.items()
        match = _SHARD_SUFFIX.search(paths[0].stem)
        if match and match["shard_count"] and int(match["shard_count"]) != len(paths):
            notes += make_notes("Incomplete splits", [f"{name} has {len(paths)} of {int(match['shard_count'])} shards"])
        splits[split_name if len(groups) > 1 else "train"] = _list_split(source.location, paths, options)
    return Listing(splits, notes)


def _list_shards(root: AnyPath) -> list[AnyPath]:
    paths = [path for path in (list_data_files(root) if root.is_dir() else [root]) if path.suffix.lower() == ".parquet"]
    return sorted(paths, key=lambda path: len(path.name))  # stable, so part-10 follows part-9


def _list_split(name: str, paths: list[AnyPath], options: ReadOptions) -> Records:
    record_count = 0
    label_values: list = []
    layouts = set()
    for path in paths:
        with _open_parquet(path) as file:
            image_column = _find_image_column(file.schema_arrow, path)
            label_column, class_names = _find_label_column(file.schema_arrow, path, options.requires_labels)
            layouts.add((image_column, label_column, class_names))
            record_count += file.metadata.num_rows
            if label_column:
                label_values += file.read([label_column], use_threads=False).column(0).to_pylist()
    if len(layouts) > 1:
        raise InputError(f"{name} has shards with different columns or class names. Give the shards of one data set.")
    records = Records(name, record_count, _ImageColumnReader(paths, image_column).read_example, files=paths)
    if all(value in (None, -1) for value in label_values):  # as in a test split whose labels are withheld
        return records
    if options.requires_labels and None in label_values:
        raise LayoutError(f"{name} has no {label_column} in row {label_values.index(None)}. Give one per image.")
    return attach_labels(records, np.array(label_values), class_names, options)


@contextlib.contextmanager
def _open_parquet(path: AnyPath) -> Iterator["ParquetFile"]:
    import pyarrow.parquet

    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    with path.open("rb") as file:
        try:
            # Without a buffer size, a row group is read whole, and a file may have only one.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except InputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            if getattr(error, "errno", None):  # a failure of the system, such as a full disk
                raise
            raise InputError(f"{path} is not a readable Parquet file ({error}). Download it again.") from error


def _find_image_column(schema: "Schema", path: AnyPath) -> str:
    """Return the path of the column of encoded images, such as "image.bytes"."""
    columns = {
        field.name: leaf.name
        for field in schema
        for leaf in field.flatten()
        if "binary" in str(leaf.type).split("<")[0] and leaf.name in (field.name, f"{field.name}.bytes")
    }
    names = [name for name in _IMAGE_COLUMNS if name in columns][:1] or list(columns)
    if len(names) != 1:
        raise InputError(
            f"{path} has {len(names)} columns of encoded images, among: {format_items(schema.names)}. "
            "Store the bytes of the image files in a column named image."
        )
    return columns[names[0]]


def _find_label_column(schema: "Schema", path: AnyPath, requires_labels: bool) -> tuple[str, tuple[str, ...]]:
    """Return (the label column, or "" if there is none; its class names)."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    names_by_column = {
        column: tuple(feature.get("names", ()))
        for column, feature in features.items()
        if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    columns = [column for column in _LABEL_COLUMNS if column in schema.names][:1] or list(names_by_column)
    if len(columns) > 1 and requires_labels:
        raise LayoutError(f"{path} has several label columns: {format_items(columns)}. Rename one to label.")
    if len(columns) != 1 or (schema.field(columns[0]).type.num_fields and not requires_labels):
        return "", ()
    return columns[0], names_by_column.get(columns[0], ())


class _ImageColumnReader:
    """Thread-safe random access to encoded images, which the first read copies to a temporary file."""

    def __init__(self, paths: list[AnyPath], column: str) -> None:
        self._paths = paths
        self._column = column
        self._lock = threading.Lock()
        self._copy: tuple[IO[bytes], array.array] | None = None

    def read_example(self, index: int) -> RawExample:
        with self._lock:
            file, offsets = self._copy = self._copy or self._copy_images()
            file.seek(offsets[index])
            return RawExample(file.read(offsets[index + 1] - offsets[index]))

    def _copy_images(self) -> tuple[IO[bytes], array.array]:
        file = open_temporary_file()
        weakref.finalize(self, file.close)
        offsets = array.array("q", [0])
        for path in self._paths:
            with _open_parquet(path) as parquet_file:
                for batch in parquet_file.iter_batches(_BATCH_SIZE, columns=[self._column], use_threads=False):
                    (column,) = batch.column(0).flatten() if batch.column(0).type.num_fields else batch.columns
                    for content in column.to_pylist():  # the scan reports a null as an unreadable image
                        offsets.append(offsets[-1] + file.write(content or b""))
        return file, offsets
