"""Order-preserving prefetching in a thread pool."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

_CHUNK_BYTES = 2**20
_MAX_CHUNK_SIZE = 256


def get_chunk_size(image_size: int) -> int:
    """Return the images per task: enough to amortise its overhead, and few enough that a batch uses many threads."""
    return min(max(_CHUNK_BYTES // (3 * image_size**2), 1), _MAX_CHUNK_SIZE)


def count_cores() -> int:
    """Return the number of logical cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_with_prefetch[Item, T](
    function: Callable[[Item], T], items: Iterable[Item], min_buffer_size: int = 0
) -> Iterator[T]:
    """Yield `map(function, items)`, computed ahead by two items per thread, or `min_buffer_size` if that is more.

    `items` is advanced in the caller's thread, and only as results are consumed.
    """
    thread_count = count_cores()
    pool = ThreadPoolExecutor(thread_count)
    pending = collections.deque[Future[T]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(min_buffer_size, 2 * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the garbage collector may run this on a thread of the pool


def prefetch_image_batches(
    read_chunk: Callable[[int, slice], np.ndarray], batch_count: int, batch_size: int, image_size: int
) -> Iterator[np.ndarray]:
    """Yield `batch_count` batches of up to `batch_size` images, read in parallel chunks two batches ahead.

    `read_chunk(batch_index, rows)` returns a slice of one batch. `image_size` determines the size of the slices.
    """
    chunk_size = get_chunk_size(image_size)
    slices = [slice(start, min(start + chunk_size, batch_size)) for start in range(0, batch_size, chunk_size)]
    tasks = ((batch_index, rows) for batch_index in range(batch_count) for rows in slices)
    chunks = map_with_prefetch(lambda task: read_chunk(*task), tasks, 2 * len(slices))
    return (np.concatenate([next(chunks) for _ in slices]) for _ in range(batch_count))
