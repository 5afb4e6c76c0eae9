"""Reading and writing `.npz` and `.npy` files whose arrays may be larger than memory."""

import contextlib
import io
import itertools
import math
import os
import shutil
import tempfile
import threading
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from maha_jax.base.errors import CorruptFileError, InputError
from maha_jax.base.files import atomic_write, check_member_path
from maha_jax.base.lazy import LazyArray, RowArray, iterate_row_chunks, transform_rows
from maha_jax.base.paths import AnyPath, get_user_cache_directory, is_remote
from maha_jax.base.types import Array

MAX_EXPANDED_BYTES = 16 * 2**30
_COPY_BUFFER_BYTES = 2**22
_READ_LOCK = threading.Lock()  # the lazy arrays of one archive share a file position, and Windows has no pread
_STORED_BFLOAT16 = np.dtype("V2")  # NumPy's format has no name for bfloat16, and no other common dtype is saved as this


class ChunkedArray(NamedTuple):
    """An array of `shape` and `dtype`, given as a single-pass iterable of consecutive row chunks."""

    shape: tuple[int, ...]
    dtype: np.dtype
    row_chunks: Iterable[np.ndarray]


def write_arrays(path: AnyPath, arrays: Mapping[str, Array]) -> None:
    """Write `arrays` atomically to an uncompressed `.npz` file. Lazy and chunked arrays are streamed."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member_file:
                _write_npy(member_file, array)


def _write_npy(file: IO[bytes], array: Array) -> None:
    if isinstance(array, LazyArray):
        array = ChunkedArray(array.shape, array.dtype, iterate_row_chunks(array))
    if isinstance(array, ChunkedArray):
        header = {"descr": np.dtype(array.dtype).str, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(file, header)
        _write_chunks(file, array)
    else:
        np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)


def _write_chunks(file: IO[bytes], array: ChunkedArray) -> None:
    for chunk in array.row_chunks:
        file.write(np.ascontiguousarray(chunk, array.dtype).tobytes())


def read_arrays(
    path: AnyPath, lazy_names: Collection[str] = (), memory_limit: float = 0, *, verify: bool = False
) -> dict[str, Array]:
    """Read every array of an `.npz` file.

    Args:
        path: The file.
        lazy_names: Names of the arrays that may stay on disk. Scalars and Fortran-order arrays never do.
        memory_limit: The size in bytes above which an array in `lazy_names` stays on disk, as a `LazyArray`.
        verify: Whether to check the CRC of arrays that stay on disk, in an extra pass. The CRC of an array that is
            read into memory is always checked.

    Returns:
        The arrays by name. bfloat16 is converted to float32.

    Raises:
        CorruptFileError: If the file is corrupt, or contains pickled objects.
        InputError: If the file is missing, has an unsafe member path, or expands beyond `MAX_EXPANDED_BYTES`.
    """
    with _open_array_file(path, ".npz") as archive_file, zipfile.ZipFile(archive_file) as archive:
        members = _list_npy_members(archive, path)
        on_disk_names = {name for name in lazy_names if name in members and members[name].file_size > memory_limit}
        in_place_names = {name for name in on_disk_names if members[name].compress_type == zipfile.ZIP_STORED}
        expanded_bytes = sum(member.file_size for name, member in members.items() if name not in in_place_names)
        check_expanded_size(expanded_bytes, path)
        if verify:
            _verify_crcs(archive)
        arrays = {}
        for name, member in members.items():
            with archive.open(member) as member_file:
                # Opening a member seeks the archive to the member's content.
                location = (archive_file, archive_file.tell()) if name in in_place_names else None
                arrays[name] = _read_npy(path, member_file, member.file_size, name in on_disk_names, location)
        return arrays


def read_array(path: AnyPath, memory_limit: float = math.inf) -> Array:
    """Read an `.npy` file as `read_arrays` reads a member: as a `LazyArray` if it exceeds `memory_limit` bytes."""
    with _open_array_file(path, ".npy") as file:
        byte_count = get_file_size(path)
        return _read_npy(path, file, byte_count, byte_count > memory_limit, (file, 0))


def get_file_size(path: AnyPath) -> int:
    """Return the size of a local or remote file in bytes."""
    status = path.stat()
    return status.st_size if isinstance(status, os.stat_result) else status.length


@contextlib.contextmanager
def _open_array_file(path: AnyPath, suffix: str) -> Iterator[IO[bytes]]:
    """Open a NumPy file of the format `suffix`. A parsing error in the block is raised as `CorruptFileError`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        with path.open("rb") as file:
            yield file
    except InputError:  # a subclass of ValueError, which the next clause would catch
        raise
    except (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error).replace("File is not a zip file", "it is truncated, or in another format")
        raise CorruptFileError(
            f"{path} is not a readable {suffix} file ({reason}). "
            f"Save it again with numpy.{'savez' if suffix == '.npz' else 'save'}, as arrays of numbers or strings."
        ) from error


def list_array_names(path: AnyPath) -> list[str]:
    """Return the names of the arrays of an `.npz` file, without reading them. It raises as `read_arrays` does."""
    with _open_array_file(path, ".npz") as file, zipfile.ZipFile(file) as archive:
        return list(_list_npy_members(archive, path))


