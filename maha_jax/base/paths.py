"""Operations on local paths and, through `etils.epath`, on `gs://` paths."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from maha_jax.base.errors import InputError

if TYPE_CHECKING:
    from etils import epath

type AnyPath = Path | epath.Path


def is_remote(path: object) -> bool:
    """Return whether `path` is in a Google Cloud Storage bucket."""
    return str(path).startswith("gs://")


def parse_path(path: str | os.PathLike[str]) -> AnyPath:
    """Return an `epath.Path` for a `gs://` path, and otherwise a `pathlib.Path` with "~" expanded.

    Local paths use `pathlib` because it supports appending, locking and nanosecond modification times.

    Raises:
        InputError: If `path` has any other URL scheme.
    """
    if is_remote(path):
        from etils import epath

        return epath.Path(path)
    if "://" in str(path):
        raise InputError(f"Unsupported URL scheme in {path}. Give a local path, or one that starts with gs://")
    return Path(path).expanduser()


def get_absolute_path(path: AnyPath) -> AnyPath:
    """Return `path` as a normalised absolute path, without resolving symbolic links."""
    return path if is_remote(path) else Path(os.path.abspath(path))  # noqa: PTH100


def get_file_signature(path: AnyPath) -> tuple[object, ...]:
    """Return the file's (path, size, modification time), for use in a cache key."""
    status = path.stat()
    if isinstance(status, os.stat_result):
        return str(path), status.st_size, status.st_mtime_ns
    return str(path), status.length, status.mtime


def get_user_cache_directory() -> Path:
    """Return the user's maha_jax cache directory, creating it if necessary.

    Its mode is 0700, because it stores executable programs, and the pixels and features of the user's images.
    """
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maha_jax"
    with contextlib.suppress(OSError):  # with a read-only home directory, commands run without a cache
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
    return directory


def get_local_directory(directory: AnyPath) -> Path:
    """Return `directory` if it is local, and otherwise its local staging directory: buckets cannot append or rename."""
    if not is_remote(directory):
        return Path(directory)
    return get_user_cache_directory() / "buckets" / hashlib.sha256(str(directory).encode()).hexdigest()[:16]


def iterate_files(directory: AnyPath) -> Iterator[AnyPath]:
    """Yield every file under `directory`, recursively and in arbitrary order."""
    for path in directory.iterdir():
        if path == directory:  # a bucket may list the directory's placeholder object
            continue
        if path.is_dir():
            yield from iterate_files(path)
        else:
            yield path


def remove_file(path: AnyPath) -> None:
    """Remove the file at `path`, if it exists."""
    if not is_remote(path):
        path.unlink(missing_ok=True)
        return
    import fsspec

    # In a bucket, `unlink` treats [, * and ? in the path as a glob, and would remove other objects.
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("gs").rm_file(str(path))


def remove_directory(directory: AnyPath) -> None:
    """Remove `directory` recursively, if it exists. Errors in a local directory are ignored."""
    if not is_remote(directory):
        shutil.rmtree(directory, ignore_errors=True)
    elif directory.exists():
        for path in list(iterate_files(directory)):
            remove_file(path)


def move_file(source_path: AnyPath, target_path: AnyPath) -> None:
    """Move a file within one file system or bucket, replacing `target_path` atomically."""
    if is_remote(source_path):  # in a bucket, `replace` treats the path as a glob
        target_path.write_bytes(source_path.read_bytes())
        remove_file(source_path)
    else:
        source_path.replace(target_path)
