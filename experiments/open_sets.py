"""Measure how well configs/folder.py rejects unknown classes and unrelated images, on small tasks.

  python experiments/open_sets.py TASK... --unrelated=DIR --output=FILE.json [--config.KEY=VALUE ...]

Each TASK holds {fit,fresh}/CLASS/. Fold f holds out the classes whose index in the sorted list is f modulo 3. A
predictor is fitted on the fit/ images of the other classes only, and tested on all of fresh/ and on the images in DIR.
Folds that are already in the output file are skipped, so the command resumes.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

import maha_jax
from maha_jax.base.files import read_json, write_json
from maha_jax.cli.flags import parse_flags
from maha_jax.cli.messages import run_command
from maha_jax.ood.decision import compute_calibration_error
from maha_jax.runs.provenance import describe_provenance

FOLD_COUNT = 3


def list_labelled_images(directory, class_names):
    """Returns the paths of the images in the subdirectories `class_names` of `directory`, and their labels [n]."""
    paths = [path for name in class_names for path in sorted((directory / name).iterdir())]
    return paths, np.array([path.parent.name for path in paths])


def evaluate_fold(task_directory, fold_index, overrides, unrelated_directory, should_add_class):
    """Fits a predictor on the known classes of one fold, and evaluates it.

    Args:
      task_directory: holds {fit,fresh}/CLASS/.
      fold_index: selects the unknown classes.
      overrides: config values, by dotted key.
      unrelated_directory: images that belong to no class of the task.
      should_add_class: whether to also evaluate `add_classes` on the first unknown class.

    Returns:
      The metrics by name, rounded to four decimals.
    """
    class_names = sorted(path.name for path in (task_directory / "fit").iterdir())
    unknown_classes = class_names[fold_index::FOLD_COUNT]
    known_classes = [name for name in class_names if name not in unknown_classes]
    train_paths, train_labels = list_labelled_images(task_directory / "fit", known_classes)
    start_time = time.perf_counter()
    predictor = maha_jax.fit_predictor(train_paths, train_labels, config=overrides)
    fit_seconds = time.perf_counter() - start_time

    test_paths, test_labels = list_labelled_images(task_directory / "fresh", class_names)
    predictions = predictor(test_paths)
    is_known = np.isin(test_labels, known_classes)
    is_correct = predictions.label == test_labels
    confidences = predictions.probabilities[is_known].max(axis=1)
    detection_metrics = maha_jax.ood_metrics(predictions.score[is_known], predictions.score[~is_known])
    metrics = {
        "images": len(train_paths),
        "fit_seconds": fit_seconds,
        "accuracy": is_correct[is_known].mean(),
        "auroc": detection_metrics["auroc"],
        "unknown_accepted_at_95": detection_metrics["fpr95_id_positive"],
        "refused_as_shipped": 1 - predictions.accepted[is_known].mean(),
        "unknown_accepted_as_shipped": predictions.accepted[~is_known].mean(),
        "unrelated_accepted": predictor(unrelated_directory).accepted.mean(),
        "calibration_error": compute_calibration_error(confidences, is_correct[is_known]),
    }
    if should_add_class:
        metrics |= evaluate_added_classes(predictor, task_directory, known_classes, unknown_classes[:1])
    return {name: round(float(value), 4) for name, value in metrics.items()}


def evaluate_added_classes(predictor, task_directory, old_classes, new_classes):
    """Adds `new_classes` to `predictor`, and returns the time taken and each class list's accuracy and reject rate."""
    start_time = time.perf_counter()
    extended_predictor = predictor.add_classes(*list_labelled_images(task_directory / "fit", new_classes))
    metrics = {"add_seconds": time.perf_counter() - start_time}
    for prefix, class_names in (("old", old_classes), ("new", new_classes)):
        paths, labels = list_labelled_images(task_directory / "fresh", class_names)
        predictions = extended_predictor(paths)
        metrics[f"{prefix}_accuracy"] = np.mean(predictions.label == labels)
        metrics[f"{prefix}_refused"] = 1 - predictions.accepted.mean()
    return metrics


def average_folds(metrics_by_fold, name_prefix=""):
    """Returns the mean of each metric over the folds whose name starts with `name_prefix`."""
    folds = [metrics for fold_name, metrics in metrics_by_fold.items() if fold_name.startswith(name_prefix)]
    return {name: round(float(np.mean([metrics[name] for metrics in folds])), 4) for name in folds[0]}


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--unrelated", type=Path, required=True, help="blank frames, noise and unrelated photos")
    parser.add_argument("--folds", default="0,1,2")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--add", action="store_true", help="also add the first unknown class, and evaluate again")
    flags, overrides = parse_flags(parser, argv)

    results = (
        read_json(flags.output)
        if flags.output.exists()
        else {"changes": overrides, **describe_provenance(), "folds": {}}
    )
    metrics_by_fold = results["folds"]
    for fold_index in map(int, flags.folds.split(",")):
        for task in flags.tasks:
            fold_name = f"{task.name} {fold_index}"
            if fold_name not in metrics_by_fold:
                metrics_by_fold[fold_name] = evaluate_fold(task, fold_index, overrides, flags.unrelated, flags.add)
                write_json(flags.output, results)

    results["means"] = {task.name: average_folds(metrics_by_fold, f"{task.name} ") for task in flags.tasks}
    results["means"]["all"] = average_folds(metrics_by_fold)
    write_json(flags.output, results)
    print(tabulate([{"task": name, **metrics} for name, metrics in results["means"].items()], "keys"))


if __name__ == "__main__":
    run_command(main)
