"""SHA-256 checksums that are written with stored files and verified when they are read."""

import hashlib
import json
from typing import IO

from maha_jax.base.errors import CorruptFileError
from maha_jax.base.files import read_json, write_json
from maha_jax.base.paths import AnyPath, iterate_files
from maha_jax.base.types import Json, Record

_CHECKSUM_KEY = "sha256"
_MANIFEST_FILENAME = "checksums.json"
_READ_BYTES = 2**18


def hash_stream(file: IO[bytes], algorithm: str = "sha256") -> str:
    """Return the hex digest of the rest of `file`, with the `hashlib` algorithm of that name."""
    # `hashlib.file_digest` needs `readinto`. With TensorFlow installed, a file in a bucket is a GFile, which lacks it.
    digest = hashlib.new(algorithm)
    while chunk := file.read(_READ_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def hash_file(path: AnyPath) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hash_stream(file)


def _hash_record(record: Record) -> str:
    """Hash a canonical serialisation, so that indentation and line endings do not affect the checksum."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def write_checked_json(path: AnyPath, record: Record) -> None:
    """Write `record` atomically as JSON, with its checksum under the key "sha256"."""
    write_json(path, record | {_CHECKSUM_KEY: _hash_record(record)})


def verify_json(stored: Json, path: AnyPath) -> Json:
    """Verify and remove the checksum that `write_checked_json` added.

    Args:
        stored: The parsed file, which is modified in place. Without a checksum, as in older formats, it is accepted.
        path: The file's path, for the error message.

    Returns:
        `stored`, without its "sha256" key.

    Raises:
        CorruptFileError: If the checksum does not match.
    """
    if isinstance(stored, dict) and _CHECKSUM_KEY in stored:
        expected_checksum = stored.pop(_CHECKSUM_KEY)
        if _hash_record(stored) != expected_checksum:
            raise CorruptFileError(
                f"{path} does not match its checksum. Restore it from a copy; "
                f'or, if you edited it on purpose, delete its "{_CHECKSUM_KEY}" entry.'
            )
    return stored


def _hash_directory(directory: AnyPath) -> dict[str, str]:
    """Return {relative path: checksum} for every file under `directory` except the manifest."""
    paths = (path for path in iterate_files(directory) if path != directory / _MANIFEST_FILENAME)
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}


def write_manifest(directory: AnyPath) -> None:
    """Write the checksum of every file under `directory` to its checksums.json."""
    write_json(directory / _MANIFEST_FILENAME, _hash_directory(directory))


def verify_manifest(directory: AnyPath) -> None:
    """Raise `CorruptFileError` if a file in `directory`'s checksums.json is missing or has changed.

    A directory without that manifest, as in older formats, is accepted.
    """
    manifest_path = directory / _MANIFEST_FILENAME
    if not manifest_path.exists():
        return
    actual_checksums = _hash_directory(directory)
    for name, expected_checksum in read_json(manifest_path).items():
        if actual_checksums.get(name) != expected_checksum:
            raise CorruptFileError(f"{name} does not match its checksum")
