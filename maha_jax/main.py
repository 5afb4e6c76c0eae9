"""Train a classifier with the Mahalanobis loss, then evaluate its out-of-distribution detection.

  python -m maha_jax.main --config=configs/digits.py
  python -m maha_jax.main --config=configs/cifar10.py --workdir=runs/baseline --config.loss.alpha=0

Repeating a command resumes its run. So does --workdir without --config, which uses the run's stored settings.
"""

import argparse
from collections.abc import Sequence

from maha_jax.base import hosts
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.cli.flags import add_host_flags, join_hosts, make_parser, parse_flags
from maha_jax.cli.messages import log_to_stderr, print_result, run_command
from maha_jax.config import Plugins, Settings, build_settings, list_shipped_configs, load_plugins
from maha_jax.runs.run_directory import (
    check_resumable,
    find_run_from_leader,
    get_default_run_directory,
    read_run_from_leader,
    reconcile_run_settings,
)


@log_to_stderr()
def main(argv: Sequence[str]) -> None:
    """Run the command with the flags `argv`."""
    parser = make_parser("main", __doc__, list_keys=True)
    parser.add_argument("--config", help=f"a config file, or one of: {', '.join(list_shipped_configs())}")
    parser.add_argument("--workdir", help="the run directory, local or gs:// (default: runs/CONFIG-HASH)")
    parser.add_argument("--noevaluate", action="store_true", help="train without evaluating")
    # For `sweep`, which checks its runs together: a key needs an effect in only one of them.
    parser.add_argument("--nocheck_request", action="store_true", help=argparse.SUPPRESS)
    add_host_flags(parser)
    flags, overrides = parse_flags(parser, argv)
    if not flags.config and not flags.workdir:
        parser.error("give --config, or the --workdir of a run to resume")
    with join_hosts(flags):
        run_directory, settings = _resolve_run(flags.config, flags.workdir, overrides, load_plugins(flags.plugin))
        if not flags.nocheck_request:
            stored_run = find_run_from_leader(run_directory)
            settings.check_request(stored_run.settings if stored_run else None)

        # Flax and Orbax take seconds to import, so config errors are reported first.
        from maha_jax.runs.run import train_run

        print_result(f"Run directory: {run_directory}")
        print_result(train_run(run_directory, settings, overrides.keys(), evaluate=not flags.noevaluate))


def _resolve_run(
    config_name: str | None, workdir: str, overrides: dict[str, str], plugins: Plugins
) -> tuple[AnyPath, Settings]:
    """Return the run directory and the settings, checked against the directory's contents."""
    if config_name:
        settings = build_settings(config_name, overrides, plugins).resolve_paths_and_preprocessing()
        run_directory = parse_path(workdir) if workdir else get_default_run_directory(config_name, settings)
        return run_directory, reconcile_run_settings(run_directory, settings, overrides.keys())
    run_directory = parse_path(workdir)
    stored_run = read_run_from_leader(run_directory, plugins)
    stored_run.settings.plugins.log_stubs()
    for origin in stored_run.settings.plugins.list_origins():
        if origin.unavailable_reason and origin.kind == "objective" and origin.name in plugins.objectives:
            origin.raise_unavailable(
                alternative="To train with the edited objective, start a run in another --workdir."
            )
    settings = stored_run.settings.apply_overrides(overrides).resolve_paths_and_preprocessing()
    hosts.run_on_leader(lambda: check_resumable(run_directory, stored_run, settings))
    return run_directory, settings


if __name__ == "__main__":
    run_command(main)
