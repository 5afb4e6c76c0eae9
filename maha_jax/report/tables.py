"""Tables of an evaluation's results, and the text summary that commands print.

In this module `results` is the content of a `results.json`.
"""

from collections.abc import Sequence

from maha_jax.base.types import Record
from maha_jax.data.notes import make_notes
from maha_jax.ood.detectors import DETECTORS
from maha_jax.ood.metrics import HEADLINE_METRICS, METRIC_NAMES
from maha_jax.report.advice import advise_on_shipping
from maha_jax.report.aggregate import Metrics, get_metrics
from maha_jax.report.latex import format_latex
from maha_jax.report.table import METRIC_STYLES, Column, Table, format_csv, list_set_columns, tabulate_metrics

METRIC_LEGEND = "Percentages. " + "\n".join(
    f"{style.name}, or {metric}: {style.definition}." for metric, style in METRIC_STYLES.items() if "fpr" in metric
)
CSV_KEY_COLUMNS = ("detector", "set", "metric", "id_images", "set_images")
_SHIFT_METRICS = ("accuracy", "reject_rate", "aurc", "deployed_reject_rate", "accepted_accuracy")
SHIFT_COLUMNS = [Column(metric, "") for metric in _SHIFT_METRICS]


def get_detector_title(results: Record, name: str) -> str:
    """Return the title of detector `name`. That of a plugin's detector is stored, so the plugin need not be loaded."""
    plugin_detectors = results.get("config", {}).get("plugins", {}).get("detectors", {})
    return DETECTORS[name].title if name in DETECTORS else plugin_detectors.get(name, {}).get("title", name)


def select_primary_detector(results: Record) -> str:
    """Return the deployed detector if it was evaluated, or else the paper's RMD, or else the first."""
    candidates = (results.get("default_detector", ""), "rmd", *results["detectors"])
    return next(name for name in candidates if name in results["detectors"])


def describe_image_counts(results: Record) -> str:
    """Return a line with the number of images in each set."""
    counts = results["counts"]
    descriptions = [f"in-distribution {counts['id']:,}"]
    for group, set_names in results["groups"].items():
        descriptions.append(f"{group}: " + ", ".join(f"{name} {counts[name]:,}" for name in set_names))
    return "Images: " + "; ".join(descriptions)


def list_csv_keys(results: Record, detector: str, set_name: str, metric: str) -> list[object]:
    """Return the cells under `CSV_KEY_COLUMNS`. A shifted set and an outlier set may have the same name."""
    is_shifted = metric in _SHIFT_METRICS and set_name != "id"
    image_count = results["shifted"][set_name]["count"] if is_shifted else results["counts"][set_name]
    return [detector, set_name, metric, results["counts"]["id"], image_count]


def describe_tuning(results: Record) -> list[str]:
    """Return a list with a sentence on the options that validation outliers selected, if there are any."""
    choices = [
        f"{get_detector_title(results, name)} {key}={value}"
        for name, candidates in results.get("tuning", {}).items()
        for key, value in results["options"][name].items()
        if any(candidate["options"][key] != value for candidate in candidates)
    ]
    return [f"Chosen on validation outliers: {', '.join(choices)}."] if choices else []


def _list_detector_rows(results: Record) -> list[tuple[list[str], Metrics]]:
    return [([get_detector_title(results, name)], get_metrics(results, name)) for name in results["detectors"]]


def remove_intervals(metrics: Metrics) -> Metrics:
    """Return `metrics` without their intervals."""
    return {key: estimate._replace(interval=None) for key, estimate in metrics.items()}


def tabulate_detectors(results: Record) -> list[Table]:
    """Return the paper's Table 1: each detector's mean over the near sets, and over the far sets."""
    columns = list_set_columns(results["groups"], HEADLINE_METRICS, has_sets=False)
    rows = [(labels, remove_intervals(metrics)) for labels, metrics in _list_detector_rows(results)]
    return tabulate_metrics(describe_image_counts(results), ["Detector"], rows, columns)


def select_set(metrics: Metrics, set_name: str) -> Metrics:
    """Return the `metrics` of one set under the set name "", as a row of a table that has a row for each set."""
    return {("", metric): estimate for (name, metric), estimate in metrics.items() if name == set_name}


def tabulate_outlier_sets(results: Record, detector: str, metrics: Sequence[str] = METRIC_NAMES) -> list[Table]:
    """Return the `metrics` of `detector` on each outlier set, with 95% bootstrap intervals."""
    counts = results["counts"]
    labels_by_set: dict[str, list[str]] = {}
    for group, set_names in results["groups"].items():
        labels_by_set |= {name: [f"{name} ({group})", f"{counts[name]:,}"] for name in set_names}
        if len(set_names) > 1:
            labels_by_set[group] = [f"mean of {group}", f"{counts[group]:,}"]
    title = (
        f"{get_detector_title(results, detector)} against {counts['id']:,} in-distribution images, with 95% intervals"
    )
    rows = [(labels, select_set(get_metrics(results, detector), name)) for name, labels in labels_by_set.items()]
    columns = [Column(metric, "") for metric in metrics]
    return tabulate_metrics(title, ["Set", "Images"], rows, columns, highlight_best=False)


def label_shifted_sets(results: Record) -> dict[str, list[str]]:
    """Return the title and the image count of each shifted set, after those of the clean set if there is any."""
    shifted = results.get("shifted", {})
    return {name: ["Clean" if name == "id" else name, f"{values['count']:,}"] for name, values in shifted.items()}


