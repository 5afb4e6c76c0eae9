"""The shared command line of the scripts for the paper's tables and figures.

All of them use one working directory, so a run that several need is trained once.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from maha_jax.cli.flags import parse_flags
from maha_jax.cli.messages import log_to_stderr, run_command
from maha_jax.config import load_config
from maha_jax.report.comparison import FinishedRuns
from maha_jax.runs.sweep_plan import Overrides, make_plan
from maha_jax.sweep import run_plan


def run_experiment(
    name: str,
    description: str | None,
    list_variants: Callable[[float], list[Overrides]],
    report_results: Callable[[FinishedRuns, Path], None] | None = None,
) -> None:
    """Parses the command line, and runs a sweep over config variants and seeds.

    Args:
      name: the subdirectory of `--workdir` that receives the summaries.
      description: the text for `--help`.
      list_variants: maps the config's `loss.alpha` to the overrides of each variant.
      report_results: called at the end with the finished runs and the summary directory.
    """

    @log_to_stderr()
    def main(argv: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(description=description, epilog="--config.KEY=VALUE applies to every run.")
        parser.add_argument("--config", default="configs/cifar10.py")
        parser.add_argument("--workdir", type=Path, help="default: runs/CONFIG-paper")
        parser.add_argument("--seeds", default="0,1,2")
        flags, overrides = parse_flags(parser, argv)
        alpha = load_config(flags.config, overrides).loss.alpha
        overrides.pop("loss.alpha", None)
        workdir = flags.workdir or Path("runs") / f"{Path(flags.config).stem}-paper"
        plan = make_plan(flags.config, overrides, list_variants(alpha), flags.seeds.split(","), workdir)
        summary_directory = workdir / name
        finished_runs = run_plan(plan, summary_directory)
        if report_results:
            report_results(finished_runs, summary_directory)

    run_command(main)


def list_baseline_and_method(alpha: float) -> list[Overrides]:
    """Returns the overrides for cross-entropy alone, and for the Mahalanobis loss with weight `alpha`."""
    return [{"loss.alpha": 0}, {"loss.alpha": alpha}]
