"""Random access to TFRecord files, which Grain and TensorFlow read only sequentially."""

import array
import functools
import os
import threading
from collections.abc import Sequence

import numpy as np
from tensorflow_datasets.core.utils.shard_utils import FileInstruction

from maha_jax.base.paths import parse_path

# A record is its length, a checksum of the length, its content, and a checksum of the content.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES


class TFRecordReader:
    """A thread-safe reader of the serialised records that a tfds split's `file_instructions` select.

    A shard is indexed on its first access, which raises `ValueError` if it is truncated or compressed.
    """

    def __init__(self, file_instructions: Sequence[FileInstruction]) -> None:
        self._shards = file_instructions
        self._shard_locks = [threading.Lock() for _ in file_instructions]
        self._shard_start_indices = np.cumsum([0, *(shard.take for shard in file_instructions)])
        self._get_record_offsets = functools.cache(_read_record_offsets)

    def __getitem__(self, record_index: int) -> bytes:
        shard_index = int(np.searchsorted(self._shard_start_indices, record_index, side="right")) - 1
        shard = self._shards[shard_index]
        with self._shard_locks[shard_index]:
            offsets = self._get_record_offsets(shard.filename)
        index_in_file = shard.skip + record_index - self._shard_start_indices[shard_index]
        content_start = offsets[index_in_file] + _HEADER_BYTES
        content_end = offsets[index_in_file + 1] - _CHECKSUM_BYTES
        with parse_path(shard.filename).open("rb") as file:
            file.seek(content_start)
            return file.read(content_end - content_start)


def _read_record_offsets(filename: str) -> Sequence[int]:
    """Return the byte offset of every record, followed by the file's size."""
    offsets = array.array("q", [0])
    with parse_path(filename).open("rb") as file:
        # With TensorFlow installed, a file in a bucket is a GFile, whose `seek` returns None.
        file.seek(0, os.SEEK_END)
        file_size = file.tell()
        while offsets[-1] < file_size:
            file.seek(offsets[-1])
            content_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            record_end = offsets[-1] + _HEADER_BYTES + content_length + _CHECKSUM_BYTES
            if record_end > file_size:
                raise ValueError(f"{filename} is truncated, or is not an uncompressed TFRecord file")
            offsets.append(record_end)
    return offsets
