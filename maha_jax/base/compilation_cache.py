"""JAX's persistent compilation cache, with a checksum on every entry.

JAX executes an entry without verifying it, so one flipped bit can crash a process or change its results. JAX has no
public hook for a custom cache, so this module patches `jax._src`; a test fails if the patch stops working.
"""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator

import jax
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

from maha_jax.base.paths import get_user_cache_directory

MAX_CACHE_BYTES = 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size
_MIN_COMPILE_TIME_OPTION = "jax_persistent_cache_min_compile_time_secs"
_KEY_SUFFIX = "-sha256"  # other JAX programs may share the directory, and could not read these entries


class _ChecksummedCache:
    """JAX's cache interface over its `LRUCache`. An entry is a SHA-256 digest followed by the compiled program."""

    def __init__(self, path: str) -> None:
        self._entries = LRUCache(path, max_size=jax.config.values["jax_compilation_cache_max_size"])
        self._path = self._entries.path

    def get(self, key: str) -> bytes | None:
        entry = self._entries.get(key + _KEY_SUFFIX)
        if entry is None:
            return None
        expected_digest, program = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(program).digest() == expected_digest:
            return program
        (self._path / f"{key}{_KEY_SUFFIX}-cache").unlink(missing_ok=True)  # `put` never replaces an entry
        return None

    def put(self, key: str, program: bytes) -> None:
        self._entries.put(key + _KEY_SUFFIX, hashlib.sha256(program).digest() + program)


def enable_compilation_cache() -> None:
    """Enable the checksummed cache. Call this before the first compilation.

    The default directory is limited to `MAX_CACHE_BYTES`. If the user has set `jax_compilation_cache_dir`, that
    directory and JAX's size limit apply.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_user_cache_directory() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    if _MIN_COMPILE_TIME_OPTION.upper() not in os.environ:
        jax.config.update(_MIN_COMPILE_TIME_OPTION, 0.1)
    compilation_cache.get_file_cache = lambda path: (_ChecksummedCache(path), path)  # type: ignore[assignment,return-value]


@contextlib.contextmanager
def suppress_cache_writes() -> Iterator[None]:
    """Disable cache writes in this context, for programs that embed a model's weights as constants."""
    previous_min_compile_time = jax.config.values[_MIN_COMPILE_TIME_OPTION]
    jax.config.update(_MIN_COMPILE_TIME_OPTION, math.inf)
    try:
        yield
    finally:
        jax.config.update(_MIN_COMPILE_TIME_OPTION, previous_min_compile_time)
