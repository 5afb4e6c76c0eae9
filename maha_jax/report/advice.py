"""Recommend whether to ship a model, and what to do next, from the `abstention` entry of its results."""

from typing import NamedTuple

from maha_jax.base.types import Record
from maha_jax.data.notes import format_items

_MIN_CLASS_ACCURACY = 0.9
_MAX_OUTLIER_ACCEPT_RATE = 0.5


class Advice(NamedTuple):
    """A recommendation on shipping, and the next steps."""

    headline: str
    steps: list[str]  # in descending order of urgency


def advise_on_shipping(results: Record) -> Advice:
    """Return the advice for `results`, the content of a `results.json` that has `abstention.overall`."""
    abstention = results["abstention"]
    defects = _list_defects(abstention)
    pending_checks = _list_pending_checks(results)
    improvements = []
    if small_classes := abstention["classes_with_too_few_images"]:
        improvements.append(f"Add photos of the classes that share a threshold: {format_items(small_classes)}.")

    if defects:
        headline = "Do not ship it yet."
    elif pending_checks:
        headline = "Not verified yet."
    else:
        headline = "It passes every check here."
    return Advice(headline, defects + pending_checks + improvements)


def _list_defects(abstention: Record) -> list[str]:
    """Return a message for each check that a measurement has failed."""
    defects = []
    if accepted_probes := abstention["accepted_probes"]:
        defects.append(
            f"It accepts {', '.join(accepted_probes)}. Try another predict.detector, or start from pretrained weights."
        )

    accuracies = {name: metrics["accuracy_when_accepted"] for name, metrics in abstention["classes"].items()}
    inaccurate_classes = sorted(
        (accuracy, name)
        for name, accuracy in accuracies.items()
        if accuracy is not None and accuracy < _MIN_CLASS_ACCURACY
    )
    if inaccurate_classes:
        class_list = format_items([f"{name} ({accuracy:.0%})" for accuracy, name in inaccurate_classes])
        defects.append(
            f"Add photos of the classes that are under {_MIN_CLASS_ACCURACY:.0%} correct when accepted: {class_list}."
        )

    if _is_above_target_reject_rate(abstention):
        defects.append(
            "It exceeds its target reject rate. Recalibrate on photos like the test set, with update --calibrate."
        )

    accepted_sets = [
        name for name, metrics in abstention["outliers"].items() if metrics["accepted"] > _MAX_OUTLIER_ACCEPT_RATE
    ]
    if accepted_sets:
        defects.append(
            f"It accepts most of {format_items(accepted_sets)}. "
            "Choose a stricter operating point with update --outliers, "
            "or add them as a class."
        )
    return defects


def _is_above_target_reject_rate(abstention: Record) -> bool:
    """Return whether the whole confidence interval of the measured reject rate is above the target."""
    overall = abstention["overall"]
    # A target accuracy rejects additional images by design.
    if overall["refused"] is None or abstention["accuracy"]:
        return False
    lower_bound, _ = overall["refused_interval"]
    return lower_bound > abstention["reject_rate"]


def _list_pending_checks(results: Record) -> list[str]:
    """Return a message for each check that the user has yet to make."""
    abstention = results["abstention"]
    checks = []
    if findings := results.get("audit"):
        checks.append(f"Check the {len(findings):,} training images in audit.csv: they look unrelated or mislabelled.")
    if abstention["tested_on_calibration_images"]:
        checks.append(
            "Measure the reject rate on photos from another day or location: give 40 or more as --config.data.test."
        )
    if not abstention["outliers"]:
        checks.append("Measure how often it accepts an unknown class: give photos of one as --config.data.near.")
    return checks
