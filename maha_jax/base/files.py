"""Atomic writes, and validation and escaping of untrusted file contents."""

import contextlib
import json
import os
import platform
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

import psutil

from maha_jax.base.errors import CorruptFileError, InputError
from maha_jax.base.paths import AnyPath, is_remote, iterate_files, remove_directory
from maha_jax.base.types import Json

# A temporary path is named ".<host ID><process ID><random>.partial", with 8, 8 and 16 hex digits.
_PARTIAL_SUFFIX = ".partial"
_HOST_ID = f"{zlib.crc32(platform.node().encode()):08x}"
_PROCESS_ID_SLICE = slice(9, 17)
_HEX_DIGIT_GLOB = "[0-9a-f]"
# Unicode's line and paragraph separators, and its bidirectional embeddings, overrides and isolates.
LAYOUT_CONTROLS = "\u2028\u2029\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
_CONTROL_PATTERN = re.compile(rf"[\x00-\x1f\x7f-\x9f\ud800-\udfff{LAYOUT_CONTROLS}]")


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[IO[bytes]]:
    """Open a temporary binary file that replaces `path` when the context exits without an error.

    Missing parent directories are created, an existing file keeps its mode, and a symbolic link is followed.
    """
    if is_remote(path):
        # Uploads are atomic, but closing a remote file after an error would publish its partial content.
        with tempfile.TemporaryFile() as local_file:
            yield local_file
            local_file.seek(0)
            path.write_bytes(local_file.read())
        return
    target_path = Path(path).resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = _allocate_partial_path(target_path.parent)
    try:
        with partial_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target_path.exists():
            shutil.copymode(target_path, partial_path)
        partial_path.replace(target_path)
    except OSError as error:
        if error.errno and not error.filename:  # errors from `write` carry no filename
            error.filename = str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Create a private temporary directory for this context. If the process is killed, a later call removes it."""
    directory = _allocate_partial_path(Path(tempfile.gettempdir()))
    directory.mkdir(mode=0o700)
    try:
        yield directory
    finally:
        remove_directory(directory)


def _allocate_partial_path(directory: Path) -> Path:
    """Return an unused temporary path in `directory`, after removing those of this host's dead processes."""
    for partial_path in directory.glob(f".{_HOST_ID}{_HEX_DIGIT_GLOB * 24}{_PARTIAL_SUFFIX}"):
        if psutil.pid_exists(int(partial_path.name[_PROCESS_ID_SLICE], 16)):
            continue
        with contextlib.suppress(OSError):  # it belongs to another user, or another process has removed it
            if partial_path.is_dir():
                shutil.rmtree(partial_path)
            else:
                partial_path.unlink()
    return directory / f".{_HOST_ID}{os.getpid():08x}{uuid.uuid4().hex[:16]}{_PARTIAL_SUFFIX}"


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of every host's interrupted atomic writes. The caller must hold `directory`'s lock."""
    for partial_path in directory.glob(f".{_HEX_DIGIT_GLOB * 32}{_PARTIAL_SUFFIX}"):
        if partial_path.is_file():
            partial_path.unlink()


def write_bytes(path: AnyPath, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_text(path: AnyPath, text: str) -> None:
    """Write `text` to `path` atomically as UTF-8, with backslash escapes for unencodable characters."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def copy_directory(source_directory: AnyPath, target_directory: AnyPath, last_filename: str = "") -> None:
    """Copy a directory recursively, writing every file atomically.

    Args:
        source_directory: A local or remote directory.
        target_directory: A local or remote directory, which need not exist.
        last_filename: The file to copy last, so that its presence marks the copy as complete.
    """
    for path in sorted(iterate_files(source_directory), key=lambda path: path == source_directory / last_filename):
        write_bytes(target_directory / str(path.relative_to(source_directory)), path.read_bytes())


def write_json(path: AnyPath, value: Json) -> None:
    """Write `value` to `path` atomically as indented JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: AnyPath) -> Json:
    """Parse the file at `path`, and raise `CorruptFileError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from error


def check_format_version(format_version: int, max_version: int, directory: AnyPath) -> None:
    """Raise `InputError` if `directory`'s `format_version` is greater than `max_version`."""
    if format_version > max_version:
        raise InputError(f"{directory} has format {format_version}, from a newer maha_jax. Upgrade to open it.")


def check_member_path(member_name: str, archive_name: object) -> None:
    """Raise `InputError` if `member_name`, a path in the archive `archive_name`, is absolute or contains "..".

    Members are never extracted by name, but an archive that attempts path traversal is not trustworthy.
    """
    member_path = PureWindowsPath(member_name)  # splits at both slashes and backslashes
    if member_path.anchor or ".." in member_path.parts:
        raise InputError(
            f"{archive_name} contains a path outside its root directory, {member_name[:200]!r}. "
            "Get it again from its source."
        )


def escape_csv_formula(text: str) -> str:
    """Return `text` for a CSV cell, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula else text


def escape_control_characters(text: str, allowed_characters: str = "") -> str:
    """Replace the characters that control a terminal, except `allowed_characters`, with Python escape sequences.

    Other invisible characters, such as a zero-width non-joiner or a no-break space, are part of the text and stay.
    """
    return _CONTROL_PATTERN.sub(
        lambda match: match[0] if match[0] in allowed_characters else ascii(match[0])[1:-1], text
    )
