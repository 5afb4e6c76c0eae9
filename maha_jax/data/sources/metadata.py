"""Hugging Face's image directories, whose labels are in metadata.csv or metadata.jsonl; and `.jsonl` sources."""

import functools
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.data.notes import Note, format_items, make_notes
from maha_jax.data.records import LayoutError, Listing, ReadOptions, Records, Source
from maha_jax.data.sources.arrays import parse_labels
from maha_jax.data.sources.columns import Table
from maha_jax.data.sources.files import ImageFile, build_file_records
from maha_jax.data.sources.split_names import guess_split_name, tokenize_name
from maha_jax.data.sources.tables import Row, extract_rows, group_rows, parse_table
from maha_jax.data.sources.text import read_text
from maha_jax.data.sources.walk import DirectoryEntry, normalize_filename

_FILENAMES = ("metadata.csv", "metadata.jsonl")
_UNLABELLED = "-1"  # in a `ClassLabel` column


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .jsonl. `directories` finds the metadata files inside a directory."""
    return parse_path(text).suffix.lower() == ".jsonl"


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the images by split, in the order of the rows. Raise `InputError` as `tables.list_records` does."""
    return _list_metadata_files(source.location, {parse_path(source.location): ""}, options.requires_labels)


def list_directory(root: AnyPath, entries: Sequence[DirectoryEntry], requires_labels: bool) -> Listing | None:
    """List the rows of the metadata files among `entries`, which are everything under `root`; None if there are none.

    Raises:
      InputError: if a file is malformed, or a training directory has none. It is a `LayoutError` if the files have no
        labels, or list none of the images.
    """
    files = [entry for entry in entries if entry.parts[-1].lower() in _FILENAMES]
    if not files:
        return None
    # Of a directory's two files, the last is used.
    files_by_prefix = {file.relative_path.removesuffix(file.parts[-1]): file for file in files}
    prefixes = {file.location: prefix for prefix, file in files_by_prefix.items()}
    listing = _list_metadata_files(str(root), prefixes, requires_labels)
    listed_paths = {
        normalize_filename(path) for records in listing.splits.values() for path in np.asarray(records.paths).tolist()
    }
    image_paths = [entry.relative_path for entry in entries if entry.entry_type == "image"]
    unlisted_paths = [path for path in image_paths if path not in listed_paths]
    file_paths = [file.relative_path for file in files_by_prefix.values()]
    if len(unlisted_paths) == len(image_paths):
        raise LayoutError(
            f"{root}: no path in {format_items(file_paths)} is that of an image. Make them relative to it."
        )
    train_names = {"train"} | {"" for prefix in files_by_prefix if not _find_split_name(prefix)}
    for directory in dict.fromkeys(path.rpartition("/")[0] + "/" for path in unlisted_paths):
        is_covered = directory == "/" or directory.startswith(tuple(files_by_prefix))
        if not is_covered and _find_split_name(directory) in train_names:
            raise InputError(
                f"{root} takes its labels from {format_items(file_paths)}, but {format_items([directory])} has no "
                "such file. Add one; or, to use the directories as classes, rename the metadata files."
            )
    notes = make_notes("The labels are read from", file_paths if requires_labels else ())
    notes += make_notes("Images without a labelled row in the metadata, excluded", unlisted_paths)
    return listing._replace(notes=notes + listing.notes)


def _list_metadata_files(name: str, prefixes: dict[AnyPath, str], requires_labels: bool) -> Listing:
    """List the rows of several metadata files, in order. A row without a split takes it from its directories' names.

    Args:
      name: the source's, for messages.
      prefixes: for each file, its directory relative to the source: empty, or with a trailing slash.
      requires_labels: see `ReadOptions`.
    """
    files_by_split: dict[str, list[ImageFile]] = {"train": []}
    notes: list[Note] = []
    for path, prefix in prefixes.items():
        rows, column_notes = extract_rows(_read_table(path), requires_labels)
        split_files, row_notes = group_rows(path, _complete_rows(rows, prefix), requires_labels)
        for split_name, files in split_files.items():
            prefixed_files = (file._replace(relative_path=prefix + file.relative_path) for file in files)
            files_by_split.setdefault(split_name, []).extend(prefixed_files)
        notes += (note._replace(text=f"{prefix}{path.name}: {note.text}") for note in row_notes + column_notes)
    splits = {split_name: _build_records(name, files) for split_name, files in files_by_split.items() if files}
    if "train" not in splits and len(splits) == 1:  # whichever split it is, it is the whole source
        return Listing({"train": splits.popitem()[1]}, tuple(notes))
    return Listing({"train": _build_records(name, [])} | splits, tuple(notes))


def _find_split_name(directory: str, label: str = "") -> str:
    """Return the split that the relative path `directory` names, or "". A directory named after `label` is a class."""
    names = (name for name in directory.split("/") if tokenize_name(name) != tokenize_name(label))
    return next(filter(None, map(guess_split_name, names)), "")


def _complete_rows(rows: Iterable[Row], prefix: str) -> Iterator[Row]:
    find_cached_split_name = functools.cache(_find_split_name)
    for row in rows:
        directory = row.path.replace("\\", "/").rpartition("/")[0]
        is_absolute = directory.startswith("/") or ":" in directory
        split_name = row.split or find_cached_split_name(prefix + ("" if is_absolute else directory), row.label)
        yield row._replace(split=split_name, label="" if row.label == _UNLABELLED else row.label)


def _build_records(name: str, image_files: Sequence[ImageFile]) -> Records:
    """Integer labels are class indices, as in an .npz file, so that 10 follows 9."""
    records = build_file_records(name, image_files)
    texts = [text.removesuffix(".0") for text in records.class_names]  # pandas writes floats if a value is missing
    integers = {text for text in texts if re.fullmatch(r"0|[1-9][0-9]{0,8}", text)}
    if not texts or len(integers) < len(texts):
        return records
    labels, class_names = parse_labels(np.array(texts, int)[records.labels], len(image_files), (), name)
    return records._replace(labels=labels, class_names=class_names)


def _read_table(path: AnyPath) -> Table:
    """In JSON lines, the keys are the header. Lists and objects, such as bounding boxes, are read as blank cells."""
    text = read_text(path)
    if path.suffix.lower() != ".jsonl":
        return parse_table(path, text)
    header: dict[str, None] = {}
    body = []
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)  # labels are text
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            row = {**decoder.decode(line.strip() or "{}")}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}, line {line_number}: expected one JSON object on each line.") from error
        header.update(dict.fromkeys(row))
        cells = [str(value).strip() if isinstance(value, str | bool) else "" for value in map(row.get, header)]
        if any(cells):
            body.append((line_number, cells))
    return Table(path, list(header), body)
