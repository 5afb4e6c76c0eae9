"""The comparisons of a sweep: which settings and detectors a table shows, and the baseline of each."""

import math
import os
from typing import NamedTuple

from maha_jax.base.paths import AnyPath
from maha_jax.base.types import Record
from maha_jax.report.aggregate import Metrics, average_differences, average_metrics, get_metrics
from maha_jax.report.page import Gallery
from maha_jax.report.tables import get_detector_title, select_primary_detector

_SETTING_HEADER = "Setting"


class FinishedRun(NamedTuple):
    """The contents of a run directory that a sweep's report uses."""

    directory: AnyPath
    results: Record
    training_log: list[Record]
    gallery: Gallery | None


FinishedRuns = dict[str, dict[int, FinishedRun]]  # [setting name][seed]


class Entry(NamedTuple):
    """One detector in one setting, over the seeds."""

    setting: str
    detector: str  # "" for the network and the deployed model alone
    title: str  # the detector's
    labels: dict[str, str]  # the setting's value on each axis that can affect the detector
    metrics: Metrics  # including those of the network and the deployed model
    baseline: str | None  # the name of the setting that `differences` are from
    differences: Metrics


class Sweep(NamedTuple):
    """A sweep's finished runs and planned settings. An axis is a key that differs between settings."""

    finished_runs: FinishedRuns  # each setting has at least one
    axis_values: dict[str, dict[str, str]]  # [setting name][axis], also for settings without a finished run
    baseline_name: str

    @property
    def is_grid(self) -> bool:
        """Whether the settings are every combination of the axes' values, unlike those of an ablation."""
        value_counts = (len({values[axis] for values in self.axis_values.values()}) for axis in self.list_axes())
        return math.prod(value_counts) == len(self.axis_values)

    def list_results(self, setting: str | None = None) -> list[Record]:
        """Return the results of each run of `setting`, or of every run."""
        settings = [setting] if setting else self.finished_runs
        return [run.results for name in settings for run in self.finished_runs[name].values()]

    def list_detectors(self, setting: str | None = None) -> list[str]:
        """Return the detectors that any run of `setting`, or any run at all, evaluated."""
        return list(dict.fromkeys(name for results in self.list_results(setting) for name in results["detectors"]))

    def list_axes(self, detector: str = "") -> list[str]:
        """Return the axes without the options of other detectors than `detector`. The first is the compared one."""
        baseline_values = self.axis_values[self.baseline_name]
        axes = [axis for axis in baseline_values if not detector or _get_option_owner(axis) in (None, detector)]
        return sorted(axes, key=lambda axis: (axis, baseline_values[axis]) != ("loss.alpha", "0.0"))

    def find_baseline(self, setting: str, detector: str = "") -> str | None:
        """Return the setting with the baseline's value on the compared axis and those of `setting` on the others."""
        baseline = self.baseline_name
        if self.is_grid:
            compared_values = {axis: self.axis_values[baseline][axis] for axis in self.list_axes(detector)[:1]}
            expected_values = self.axis_values[setting] | compared_values
            baseline = next(name for name, values in self.axis_values.items() if values == expected_values)
        return None if baseline == setting else baseline

    def label_setting(self, setting: str, detector: str = "") -> dict[str, str]:
        """Return the values of `setting` by axis, without any directory that is common to an axis.

        Outside a grid, the one label is under `_SETTING_HEADER`, and lists the values that differ from the baseline's.
        """
        labels = {}
        for axis in self.list_axes(detector):
            common_prefix = os.path.commonprefix([values[axis] for values in self.axis_values.values()])  # noqa: RUF071
            labels[axis] = self.axis_values[setting][axis][common_prefix.rfind("/") + 1 :] or "none"
        if self.is_grid and self.list_axes():
            return labels
        values, baseline_values = self.axis_values[setting], self.axis_values[self.baseline_name]
        changed_labels = {axis: label for axis, label in labels.items() if values[axis] != baseline_values[axis]}
        return {_SETTING_HEADER: format_labels(changed_labels) or self.baseline_name}

    def build_entry(self, setting: str, detector: str, baseline_detector: str | None = None) -> Entry:
        """Return the statistics of `detector` in `setting`. The baseline has the same detector by default."""

        def get_metrics_by_seed(name: str | None, detector: str) -> dict[int, Metrics]:
            runs = self.finished_runs.get(name or "", {})
            return {
                seed: get_metrics(run.results, "") | get_metrics(run.results, detector) for seed, run in runs.items()
            }

        baseline = self.find_baseline(setting, detector)
        metrics = get_metrics_by_seed(setting, detector)
        differences = average_differences(metrics, get_metrics_by_seed(baseline, baseline_detector or detector))
        labels = self.label_setting(setting, detector)
        title = get_detector_title(self.list_results(setting)[0], detector)
        return Entry(setting, detector, title, labels, average_metrics(metrics), baseline, differences)

    def list_entries(self, detector: str) -> list[Entry]:
        """Return an entry of `detector` for each distinct combination of the values that can affect it."""
        entries: dict[tuple[str, ...], Entry] = {}
        for setting in self.finished_runs:
            if not detector or detector in self.list_detectors(setting):
                entry = self.build_entry(setting, detector)
                entries.setdefault(tuple(entry.labels.values()), entry)
        return list(entries.values())

    def list_main_comparisons(self) -> list[list[Entry]]:
        """Return the entries of each detector whose options are an axis, or else of each setting's primary detector."""
        owners = dict.fromkeys(map(_get_option_owner, self.list_axes()))
        if comparisons := [self.list_entries(name) for name in owners if name in self.list_detectors()]:
            return comparisons
        detectors = {
            setting: select_primary_detector(
                self.list_results(setting)[0] | {"detectors": self.list_detectors(setting)}
            )
            for setting in self.finished_runs
        }
        # On a `predict.detector` axis, the baseline shows another detector.
        return [
            [
                self.build_entry(name, detectors[name], detectors.get(self.find_baseline(name) or ""))
                for name in detectors
            ]
        ]


def _get_option_owner(axis: str) -> str | None:
    """Return DETECTOR if `axis` is `eval.DETECTOR.OPTION`."""
    section, *names = axis.split(".")
    return names[0] if section == "eval" and len(names) > 1 else None


def format_labels(labels: dict[str, str]) -> str:
    """Return `labels` as "KEY=VALUE, KEY=VALUE", without the first component of a dotted key."""
    return labels.get(_SETTING_HEADER) or ", ".join(f"{key.split('.', 1)[-1]}={value}" for key, value in labels.items())
