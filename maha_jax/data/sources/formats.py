"""Find the data files of a directory that is not an image directory, and explain the formats that are not read."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePath

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath
from maha_jax.data.notes import format_items
from maha_jax.data.sources.walk import IMAGE_SUFFIXES

SUPPORTED_FORMATS = (
    "an image directory, a .csv or .jsonl table, a .txt image list, an .npz, .npy or .parquet file, "
    "SVHN's .mat file, CIFAR's binary version"
)
_MAX_DEPTH = 3  # as in DATASET/CONFIG/SPLIT/0000.parquet
_MAX_ILLUSTRATION_COUNT = 8
_SHARD_NAME = re.compile(r".*-\d+-of-\d+.*\.parquet")
_PICKLE_NAME = re.compile(r"data_batch_\d+|test_batch|batches\.meta|cifar-\d+-python.*|.*\.(p|pkl|pickle|pt|pth)")
_PICKLE_MAGIC = b"\x80"  # of protocol 2 and later


def list_data_files(directory: AnyPath) -> list[AnyPath]:
    """Return the sorted files under `directory`; or nothing, early, if it has images or is not a directory."""
    if not directory.is_dir():
        return []
    files, image_count = [], 0
    for path in _iterate_files(directory, _MAX_DEPTH):
        if not path.name.lower().endswith(IMAGE_SUFFIXES):
            files.append(path)
        elif (image_count := image_count + 1) > _MAX_ILLUSTRATION_COUNT:
            return []
    # The few images beside Hugging Face's shards illustrate the data set's README.
    return sorted(files) if not image_count or any(_SHARD_NAME.fullmatch(path.name) for path in files) else []


def _iterate_files(directory: AnyPath, max_depth: int) -> Iterator[AnyPath]:
    for path in directory.iterdir():
        if path == directory or path.name.startswith("."):
            continue
        if path.name.lower().endswith(IMAGE_SUFFIXES) or not path.is_dir():
            yield path
        elif max_depth > 1:
            yield from _iterate_files(path, max_depth - 1)


def is_pickle(path: PurePath) -> bool:
    """Return whether the name of `path`, or of its directory, is that of a pickle file or of CIFAR's Python version."""
    return bool(_PICKLE_NAME.fullmatch(path.name)) or path.parent.name == "cifar-100-python"


def make_pickle_error(path: AnyPath) -> InputError:
    """Return the error for a source of pickle files."""
    return InputError(
        f"{path} has pickled data, which is not read because loading it can run code. For CIFAR, give the binary "
        "version: cifar-10-binary.tar.gz or cifar-100-binary.tar.gz. "
        "Otherwise save the arrays with numpy.savez(path, image=..., label=...)."
    )


def make_unknown_format_error(path: AnyPath) -> InputError:
    """Return the error for an existing file that no reader matches."""
    with path.open("rb") as file:
        if is_pickle(path) or file.read(1) == _PICKLE_MAGIC:
            return make_pickle_error(path)
        if zipfile.is_zipfile(file):
            return InputError(f"{path} is an archive. Extract it, and give the directory.")
    return InputError(f"{path} is not in a supported format. A source is {SUPPORTED_FORMATS}.")


def check_directory_format(directory: AnyPath) -> None:
    """Raise `InputError` if `directory` has no images, but has array or pickle files."""
    files = list_data_files(directory)
    if names := [path.name for path in files if path.name.endswith((".npz", ".npy", ".mat", "-binary.tar.gz"))]:
        raise InputError(f"{directory} holds no images. Give one of its files: {format_items(names)}.")
    if any(map(is_pickle, files)):
        raise make_pickle_error(directory)
