"""Typeset tables for pdflatex and booktabs. A table that exceeds the page of a default `article` is split."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from maha_jax.report.table import METRIC_STYLES, Table

LATEX_PREAMBLE = "% Written by maha_jax, which replaces this file."
# Lengths are in points, in the \small font of a 10-point article.
_TEXT_WIDTH = 345
_COLUMN_GAP = 8
_MAX_LABELS_WIDTH = 180  # of all label columns together
_MAX_HEADER_WIDTH = 62  # over a single column
_MAX_LINE_COUNT = 40  # of a table's headers and rows
_MAX_PENDING_FLOAT_COUNT = 40  # LaTeX stops with an error if it must defer more than 52
# Upper bounds for Computer Modern. Any other character counts as the widest, W.
_CHARACTER_WIDTHS = {
    character: width
    for characters, width in (
        ("ijl.,:;'![] ", 3.1),
        ("frstI()-", 3.7),
        ("0123456789acegoz_/↑↓–", 4.7),
        ("bdhknpquvxyJS", 5.2),
        ("wABCDEFGHKLNOPQRTUVXYZ+=±", 7.3),
    )
    for character in characters
}
_GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu pi rho sigma tau phi chi psi omega"
_ESCAPES = {
    **{character: f"\\{character}" for character in "_&%#${}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ or a rule they would start an argument
    **{character: f"$\\{name}$" for character, name in zip("αβγδεζηθκλμπρστφχψω", _GREEK_NAMES.split(), strict=True)},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r'\texttt{"}', "`": "{}`"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "–": "--"},
}
# The letters, in Unicode's decomposed form, that pdflatex sets in its default font encoding.
_ACCENTED_LETTER = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]|[ßæÆœŒøØłŁ]")


class _Layout(NamedTuple):
    """One column of a table."""

    header_levels: tuple[str, ...]  # from the outermost; as many in each column
    cells: list[str]  # LaTeX
    line_counts: list[int]  # of each cell
    specification: str  # for `tabular`
    cell_width: float
    max_header_width: float  # of the innermost level

    def wrap_header(self, level: int) -> list[str]:
        """Return the lines of the header's `level`. The outer levels may span several columns."""
        is_innermost = level == len(self.header_levels) - 1
        return _wrap_text(self.header_levels[level], self.max_header_width if is_innermost else 2 * _MAX_HEADER_WIDTH)


def format_latex(tables: Iterable[Table]) -> str:
    """Return `tables` as captioned floats, to `\\input` in a document that loads booktabs."""
    floats = [text for table in tables for text in _generate_floats(table)]
    batches = ["\n".join(batch) for batch in itertools.batched(floats, _MAX_PENDING_FLOAT_COUNT)]
    return f"{LATEX_PREAMBLE} It needs \\usepackage{{booktabs}}.\n\n" + "\n\\clearpage\n".join(batches)


def _transliterate_text(text: str) -> str:
    """Replace each character that pdflatex cannot set with its closest ASCII spelling."""

    def convert_character(character: str) -> str:
        is_accented = character <= "ž" and _ACCENTED_LETTER.fullmatch(unicodedata.normalize("NFD", character))
        if " " <= character <= "~" or character in _ESCAPES or is_accented:
            return character
        from anyascii import anyascii

        spelling = anyascii(character)
        return " " if character.isspace() else spelling if spelling.isprintable() else "?"

    return "".join(map(convert_character, unicodedata.normalize("NFC", text)))


def _escape_text(text: str) -> str:
    """Return the LaTeX for the result of `_transliterate_text`."""
    return "".join(_ESCAPES.get(character, character) for character in re.sub("-(?=-)", "-\0", text)).replace(
        "\0", "{}"
    )


def _measure_text(text: str) -> float:
    return sum(_CHARACTER_WIDTHS.get(character, 9.5) for character in text)


def _wrap_text(text: str, max_width: float) -> list[str]:
    """Break `text` into lines after spaces and punctuation, and inside a word that exceeds `max_width` by 25%."""
    lines = [""]
    for word in re.split(r"(?<=[ _/,:-])(?![↑↓])|(?<=\.)(?!\d)", _transliterate_text(text)):
        for piece in [word] if _measure_text(word.rstrip()) <= 1.25 * max_width else word:
            if lines[-1] and _measure_text((lines[-1] + piece).rstrip()) > max_width:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def _stack_lines(lines: Sequence[str], position: str, alignment: str) -> str:
    text = r"\\".join(map(_escape_text, lines))
    return text if len(lines) == 1 else rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _lay_out_columns(table: Table) -> list[_Layout]:
    level_count = max(header.count("\n") for header in table.headers) + 1
    columns = []
    for index, header in enumerate(table.headers):
        levels = (*[""] * level_count, *header.split("\n"))[-level_count:]
        cells = [row[index] for row in table.rows]
        if index < table.label_column_count:
            max_width = _MAX_LABELS_WIDTH / table.label_column_count - _COLUMN_GAP
            wrapped_cells = [_wrap_text(cell, max_width) for cell in cells]
            width = max(_measure_text(line) for lines in wrapped_cells for line in lines)
            texts = [_stack_lines(lines, "t", "l") for lines in wrapped_cells]
            columns.append(
                _Layout(
                    levels,
                    texts,
                    list(map(len, wrapped_cells)),
                    "l",
                    width,
                    min(max_width, max(width, _MAX_HEADER_WIDTH)),
                )
            )
            continue
        # A value and its spread have a `tabular` column each, so that the decimal points align.
        values, _, spreads = zip(*(cell.partition(" ") for cell in cells), strict=True)
        texts = []
        for row_index, (value, spread) in enumerate(zip(values, spreads, strict=True)):
            text = _escape_text(value).replace("-", "$-$") if value[-1].isdigit() else _escape_text(value)
            text = rf"\textbf{{{text}}}" if (row_index, index) in table.best_cells else text
            texts.append(rf"{text} & {{\scriptsize {spread.replace('± ', r'$\pm$')}}}" if spread else f"{text} &")
        width = 1.15 * max(map(_measure_text, values)) + 3 + 0.86 * max(map(_measure_text, spreads))
        specification = r"r@{\ }l"
        if not any(spreads):
            texts, specification = [text.removesuffix(" &") for text in texts], "r"
        columns.append(_Layout(levels, texts, [1] * len(cells), specification, width, max(width, _MAX_HEADER_WIDTH)))
    return columns


