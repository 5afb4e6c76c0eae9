"""Shared setup: four simulated CPU devices, a private cache, loopback-only networking, and a tiny data set."""

import functools
import gc
import http.server
import os
import runpy
import shutil
import socket
import threading

import hypothesis
import jax
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, make_coloured_images, make_pattern_images, make_tiny_run_flags
from references import make_dinov2_tensors
from safetensors.numpy import save_file
from threadpoolctl import threadpool_limits

from maha_jax import fit_predictor
from maha_jax.base import hosts
from maha_jax.base.compilation_cache import enable_compilation_cache
from maha_jax.main import main
from maha_jax.runs import checkpoints
from maha_jax.training import loop

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # compile time dominates for these tiny programs
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
gc.set_threshold(100_000)  # tracing allocates millions of objects, and few of them are in cycles
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=1000")  # the compiler frees and reuses small blocks
hypothesis.settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolate caches and the network, and share one compilation cache between all tests and their subprocesses."""
    home_directory = tmp_path_factory.mktemp("home")
    shared_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # a worker's base directory is a child of the session's
        shared_directory = shared_directory.parent
    compilation_cache_directory = shared_directory / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(compilation_cache_directory))
    enable_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    real_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return real_getaddrinfo(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(compilation_cache_directory))
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # idle threads busy-wait on the other worker's core
        patch.setenv("MPLCONFIGDIR", str(shared_directory / "matplotlib"))  # one font cache for all processes
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("TFDS_DATA_DIR", str(home_directory / "tfds"))
        patch.setenv("XDG_CACHE_HOME", str(home_directory / "cache"))
        patch.setenv("PYTHONPATH", os.fspath(REPOSITORY_ROOT), prepend=os.pathsep)
        patch.setenv("EPATH_USE_TF", "0")  # TensorFlow's bucket client would bypass the fake bucket
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        # Jobs use one device, as subprocesses do, unless a test requests more.
        patch.setattr(hosts, "get_ordered_devices", lambda: jax.devices()[:1])
        # Runs with equal settings share one traced step, and one initial state.
        patch.setattr(loop, "make_train_steps", memoize_by_repr(loop.make_train_steps))
        memoized_first_state = memoize_by_repr(loop.create_initial_state)
        for module_name in ("training.loop", "evaluation.cross_validation", "runs.run"):
            patch.setattr(f"maha_jax.{module_name}.create_initial_state", memoized_first_state)
        patch.setattr(checkpoints, "get_state_shapes", memoize_by_repr(checkpoints.get_state_shapes))
        with threadpool_limits(1):
            yield


def memoize_by_repr(function):
    """Like `functools.cache`, but keyed by `repr`, so that arguments may contain dicts."""
    results = {}

    def get_cached_result(*arguments):
        key = repr(arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return get_cached_result


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A directory of .npz files: labelled train and test sets, and the outlier sets noise, grey and dark."""
    directory = tmp_path_factory.mktemp("data")
    for split_name, image_count, seed in (("train", 90, 0), ("test", 60, 1)):
        images, labels = make_pattern_images(image_count, seed)
        np.savez(directory / f"{split_name}.npz", image=images, label=labels, class_names=["a", "<b>$x^$", "_c"])
    rng = np.random.default_rng(2)
    np.savez(directory / "noise.npz", image=rng.integers(256, size=(30, 8, 8, 3), dtype=np.uint8))
    np.savez(directory / "grey.npz", image=rng.integers(100, 140, size=(21, 12, 10), dtype=np.uint8))
    np.savez(directory / "dark.npz", image=rng.integers(30, size=(17, 8, 8, 1), dtype=np.uint8))
    return directory


@pytest.fixture(scope="session")
def finished_run(data, tmp_path_factory):
    """The directory of a trained and evaluated run. Tests must not modify it."""
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    main(make_tiny_run_flags(data, run_directory))
    return run_directory


@pytest.fixture(scope="session")
def two_checkpoint_run(data, tmp_path_factory):
    """The directory of a trained but unevaluated run that has two checkpoints."""
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    main([*make_tiny_run_flags(data, run_directory, checkpoint_seconds=0), "--noevaluate"])
    return run_directory


@pytest.fixture(scope="session")
def tiny_vit_overrides(tmp_path_factory):
    """Overrides that make configs/folder.py fast: a narrow transformer with random weights, and 12 steps."""
    weights_path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(make_dinov2_tensors(4), weights_path)
    return {
        "model.pretrained": str(weights_path),
        "optimizer.warmup_epochs": 0.1,
        "eval.detectors": "rmd++,msp",
        "model.width": 4,
        "data.image_size": 28,
        "epochs": 1,
        "min_steps": 12,
        "model.kept_patches": 0.75,
    }


@pytest.fixture(scope="session")
def colour_predictor(tiny_vit_overrides):
    """A `Predictor` for the classes blue, green and red."""
    return fit_predictor(*make_coloured_images("blue green red", 60, 0), config=tiny_vit_overrides)


@pytest.fixture
def run(finished_run, tmp_path):
    """The directory of a copy of `finished_run`, which a test may modify."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The file system class of an empty fake bucket, which serves gs:// paths here and in subprocesses."""
    (tmp_path / "objects").mkdir()
    monkeypatch.setenv("FAKE_BUCKET_DIRECTORY", str(tmp_path / "objects"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT / "tests" / "bucket"), prepend=os.pathsep)
    monkeypatch.setattr("maha_jax.runs.lock.LEASE_RENEWAL_SECONDS", 0.05)
    return runpy.run_path(str(REPOSITORY_ROOT / "tests" / "bucket" / "sitecustomize.py"))["FakeBucketFileSystem"]


@pytest.fixture
def server(tmp_path):
    """(an empty directory, the URL of a loopback HTTP server that serves it)."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory, f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()
