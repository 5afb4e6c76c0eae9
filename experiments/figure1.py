"""Figure 1: the Gaussian log-likelihood of the test features, with and without the Mahalanobis loss."""

from pathlib import Path

import numpy as np
from paper import list_baseline_and_method, run_experiment

from maha_jax.base.files import write_bytes
from maha_jax.report import figures
from maha_jax.report.comparison import FinishedRuns
from maha_jax.runs.results import read_scores


def plot_log_likelihoods(finished_runs: FinishedRuns, output_directory: Path) -> None:
    """Writes a figure for each form of the log-likelihood, with one histogram per variant, pooled over its seeds."""
    for metric in ("log_likelihood", "scale_free_log_likelihood"):
        samples_by_variant = {
            variant: np.concatenate(
                [read_scores(run.directory)[f"gaussianity/{metric}"] for run in runs_by_seed.values()]
            )
            for variant, runs_by_seed in finished_runs.items()
        }
        with figures.use_report_style():
            figure = figures.plot_histograms(samples_by_variant, f"{metric.replace('_', ' ')} per feature")
            for file_name, content in figures.encode_figure(figure, metric).items():
                write_bytes(output_directory / file_name, content)
        means = ", ".join(f"{variant}: {samples.mean():.3f}" for variant, samples in samples_by_variant.items())
        print(f"{output_directory / metric}.pdf (means: {means})")


if __name__ == "__main__":
    run_experiment("figure1", __doc__, list_baseline_and_method, plot_log_likelihoods)
