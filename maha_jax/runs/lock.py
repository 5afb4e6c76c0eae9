"""Mutual exclusion on a run directory: a file lock, and in a bucket also a lease."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from maha_jax.base.errors import InputError
from maha_jax.base.files import remove_partial_files
from maha_jax.base.paths import AnyPath, get_local_directory, is_remote, remove_file
from maha_jax.base.progress import log
from maha_jax.runs.run_directory import FEATURES_DIRNAME, FIGURES_DIRNAME, MODEL_DIRNAME

LEASE_RENEWAL_SECONDS = 10.0
_MAX_MISSED_RENEWALS = 4  # after this many, a lease has expired


@contextlib.contextmanager
def lock_directory(directory: AnyPath) -> Iterator[None]:
    """Lock `directory` during the block, and remove the partial files that killed processes left in it.

    The lock does not outlive this process, even if it is killed.

    Raises:
      InputError: if another process holds the lock.
    """
    local_directory = get_local_directory(directory)
    local_directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(local_directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _build_locked_error(directory) from None
    try:
        with _hold_lease(directory) if is_remote(directory) else contextlib.nullcontext():
            remove_partial_files(local_directory)
            for name in (FEATURES_DIRNAME, FIGURES_DIRNAME, MODEL_DIRNAME):
                remove_partial_files(local_directory / name)
            yield
    finally:
        lock.release()


def _build_locked_error(directory: AnyPath) -> InputError:
    return InputError(f"Another process is using {directory}. Wait for it to exit, or choose another --workdir.")


@contextlib.contextmanager
def _hold_lease(directory: AnyPath) -> Iterator[None]:
    """Lock a directory in a bucket, which has no file locks.

    The owner rewrites `.lease` periodically and other processes poll it for changes, so clocks need not agree.
    """
    lease_path = directory / ".lease"
    owner_id = uuid.uuid4().hex
    release_event = threading.Event()

    def read_lease() -> str:
        try:
            return lease_path.read_text() if lease_path.exists() else ""
        except FileNotFoundError:  # replaced or removed between the two requests
            return ""

    def write_lease() -> None:
        lease_path.write_text(f"{owner_id} {uuid.uuid4().hex}")

    def renew_until_released() -> None:
        while not release_event.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # the next renewal may succeed
                lease = read_lease()
                if lease and not lease.startswith(owner_id):
                    log.error(f"Error: Another process has acquired the lease on {directory}, so this process exits.")
                    os._exit(1)  # without cleanup: a final checkpoint would overwrite the new owner's files
                write_lease()

    if previous_lease := read_lease():
        log.info(f"Checking whether the lease on {directory} has expired.")
        for _ in range(_MAX_MISSED_RENEWALS):
            time.sleep(LEASE_RENEWAL_SECONDS)
            if read_lease() not in (previous_lease, ""):
                raise _build_locked_error(directory)
    write_lease()
    time.sleep(LEASE_RENEWAL_SECONDS / 5)  # if two processes start concurrently, the last writer gets the lease
    if not read_lease().startswith(owner_id):
        raise _build_locked_error(directory)
    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        release_event.set()
        renewal_thread.join()
        if read_lease().startswith(owner_id):
            remove_file(lease_path)
