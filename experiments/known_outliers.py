"""Measure training on known outliers: without them, with outlier exposure, and with the background loss.

  python experiments/known_outliers.py --config=cifar10 --config.data.train_outliers=SRC --output=FILE.json
  python experiments/known_outliers.py --config=folder TASK... --folds=0,1 --output=FILE.json

The first form trains on `data.train`, and tests on `data.test` against each set of `data.near` and `data.far`.
--config.KEY=VALUE sets those, and the size of the network and of the training. The set `validation`, on which
to choose an arm, is `data.val_outliers` against `data.calibration`.

In the second form, each TASK and its folds are those of open_sets.py. Of a fold's unknown classes, every second one,
from the first, supplies its fit/ images as training outliers. The set `seen` has the fresh/ images of those classes,
and `unseen` those of the other unknown classes.

Only the deployed network is trained, since the metrics need no threshold. Runs that the output already has are skipped.
"""

import argparse
import functools
import itertools
from pathlib import Path

import numpy as np
from open_sets import FOLD_COUNT, list_labelled_images
from tabulate import tabulate

import maha_jax
from maha_jax.base.files import read_json, write_json
from maha_jax.cli.flags import parse_flags
from maha_jax.cli.messages import run_command
from maha_jax.config import settings_of
from maha_jax.data.assignment.groups import assign_image_folds
from maha_jax.data.outliers import OutlierSet
from maha_jax.data.splits import load_image_set, load_splits, splits_of
from maha_jax.evaluation.outputs import extract_outlier_features, fit_head
from maha_jax.evaluation.passes import make_passes
from maha_jax.ood.detectors import fit_detector
from maha_jax.ood.guard import apply_guard, fit_guard
from maha_jax.runs.provenance import describe_provenance
from maha_jax.training.loop import count_training_steps, make_trainer

DEPLOYED_SCORE_NAME = "deployed"  # `predict.detector`, with the guard if the network has frozen features
OTHER_DETECTORS = ("msp", "energy", "knn")


def get_arm_overrides(arm):
    """Returns the config overrides of `arm`: "none", or loss weights such as "exposure=0.5" or "background=1"."""
    if arm == "none":
        return {"data.train_outliers": ""}
    weights = {"exposure": 0, "background": 0} | dict(item.split("=") for item in arm.split(","))
    return {f"loss.{name}_weight": weight for name, weight in weights.items()}


def load_open_set_splits(task_directory, fold_index, data_settings):
    """Returns the splits of one fold of an open-set task, with the outlier sets `seen` and `unseen`."""
    class_names = sorted(path.name for path in (task_directory / "fit").iterdir())
    unknown_classes = class_names[fold_index::FOLD_COUNT]
    known_classes = [name for name in class_names if name not in unknown_classes]
    splits = splits_of(*list_labelled_images(task_directory / "fit", known_classes), None, data_settings)

    def load_classes(split_name, names):
        paths, labels = list_labelled_images(task_directory / split_name, names)
        return load_image_set(paths, labels, splits.preprocessing, requires_labels=names is known_classes)

    return splits._replace(
        test=load_classes("fresh", known_classes),
        train_outliers=load_classes("fit", unknown_classes[::2]),
        outliers={
            "seen": OutlierSet("near", "", load_classes("fresh", unknown_classes[::2])),
            "unseen": OutlierSet("near", "", load_classes("fresh", unknown_classes[1::2])),
        },
    )


