"""The binary version of CIFAR-10 or CIFAR-100: the archive, its extracted directory, or one `.bin` batch."""

import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from maha_jax.base.array_files import MAX_EXPANDED_BYTES, open_lazy_array, open_temporary_file
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray, concatenate_rows, map_row_chunks, transform_rows
from maha_jax.base.paths import AnyPath, is_remote, parse_path
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.arrays import attach_labels, build_array_records
from maha_jax.data.sources.formats import is_pickle, list_data_files, make_pickle_error
from maha_jax.data.sources.tfds import layouts
from maha_jax.data.sources.tfds.archives import iterate_archive_members
from maha_jax.data.sources.walk import IMAGE_SUFFIXES

_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tar\.gz|tgz)$", re.IGNORECASE)
_BATCH_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
_NAME_FILENAMES = ("batches.meta.txt", "fine_label_names.txt")


def matches_source(text: str) -> bool:
    """Return whether `text` is a tar archive, a batch, or a directory of batches."""
    path = parse_path(text)
    if _ARCHIVE_SUFFIX.search(text) and path.is_file():
        return True
    return any(_BATCH_NAME.fullmatch(file.name) for file in ([path] if path.is_file() else list_data_files(path)))


def get_set_name(location: str) -> str:
    """Return the name of the directory, or of the file without its suffixes."""
    return _ARCHIVE_SUFFIX.sub("", parse_path(location).name).removesuffix(".bin")


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the training and test batches. Raise `InputError` if there are none, or one is corrupt."""
    path = parse_path(source.location)
    files = list_data_files(path) or [path]
    try:
        batches, class_names = _open_batches(path, files)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a readable tar archive ({error}). Download it again.") from error
    splits = {}
    names = sorted(batches, key=lambda name: (len(name), name))  # data_batch_10 follows data_batch_9
    for split_name in ("train", "test"):
        if split_batches := [batches[name] for name in names if ("test" in name) == (split_name == "test")]:
            rows = concatenate_rows(split_batches)
            images = transform_rows(lambda chunk: np.ascontiguousarray(layouts.unpack_cifar_images(chunk)), rows)
            records = build_array_records(str(path), images)._replace(files=files)
            labels = map_row_chunks(layouts.unpack_cifar_labels, rows)
            splits[split_name] = attach_labels(records, labels, class_names, options)
    return Listing(splits if len(splits) > 1 else {"train": splits.popitem()[1]})


def _open_batches(path: AnyPath, files: list[AnyPath]) -> tuple[dict[str, LazyArray], list[str]]:
    """Return (the batches by filename, the class names)."""
    batches: dict[str, LazyArray] = {}
    class_names: list[str] = []
    for name, file, is_local in _open_members(path, files):
        if name in _NAME_FILENAMES:
            class_names = file.read().decode(errors="replace").split()
        elif name in batches or any(("batch" in name) != ("batch" in other_name) for other_name in batches):
            raise InputError(f"{path} has the batches of more than one data set. Give the directory of one.")
        else:
            batches[name] = _open_batch(path, name, file, is_local)
    if not batches:
        raise _make_archive_error(path)
    return batches, class_names


def _open_members(path: AnyPath, files: list[AnyPath]) -> Iterator[tuple[str, IO[bytes], bool]]:
    """Yield (name, open file, whether it is a local file) for each batch and each list of class names."""

    def is_required(name: str) -> bool:
        return name in _NAME_FILENAMES or bool(_BATCH_NAME.fullmatch(name))

    if path.is_dir() or not _ARCHIVE_SUFFIX.search(path.name):
        for file_path in dict.fromkeys([*files, *(files[0].parent / name for name in _NAME_FILENAMES)]):
            if is_required(file_path.name) and file_path.is_file():
                with file_path.open("rb") as file:
                    yield file_path.name, file, not is_remote(file_path)
        return
    with path.open("rb") as archive_file:
        for member, file in iterate_archive_members(archive_file, path.name, MAX_EXPANDED_BYTES):
            if is_pickle(member):
                raise make_pickle_error(path)
            if member.name.lower().endswith(IMAGE_SUFFIXES):
                raise _make_archive_error(path)
            if is_required(member.name):
                yield member.name, file, False


def _open_batch(path: AnyPath, name: str, file: IO[bytes], is_local: bool) -> LazyArray:
    """Return the records of a batch, uint8 [n, label bytes + image bytes]."""
    if not is_local:
        with open_temporary_file() as local_copy:
            shutil.copyfileobj(file, local_copy)
            return _open_batch(path, name, local_copy, is_local=True)
    record_bytes = layouts.CIFAR_IMAGE_BYTES + (1 if "batch" in name else 2)
    record_count, extra_bytes = divmod(file.seek(0, os.SEEK_END), record_bytes)
    if extra_bytes or not record_count:
        raise InputError(f"{path}: {name} is not a sequence of {record_bytes}-byte CIFAR records. Download it again.")
    return open_lazy_array(file, 0, (record_count, record_bytes), np.uint8)


def _make_archive_error(path: AnyPath) -> InputError:
    return InputError(f"{path} is an archive, and not CIFAR's binary version. Extract it, and give the directory.")
