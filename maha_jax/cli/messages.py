"""A command's output: results on standard output, and log lines and errors on standard error."""

import atexit
import contextlib
import gc
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

from maha_jax.base.errors import InputError, RunError, format_error_with_remedy
from maha_jax.base.files import escape_control_characters
from maha_jax.base.progress import log
from maha_jax.runtime import tune_process


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


def print_result(text: str | None) -> None:
    """Print `text` unless it is None or empty. Control characters are escaped, as it may contain users' file names."""
    if text:
        print(escape_control_characters(text, allowed_characters="\n"), flush=True)


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Send the library's log lines and progress bars to standard error. Commands use this as a decorator."""
    previous_level = log.level
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl adds a handler to the root logger, which would repeat every line
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = True


def run_command(command: Callable[[Sequence[str]], object], needs_jax: bool = True) -> None:
    """Call `command` with the process's arguments. With `needs_jax`, first import JAX and tune the process for it.

    Raises:
        SystemExit: With status 130 on an interrupt and 1 on an exception, after printing a message. Only
            unexpected exceptions print a traceback.
    """
    if needs_jax:
        tune_process()
    _configure_process()
    try:
        command(sys.argv[1:])
        return
    except KeyboardInterrupt as interrupt:
        message = f"Stopped. {interrupt}"
        exit_status = 130
    except Exception as error:
        description = _describe_error(error)
        message = f"Error: {description}" if description else traceback.format_exc()
        exit_status = 1
    print(escape_control_characters(message, allowed_characters="\n"), file=sys.stderr)
    if _is_distributed():
        from maha_jax.base import hosts

        hosts.exit_process(exit_status)
    sys.exit(exit_status)


def _is_distributed() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _configure_process() -> None:
    # Imported libraries' objects are never freed, and scanning them for cycles takes a second, mostly at exit.
    # This is not in `tune_process`: a user's program may rely on the final collection to close its files.
    gc.freeze()
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax and tfds log the errors that they then raise
    sys.unraisablehook = _handle_unraisable
    # gcsfs would otherwise use cached directory listings, and miss files that other processes write.
    os.environ.setdefault("FSSPEC_GCS", '{"use_listings_cache": false}')


def _handle_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Ignore the errors of TensorStore's pending operations, whose event loop closes when a save or restore fails."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _describe_error(error: Exception) -> str | None:
    """Return the cause and the remedy of an expected `error`, or None if it indicates a bug."""
    if isinstance(error, InputError | RunError | OSError):
        return format_error_with_remedy(error)
    first_line = str(error).partition("\n")[0][:300]
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in first_line:
        return "Out of memory. Lower batch_size, model.width, data.image_size or data.memory_mb."
    if _is_distributed() and re.search("Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED", first_line):
        return f"Lost contact with another host ({first_line}). See its output, then restart every host to resume."
    if type(error).__module__.startswith(("gcsfs", "google.auth", "google.api_core", "aiohttp")):
        return f"Cannot use the bucket ({first_line}). Check its name, and that your credentials have access to it."
    return None
