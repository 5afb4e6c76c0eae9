"""Table 1: every detector on the baseline and on the Mahalanobis-trained network."""

from pathlib import Path

from paper import list_baseline_and_method, run_experiment

from maha_jax.report.comparison import FinishedRuns


def print_summary(finished_runs: FinishedRuns, summary_directory: Path) -> None:
    """Prints the Markdown summary that the sweep wrote."""
    print((summary_directory / "summary.md").read_text())


if __name__ == "__main__":
    run_experiment("table1", __doc__, list_baseline_and_method, print_summary)
