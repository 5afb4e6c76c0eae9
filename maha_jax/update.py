"""Add classes to a model or recalibrate it, in seconds and without its training images.

  python -m maha_jax.update --model=RUN/model --output=model2 --add=new_classes/ --calibrate=site_photos/

The result is written to --output, and the original model is not modified.
"""

import argparse
from collections.abc import Sequence

from maha_jax.base.errors import InputError
from maha_jax.base.paths import parse_path
from maha_jax.base.progress import log
from maha_jax.classifier.model import describe_thresholds
from maha_jax.classifier.predictor import Predictor, load_predictor
from maha_jax.classifier.serialization import check_model_destination, has_model
from maha_jax.cli.flags import add_model_flags, make_parser
from maha_jax.cli.messages import log_to_stderr, print_result, run_command
from maha_jax.config import load_plugins


@log_to_stderr()
def main(argv: Sequence[str]) -> None:
    """Run the command with the arguments `argv`."""
    flags = _parse_arguments(argv)
    output_directory = parse_path(flags.output)
    if has_model(output_directory):
        raise InputError(f"{output_directory} already contains a model. Choose another --output, or delete it.")
    check_model_destination(output_directory)

    original_predictor = load_predictor(flags.model, detectors=load_plugins(flags.plugin).detectors)
    predictor = _apply_updates(original_predictor, flags)
    predictor.save(output_directory)
    new_notes = predictor.notes[len(original_predictor.notes) :]
    for note in (*new_notes, *describe_thresholds(predictor.model)):
        log.info(note)
    print_result(f"Model: {output_directory}, with {len(predictor.class_names)} classes")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser("update", __doc__)
    add_model_flags(parser)
    parser.add_argument("--output", required=True, help="the directory for the new model")
    parser.add_argument(
        "--add", metavar="SOURCE", help="images of new classes: a directory of class directories, a .csv or an .npz"
    )
    parser.add_argument(
        "--calibrate", metavar="SOURCE", help="in-distribution images that were not trained on; they need no labels"
    )
    parser.add_argument("--outliers", metavar="SOURCE", help="known outliers, from which to choose the reject rate")
    parser.add_argument("--outlier_accept_rate", type=float, help="the maximum fraction of such outliers to accept")
    flags = parser.parse_args(argv)

    has_outliers = bool(flags.outliers)
    has_outlier_accept_rate = flags.outlier_accept_rate is not None
    if has_outliers != has_outlier_accept_rate or (has_outliers and flags.reject_rate):
        raise InputError("Pass --outliers with --outlier_accept_rate, and without --reject_rate, which they determine.")
    has_source = flags.add or flags.calibrate or flags.outliers
    if not has_source and flags.reject_rate is None and flags.accuracy is None:
        raise InputError(
            "There is nothing to change. Pass --add, --calibrate, --outliers, --reject_rate or --accuracy."
        )
    return flags


def _apply_updates(predictor: Predictor, flags: argparse.Namespace) -> Predictor:
    # A higher reject rate needs fewer images, so it applies first. A lower one may need the new images, so it applies
    # after them.
    predictor = predictor.with_promise(max(flags.reject_rate or 0, predictor.reject_rate))
    if flags.add:
        predictor = predictor.add_classes(flags.add)
    if flags.calibrate:
        predictor = predictor.recalibrate(flags.calibrate)
    predictor = predictor.with_promise(flags.reject_rate, flags.accuracy)
    if flags.outliers:
        predictor = predictor.calibrate_on_outliers(flags.outliers, flags.outlier_accept_rate)
    return predictor


if __name__ == "__main__":
    run_command(main)