def _list_npy_members(archive: zipfile.ZipFile, path: AnyPath) -> dict[str, zipfile.ZipInfo]:
    """Return the `.npy` members by array name, after checking the path of every member."""
    members = {}
    for member in archive.infolist():
        check_member_path(member.filename, path)
        if member.filename.endswith(".npy"):
            members[member.filename.removesuffix(".npy")] = member
    return members


def _verify_crcs(archive: zipfile.ZipFile) -> None:
    corrupt_member_name = archive.testzip()
    if corrupt_member_name:
        raise zipfile.BadZipFile(f"bad CRC for {corrupt_member_name}")


def check_expanded_size(byte_count: int, path: AnyPath) -> None:
    """Raise `InputError` if `byte_count`, the expanded size of `path`, exceeds `MAX_EXPANDED_BYTES`."""
    if byte_count > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{path} expands to {byte_count / 2**30:.0f} GiB, past the limit of {MAX_EXPANDED_BYTES // 2**30} GiB. "
            "Save large images or features with numpy.savez, uncompressed and in C order: those are read in place."
        )


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return (shape, is_fortran_order, dtype), and leave `file` at the first byte of the data."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _read_npy(
    path: AnyPath, file: IO[bytes], byte_count: int, keep_on_disk: bool, location: tuple[IO[bytes], int] | None
) -> Array:
    """`location` is (a file on disk, the offset of the uncompressed content of `file` in it), if there is one."""
    shape, is_fortran_order, dtype = _read_npy_header(file)
    header_bytes = file.tell()
    if dtype.hasobject:
        raise ValueError("it contains pickled objects")
    if header_bytes + math.prod(shape) * dtype.itemsize > byte_count:
        raise ValueError(f"an array is too short for shape {shape} and dtype {dtype}")

    if not keep_on_disk or is_fortran_order or not shape:
        check_expanded_size(byte_count, path)
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
        return _convert_bfloat16(array) if dtype == _STORED_BFLOAT16 else array
    if location is None or is_remote(path):  # seeking to a row would be slow
        lazy_array = copy_to_lazy_array(file, shape, dtype)
    else:
        lazy_array = open_lazy_array(location[0], location[1] + header_bytes, shape, dtype)
    return transform_rows(_convert_bfloat16, lazy_array) if dtype == _STORED_BFLOAT16 else lazy_array


def _convert_bfloat16(array: np.ndarray) -> np.ndarray:
    """bfloat16 is the upper half of a float32."""
    return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)


def copy_to_lazy_array(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> LazyArray:
    """Copy the rest of `file`, raw array data in C order, to a temporary file, and open that as a `LazyArray`."""
    with open_temporary_file() as local_copy:
        shutil.copyfileobj(file, local_copy, _COPY_BUFFER_BYTES)
        return open_lazy_array(local_copy, 0, shape, dtype)


def materialize_array(array: ChunkedArray, memory_limit: float) -> RowArray:
    """Consume `array`'s chunks into a NumPy array or, above `memory_limit` bytes, a file-backed `LazyArray`."""
    if math.prod(array.shape) * array.dtype.itemsize > memory_limit:
        with open_temporary_file() as file:
            _write_chunks(file, array)
            return open_lazy_array(file, 0, array.shape, array.dtype)
    result = np.empty(array.shape, array.dtype)
    start = 0
    for chunk in array.row_chunks:
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def open_temporary_file() -> IO[bytes]:
    """Open an anonymous temporary file in the cache directory, since /tmp is often backed by memory."""
    return tempfile.TemporaryFile(dir=get_user_cache_directory())


def open_lazy_array(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> LazyArray:
    """Open raw array data in a local file as a `LazyArray`. Unlike a memory map, it keeps no pages resident.

    Args:
        file: An open file. Its descriptor is duplicated, so the caller may close it.
        offset: The byte offset of the data, which is in C order.
        shape: The array's shape.
        dtype: The array's dtype.

    Returns:
        A thread-safe `LazyArray`. Indexing it raises `InputError` if the file has been truncated.
    """
    file.flush()
    filename = file.name
    reader = io.FileIO(os.dup(file.fileno()))
    bytes_per_row = math.prod(shape[1:]) * np.dtype(dtype).itemsize

    def read_rows(row_indices: np.ndarray) -> np.ndarray:
        buffer = np.empty((len(row_indices), bytes_per_row), np.uint8)
        # Each run of consecutive indices takes one read.
        run_starts = np.flatnonzero(np.diff(row_indices) != 1) + 1
        with _READ_LOCK:
            original_position = reader.tell()  # `file` shares it, and may still be in use
            for start, stop in itertools.pairwise([0, *run_starts.tolist(), len(row_indices)]):
                reader.seek(offset + int(row_indices[start]) * bytes_per_row)
                if reader.readinto(buffer[start:stop].data) != (stop - start) * bytes_per_row:
                    raise InputError(f"{filename} was truncated while in use. Restore it, and run the command again.")
            reader.seek(original_position)
        return buffer.view(dtype).reshape(len(row_indices), *shape[1:])

    weakref.finalize(read_rows, reader.close)
    return LazyArray(shape, np.dtype(dtype), read_rows)
