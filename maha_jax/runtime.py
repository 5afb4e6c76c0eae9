"""Process-wide performance settings. Commands apply them; importing the library never does."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import sys
import threading
import time
from contextlib import AbstractContextManager

import psutil
from threadpoolctl import threadpool_limits

# `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_HEAP_POLL_SECONDS = 0.25
_HEAP_GROWTH_THRESHOLD_BYTES = 2**26
_TRIM_PADDING_BYTES = 2**40  # larger than any heap, so `malloc_trim` releases free pages but never shrinks the heap


def tune_process() -> None:
    """Enable the compilation cache, and make glibc retain freed memory between steps. Call before using a device."""
    from maha_jax.base.compilation_cache import enable_compilation_cache  # imports JAX

    enable_compilation_cache()
    if platform.libc_ver()[0] == "glibc" and _should_retain_freed_memory():
        # XLA's CPU backend frees its temporary buffers after every call. By default glibc returns those pages to the
        # kernel, so every step takes page faults to map them again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
        threading.Thread(target=_trim_heap_on_growth, daemon=True).start()


def may_use_accelerator() -> bool:
    """Return whether JAX has an accelerator's plugin and is not restricted to the CPU, without importing JAX."""
    has_accelerator = importlib.util.find_spec("libtpu") or importlib.metadata.entry_points(group="jax_plugins")
    jax = sys.modules.get("jax")
    platforms = jax.config.values["jax_platforms"] if jax else os.environ.get("JAX_PLATFORMS")
    return bool(has_accelerator) and platforms != "cpu"


def _should_retain_freed_memory() -> bool:
    # An accelerator's temporary buffers are not in host memory, and many threads would contend for the single arena.
    if may_use_accelerator():
        return False
    # `ulimit -v` and `ulimit -d` count the free ranges of a fragmented heap, although those are not resident.
    soft_limits = (psutil.Process().rlimit(resource)[0] for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    return all(limit == psutil.RLIM_INFINITY for limit in soft_limits)


def _trim_heap_on_growth() -> None:
    """Poll the heap's end, and release free pages whenever it has grown by `_HEAP_GROWTH_THRESHOLD_BYTES`.

    glibc often cannot reuse a freed, aligned block for the next allocation of the same size. Without trimming, resident
    memory then grows by the size of XLA's temporary buffers: to 3.9 GB instead of 1.9 GB, in training at width 32.
    """
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    heap_end_at_last_trim = 0
    while True:
        time.sleep(_HEAP_POLL_SECONDS)
        if libc.sbrk(ctypes.c_long(0)) > heap_end_at_last_trim + _HEAP_GROWTH_THRESHOLD_BYTES:
            libc.malloc_trim(ctypes.c_size_t(_TRIM_PADDING_BYTES))
            heap_end_at_last_trim = libc.sbrk(ctypes.c_long(0))


def quiet_blas() -> AbstractContextManager[object]:
    """Return a context that limits BLAS to one thread. Create it after compiling a step, which loads LAPACK.

    On the CPU, the loss's Cholesky factorisation wakes OpenBLAS's threads. They then busy-wait, which costs a narrow
    network a quarter of its throughput.
    """
    return threadpool_limits(1, user_api="blas")
