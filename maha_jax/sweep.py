"""Run a grid of settings over seeds, and compare each with the baseline.

  python -m maha_jax.sweep --config=configs/digits.py --workdir=runs/alpha --grid=loss.alpha=0,0.5 --seeds=0,1,2

The baseline is loss.alpha=0, or else the first value of the first axis, with the other axes held equal.
Settings that differ only in keys that do not affect training, such as eval.* and predict.*, train once.
--config.KEY=VALUE applies to every run. Repeating the command skips the finished runs, and resumes the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from maha_jax.base.errors import RunError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.cli.flags import make_parser, parse_flags
from maha_jax.cli.messages import log_to_stderr, print_result, run_command
from maha_jax.config import load_plugins
from maha_jax.runs.sweep_plan import SweepPlan, expand_grid, make_plan

if TYPE_CHECKING:
    from maha_jax.report.comparison import FinishedRuns


@log_to_stderr()
def main(argv: Sequence[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = make_parser("sweep", __doc__, list_keys=True)
    parser.add_argument("--config", required=True, help="a config file, or the name of a shipped config")
    parser.add_argument("--workdir", required=True, help="the directory for the runs and their summary")
    parser.add_argument("--grid", action="append", default=[], help="KEY=VALUE,VALUE; repeat it for more axes")
    parser.add_argument("--seeds", default="0,1,2", help="comma-separated (default: %(default)s)")
    flags, overrides = parse_flags(parser, argv)
    workdir = parse_path(flags.workdir)
    if flags.plugin:  # it may create an array, and this process must not reserve the devices that its runs need
        jax.config.update("jax_platforms", "cpu")
    plugins = load_plugins(flags.plugin)
    plan = make_plan(flags.config, overrides, expand_grid(flags.grid), flags.seeds.split(","), workdir, plugins)
    run_plan(plan, workdir)


def run_plan(plan: SweepPlan, output_directory: AnyPath) -> FinishedRuns:
    """Execute a sweep, and print its summary.

    Args:
        plan: The result of `make_plan`.
        output_directory: The directory for the report and the summaries.

    Returns:
        The runs by setting name and seed.

    Raises:
        RunError: If any run failed, after the others have finished.
    """
    from maha_jax.runs.sweep_runner import run_sweep  # Matplotlib is slow to import, so validation comes first

    finished_runs, failed_runs, summary = run_sweep(plan, output_directory)
    print_result(summary)
    if failed_runs:
        raise RunError(f"{len(failed_runs)} of {len(plan.runs)} runs failed, as shown above: {'; '.join(failed_runs)}.")
    return finished_runs


if __name__ == "__main__":
    run_command(main)
