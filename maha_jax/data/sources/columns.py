"""Find a table's header, and the columns that hold its paths, labels, groups and splits."""

import re
from typing import NamedTuple

from maha_jax.base.paths import AnyPath
from maha_jax.data.notes import format_items
from maha_jax.data.records import LayoutError
from maha_jax.data.sources.split_names import tokenize_name
from maha_jax.data.sources.walk import IMAGE_SUFFIXES

_HEADER_PATTERNS = {
    "path": r"(image|img|photo|picture|file)+s?(name|path)?s?|(relative|rel|full)?paths?",
    "label": r"(labels?|class(es)?|category|target)(name)?",
    "group": r"groups?(id|name)?",
    "split": r"split|subset|set|partition",
}
# Words that mark a table's only remaining column as its labels. Any other may hold a patient, a date or a caption.
_LABEL_WORDS = re.compile(
    r"label|[ck]lass?(e|es|ification)?(id|idx|index|name)?\b|[ck]at[eé]gor|tiquet|species|breed|diagnos|defect"
    r"|\b(target|tags?|type|grade|truth|gt|dx|y)\b"
)

type Lines = list[tuple[int, list[str]]]  # (line number, cells) of each row that is not blank


class Table(NamedTuple):
    """The cells of a file, as text."""

    path: AnyPath
    header: list[str]  # empty if there is none
    body: Lines


def is_image_filename(cell: str) -> bool:
    """Return whether `cell` has an image's suffix."""
    return cell.lower().endswith(IMAGE_SUFFIXES)


def match_headers(cells: list[str]) -> dict[str, list[int]]:
    """Return the indices of the cells that match each of `_HEADER_PATTERNS`, if any do."""
    titles = ["".join(tokenize_name(cell)) for cell in cells]
    matches = {
        name: [index for index, title in enumerate(titles) if re.fullmatch(pattern, title)]
        for name, pattern in _HEADER_PATTERNS.items()
    }
    return {name: indices for name, indices in matches.items() if indices}


def split_header(lines: Lines) -> tuple[list[str], Lines]:
    """Return (the header's cells, the lines after it). Titles may precede the header, and there may be no header."""
    image_indices = (index for index, (_, cells) in enumerate(lines) if any(map(is_image_filename, cells)))
    first_image_index = next(image_indices, None)
    for index, (_, cells) in enumerate(lines[:first_image_index]):
        if match_headers(cells) and sum(map(bool, cells)) > 1:
            return cells, lines[index + 1 :]
    if first_image_index == 0 or not lines:
        return [], lines
    body_index = first_image_index or 1
    return lines[body_index - 1][1], lines[body_index:]


def identify_columns(table: Table, requires_labels: bool) -> dict[str, int]:
    """Return column indices by header. Failing that, filenames are the paths, and the remaining column the labels."""
    header, body = table.header, table.body
    candidates = match_headers(header)
    path_columns = candidates.get("path", [])
    filename_columns = {index for _, cells in body for index, cell in enumerate(cells) if is_image_filename(cell)}
    candidates["path"] = sorted(filename_columns.intersection(path_columns) or filename_columns or path_columns)
    non_empty_columns = {index for _, cells in body for index, cell in enumerate(cells) if cell}
    candidates.setdefault("label", sorted(non_empty_columns.difference(*candidates.values())))
    columns = {}
    for name, indices in candidates.items():
        exact_matches = [index for index in indices if index < len(header) and header[index].lower() == name]
        indices = exact_matches or indices
        if len(indices) == 1:
            columns[name] = indices[0]
        elif requires_labels or name == "path":
            raise _make_column_error(table, name)
    return columns


def check_label_header(table: Table, column_index: int) -> None:
    """Raise `LayoutError` if the header at `column_index` does not suggest labels."""
    title = "".join(table.header[column_index : column_index + 1])
    words = " ".join([title.lower(), *tokenize_name(title)])
    if title and not title.isdigit() and "label" not in match_headers([title]) and not _LABEL_WORDS.search(words):
        raise _make_column_error(table, "label")


def _make_column_error(table: Table, name: str) -> LayoutError:
    return LayoutError(
        f"Cannot determine which column of {table.path} holds the {name}s; its headers are: "
        f"{format_items(list(filter(None, table.header))) or 'none'}. Name exactly one column {name!r}."
    )
