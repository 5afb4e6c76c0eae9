"""The package's logger and progress bars. Both are silent until a command adds a handler and sets the level to INFO."""

import logging
import sys
from collections.abc import Iterable

from tqdm import tqdm

log = logging.getLogger("maha_jax")

_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 20  # frequent redraws would fill a log file


def create_progress_bar[T](
    title: str, items: Iterable[T] | None = None, *, total: int | None = None, unit: str = "image", initial: int = 0
) -> "tqdm[T]":
    """Create a progress bar on standard error. If that is not a terminal, the bar appears and refreshes after 20 s.

    Args:
        title: The label in front of the bar.
        items: An iterable to wrap. Without one, call `update` on the bar.
        total: The final count; by default `len(items)`, if it is defined.
        unit: The name of what is counted. "B" shows bytes with SI prefixes.
        initial: The starting count.

    Returns:
        A `tqdm`, which is disabled unless `log` has a handler and is enabled for INFO.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        items,
        title,
        total,
        leave=False,
        unit=unit,
        unit_scale=unit == "B",
        initial=initial,
        miniters=1,
        delay=0 if is_terminal else _LOG_FILE_REFRESH_SECONDS,
        mininterval=_TERMINAL_REFRESH_SECONDS if is_terminal else _LOG_FILE_REFRESH_SECONDS,
        disable=not log.isEnabledFor(logging.INFO) or not log.handlers,
    )
