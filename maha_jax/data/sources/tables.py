"""`.csv` sources: a column of paths, one of labels, and optionally `group` and `split`."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.data.notes import Note, make_notes
from maha_jax.data.records import LayoutError, Listing, ReadOptions, Source
from maha_jax.data.sources.columns import (
    Table,
    check_label_header,
    identify_columns,
    is_image_filename,
    match_headers,
    split_header,
)
from maha_jax.data.sources.files import ImageFile, build_file_records, locate_image
from maha_jax.data.sources.split_names import parse_split_name
from maha_jax.data.sources.text import read_text

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# What spreadsheets (#N/A, #REF!, #NV), pandas, R and databases write for a missing value. `None` may be a class.
_MISSING_VALUE = re.compile(r"#\w/\w{1,2}|#[\w/¡¿]+[!?]|#NV|#NA|N/A|n/a|NA|<NA>|NaN|nan|NULL|null|\\N")
_FOOTER_TITLES = {"total", "totals", "total:", "grand total", "sum", "count"}  # in the path column; not an image
_SAMPLED_LINE_COUNT = 50  # to choose the delimiter


class Row(NamedTuple):
    """The cells of one row that are used."""

    line_number: int
    path: str = ""
    label: str = ""
    group: str = ""
    split: str = ""


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .csv or .tsv."""
    return parse_path(text).suffix.lower() in (".csv", ".tsv")


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the images by split, sorted by path so that the order of the rows has no effect.

    Raises:
      InputError: if the table is malformed or has an unknown split; a `LayoutError` if its columns are ambiguous.
    """
    path = parse_path(source.location)
    rows, notes = extract_rows(parse_table(path, read_text(path)), options.requires_labels)
    return build_sorted_listing(path, rows, options.requires_labels, notes)


def build_sorted_listing(path: AnyPath, rows: Iterable[Row], requires_labels: bool, notes: tuple[Note, ...]) -> Listing:
    """Return the listing of the table at `path`, with each split sorted by image path."""
    files_by_split, row_notes = group_rows(path, rows, requires_labels)
    splits = {}
    for split_name, image_files in files_by_split.items():
        image_files.sort(key=lambda file: (file.relative_path.replace("/", "\0"), file.class_name))  # by component
        splits[split_name] = build_file_records(str(path), image_files)
    return Listing(splits, row_notes + notes)


def group_rows(
    path: AnyPath, rows: Iterable[Row], requires_labels: bool
) -> tuple[dict[str, list[ImageFile]], tuple[Note, ...]]:
    """Return (the images of the complete `rows` by split name, in order; notes). Row paths are relative to `path`."""
    directory = path.parent
    files_by_split: dict[str, list[ImageFile]] = {"train": []}
    split_names: dict[str, str | None] = {"": "train"}  # by cell
    incomplete_rows = []
    labels: dict[str, str] = {}  # NFC, by cell
    for row in rows:
        if not row.path or (requires_labels and not row.label):
            filename = re.split(r"[/\\]", row.path or row.label)[-1]  # reports must not contain absolute paths
            incomplete_rows.append(f"line {row.line_number} ({filename})")
            continue
        if not requires_labels:
            row = row._replace(label="", split="")
        if row.split not in split_names:
            split_names[row.split] = parse_split_name(row.split)
        split_name = split_names[row.split]
        if split_name is None:
            raise InputError(
                f"{path}, line {row.line_number}: the split {row.split!r} is unknown. Use train, val or test."
            )
        label = labels.setdefault(row.label, unicodedata.normalize("NFC", row.label))
        image_file = ImageFile(*locate_image(directory, row.path), label, unicodedata.normalize("NFC", row.group))
        files_by_split.setdefault(split_name, []).append(image_file)
    if not labels:
        required_cells = "a path and a label" if requires_labels else "a path"
        raise LayoutError(f"{path} has no row with {required_cells}. Fill in a row for each image.")

    spellings: dict[str, list[str]] = {}
    for label in sorted(set(labels.values())):
        spellings.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", label.casefold()), []).append(label)
    similar_labels = (" and ".join(names) for names in spellings.values() if len(names) > 1)
    notes = make_notes("Rows without a path or a label, excluded", incomplete_rows)
    notes += make_notes("Labels that differ only in case or decimals, and are separate classes", similar_labels)
    return files_by_split, notes


def extract_rows(table: Table, requires_labels: bool) -> tuple[Iterator[Row], tuple[Note, ...]]:
    """Validate `table`, and return (its rows, with missing values blank; a note on its unused columns)."""
    _check_quotes(table)
    if requires_labels:
        _check_cell_counts(table)
    columns = identify_columns(table, requires_labels)
    if requires_labels:
        check_label_header(table, columns["label"])
    rows = (
        Row(row.line_number, label=row.path)
        if row.path.lower() in _FOOTER_TITLES
        else Row(row.line_number, *("" if _MISSING_VALUE.fullmatch(cell) else cell for cell in row[1:]))
        for row in select_columns(table, columns)
    )
    unused_columns = (title for index, title in enumerate(table.header) if title and index not in columns.values())
    return rows, make_notes("Unused columns", unused_columns)


def select_columns(table: Table, columns: dict[str, int]) -> Iterator[Row]:
    """Yield each row's cells at the indices `columns`, which are by field of `Row`."""
    for line_number, cells in table.body:
        yield Row(line_number, **{name: cells[index] for name, index in columns.items() if index < len(cells)})


