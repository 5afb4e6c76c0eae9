"""The errors that commands print as one message, without a traceback."""

import difflib
import errno
from collections.abc import Iterable

_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """An argument, setting or input file is invalid. The message names the cause and the remedy."""


class CorruptFileError(InputError):
    """A stored file is truncated, or does not match its checksum."""


class RunError(RuntimeError):
    """A run cannot continue. Its saved files are intact."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name` of a `category` such as "detector", with the closest `valid_names`."""
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(name, choices)
    if close_matches:
        remedy = f"Did you mean {' or '.join(close_matches)}?"
    else:
        remedy = f"Choose from: {', '.join(choices) or 'none'}."
    return InputError(f"Unknown {category} {name!r}. {remedy}")


def format_error_with_remedy(error: Exception) -> str:
    """Return `error`'s message, with a remedy added if it reports a full disk, a quota or a file size limit."""
    if getattr(error, "errno", None) in _OUT_OF_SPACE_ERRNOS:
        return (
            f"A write failed ({error}). Saved checkpoints are intact. Free some disk space, and run the command again."
        )
    return str(error)
