"""What plugin detectors and plugin objectives share: their origin, and errors that point into the user's code."""

import functools
import inspect
import math
import numbers
import traceback
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple, NoReturn

from maha_jax.base.errors import InputError
from maha_jax.base.types import Record


class PluginOrigin(NamedTuple):
    """Where a user's record comes from. One that is passed to the library has only a `kind` and a `name`."""

    kind: str  # "detector" or "objective"
    name: str
    path: str = ""  # stored files keep only the file name
    line: int = 0
    sha256: str = ""  # of the file
    code_hash: str = ""  # of the code that this record depends on
    unavailable_reason: str = ""  # empty, unless the record is a stub for one that a stored file names
    sample_scores: tuple[float, ...] = ()  # of the stub in a model, so that saving it again keeps them

    def encode(self) -> Record:
        """Return the stored form."""
        return {"file": PurePath(self.path).name, "sha256": self.sha256, "code": self.code_hash}

    def make_error(self, problem: str, function: object = None, cause: BaseException | None = None) -> InputError:
        """Return an error at the plugin's last line in the traceback of `cause`, or else at `function`."""
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        path, line = self.path, self.line
        if code and path in ("", code.co_filename):
            path, line = code.co_filename, code.co_firstlineno
        location = f"{path}, line {find_error_line(cause, path) or line}: " if path else ""
        return InputError(f"{location}{self.kind} {self.name}: {problem}")

    def convert_option(self, key: str, value: Any, option_type: type) -> Any:
        """Return `value` as `option_type`, the type of the option's default, or raise `InputError`."""
        number_types: dict[type, type] = {int: numbers.Integral, float: numbers.Real}
        if not isinstance(value, number_types.get(option_type, option_type)):
            raise InputError(f"{self.name}'s {key} must be of type {option_type.__name__}, not {value!r}.")
        return option_type(value)

    def raise_unavailable(self, *arguments: object, alternative: str = "") -> NoReturn:
        """Raise the error of a stub. This is a stub's implementation of every function."""
        source = f"a plugin file named {self.path!r}" if self.path else "a program's own code"
        message = (
            f"This needs the {self.kind} {self.name}, which {self.unavailable_reason}. It came from {source}. "
            f"Pass your copy of that version with --plugin=FILE.py, or as {self.kind}s= in the library. {alternative}"
        )
        raise InputError(message.strip())


def decode_origin(kind: str, name: str, stored: Record, is_changed: bool = False) -> PluginOrigin:
    """Return the origin of a stub for the `stored` record. `is_changed` means that another version is loaded."""
    reason = "differs from the loaded one of that name" if is_changed else "is not loaded"
    return PluginOrigin(kind, name, PurePath(stored["file"]).name, 0, stored["sha256"], stored["code"], reason)


def find_error_line(error: BaseException | None, path: str) -> int | None:
    """Return the line of the file `path` at which `error` was raised or last propagated, if any."""
    if isinstance(error, SyntaxError) and error.filename == path:
        return error.lineno
    frames = traceback.extract_tb(error.__traceback__) if error else ()
    return next((frame.lineno for frame in reversed(frames) if frame.filename == path), None)


def describe_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    message = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0][:300]
    return f"{type(error).__name__}: {message}"


def translate_errors(origin: PluginOrigin, field: str, function: Callable, hint: str = "") -> Callable:
    """Wrap `function`, the `field` of a record, so that it raises `InputError`. `hint` explains an input of None."""
    if not callable(function):
        raise origin.make_error(f"{field} must be a function, not {function!r}.")

    @functools.wraps(function)
    def call_function(*arguments: object) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # the user's code may raise anything
            description = describe_exception(error)
            if "Tracer" in description or "Concretization" in description:
                description += f" ({field} is compiled by jax.jit, so use jax.numpy on its arrays)"
            elif hint and "None" in description:
                description += f" ({hint})"
            raise origin.make_error(f"{field} raised {description}", function, error) from error

    return call_function


def check_options(origin: PluginOrigin, options: object) -> None:
    """Raise `InputError` unless `options` maps identifiers to defaults that a config can hold."""
    if not isinstance(options, dict):
        raise origin.make_error(f"options must be a dict of defaults, not {options!r}.")
    for key, default in options.items():
        if not (isinstance(key, str) and key.isidentifier()):
            raise origin.make_error(f"the option name {key!r} must be an identifier.")
        if type(default) not in (bool, int, float, str) or (type(default) is float and not math.isfinite(default)):
            raise origin.make_error(f"option {key} must default to a finite number, a bool or a str, not {default!r}.")
