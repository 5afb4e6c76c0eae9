"""Write predictions as CSV or JSON Lines."""

import contextlib
import csv
import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from maha_jax.base.errors import InputError
from maha_jax.base.files import LAYOUT_CONTROLS, atomic_write, escape_control_characters, escape_csv_formula
from maha_jax.base.paths import AnyPath
from maha_jax.base.types import Json, Record
from maha_jax.classifier.predictor import Predictions

type RowWriter = Callable[[Record], object]

_SCALAR_COLUMNS = ("path", "label", "score", "p_value", "accepted", "error")  # fields of `Predictions`
# The first line of an earlier output, by suffix. It does not match if the user added a column, which protects the file.
_FIRST_LINE_PATTERNS = {
    ".csv": re.compile(",".join(_SCALAR_COLUMNS).encode() + rb'(,probability_[^,]*|,"probability_([^"]|"")*")*\r\n'),
    ".jsonl": re.compile(rb'\{"path": .*, "p_value": .*, "error": "([^"\\]|\\.)*"(, "probabilities": \{[^{]*\})?\}\n'),
}
_MAX_LINE_BYTES = 2**24


def check_predictions_path(path: AnyPath) -> None:
    """Raise `InputError` unless `path` is a .csv or .jsonl file that is absent, empty or an earlier output."""
    first_line_pattern = _FIRST_LINE_PATTERNS.get(path.suffix.lower())
    if first_line_pattern is None or path.is_dir():
        raise InputError(f"Cannot write to {path}. Choose a file name that ends in .csv or .jsonl.")
    if not path.exists():
        return
    with path.open("rb") as file:
        first_line = file.readline(_MAX_LINE_BYTES)
    if first_line and not first_line_pattern.fullmatch(first_line):
        raise InputError(f"{path} exists, and is not an earlier output. Choose another name, or delete it.")


def convert_to_rows(predictions: Predictions, class_names: Sequence[str]) -> Iterator[Record]:
    """Yield one JSON-serializable row per image, with "probabilities" by class name, and None for non-finite values."""
    columns = [getattr(predictions, name).tolist() for name in _SCALAR_COLUMNS]
    for probabilities, *values in zip(predictions.probabilities.tolist(), *columns, strict=True):
        row = dict(zip(_SCALAR_COLUMNS, values, strict=True))
        row["probabilities"] = {
            class_name: round(probability, 6) if math.isfinite(probability) else None
            for class_name, probability in zip(class_names, probabilities, strict=True)
        }
        if not math.isfinite(row["score"]):
            row |= {"score": None, "p_value": None}
        yield row


@contextlib.contextmanager
def open_row_writer(path: AnyPath | None, class_names: Sequence[str]) -> Iterator[RowWriter]:
    """Open an output for the rows of `convert_to_rows`.

    Args:
      path: a .csv or .jsonl file, which is replaced atomically on exit; or None, for CSV on standard output.
      class_names: the names for the probability columns of the CSV header.

    Yields:
      A function that writes one row.
    """
    with atomic_write(path) if path else contextlib.nullcontext(sys.stdout.buffer) as binary_file:
        text_file = io.TextIOWrapper(binary_file, "utf-8", "backslashreplace", newline="", write_through=True)
        try:
            if path and path.suffix.lower() == ".jsonl":
                yield lambda row: print(json.dumps(row), file=text_file)
            else:
                yield _make_csv_writer(text_file, class_names, is_stdout=path is None)
        finally:
            text_file.detach()  # otherwise the wrapper would close `binary_file`


def _make_csv_writer(file: TextIO, class_names: Sequence[str], is_stdout: bool) -> RowWriter:
    """Write the header to `file`, and return a function that writes one row."""
    writer = csv.writer(file)
    # A pipe may end at a terminal, so escape sequences are never written to standard output.
    allowed_characters = "" if file.isatty() else "\t" + LAYOUT_CONTROLS

    def format_cell(value: Json) -> Json:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, str):
            return escape_csv_formula(escape_control_characters(value, allowed_characters) if is_stdout else value)
        return value

    def write_row(row: Record) -> None:
        writer.writerow([*(format_cell(row[name]) for name in _SCALAR_COLUMNS), *row["probabilities"].values()])

    writer.writerow(map(format_cell, [*_SCALAR_COLUMNS, *(f"probability_{name}" for name in class_names)]))
    return write_row
