"""The opening section of a run's report: shipping advice, key metrics, and errors by class."""

from typing import NamedTuple

from maha_jax.base.types import Record
from maha_jax.evaluation.outputs import PROBE_NAMES
from maha_jax.report.advice import Advice, advise_on_shipping
from maha_jax.report.table import Table

_MAX_MATRIX_CLASSES = 30
_MAX_MATRIX_HEADER_LENGTH = 80  # of all class names together; beyond it the columns are numbered
_MAX_CONFUSION_ROWS = 20
_REJECTED_LABEL = -1  # the predicted label of a rejected image in `abstention.confusion`


class MetricCard(NamedTuple):
    """One prominent value on the page."""

    value: str
    description: str
    detail: str


class Overview(NamedTuple):
    """The content of the opening section, in the order of the page."""

    advice: Advice
    summary: str
    cards: list[MetricCard]
    methodology: str
    tables: list[Table]


def build_overview(results: Record) -> Overview | None:
    """Return the overview of the content of a `results.json`, or None if it has no abstention measurements."""
    abstention = results.get("abstention", {})
    if not abstention.get("overall", {}).get("images"):
        return None
    near_metrics = {name: abstention["outliers"][name] for name in results["groups"].get("near", [])}

    tables = []
    if operating_points := abstention.get("operating_points"):
        tables.append(_tabulate_operating_points(operating_points))
    if abstention["confusion"] and len(abstention["classes"]) <= _MAX_MATRIX_CLASSES:
        tables.append(_tabulate_confusion_matrix(abstention))
    elif abstention["confusion"]:
        tables.append(_tabulate_top_confusions(abstention))
    tables.append(_tabulate_classes(abstention))

    return Overview(
        advice=advise_on_shipping(results),
        summary=_describe_performance(abstention, near_metrics),
        cards=_build_cards(abstention, near_metrics),
        methodology=_describe_methodology(abstention),
        tables=tables,
    )


def _describe_performance(abstention: Record, near_metrics: dict[str, Record]) -> str:
    reject_rate = abstention["overall"]["refused"]
    accuracy = abstention["overall"]["accuracy_when_accepted"]
    if reject_rate is None:
        text = f"It is set to reject {100 * abstention['reject_rate']:g}% of in-distribution images"
    else:
        text = f"It rejects {reject_rate:.0%} of in-distribution images"
    if accuracy is not None:
        text += f", and is correct on {accuracy:.1%} of the rest"
    if not near_metrics:
        return f"{text}. How often it accepts an unknown class is not measured yet."
    max_accept_rate = max(metrics["accepted"] for metrics in near_metrics.values())
    return f"{text}. It accepts up to {max_accept_rate:.0%} of images from unknown classes."


def _describe_methodology(abstention: Record) -> str:
    image_count = abstention["overall"]["images"]
    if not abstention["confusion"]:
        text = f"Measured on {image_count:,} unlabelled calibration images, so the accuracy is unknown."
    elif abstention["tested_on_calibration_images"]:
        text = f"Measured on {image_count:,} training images by cross-validation. They also set the threshold."
    else:
        text = f"Measured on {image_count:,} images that were used for neither training nor calibration."

    target_accuracy = abstention["accuracy"]
    text += (
        f" The threshold is set to reject at most {100 * abstention['reject_rate']:g}% of in-distribution images"
        " (those like the training images), on average."
    )
    if target_accuracy:
        text += f" Likely errors are also rejected, until {100 * target_accuracy:g}% of accepted images are correct."
    if abstention["calibration_error"] is not None:
        text += f" The probabilities' calibration error is {abstention['calibration_error']:.1%}."
    if target_accuracy:
        text += f" {abstention['accuracy_estimate']}"
    return text


def _format_interval(metrics: Record, key: str) -> str:
    low, high = metrics[f"{key}_interval"]
    return f"{100 * low:.1f} to {100 * high:.1f}%"


def _build_card(metrics: Record, key: str, description: str) -> MetricCard:
    if metrics[key] is None:
        return MetricCard("Not measured", description, "It needs images used for neither training nor calibration.")
    return MetricCard(f"{metrics[key]:.1%}", description, f"95% interval: {_format_interval(metrics, key)}")


def _build_cards(abstention: Record, near_metrics: dict[str, Record]) -> list[MetricCard]:
    probe_ratio = f"{len(abstention['accepted_probes'])} of {len(PROBE_NAMES)}"
    cards = [
        _build_card(abstention["overall"], "accuracy_when_accepted", "of accepted images are classified correctly"),
        _build_card(abstention["overall"], "refused", "of in-distribution images are rejected"),
        MetricCard(probe_ratio, "generated images are accepted", "Blank frames, and noise."),
    ]
    for name, metrics in near_metrics.items():
        cards.append(_build_card(metrics, "accepted", f"of the unknown-class images in {name} are accepted"))
    if not near_metrics:
        remedy = "It needs photos of an unknown class. Give some as --config.data.near."
        cards.append(MetricCard("Not measured", "of unknown-class images are accepted", remedy))
    return cards


def _tabulate_operating_points(operating_points: Record) -> Table:
    headers = ["outliers", "images", *(f"rejecting\n{100 * rate:g}%" for rate in operating_points["reject_rates"])]
    rows = [
        [row["set"], f"{row['images']:,}", *(f"{100 * accept_rate:.1f}" for accept_rate in row["accepted"])]
        for row in operating_points["rows"]
    ]
    return Table("Percentage of outliers accepted, by the target reject rate", headers, rows)


def _tabulate_confusion_matrix(abstention: Record) -> Table:
    class_names = list(abstention["classes"])
    counts = {(label, predicted): f"{image_count:,}" for label, predicted, image_count in abstention["confusion"]}
    column_labels = [*range(len(class_names)), _REJECTED_LABEL]
    rows = [
        [f"{label + 1}. {name}", *(counts.get((label, predicted), "") for predicted in column_labels)]
        for label, name in enumerate(class_names)
    ]
    if sum(map(len, class_names)) <= _MAX_MATRIX_HEADER_LENGTH:
        class_headers = class_names
    else:
        class_headers = [str(label + 1) for label in range(len(class_names))]
    headers = ["true class; accepted as", *class_headers, "rejected"]
    return Table("Confusion matrix", headers, rows, is_confusion_matrix=True)


def _tabulate_top_confusions(abstention: Record) -> Table:
    class_names = list(abstention["classes"])
    confusions = sorted(abstention["confusion"], key=lambda cell: cell[2], reverse=True)  # by image count
    rows = [
        [class_names[label], class_names[predicted], f"{image_count:,}"]
        for label, predicted, image_count in confusions
        if predicted not in (label, _REJECTED_LABEL)
    ]
    headers = ["class", "accepted as", "images"]
    return Table("Most frequent confusions", headers, rows[:_MAX_CONFUSION_ROWS], label_column_count=2)


def _tabulate_classes(abstention: Record) -> Table:
    def format_cell(metrics: Record, key: str) -> str:
        return "not measured" if metrics[key] is None else f"{metrics[key]:.1%} ({_format_interval(metrics, key)})"

    small_classes = set(abstention["classes_with_too_few_images"])
    rows = [
        [
            name,
            f"{metrics['images']:,}",
            format_cell(metrics, "accuracy_when_accepted"),
            format_cell(metrics, "refused"),
            "shared" if name in small_classes else "per class",
        ]
        for name, metrics in abstention["classes"].items()
    ]
    return Table("Each class", ["class", "images", "correct when accepted", "rejected", "threshold"], rows)