def tabulate_shifted_sets(results: Record, detector: str) -> list[Table]:
    """Return the accuracy, and the reject rate and AURC of `detector`, on the clean set and on each shifted set."""
    metrics = remove_intervals(get_metrics(results, "") | get_metrics(results, detector))  # only the clean set has any
    rows = [(labels, select_set(metrics, name)) for name, labels in label_shifted_sets(results).items()]
    title = f"{get_detector_title(results, detector)} under covariate shift, in percent."
    return tabulate_metrics(title, ["Set", "Images"], rows, SHIFT_COLUMNS, highlight_best=False)


def tabulate_full_spectrum(results: Record, *, has_sets: bool) -> list[Table]:
    """Return each detector's full-spectrum AUROC. `has_sets` is as for `list_set_columns`."""
    columns = list_set_columns(results["groups"], ["full_spectrum_auroc"], has_sets=has_sets)
    title = "Outlier detection under covariate shift, in percent."
    return tabulate_metrics(title, ["Detector"], _list_detector_rows(results), columns)


def format_summary_files(results: Record) -> dict[str, str]:
    """Return the contents of `summary.tex` and `summary.csv`, by file suffix."""
    accuracy = "" if results["accuracy"] is None else f" (accuracy {results['accuracy']:.1%})"
    title = (
        f"Detectors on {results['counts']['id']:,} in-distribution images{accuracy}, in percent, with 95% intervals."
    )
    columns = [*list_set_columns(results["groups"], HEADLINE_METRICS, has_sets=True), Column("aurc", "id")]
    caption = " ".join([title, *describe_tuning(results)])
    tables = [
        *tabulate_metrics(caption, ["Detector"], _list_detector_rows(results), columns),
        *tabulate_shifted_sets(results, select_primary_detector(results)),
        *tabulate_full_spectrum(results, has_sets=True),
    ]
    rows = [
        [*list_csv_keys(results, detector, set_name, metric), estimate.mean, *(estimate.interval or (None, None))]
        for detector in ("", *results["detectors"])
        for (set_name, metric), estimate in get_metrics(results, detector).items()
    ]
    return {"tex": format_latex(tables), "csv": format_csv([[*CSV_KEY_COLUMNS, "value", "low", "high"], *rows])}


def tabulate_abstention(results: Record) -> Table | None:
    """Return the target and the measured reject rates, or None if `results` has no abstention measurements."""
    abstention = results.get("abstention", {})
    if "overall" not in abstention:
        return None

    def format_percent(fraction: float | None) -> str:
        return "not measured" if fraction is None else f"{100 * fraction:.1f}"

    overall = abstention["overall"]
    rows = [
        [
            "in-distribution",
            f"{overall['images']:,}",
            f"at most {100 * abstention['reject_rate']:g}",
            format_percent(overall["refused"]),
            format_percent(overall["accuracy_when_accepted"]),
        ]
    ]
    for name, metrics in abstention["outliers"].items():
        rows.append([f"{name} (outliers)", f"{metrics['images']:,}", "", format_percent(1 - metrics["accepted"]), ""])

    image_count = abstention["calibration_images"]
    if abstention["tested_on_calibration_images"]:
        calibration_set = f"these same {image_count:,} images"
    else:
        calibration_set = f"{image_count:,} other images"
    title = (
        f"Abstaining with {get_detector_title(results, results['default_detector'])}, calibrated on {calibration_set}. "
        "The target reject rate holds on average over calibration sets."
    )
    headers = ["set", "images", "% rejected,\ntarget", "% rejected,\nmeasured", "% correct\nwhen accepted"]
    return Table(title, headers, rows)


def list_warnings(results: Record) -> list[str]:
    """Return a message for each condition that affects how the metrics in `results` should be read."""
    warnings = [
        f"{len(description['unreadable'])} unreadable images were excluded from {set_name}."
        for set_name, description in results["data"].items()
        if description["unreadable"]
    ]
    if problem := results.get("abstention", {}).get("problem"):
        warnings.append(f"The model cannot abstain yet. {problem}")
    if results.get("step") != results.get("total_steps"):
        warnings.append(f"Training is not finished: this is step {results['step']} of {results['total_steps']}.")
    return warnings


def format_results_summary(results: Record) -> str:
    """Return the plain-text summary of `results`: warnings, accuracy, shipping advice and the main tables."""
    paragraphs = list_warnings(results)
    if results["accuracy"] is not None:
        paragraphs.append(f"Accuracy: {100 * results['accuracy']:.2f}% of {results['counts']['id']:,} images")

    small_classes = results.get("abstention", {}).get("classes_with_too_few_images", [])
    paragraphs += map(
        str, make_notes("Classes that share a threshold, as some have too few held-out images", small_classes)
    )

    if abstention_table := tabulate_abstention(results):
        advice = advise_on_shipping(results)
        paragraphs.append("\n".join([advice.headline, *(f"- {step}" for step in advice.steps)]))
        paragraphs.append(abstention_table.format_text())
    primary_detector = select_primary_detector(results)
    tables = [
        *tabulate_detectors(results),
        *tabulate_outlier_sets(results, primary_detector, HEADLINE_METRICS),
        *tabulate_shifted_sets(results, primary_detector),
        *tabulate_full_spectrum(results, has_sets=False),
    ]
    paragraphs += [*(table.format_text() for table in tables), *describe_tuning(results)]
    if results["groups"]:
        paragraphs.append(METRIC_LEGEND)
    return "\n" + "\n\n".join(paragraphs)
