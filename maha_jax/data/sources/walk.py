"""Walk a directory tree, and classify its files."""

import contextlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image

from maha_jax.base.paths import AnyPath, is_remote
from maha_jax.data.decoding import FORMATS

_SYSTEM_FILENAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}
# A file with such a suffix counts as an image, and is reported if unreadable. Other files are classified by content.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".jp2"),
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"),
)
# The files, with their contents, that identify the output directory of a run, a model, an evaluation or a sweep.
_OUTPUT_MARKERS = {
    "config.json": b'"format_version"',
    "model.json": b'"format_version"',
    "results.json": b'"evaluated_with"',
    "summary.csv": b"setting,detector,set,",
}
_RUN_SUBDIRECTORIES = {"checkpoints", "features", "figures", "model", "tensorboard"}


class DirectoryEntry(NamedTuple):
    """A file, or a directory that the walk does not descend into."""

    location: AnyPath
    parts: tuple[str, ...]  # of its path, relative to the root
    entry_type: Literal["image", "other_file", "empty_directory", "output_directory"]

    @property
    def relative_path(self) -> str:
        """Its path relative to the root, with forward slashes."""
        return "/".join(self.parts)


def normalize_filename(name: str) -> str:
    """Return `name` in NFC, with undecodable bytes escaped. macOS writes é as two code points, other systems as one."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def find_image_files(directory: AnyPath) -> Iterator[AnyPath]:
    """Yield every image under `directory` in sorted order, except the figures that commands wrote."""
    entries = walk_directory(directory, enters_output_directories=True)
    return (entry.location for entry in entries if entry.entry_type == "image")


def walk_directory(
    directory: AnyPath,
    parts: tuple[str, ...] = (),
    ancestors: frozenset[Path] = frozenset(),
    *,
    enters_output_directories: bool = False,
) -> Iterator[DirectoryEntry]:
    """Yield the entries under `directory` in sorted order, except hidden and system files.

    `parts` is the relative path of `directory`. Symbolic links are followed, except into one of its `ancestors`.
    A run or model directory below the root is one entry, unless `enters_output_directories`.
    """
    real_path = directory.resolve() if isinstance(directory, Path) else Path(directory)
    if real_path in ancestors:
        return
    children = sorted((normalize_filename(path.name), path) for path in directory.iterdir() if path != directory)
    children = [(name, path) for name, path in children if name[0] != "." and name.lower() not in _SYSTEM_FILENAMES]
    is_output_directory = any(_is_output_marker(path) for name, path in children if name in _OUTPUT_MARKERS)
    if parts and ((is_output_directory and not enters_output_directories) or not children):
        yield DirectoryEntry(directory, parts, "output_directory" if is_output_directory else "empty_directory")
        return
    for name, path in children:
        has_image_suffix = name.lower().endswith(IMAGE_SUFFIXES)
        if has_image_suffix and (is_remote(path) or path.is_file()):  # in a bucket, each check is a request
            yield DirectoryEntry(path, (*parts, name), "image")
        elif not path.is_dir():
            # A dangling link is reported as unreadable. A pipe is not opened, since reading it would block.
            is_image = _has_image_header(path) if path.is_file() else has_image_suffix and not path.exists()
            yield DirectoryEntry(path, (*parts, name), "image" if is_image else "other_file")
        elif is_output_directory and name in _RUN_SUBDIRECTORIES:
            yield DirectoryEntry(path, (*parts, name), "output_directory")
        else:
            yield from walk_directory(
                path, (*parts, name), ancestors | {real_path}, enters_output_directories=enters_output_directories
            )


def _is_output_marker(path: AnyPath) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and _OUTPUT_MARKERS[path.name] in path.read_bytes()
    return False


def _has_image_header(path: AnyPath) -> bool:
    try:
        with path.open("rb") as file:
            Image.open(file, formats=FORMATS).close()
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError):
        return False
    return True
