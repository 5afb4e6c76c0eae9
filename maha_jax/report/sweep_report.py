"""Assemble the report of a sweep, and its summaries as text, Markdown, CSV and LaTeX."""

import itertools
import math
from collections.abc import Iterator, Sequence

from maha_jax.base.types import Record
from maha_jax.ood.metrics import HEADLINE_METRICS
from maha_jax.report import figures
from maha_jax.report.aggregate import Estimate, Metrics, check_comparable, get_metrics
from maha_jax.report.comparison import Entry, Sweep, format_labels
from maha_jax.report.latex import format_latex
from maha_jax.report.page import Report, render_page
from maha_jax.report.plots import Plot, generate_training_plots, render_gallery
from maha_jax.report.table import (
    METRIC_STYLES,
    MISSING_CELL,
    Column,
    Table,
    escape_markdown,
    format_csv,
    list_set_columns,
    tabulate_metrics,
)
from maha_jax.report.tables import (
    CSV_KEY_COLUMNS,
    METRIC_LEGEND,
    SHIFT_COLUMNS,
    describe_image_counts,
    get_detector_title,
    label_shifted_sets,
    list_csv_keys,
    remove_intervals,
    select_set,
)

_MODEL_AXIS_PREFIXES = ("predict.", "data.calibration")  # these change the deployed model's decisions


def build_sweep_report(title: str, sweep: Sweep, failed_runs: list[str]) -> tuple[Report, dict[str, str]]:
    """Compare the settings of a sweep.

    Args:
        title: The page's heading.
        sweep: The finished runs, of which there must be at least one.
        failed_runs: The names of the runs that failed.

    Returns:
        The report, and the text of the summary by file suffix: "txt", "md", "csv" and "tex".

    Raises:
        InputError: If the runs were trained with different software or devices, or if the runs of a setting differ
            in more than their seeds.
    """
    results_by_setting = [
        {str(run.directory): run.results for run in runs.values()} for runs in sweep.finished_runs.values()
    ]
    check_comparable(dict(item for results in results_by_setting for item in results.items()), ("trained_with",))
    for results_by_run in results_by_setting:
        check_comparable(results_by_run, ("config", "data", "groups", "step", "trained_with", "evaluated_with"))

    main_tables, other_tables = _tabulate_sweep(sweep, has_sets=False)
    main_set_tables, other_set_tables = _tabulate_sweep(sweep, has_sets=True)
    warnings = [*(f"Failed, and excluded from all results: {name}." for name in failed_runs), *_list_warnings(sweep)]
    image_counts = " / ".join(dict.fromkeys(map(describe_image_counts, sweep.list_results()))) + "."
    footer = [*warnings, image_counts, METRIC_LEGEND]
    markdown_tables = (table.format_markdown() for table in main_tables + other_tables)
    summary_texts = {
        "txt": "\n\n".join(["", *(table.format_text() for table in main_tables), *footer]),
        "md": "\n".join([*markdown_tables, escape_markdown(" ".join(footer)), ""]),
        "csv": format_csv(_generate_csv_rows(sweep)),
        "tex": format_latex(main_set_tables + other_set_tables),
    }

    first_runs = {setting: next(iter(runs.values())) for setting, runs in sweep.finished_runs.items()}
    logs: dict[str, list[Record]] = {}
    for setting, run in first_runs.items():
        if run.training_log not in logs.values():  # settings may share one training
            logs[format_labels(sweep.label_setting(setting))] = run.training_log
    sections = {"Settings": _generate_setting_plots(sweep), "Training, first seed": generate_training_plots(logs)}
    gallery = render_gallery("sweep", sections)
    run_galleries = {
        f"Figures and images of {setting}, seed {next(iter(sweep.finished_runs[setting]))}": run.gallery
        for setting, run in first_runs.items()
        if run.gallery
    }
    page = render_page(
        gallery,
        title=title,
        subtitle=f"{len(sweep.list_results())} runs of {len(first_runs)} settings. {image_counts}",
        warnings=warnings,
        results=sweep.list_results()[0],
        tables=main_tables,
        collapsed_tables=other_set_tables,
        collapsed_galleries=run_galleries,
    )
    return Report(page, gallery), summary_texts


def _list_warnings(sweep: Sweep) -> list[str]:
    """Return a message for each detector that a run omitted, and for each pair of settings with the same results."""
    has_detector_axis = not {"eval.detectors", "predict.detector"}.isdisjoint(sweep.list_axes())
    warnings = [
        f"{setting}, seed {seed} omitted {get_detector_title(run.results, detector)}, whose statistics exclude it."
        for setting, runs in sweep.finished_runs.items()
        for detector in sweep.list_detectors(setting if has_detector_axis else None)
        for seed, run in runs.items()
        if detector not in run.results["detectors"]
    ]
    metrics = {
        setting: [
            get_metrics(results, name)
            for results in sweep.list_results(setting)
            for name in ("", *results["detectors"])
        ]
        for setting in sweep.finished_runs
    }
    return warnings + [
        f"{first} and {second} gave identical results: the keys in which they differ have no effect."
        for first, second in itertools.combinations(metrics, 2)
        if metrics[first] == metrics[second] and _merge_groups(sweep)
    ]


