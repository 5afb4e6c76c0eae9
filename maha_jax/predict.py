"""Classify images with a trained model, and reject those that are out of distribution.

  python -m maha_jax.predict --model=RUN/model --output=decisions.csv new_photos/ another.jpg
  python -m maha_jax.predict --model=RUN/model --export=model.onnx --precision=int8 --calibration_images=photos/
  python -m maha_jax.predict --model=model.onnx new_photos/

An unreadable image gets a row with its error and sets the exit status to 1; the other images are still classified.
"""

import argparse
from collections.abc import Sequence

import numpy as np

from maha_jax.base.errors import InputError, RunError
from maha_jax.base.files import write_text
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.base.progress import create_progress_bar, log
from maha_jax.base.types import Record
from maha_jax.classifier.inputs import decode_image_batches, iterate_images
from maha_jax.classifier.onnx_cache import load_cached_predictor
from maha_jax.classifier.onnx_file import is_onnx_path
from maha_jax.classifier.prediction_files import check_predictions_path, convert_to_rows, open_row_writer
from maha_jax.classifier.predictor import Predictor, load_predictor
from maha_jax.cli.flags import add_model_flags, make_parser
from maha_jax.cli.messages import log_to_stderr, run_command
from maha_jax.ood.drift import detect_drift
from maha_jax.runtime import may_use_accelerator

_MIN_DRIFT_P_VALUE_CUTOFF = 0.05
_THUMBNAIL_BATCH_SIZE = 8


@log_to_stderr()
def main(argv: Sequence[str]) -> None:
    """Run the command with the arguments `argv`."""
    flags = _parse_arguments(argv)
    _check_paths(flags)
    image_count = sum(1 for _ in iterate_images(flags.paths))
    if flags.paths and not image_count:
        raise InputError(f"There are no images in {', '.join(map(str, flags.paths))}. Check the path.")

    predictor = _load_predictor(flags)
    for caveat in predictor.summary.caveats:
        log.info(caveat)
    if flags.export and (report := predictor.export(flags.export, flags.precision, flags.calibration_images)):
        log.info(_describe_int8_report(report))
    if flags.paths:
        _predict_files(predictor, flags.paths, image_count, flags.output, flags.report)


def _load_predictor(flags: argparse.Namespace) -> Predictor:
    """Load --model. On the CPU, a model's cached float32 export predicts for it, which saves importing JAX."""
    model_path = parse_path(flags.model)
    targets = (flags.reject_rate, flags.accuracy)
    if is_onnx_path(model_path):  # it contains its detector, so it needs no plugin
        return load_predictor(model_path, *targets)

    def load_for_jax() -> Predictor:
        from maha_jax.base.compilation_cache import enable_compilation_cache
        from maha_jax.config import load_plugins

        enable_compilation_cache()
        predictor = load_predictor(model_path, *targets, detectors=load_plugins(flags.plugin).detectors)
        predictor.model.detector.spec.check_available("To refit a run's model with another version, evaluate the run.")
        return predictor

    if flags.export or flags.plugin or may_use_accelerator():
        return load_for_jax()
    return load_cached_predictor(model_path, targets, load_for_jax)


def _describe_int8_report(report: Record) -> str:
    float_reject_rate, int8_reject_rate = report["reject_rate"]
    float_auroc, int8_auroc = report["auroc"]
    return (
        f"The int8 export has {report['bytes'] / 1e6:.1f} MB, and keeps {report['same_label']:.1%} of the labels of "
        f"{report['images']} calibration images. Of those and {report['blends']} blends of two of them, it rejects "
        f"{int8_reject_rate:.1%} (float32: {float_reject_rate:.1%}). Its AUROC of images against blends is "
        f"{int8_auroc:.1%} (float32: {float_auroc:.1%})."
    )


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser("predict", __doc__)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="image files and directories")
    add_model_flags(parser)
    parser.add_argument("--output", help="a .csv or .jsonl file (default: CSV on standard output)")
    parser.add_argument("--export", metavar="FILE", help="export the model as one .onnx or .jaxexport file")
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32", help="of --export")
    parser.add_argument(
        "--calibration_images",
        metavar="SRC",
        help="for --precision=int8: images of every class, such as the training set",
    )
    parser.add_argument("--report", metavar="FILE", help="an .html page of the rejected and the least confident images")
    flags = parser.parse_intermixed_args(argv)
    flags.paths = [parse_path(path) for path in flags.paths]
    flags.output = parse_path(flags.output) if flags.output else None
    flags.export = parse_path(flags.export) if flags.export else None
    flags.report = parse_path(flags.report) if flags.report else None
    return flags