def parse_table(path: AnyPath, text: str) -> Table:
    """Split `text`, the contents of `path`, into cells. Titles above the header and repeated headers are dropped."""
    file = io.StringIO(text, newline="")

    def iterate_lines(delimiter: str) -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        line_number = 1  # where the row starts: a quoted cell may span lines
        try:
            for raw_cells in reader:
                if any(cells := [cell.strip() for cell in raw_cells]):
                    yield line_number, cells
                line_number = reader.line_num + 1
        except csv.Error as error:  # a cell exceeds the size limit
            raise _make_quote_error(path, line_number) from error

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        """The correct delimiter yields the most known headers, and then the most lines with an image's filename."""
        rows = [cells for _, cells in itertools.islice(iterate_lines(delimiter), _SAMPLED_LINE_COUNT) if len(cells) > 1]
        header_count = max((len(match_headers(cells)) for cells in rows), default=0)
        return header_count, sum(any(map(is_image_filename, cells)) for cells in rows)

    header, body = split_header(list(iterate_lines(max(",;\t|", key=score_delimiter))))
    return Table(path, header, [line for line in body if line[1] != header])


def _check_quotes(table: Table) -> None:
    """An unclosed quote makes one cell of the rows that follow it. A caption may span lines, but names no image."""
    for line_number, cells in table.body:
        for cell in cells:
            if ("\n" in cell or "\r" in cell) and any(map(is_image_filename, re.split(r"[,;\t|\r\n]", cell))):
                raise _make_quote_error(table.path, line_number)


def _make_quote_error(path: AnyPath, line_number: int) -> InputError:
    return InputError(
        f'{path}, line {line_number}: a quote (") is not closed, so the cell runs into the next rows. '
        'Quote the whole cell, and double any quote inside it, as in "5"" bolt".'
    )


def _check_cell_counts(table: Table) -> None:
    """A delimiter in an unquoted cell splits that cell, and shifts the cells after it."""
    if not any(table.header):
        return
    column_count = max(index for index, title in enumerate(table.header) if title) + 1
    min_cell_count = min((len(cells) for _, cells in table.body), default=0)
    for line_number, cells in table.body:
        # If the last column is blank, the surplus cell is blank too. Some programs end every row with a delimiter.
        is_shifted = len(cells) > max(len(table.header), min_cell_count) and column_count > 2
        if is_shifted or any(cells[column_count:]):
            raise InputError(
                f"{table.path}, line {line_number}: the row has {len(cells)} cells, and the header {column_count}. "
                'Quote any cell that contains the delimiter, as in "Milk, whole"; or give each column a header.'
            )