def _merge_groups(sweep: Sweep) -> dict[str, list[str]]:
    """Return the outlier sets that any run has, by group."""
    groups: dict[str, list[str]] = {}
    for results in sweep.list_results():
        for group, set_names in results["groups"].items():
            groups[group] = list(dict.fromkeys([*groups.get(group, []), *set_names]))
    return groups


def _list_model_columns(sweep: Sweep) -> list[Column]:
    outlier_sets = dict.fromkeys(itertools.chain(*_merge_groups(sweep).values()))
    return [
        Column("deployed_reject_rate", "id", ("In-distribution",)),
        Column("accepted_accuracy", "id", ("In-distribution",)),
        *(Column("deployed_accept_rate", name, (name,)) for name in outlier_sets),
    ]


def _has_model_axis(sweep: Sweep) -> bool:
    return any(axis.startswith(_MODEL_AXIS_PREFIXES) for axis in sweep.list_axes())


def _tabulate_sweep(sweep: Sweep, *, has_sets: bool) -> tuple[list[Table], list[Table]]:
    """Return the tables of what the axes change, and the other tables. `has_sets` is as for `list_set_columns`."""
    groups = _merge_groups(sweep)
    detection_columns = list_set_columns(groups, HEADLINE_METRICS, has_sets=has_sets)
    spectrum_columns = list_set_columns(groups, ["full_spectrum_auroc"], has_sets=has_sets)
    shift_labels = {
        name: label for results in sweep.list_results() for name, (label, _) in label_shifted_sets(results).items()
    }
    main_tables = []
    if _has_model_axis(sweep):
        main_tables += _tabulate_entries(
            "The deployed model", sweep, sweep.list_entries(""), _list_model_columns(sweep)
        )
    for entries in sweep.list_main_comparisons():
        subject = " and ".join(dict.fromkeys(entry.title for entry in entries))
        main_tables += _tabulate_entries(subject, sweep, entries, [Column("accuracy", "id"), *detection_columns])
        subject += " under covariate shift"
        set_entries = [
            entry._replace(
                labels={"Set": label} | entry.labels,
                metrics=remove_intervals(select_set(entry.metrics, name)),
                differences={},
            )
            for name, label in shift_labels.items()
            for entry in entries
        ]
        set_tables = _tabulate_entries(subject, sweep, set_entries, SHIFT_COLUMNS)
        main_tables += [table._replace(best_cells=frozenset()) for table in set_tables]  # the sets do not compete
        main_tables += _tabulate_entries(subject, sweep, entries, spectrum_columns)
    entries = [entry._replace(differences={}) for name in sweep.list_detectors() for entry in sweep.list_entries(name)]
    columns = [*detection_columns, *spectrum_columns, Column("aurc", "id")]
    subject = "Every detector" if len(sweep.list_detectors()) > 1 else entries[0].title
    return main_tables, _tabulate_entries(subject, sweep, entries, columns)


def _tabulate_entries(subject: str, sweep: Sweep, entries: Sequence[Entry], columns: Sequence[Column]) -> list[Table]:
    """Return a table of the metrics of `entries`, and one of their differences if they have any."""

    def build_table(statistic: str, rows: Sequence[tuple[Entry, Metrics]], is_difference: bool) -> list[Table]:
        keys = [(column.set_name, column.metric) for column in columns]
        rows = [(entry, metrics) for entry, metrics in rows if any(key in metrics for key in keys)]
        if not rows:
            return []
        seed_counts = [min(metrics[key].seed_count for key in keys if key in metrics) for _, metrics in rows]
        label_columns = {}
        if len({entry.detector for entry in entries}) > 1:
            label_columns["Detector"] = [entry.title for entry, _ in rows]
        for axis in dict.fromkeys(axis for entry in entries for axis in entry.labels):
            label_columns[axis] = [entry.labels.get(axis, MISSING_CELL) for entry, _ in rows]
        if len(set(seed_counts)) > 1:
            label_columns["Seeds"] = list(map(str, seed_counts))
            spread = "mean ± standard deviation over seeds"
        else:
            spread = f"mean ± standard deviation over {seed_counts[0]} seeds" if seed_counts[0] > 1 else "one seed"
        if any(metrics[key].interval for _, metrics in rows for key in keys if key in metrics):
            spread += "; in brackets, a single run's 95% interval"
        tuned_titles = dict.fromkeys(
            entry.title
            for entry, _ in rows
            if any(entry.detector in results.get("tuning", {}) for results in sweep.list_results(entry.setting))
        )
        title = f"{subject}, {statistic}: {spread}."
        if tuned_titles:
            title += f" Each run chose options on validation outliers for {', '.join(tuned_titles)}."
        labelled_rows = [
            ([cells[index] for cells in label_columns.values()], metrics) for index, (_, metrics) in enumerate(rows)
        ]
        return tabulate_metrics(
            title, list(label_columns), labelled_rows, columns, highlight_best=not is_difference, signed=is_difference
        )

    tables = build_table("in percent", [(entry, entry.metrics) for entry in entries], is_difference=False)
    if compared_entries := [entry for entry in entries if entry.differences]:
        baseline = sweep.baseline_name
        if sweep.is_grid:
            compared_axis, *other_axes = compared_entries[0].labels
            baseline = f"{compared_axis}={sweep.label_setting(baseline)[compared_axis]}"
            baseline += " with the other axes held equal" if other_axes else ""
        rows = [(entry, entry.differences) for entry in compared_entries]
        tables += build_table(f"paired difference from {baseline}, in points", rows, is_difference=True)
    return tables