def _check_paths(flags: argparse.Namespace) -> None:
    """Raise `InputError` for a missing input or an unusable output, before the model is loaded."""
    needs_images = flags.report or not flags.export
    if needs_images and not flags.paths:
        raise InputError("There is nothing to predict. Pass at least one image file or directory.")
    if flags.output:
        check_predictions_path(flags.output)
    if flags.report:
        _check_report_path(flags.report)
    if not flags.export and (flags.precision != "float32" or flags.calibration_images):
        raise InputError(
            "--precision and --calibration_images apply to --export=FILE.onnx. Export first, then pass that file as "
            "--model."
        )
    for path in flags.paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")


def _check_report_path(path: AnyPath) -> None:
    if path.suffix.lower() != ".html" or path.is_dir():
        raise InputError(f"Cannot write the report to {path}. Choose a file name that ends in .html.")
    if path.exists():
        with path.open("rb") as file:
            if "<title>Review · maha_jax</title>".encode() not in file.read(1024):
                raise InputError(f"{path} exists, and is not an earlier review. Choose another name, or delete it.")


def _predict_files(
    predictor: Predictor,
    input_paths: list[AnyPath],
    image_count: int,
    output_path: AnyPath | None,
    report_path: AnyPath | None,
) -> None:
    """Write a row for each image, then log a summary and write the report. Raise if any image is unreadable."""
    if report_path:
        from maha_jax.report.review import select_for_review  # it imports Jinja, which only the report needs
    accepted_count = unreadable_count = low_p_value_count = 0
    p_value_cutoff = max(predictor.reject_rate, _MIN_DRIFT_P_VALUE_CUTOFF)
    review_rows: list[Record] = []
    with (
        open_row_writer(output_path, predictor.class_names) as write_row,
        create_progress_bar("predicting", total=image_count) as progress_bar,
    ):
        for batch in predictor.stream(input_paths):
            rows = list(convert_to_rows(batch, predictor.class_names))
            for row in rows:
                write_row(row)
            if report_path:
                scored_rows = [row for row in rows if row["score"] is not None]
                review_rows = select_for_review(review_rows + scored_rows)
            readable_mask = batch.error == ""
            accepted_count += batch.accepted.sum()
            unreadable_count += np.sum(~readable_mask)
            low_p_value_count += np.sum(readable_mask & (batch.p_value <= p_value_cutoff))
            progress_bar.update(len(rows))

    readable_count = image_count - unreadable_count
    summary = f"{accepted_count} accepted, {readable_count - accepted_count} rejected, {unreadable_count} unreadable."
    warnings = []
    if detect_drift(low_p_value_count, readable_count, p_value_cutoff):
        warnings.append(
            f"Warning: possible drift. {low_p_value_count} of {readable_count} images have a p-value of at most "
            f"{p_value_cutoff:g}, where {100 * p_value_cutoff:g}% are expected. If they are of known classes, the "
            "camera or the scene has changed: recalibrate with update --calibrate."
        )
    for message in (summary, *warnings):
        log.info(message)
    if report_path:
        _write_report(report_path, predictor, review_rows, summary, warnings)
    if unreadable_count:
        raise RunError(f"{unreadable_count} of {image_count} images could not be read. See the error column.")


def _write_report(path: AnyPath, predictor: Predictor, rows: list[Record], summary: str, warnings: list[str]) -> None:
    from maha_jax.report.review import render_review

    batches = decode_image_batches(
        [row["path"] for row in rows], predictor.summary.preprocessing, _THUMBNAIL_BATCH_SIZE
    )
    pixels_by_path = {image.path: image.pixels for batch in batches for image in batch if image.pixels is not None}
    readable_rows = [row for row in rows if row["path"] in pixels_by_path]
    write_text(path, render_review(readable_rows, pixels_by_path, summary, warnings))


if __name__ == "__main__":
    run_command(main, needs_jax=False)
