"""The table model that every output format shares, and the step from metrics to its cells."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from maha_jax.base.files import escape_csv_formula
from maha_jax.report.aggregate import Metrics


class MetricStyle(NamedTuple):
    """How a metric is displayed. Every metric is a fraction, and is shown as a percentage."""

    title: str  # ends with ↑ or ↓ if a higher or a lower value is better
    definition: str = ""
    decimal_count: int = 1

    @property
    def name(self) -> str:
        """The title without its arrow."""
        return self.title.rstrip(" ↑↓")


METRIC_STYLES = {
    "accuracy": MetricStyle("Accuracy ↑"),
    "auroc": MetricStyle("AUROC ↑"),
    "fpr95_id_positive": MetricStyle(
        "FPR95 (ID) ↓", "outliers accepted when 95% of in-distribution images are accepted"
    ),
    "fpr95_ood_positive": MetricStyle(
        "FPR95 (OOD) ↓", "in-distribution images rejected when 95% of outliers are rejected"
    ),
    "aupr_in": MetricStyle("AUPR-In ↑"),
    "aupr_out": MetricStyle("AUPR-Out ↑"),
    "aurc": MetricStyle("AURC ↓", "the area under the risk-coverage curve", 2),
    "full_spectrum_auroc": MetricStyle("Full-spectrum AUROC ↑", "shifted images also count as in-distribution"),
    "reject_rate": MetricStyle("Rejected at 95% TPR", "at the threshold that accepts 95% of the clean set"),
    "deployed_reject_rate": MetricStyle("Rejected as deployed"),
    "accepted_accuracy": MetricStyle("Accuracy when accepted ↑"),
    "deployed_accept_rate": MetricStyle("Outliers accepted ↓"),
}
MISSING_CELL = "–"


class Table(NamedTuple):
    """Formatted cells, independent of the output format. page.html reads these attributes by name."""

    title: str
    headers: list[str]  # a newline separates the levels of a header, from the outermost
    rows: list[list[str]]
    label_column_count: int = 1  # the leading columns that hold names rather than numbers
    best_cells: frozenset[tuple[int, int]] = frozenset()  # the (row index, column index) of each cell to highlight
    is_confusion_matrix: bool = False  # whether row i and column i + 1 are the same class

    def format_text(self) -> str:
        """Return the title and the table as plain text."""
        return f"{self.title}\n{self._format_cells('simple')}"

    def format_markdown(self) -> str:
        """Return the title and the table as escaped Markdown."""
        rows = [[escape_markdown(cell) for cell in row] for row in self.rows]
        for row_index, column_index in self.best_cells:
            rows[row_index][column_index] = f"**{rows[row_index][column_index]}**"
        headers = [escape_markdown(header).replace("\n", " ") for header in self.headers]
        return f"{escape_markdown(self.title)}\n\n{self._replace(headers=headers, rows=rows)._format_cells('pipe')}\n"

    def _format_cells(self, table_format: str) -> str:
        alignments = ["left" if index < self.label_column_count else "right" for index in range(len(self.headers))]
        return tabulate(self.rows, self.headers, table_format, colalign=alignments, disable_numparse=True)


class Column(NamedTuple):
    """One metric on one set."""

    metric: str
    set_name: str
    subheaders: tuple[str, ...] = ()  # the header's levels below the metric's title


def list_set_columns(groups: Mapping[str, Sequence[str]], metrics: Sequence[str], *, has_sets: bool) -> list[Column]:
    """Return each metric's columns: the groups' means, or with `has_sets` every set and each mean of several sets."""
    subheaders: dict[str, tuple[str, ...]] = {}
    for group, set_names in groups.items():
        heading = f"{group.capitalize()} OOD"
        if has_sets:
            subheaders |= {name: (heading, name.replace("\n", " ")) for name in set_names}
        if not has_sets or len(set_names) > 1:
            subheaders[group] = (heading, "Mean") if has_sets else (heading,)
    return [Column(metric, name, levels) for metric in metrics for name, levels in subheaders.items()]


def tabulate_metrics(
    title: str,
    label_headers: Sequence[str],
    rows: Sequence[tuple[Sequence[str], Metrics]],
    columns: Sequence[Column],
    *,
    highlight_best: bool = True,
    signed: bool = False,
) -> list[Table]:
    """Return a list with the table of `rows` by `columns`, or an empty list if no cell has a value.

    Args:
        title: The table's caption.
        label_headers: The headers of the leading columns.
        rows: The labels and the metrics of each row.
        columns: Those without any value are omitted, and so are such rows.
        highlight_best: Whether to mark each column's best value, and every value that is displayed as equal to it.
        signed: Whether positive values have a plus sign.
    """
    columns = [column for column in columns if any((column.set_name, column.metric) in row[1] for row in rows)]
    rows = [row for row in rows if any((column.set_name, column.metric) in row[1] for column in columns)]
    headers = list(label_headers)
    cells = [list(labels) for labels, _ in rows]
    best_cells = set()
    for column in columns:
        style = METRIC_STYLES[column.metric]
        number_format = f"{'+' if signed else ''}z.{style.decimal_count}f"
        displayed_values = {}
        for row_index, (_, metrics) in enumerate(rows):
            estimate = metrics.get((column.set_name, column.metric))
            cells[row_index].append(estimate.format_mean_and_std(100, number_format) if estimate else MISSING_CELL)
            if estimate:
                displayed_values[row_index] = round(100 * estimate.mean, style.decimal_count)
        select_best = {"↑": max, "↓": min}.get(style.title[-1])
        if highlight_best and select_best and len(displayed_values) > 1:
            best_value = select_best(displayed_values.values())
            best_cells |= {(index, len(headers)) for index, value in displayed_values.items() if value == best_value}
        headers.append("\n".join([style.title, *column.subheaders]))
    return [Table(title, headers, cells, len(label_headers), frozenset(best_cells))] if rows else []


def escape_markdown(text: str) -> str:
    """Return `text` with a backslash before each character that Markdown would interpret."""
    return re.sub(r"[\\`*|<>\[\]$&]|(?<!\w)_", r"\\\g<0>", text)


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV. Numbers keep their full precision, None is empty, and no string is a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_csv_formula(value) if isinstance(value, str) else value for value in row] for row in rows
    )
    return buffer.getvalue()