def measure_network(network, settings, splits, passes):
    """Returns the test accuracy, and each score's AUROC and FPR95 on each outlier set, as percentages by name."""
    train_set, class_count = splits.train, len(splits.class_names)
    train_features = passes.extract_features(network, train_set)[:]
    head = fit_head(network, train_features, train_set.labels, class_count)
    guard = None
    if (frozen_features := passes.extract_frozen_features(network, train_set)) is not None:
        fold_ids = assign_image_folds(train_set, frozen_features)
        guard, _ = fit_guard(frozen_features, train_set.labels, fold_ids, class_count)

    def compute_scores(detector, guard, image_set):
        features = passes.extract_features(network, image_set)[:]
        logits = np.asarray(head(features))
        frozen_features = passes.extract_frozen_features(network, image_set)
        return np.asarray(apply_guard(guard, detector.score(features, logits), frozen_features, logits.argmax(axis=1)))

    test_logits = head(passes.extract_features(network, splits.test)[:])
    metrics = {"accuracy": np.mean(test_logits.argmax(axis=1) == splits.test.labels)}

    def fit_named_detector(name, outlier_features=None):
        options = settings.eval.detectors[name]
        return fit_detector(
            name, train_features, train_set.labels, head=head, outlier_features=outlier_features, **options
        )

    detectors = {name: fit_named_detector(name) for name in OTHER_DETECTORS}
    plain_detector = fit_named_detector(settings.predict.detector)
    outlier_features = extract_outlier_features(network, splits.train_outliers, passes)
    margin_detector = fit_named_detector(settings.predict.detector, outlier_features)
    detectors[DEPLOYED_SCORE_NAME] = margin_detector if settings.train.outlier_batch_size else plain_detector
    if "margin_weights" in margin_detector.arrays:
        detectors |= {"with_margin": margin_detector, "without_margin": plain_detector}
    for score_name, detector in detectors.items():
        score_set = functools.partial(compute_scores, detector, None if score_name in OTHER_DETECTORS else guard)
        id_scores = score_set(splits.test)
        score_pairs = {name: (id_scores, score_set(outliers.images)) for name, outliers in splits.outliers.items()}
        if splits.val_outliers:
            score_pairs["validation"] = score_set(splits.calibration.images), score_set(splits.val_outliers)
        for set_name, score_pair in score_pairs.items():
            set_metrics = maha_jax.ood_metrics(*score_pair)
            metrics[f"{score_name} {set_name} auroc"] = set_metrics["auroc"]
            metrics[f"{score_name} {set_name} fpr95"] = set_metrics["fpr95_id_positive"]
    return {name: round(100 * float(value), 1) for name, value in metrics.items()}


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--config", required=True)
    parser.add_argument("--arms", nargs="+", default=["none", "exposure=0.5", "background=0.5"])
    parser.add_argument("--folds", default="0,1")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--output", type=Path, required=True)
    flags, overrides = parse_flags(parser, argv)
    results = read_json(flags.output) if flags.output.exists() else {**describe_provenance(), "arms": {}}

    if flags.tasks:
        overrides["data.train"] = "."  # a placeholder, since the images are listed here
    data_settings = settings_of(flags.config, overrides).resolve_paths_and_preprocessing().data
    loaders = {
        f"{task.name} {fold}": functools.partial(load_open_set_splits, task, int(fold), data_settings)
        for fold, task in itertools.product(flags.folds.split(","), flags.tasks)
    } or {flags.config: functools.partial(load_splits, data_settings)}
    if flags.tasks:
        overrides["data.train_outliers"] = "."

    for task_name, load_task in loaders.items():
        get_splits, passes = functools.cache(load_task), make_passes()
        for seed, arm in itertools.product(flags.seeds.split(","), flags.arms):
            metrics_by_run = results["arms"].setdefault(arm, {})
            if (run_name := f"{task_name}, seed {seed}") in metrics_by_run:
                continue
            settings = settings_of(flags.config, overrides | get_arm_overrides(arm) | {"seed": seed})
            settings = settings.resolve_paths_and_preprocessing()
            splits = get_splits()
            step_count = count_training_steps(settings.train, splits)
            outliers = None if arm == "none" else splits.train_outliers
            network = make_trainer(settings.train, step_count, passes.add_frozen_activations, outliers)(splits.train)
            metrics_by_run[run_name] = measure_network(network, settings, splits, passes)
            write_json(flags.output, results)

    rows = [
        {"arm": arm, "runs": len(runs)}
        | {
            name.removeprefix(DEPLOYED_SCORE_NAME): np.mean([metrics[name] for metrics in runs.values()])
            for name in next(iter(runs.values()))
            if name.startswith(("accuracy", DEPLOYED_SCORE_NAME))
        }
        for arm, runs in results["arms"].items()
    ]
    print(tabulate(rows, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    run_command(main)
