"""Parallel NumPy work. BLAS's own threads leave all but one core idle between matrix products."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController


@functools.cache
def _find_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def divide_blas_threads(max_caller_count: int) -> Iterator[int]:
    """Divides BLAS's threads between at most `max_caller_count` concurrent callers, and yields their number."""
    # The limit is process-wide, so overlapping calls from several threads would restore the wrong value.
    if threading.current_thread() is not threading.main_thread():
        yield 1
        return
    core_count = max((library["num_threads"] for library in _find_blas().info()), default=2)
    caller_count = min(core_count, max_caller_count)
    with _find_blas().limit(limits=core_count // caller_count):
        yield caller_count


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns `function` of each item, computed on as many threads as BLAS may use."""
    if len(items) < 2:
        return list(map(function, items))
    with divide_blas_threads(len(items)) as thread_count, ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