def _group_columns(columns: Sequence[_Layout], level: int) -> list[list[_Layout]]:
    """Return the runs of adjacent columns that share one header at `level`. The innermost level is never shared."""
    if level == len(columns[0].header_levels) - 1:
        return [[column] for column in columns]
    return [list(run) for _, run in itertools.groupby(columns, lambda column: column.header_levels[: level + 1])]


def _measure_columns(columns: Sequence[_Layout], level: int = 0) -> float:
    """Return the width of `columns` with their headers from `level` inwards, and with a gap after each column."""
    if level == len(columns[0].header_levels):
        return columns[0].cell_width + _COLUMN_GAP
    return sum(
        max(
            _measure_columns(run, level + 1), *(_measure_text(line) + _COLUMN_GAP for line in run[0].wrap_header(level))
        )
        for run in _group_columns(columns, level)
    )


def _split_columns(columns: list[_Layout], max_width: float, level: int = 0) -> list[list[_Layout]]:
    """Partition `columns` into parts of at most `max_width`, between the outermost headers that allow it."""
    if level == len(columns[0].header_levels) - 1:
        return _split_evenly(columns, lambda part: _measure_columns(part) <= max_width)
    parts: list[list[_Layout]] = []
    for run in _group_columns(columns, level):
        for part in _split_columns(run, max_width, level + 1):
            if parts and _measure_columns(parts[-1] + part) <= max_width:
                parts[-1] += part
            else:
                parts.append(part)
    return parts


def _split_evenly[Item](items: Sequence[Item], is_small_enough: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """Return the fewest runs of nearly equal length that are all small enough, or else single items."""
    for part_count in range(1, len(items) + 1):
        parts = [list(part) for part in itertools.batched(items, math.ceil(len(items) / part_count))]
        if all(map(is_small_enough, parts)):
            break
    return parts


def _format_header(columns: Sequence[_Layout]) -> Iterator[str]:
    """Yield a row for each level of the headers, and rules under those that span columns."""
    for level in range(len(columns[0].header_levels)):
        cells, rules, end_index = [], [], 0
        for run in _group_columns(columns, level):
            span = sum(1 if len(column.specification) == 1 else 2 for column in run)
            end_index += span
            is_plain = span == 1 and run[0].header_levels[level + 1 :] == ()
            text = _stack_lines(run[0].wrap_header(level), "b", run[0].specification if is_plain else "c")
            cells.append(text if is_plain else rf"\multicolumn{{{span}}}{{c}}{{{text}}}")
            if text and run[0].header_levels[level + 1 :]:
                rules.append(rf"\cmidrule(lr){{{end_index - span + 1}-{end_index}}}")
        if any(column.header_levels[level] for column in columns):
            yield " ".join([" & ".join(cells), r"\\", *rules])


def _generate_floats(table: Table) -> Iterator[str]:
    """Yield a float for each part of `table`. Every part repeats the label columns and the headers."""
    columns = _lay_out_columns(table)
    label_columns, value_columns = columns[: table.label_column_count], columns[table.label_column_count :]
    labels_width = _measure_columns(label_columns) if label_columns else 0
    levels = range(len(columns[0].header_levels))
    header_line_count = sum(max(len(column.wrap_header(level)) for column in columns) for level in levels)
    line_counts = [max(counts) for counts in zip(*(column.line_counts for column in columns), strict=True)]
    row_parts = _split_evenly(
        range(len(table.rows)),
        lambda indices: header_line_count + sum(line_counts[index] for index in indices) <= _MAX_LINE_COUNT,
    )
    parts = list(itertools.product(_split_columns(value_columns, _TEXT_WIDTH - labels_width), row_parts))
    for part_number, (column_part, row_indices) in enumerate(parts, 1):
        part_columns = label_columns + column_part
        sentences = [table.title, *(["The best of each column is in bold."] if table.best_cells else [])]
        sentences += [
            f"{style.name}: {style.definition}."
            for style in METRIC_STYLES.values()
            if style.definition and any(style.title in column.header_levels for column in column_part)
        ]
        if len(parts) > 1:
            sentences.append(f"Part {part_number} of {len(parts)}.")
        # Users' names may be longer than a line, and TeX does not hyphenate them.
        fragments = re.split(r"(\S{24})(?=\S)", _transliterate_text(" ".join(sentences)))
        caption = r"\allowbreak{}".join(map(_escape_text, filter(None, fragments)))
        lines = [
            r"\begin{table}[htbp]",
            rf"\caption{{{caption}}}",
            rf"\medskip\centering\small\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2:g}pt}}",
            rf"\begin{{tabular}}{{{' '.join(column.specification for column in part_columns)}}}",
            r"\toprule",
            *_format_header(part_columns),
            r"\midrule",
            *(" & ".join(column.cells[index] for column in part_columns) + r" \\" for index in row_indices),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
        yield "\n".join(lines) + "\n"
