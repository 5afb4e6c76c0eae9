"""Plotting functions. Each takes arrays and returns a Matplotlib figure sized for one column of a paper."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import matplotlib
import numpy as np
import scipy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import PercentFormatter

from maha_jax.base.types import ArrayLike, Json, Options

# The Okabe-Ito palette, which colour-blind readers can distinguish.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_STYLE: Json = {
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "lines.linewidth": 1.4,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_COLOURS),
    "pdf.fonttype": 42,  # journals do not accept Type 3 fonts
    "text.usetex": False,
}
_MAX_POINTS = 1500
_MAX_SPARSE_POINTS = 400  # for markers that must not overlap much
_MAX_LABEL_LENGTH = 40
Series = Mapping[str, tuple[ArrayLike, ...]]  # a pair of arrays for each legend label


def use_report_style() -> AbstractContextManager[None]:
    """Return a context manager that applies the report's style. Create and encode figures inside it."""
    return matplotlib.rc_context(_STYLE)


def _create_figure(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.4, 3.2), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    return figure, axes


def _add_legend(axes: Axes | Figure, handles: Sequence[Json], labels: Iterable[str], **options: Json) -> None:
    """Add a legend. `labels` come from users, so `$` must not start a formula, nor a leading `_` hide an entry."""
    legend = axes.legend(handles, ["."] * len(handles), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        truncated_label = label if len(label) <= _MAX_LABEL_LENGTH else "…" + label[1 - _MAX_LABEL_LENGTH :]
        text.set(text=truncated_label, parse_math=False)


def _subsample_rows(values: ArrayLike, max_count: int = _MAX_POINTS) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows of `values`."""
    row_indices = np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(int)
    return np.asarray(values)[row_indices]


def plot_lines(series: Series, xlabel: str, ylabel: str, *, percent_axes: str = "", log_scale: bool = False) -> Figure:
    """Return a figure with one line per entry of `series`.

    Args:
        series: (x [n], y [n]) by legend label. A single line with the label "" has no legend.
        xlabel: The label of the x axis.
        ylabel: The label of the y axis.
        percent_axes: The axes that show fractions as percentages: "", "x", "y" or "xy".
        log_scale: Whether to use a logarithmic y axis, provided that every line has a positive value.
    """
    figure, axes = _create_figure(xlabel, ylabel)
    handles = []
    for x, y in series.values():
        handles += axes.plot(_subsample_rows(x), _subsample_rows(y), marker="o" if len(x) == 1 else "")
    if "x" in percent_axes:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if "y" in percent_axes:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if log_scale and all(np.any(np.asarray(y) > 0) for _, y in series.values()):
        axes.set_yscale("log")
    if list(series) != [""]:
        _add_legend(axes, handles, series)
    return figure


def plot_histograms(samples: Mapping[str, np.ndarray], xlabel: str, threshold: float | None = None) -> Figure:
    """Return a figure with a normalised histogram of each sample, over common bins that omit the extreme tails.

    The x axis is linear across the first sample and logarithmic beyond it, so that distant outliers do not
    compress the first sample into one bin.

    Args:
        samples: Values [n] by legend label. The histogram of the first is filled.
        xlabel: The label of the x axis.
        threshold: The value that accepts 95% of the first sample, to mark with a dotted line.
    """
    figure, axes = _create_figure(xlabel, "fraction of the set")
    reference = np.asarray(next(iter(samples.values())), np.float64)
    centre = np.median(reference)
    width = np.ptp(np.percentile(reference, [10, 90])) or 1

    def convert_to_position(value: ArrayLike) -> np.ndarray:
        return np.arcsinh((value - centre) / width)

    def convert_to_value(position: ArrayLike) -> np.ndarray:
        return centre + width * np.sinh(position)

    value_ranges = np.array([np.percentile(values, [0.5, 99.8]) for values in samples.values()], np.float64)
    position_ranges = convert_to_position(value_ranges)
    bin_count = int(np.clip(2 * np.sqrt(len(reference)), 16, 40))
    bin_edges = convert_to_value(np.histogram_bin_edges(position_ranges, bin_count))

    handles: list[Artist] = []
    for index, values in enumerate(samples.values()):
        counts, _ = np.histogram(values, bin_edges)
        style: Options = {"fill": True, "alpha": 0.35} if index == 0 else {"fill": False, "alpha": 1}
        colour = _COLOURS[index % len(_COLOURS)]
        handles.append(axes.stairs(counts / len(values), bin_edges, color=colour, lw=1.2, **style))

    axes.set_xscale("function", functions=(convert_to_position, convert_to_value))
    decimals = 1 - int(np.floor(np.log10(width)))
    ticks = convert_to_value(np.linspace(position_ranges.min(), position_ranges.max(), 6)).round(decimals)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))

    labels = list(samples)
    if threshold is not None:
        handles.append(axes.axvline(threshold, color="black", linestyle=":", linewidth=1))
        labels.append("accepts 95%")
    _add_legend(axes, handles, labels, loc="lower center", bbox_to_anchor=(0.45, 1), ncols=3, columnspacing=1)
    return figure


def plot_chi_squared_qq(distances: np.ndarray, dim: int) -> Figure:
    """Return a Q-Q plot of squared Mahalanobis `distances` [n] against χ² with `dim` degrees of freedom."""
    figure, axes = _create_figure(f"χ² quantile, {dim} degrees of freedom", "squared Mahalanobis distance")
    probabilities = _subsample_rows((np.arange(len(distances)) + 0.5) / len(distances), _MAX_SPARSE_POINTS)
    expected = scipy.special.chdtri(dim, 1 - probabilities)
    observed = _subsample_rows(np.sort(distances), _MAX_SPARSE_POINTS)
    handles = axes.plot(expected, observed, ".", markersize=3) + axes.plot(expected, expected, "k-", linewidth=0.8)
    _add_legend(axes, handles, ["test images", "if Gaussian"])
    return figure


def plot_feature_scatter(
    points: np.ndarray, labels: np.ndarray, class_names: Sequence[str], outlier_points: Mapping[str, np.ndarray]
) -> Figure:
    """Return a scatter plot of test features, coloured by class, and of outlier features.

    Args:
        points: Projected test features [n, 2].
        labels: Their class indices [n].
        class_names: The legend labels. They are omitted if there are more classes than colours.
        outlier_points: Projected features [m, 2] of at most two outlier groups, by name.
    """
    figure, axes = _create_figure("first principal direction", "second principal direction")
    handles = []
    for group_points, marker, colour in zip(outlier_points.values(), "x+", ("#111111", "#8a8a8a"), strict=False):
        x, y = _subsample_rows(group_points, _MAX_SPARSE_POINTS).T
        handles.append(axes.scatter(x, y, s=7, marker=marker, color=colour, linewidths=0.5, zorder=3))

    colour_map = matplotlib.colormaps["tab10"]
    x, y = _subsample_rows(points).T
    axes.scatter(x, y, s=6, c=colour_map(_subsample_rows(labels) % colour_map.N), linewidths=0, alpha=0.7)

    legend_classes = class_names if len(class_names) <= colour_map.N else []
    handles += [axes.scatter([], [], s=8, color=colour_map(label)) for label in range(len(legend_classes))]
    legend_labels = [*outlier_points, *(name[:16] for name in legend_classes)]
    _add_legend(
        axes, handles, legend_labels, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=1.8, handletextpad=0.1
    )
    return figure


def plot_error_bars(tick_labels: Sequence[str], panels: Mapping[str, Series], xlabel: str, ylabel: str) -> Figure:
    """Return a figure with panels side by side, each with lines of error bars over one axis of a sweep.

    Args:
        tick_labels: The n values of the sweep's axis.
        panels: By title, (means [n], standard deviations [n]) by legend label. They are fractions, shown as
            percentages. Every panel has the same labels, and a single line with the label "" has no legend.
        xlabel: The label of the x axis.
        ylabel: The label of the y axis.
    """
    labels = list(next(iter(panels.values())))
    legend_column_count = 2 if max(map(len, labels)) <= _MAX_LABEL_LENGTH // 2 + 8 else 1
    max_tick_length = min(max(map(len, tick_labels)), _MAX_LABEL_LENGTH)
    is_rotated = len(tick_labels) * max_tick_length * len(panels) > 44
    height = 2.9 + 0.17 * len(labels) / legend_column_count + 0.07 * max_tick_length * is_rotated
    figure = Figure(figsize=(max(4.4, 2.4 * len(panels)), height), layout="constrained")
    positions = np.arange(len(tick_labels))
    for index, (title, series) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        offsets = 0.2 * ((np.arange(len(series)) + 0.5) / len(series) - 0.5)  # so that error bars do not coincide
        handles = [
            axes.errorbar(positions + offset, means, stds, marker="o", markersize=4, capsize=3)
            for offset, (means, stds) in zip(offsets, series.values(), strict=True)
        ]
        axes.set_xticks(
            positions, [label[-_MAX_LABEL_LENGTH:] for label in tick_labels], parse_math=False, rotation=90 * is_rotated
        )
        axes.set_xlim(-0.3, len(positions) - 0.7)
        axes.set_title(title[-_MAX_LABEL_LENGTH // 2 :], fontsize="medium", parse_math=False)
        axes.set_xlabel(xlabel, parse_math=False)
        axes.set_ylabel(ylabel if index == 1 else "", parse_math=False)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if labels != [""]:
        _add_legend(figure, handles, labels, loc="outside upper center", ncols=legend_column_count)
    return figure


def encode_figure(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return the contents of `stem`.png, for the page, and of `stem`.pdf, for papers, by file name."""
    files = {}
    for suffix in ("png", "pdf"):
        with warnings.catch_warnings(), io.BytesIO() as buffer:
            warnings.filterwarnings("ignore", "Glyph .* missing from font")  # labels may be in any script
            figure.savefig(buffer, format=suffix, dpi=200)
            files[f"{stem}.{suffix}"] = buffer.getvalue()
        figure.set_layout_engine("none")  # reuse the layout that the first save computed
    return files
