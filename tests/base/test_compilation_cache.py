"""The checksummed compilation cache."""

import stat

import jax
import numpy as np
import pytest
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache

from maha_jax import load_predictor
from maha_jax.base.compilation_cache import enable_compilation_cache


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The default cache directory of a new user, limited to 20 kB and with no minimum compile time."""
    original_options = {name: value for name, value in jax.config.values.items() if "_cache_" in name}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("maha_jax.base.compilation_cache.MAX_CACHE_BYTES", 20_000)
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", None)
    enable_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield tmp_path / "maha_jax" / "compiled"
    compilation_cache.reset_cache()
    for name, value in original_options.items():
        jax.config.update(name, value)


def add_constant(constant):
    """Compile and run a new function object, so that JAX's in-memory cache always misses."""
    return int(jax.jit(lambda x: x + constant)(np.int32(1)))


def truncate_bytes(content):
    return content[:20]


def flip_one_bit(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("corrupt_bytes", [truncate_bytes, flip_one_bit])
def test_cache_recompiles_and_replaces_corrupt_entry(cache_directory, corrupt_bytes):
    add_constant(1)
    (entry_path,) = cache_directory.glob("*lambda*-cache")
    modified_time = entry_path.stat().st_mtime_ns
    assert add_constant(1) == 2
    assert entry_path.stat().st_mtime_ns == modified_time

    corrupt_content = corrupt_bytes(entry_path.read_bytes())
    entry_path.write_bytes(corrupt_content)
    assert add_constant(1) == 2
    assert entry_path.read_bytes() != corrupt_content
    assert entry_path.stat().st_size > 20


def test_cache_is_private_and_bounded(cache_directory):
    for constant in range(20):
        add_constant(constant)
    sizes = [path.stat().st_size for path in cache_directory.glob("*-cache")]
    assert 1 < len(sizes) < 20
    assert sum(sizes) <= 20_000
    assert stat.S_IMODE(cache_directory.parent.stat().st_mode) == 0o700


def test_jax_export_writes_no_weights_to_cache(finished_run, cache_directory, tmp_path):
    jax.config.update("jax_compilation_cache_max_size", -1)
    compilation_cache.reset_cache()
    predictor = load_predictor(finished_run / "model")
    predictor.export(tmp_path / "model.jaxexport")
    add_constant(1)
    programs = [decompress_executable(path.read_bytes()[32:]) for path in cache_directory.glob("*-cache")]
    assert programs
    weights = predictor.model.network.variables["params"]["stem"]["kernel"].tobytes()
    assert not any(weights in program for program in programs)
