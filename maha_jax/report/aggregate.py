"""The metrics of a `results.json` as one flat mapping, and their means and paired differences over seeds."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.types import Options, Record
from maha_jax.config import SOURCE_KEYS, describe_differences, flatten_config

# Sources are compared by their fingerprints under `data`, not by their paths.
_IGNORED_KEYS = {f"config.{key}" for key in ("seed", *SOURCE_KEYS)}


class Estimate(NamedTuple):
    """A metric's value in one run, or its mean over seeds."""

    mean: float
    interval: Sequence[float] | None = None  # (low, high): the 95% interval over images; only for a single run
    std: float | None = None  # the sample standard deviation over seeds; None for a single run
    seed_count: int = 1

    def format_mean_and_std(self, scale: float = 1, number_format: str = ".1f") -> str:
        """Return "mean ± std", "mean [low, high]" or the mean alone, multiplied by `scale`."""
        text = f"{scale * self.mean:{number_format}}"
        if self.std is not None:
            return f"{text} ± {scale * self.std:{number_format.lstrip('+')}}"
        if self.interval:
            low, high = (f"{scale * bound:{number_format}}" for bound in self.interval)
            return f"{text} [{low}, {high}]"
        return text


Metrics = dict[tuple[str, str], Estimate]  # by (set name, metric name)


def get_metrics(results: Record, detector: str) -> Metrics:
    """Return the metrics of `detector` in `results`; for "", those of the network and of the deployed model.

    The mapping is empty if `results` lacks `detector`.
    """
    metrics: Metrics = {}

    def add_metric(set_name: str, metric: str, value: float | None, interval: Sequence[float] | None = None) -> None:
        if value is not None:
            metrics.setdefault((set_name, metric), Estimate(value, interval))

    if detector:
        for set_name, values in results["detectors"].get(detector, {}).items():
            for metric, value in values.items():
                add_metric(set_name, metric, value, results["intervals"][detector][set_name][metric])
        add_metric("id", "aurc", results["aurc"].get(detector))
        for set_name, values in results.get("shifted", {}).items():
            for metric in ("reject_rate", "aurc"):
                add_metric(set_name, metric, values[metric].get(detector))
        for set_name, value in results.get("full_spectrum", {}).get(detector, {}).items():
            add_metric(set_name, "full_spectrum_auroc", value)
        return metrics

    for metric, value in {"accuracy": results["accuracy"], **results.get("gaussianity", {})}.items():
        add_metric("id", metric, value)
    for set_name, values in results.get("shifted", {}).items():
        add_metric(set_name, "accuracy", values["accuracy"])
    abstention = results.get("abstention", {})
    overall = abstention.get("overall", {})
    for metric, key in (("deployed_reject_rate", "refused"), ("accepted_accuracy", "accuracy_when_accepted")):
        add_metric("id", metric, overall.get(key), overall.get(f"{key}_interval"))
    for set_name, values in abstention.get("outliers", {}).items():
        add_metric(set_name, "deployed_accept_rate", values["accepted"], values["accepted_interval"])
    for set_name, values in abstention.get("shifted", {}).items():
        add_metric(set_name, "deployed_reject_rate", values["reject_rate"])
        add_metric(set_name, "accepted_accuracy", values["accepted_accuracy"])
    return metrics


def compute_seed_statistics(values: Iterable[float]) -> Estimate:
    """Return the statistics of `values`, which has one value per seed and must not be empty."""
    sample = list(values)
    return Estimate(statistics.fmean(sample), None, statistics.stdev(sample) if len(sample) > 1 else None, len(sample))


def average_metrics(metrics_by_seed: Mapping[int, Metrics]) -> Metrics:
    """Return each metric's statistics over the seeds that have it. A metric of only one seed keeps its interval."""
    samples: dict[tuple[str, str], list[Estimate]] = {}
    for metrics in metrics_by_seed.values():
        for key, estimate in metrics.items():
            samples.setdefault(key, []).append(estimate)
    return {
        key: compute_seed_statistics(estimate.mean for estimate in sample) if len(sample) > 1 else sample[0]
        for key, sample in samples.items()
    }


def average_differences(metrics_by_seed: Mapping[int, Metrics], baseline_by_seed: Mapping[int, Metrics]) -> Metrics:
    """Return the statistics of each metric's difference from the baseline, over the seeds in which both have it."""
    differences = {}
    for seed, metrics in metrics_by_seed.items():
        baseline = baseline_by_seed.get(seed, {})
        differences[seed] = {
            key: Estimate(metrics[key].mean - baseline[key].mean) for key in metrics if key in baseline
        }
    return average_metrics(differences)


def check_comparable(results_by_run: Mapping[str, Record], fields: tuple[str, ...]) -> None:
    """Check that runs agree in `fields`, apart from their seeds and the paths of their sources.

    Args:
        results_by_run: The content of each run's `results.json`, by the name to use in the error message.
        fields: The top-level keys to compare.

    Raises:
        InputError: If a run differs from the first.
    """

    def select_values(results: Record) -> Options:
        values = flatten_config({field: results[field] for field in fields})
        return {key: value for key, value in values.items() if key not in _IGNORED_KEYS}

    first_name, *other_names = results_by_run
    expected_values = select_values(results_by_run[first_name])
    for name in other_names:
        if mismatch := describe_differences(expected_values, select_values(results_by_run[name])):
            raise InputError(
                f"{first_name} and {name} differ, and cannot be averaged or compared ({mismatch}). "
                "Run the sweep with the earlier software and devices, or delete the run that is out of date."
            )