def _generate_csv_rows(sweep: Sweep) -> Iterator[list[object]]:
    """Yield the header, and a row for each setting, detector, set and metric."""
    statistic_names = ["mean", "std", "seeds", "difference_mean", "difference_std", "paired_seeds", "baseline"]
    yield ["setting", *CSV_KEY_COLUMNS, *statistic_names, "low", "high", *sweep.axis_values[sweep.baseline_name]]
    for setting in sweep.finished_runs:
        results = sweep.list_results(setting)[0]
        network_keys = sweep.build_entry(setting, "").metrics.keys()
        for detector in ("", *sweep.list_detectors(setting)):
            entry = sweep.build_entry(setting, detector)
            for key, value in entry.metrics.items():
                if detector and key in network_keys:
                    continue
                delta = entry.differences.get(key)
                yield [
                    *(setting, *list_csv_keys(results, detector, *key), value.mean, value.std, value.seed_count),
                    *((delta.mean, delta.std, delta.seed_count, entry.baseline) if delta else [None] * 4),
                    *(value.interval or (None, None)),
                    *sweep.axis_values[setting].values(),
                ]


def _generate_setting_plots(sweep: Sweep) -> Iterator[Plot]:
    groups = _merge_groups(sweep)
    comparisons = sweep.list_main_comparisons()
    yield _plot_entries("test_accuracy", sweep, sweep.list_entries(""), [Column("accuracy", "id")])
    for index, entries in enumerate(comparisons if groups else []):
        for metric in HEADLINE_METRICS:
            stem = f"{metric}_{index + 1}" if index else metric
            yield _plot_entries(stem, sweep, entries, list_set_columns(groups, [metric], has_sets=False))
    if _has_model_axis(sweep):
        for metric, columns in itertools.groupby(_list_model_columns(sweep), lambda column: column.metric):
            yield _plot_entries(metric, sweep, sweep.list_entries(""), list(columns))


def _plot_entries(stem: str, sweep: Sweep, entries: Sequence[Entry], columns: Sequence[Column]) -> Plot:
    """Plot one metric over the compared axis, with a panel per column and a line per setting of the other axes."""
    compared_axis, *other_axes = entries[0].labels or [""]  # empty if the swept detector was omitted
    lines: dict[str, dict[str, Metrics]] = {}
    for entry in entries:
        line_label = format_labels({axis: entry.labels[axis] for axis in other_axes})
        lines.setdefault(line_label, {})[entry.labels.get(compared_axis, "")] = entry.metrics
    tick_labels = list(dict.fromkeys(itertools.chain(*sorted(lines.values(), key=len, reverse=True))))

    def get_means_and_stds(line: dict[str, Metrics], column: Column) -> tuple[list[float], list[float]]:
        points = [line.get(tick, {}).get((column.set_name, column.metric), Estimate(math.nan)) for tick in tick_labels]
        return [point.mean for point in points], [point.std or 0 for point in points]

    panels = {
        " ".join(column.subheaders): {label: get_means_and_stds(line, column) for label, line in lines.items()}
        for column in columns
    }
    ylabel = METRIC_STYLES[columns[0].metric].name
    if len({entry.detector for entry in entries}) == 1:
        ylabel = f"{entries[0].title} {ylabel}"
    figure = figures.plot_error_bars(tick_labels, panels, compared_axis, ylabel.strip())
    return Plot(stem, figure, "Mean and standard deviation over seeds.")
