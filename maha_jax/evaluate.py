"""Evaluate out-of-distribution detectors on a trained run, or on features saved from any framework.

  python -m maha_jax.evaluate --workdir=runs/cifar10 --far=svhn_cropped:test,my_images/
  python -m maha_jax.evaluate --workdir=out --train=train.npz --test=test.npz --far=other.npz

A feature file contains `features` [n, d], and optionally `logits` [n, k] and `labels` [n]. The training file
may also contain the last layer, as `weights` [d, k] and `bias` [k].
"""

from collections.abc import Sequence

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.cli.flags import add_host_flags, join_hosts, make_parser, parse_flags
from maha_jax.cli.messages import log_to_stderr, print_result, run_command
from maha_jax.config import Plugins, build_settings, describe_differences, load_plugins
from maha_jax.config.request_checks import check_feature_file_request
from maha_jax.runs.run_directory import read_run_from_leader

_CONFIG_KEYS_BY_FLAG = {
    **{flag: f"data.{flag}" for flag in ("test", "near", "far", "val_outliers", "shifted")},
    "detectors": "eval.detectors",
}


@log_to_stderr()
def main(argv: Sequence[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = make_parser("evaluate", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory; with --train, the output directory")
    parser.add_argument("--near", help="near outliers: comma-separated sources, paper or openood (default: the run's)")
    parser.add_argument("--far", help="far outliers, in the same form")
    parser.add_argument("--val_outliers", help="outliers on which to choose each detector's options")
    parser.add_argument("--shifted", help="labelled sets of the known classes, with covariate shift")
    parser.add_argument("--detectors", help="comma-separated names; set options like --config.eval.knn.k=10")
    parser.add_argument("--train", help="the feature file of the training set, to evaluate instead of a run")
    parser.add_argument("--test", help="with --train: the feature file of the in-distribution test set")
    add_host_flags(parser)
    flags, overrides = parse_flags(parser, argv)
    for flag, key in _CONFIG_KEYS_BY_FLAG.items():
        if (value := getattr(flags, flag)) is not None:
            overrides[key] = value
    if bool(flags.train) != bool(flags.test):
        raise InputError("--train and --test name feature files, and go together. Give both, or neither for a run.")
    with join_hosts(flags):
        print_result(_run_evaluation(parse_path(flags.workdir), flags.train, overrides, load_plugins(flags.plugin)))


def _run_evaluation(
    workdir: AnyPath, train_feature_file: str | None, overrides: dict[str, str], plugins: Plugins
) -> str | None:
    """Return the text summary on the leader, and None on the other hosts."""
    if train_feature_file:
        base_settings = build_settings({"data.train": train_feature_file, "data.near": "", "data.far": ""}, {}, plugins)
    else:
        base_settings = read_run_from_leader(workdir, plugins).settings
        base_settings.plugins.log_stubs()
    settings = base_settings.apply_overrides(overrides)
    if mismatch := describe_differences(base_settings.get_training_config(), settings.get_training_config()):
        raise InputError(f"Training settings cannot change in an evaluation ({mismatch}). Train a new run.")
    if train_feature_file:
        check_feature_file_request(settings.get_flat_config(), settings.changed_keys, plugins)
    else:
        settings.check_request(base_settings)

    # These imports take seconds, so they come after validation.
    if train_feature_file:
        from maha_jax.runs.feature_files import evaluate_feature_files

        return hosts.run_on_leader(lambda: evaluate_feature_files(workdir, settings))
    from maha_jax.runs.run import evaluate_run

    return evaluate_run(workdir, settings, overrides.keys())


if __name__ == "__main__":
    run_command(main)
