"""Checksums of files that are not ordinary binary streams."""

import contextlib
import hashlib
import io
from types import SimpleNamespace

from maha_jax.base.checksums import hash_file


def test_hash_file_supports_file_without_readinto():
    content = bytes(range(256)) * 2000
    fake_gfile = SimpleNamespace(read=io.BytesIO(content).read)  # TensorFlow's file type for buckets
    fake_path = SimpleNamespace(open=lambda mode: contextlib.nullcontext(fake_gfile))
    assert hash_file(fake_path) == hashlib.sha256(content).hexdigest()
