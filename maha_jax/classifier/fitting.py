"""The stage that builds a model: fit a detector on the training features, and calibrate it on held-out features."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Options
from maha_jax.classifier.model import CalibrationConfidences, Model, TrainingExamples
from maha_jax.data.assignment.groups import assign_image_folds
from maha_jax.data.image_set import ImageSet
from maha_jax.data.splits import Splits
from maha_jax.evaluation.outputs import ID_SET_NAME, OutputsBySet
from maha_jax.evaluation.scoring import compute_calibration_scores, fit_detector_on_outputs
from maha_jax.evaluation.tuning import select_validation_set, tune_detector
from maha_jax.models.network import Network
from maha_jax.ood.decision import compute_confidences, compute_min_confidence, fit_temperature
from maha_jax.ood.detectors import Detector
from maha_jax.ood.detectors.inputs import Grid, sample_rows
from maha_jax.ood.detectors.table import DETECTORS, DetectorSpec
from maha_jax.ood.guard import Guard, apply_guard, fit_guard
from maha_jax.ood.thresholds import CalibrationScores, group_by_label, pool_out_of_fold_scores

_MAX_EXAMPLES_PER_CLASS = 200
_MAX_EXAMPLE_COUNT = 20_000


class PredictSettings(NamedTuple):
    """The `predict.` keys of the config."""

    detector: str
    options: Options  # of the detector
    reject_rate: float
    accuracy: float = 0
    grid: Grid | None = None  # the values to try for the detector's options, if there are validation outliers
    specs: Mapping[str, DetectorSpec] = DETECTORS  # the built-in detectors, and those of plugins


def check_predict_settings(settings: PredictSettings, splits: Splits) -> None:
    """Check, before training, that a model with `settings` can be fitted on `splits`.

    Raises:
      InputError: if there is one class and `settings.detector` needs several, or if there are too few calibration
        images to reach `settings.accuracy`.
    """
    is_plugin = settings.detector not in DETECTORS
    supports_one_class = (
        is_plugin or settings.detector in ("md", "md++", "knn") or settings.options.get("background", 1) < 1
    )
    if len(splits.class_names) == 1 and not supports_one_class:
        raise InputError(
            f"The detector {settings.detector} needs at least two classes, and the training set has one. "
            "Use --config.predict.detector=md++"
        )
    if len(splits.class_names) == 1 and splits.train_outliers and not settings.options.get("outlier_weight"):
        raise InputError(
            f"With one class nothing trains, and the detector {settings.detector} does not use data.train_outliers. "
            "Remove that key, or use folder.py's detector: rmd++, with eval.rmd++.outlier_weight above 0."
        )
    if settings.accuracy and splits.calibration.images.labels is None and not len(splits.test):
        raise InputError(
            "predict.accuracy needs labelled held-out images, and the calibration images have no labels. "
            "Label them, or set --config.data.holdout=0.3"
        )
    image_count = len(splits.calibration.images) or len(splits.train)  # cross-validation uses the training images
    if settings.accuracy and image_count * (1 - settings.accuracy) < settings.accuracy - 1e-9:
        # The target is unreachable even if every image is classified correctly, so this call raises.
        compute_min_confidence(np.ones(image_count), np.ones(image_count, bool), settings.accuracy)


def fit_and_calibrate(settings: PredictSettings, network: Network, splits: Splits, outputs: OutputsBySet) -> Model:
    """Tune the detector, fit it and the guard on the training outputs, and calibrate them on the held-out outputs.

    Args:
      settings: the detector, its options, and the target reject rate and accuracy.
      network: the trained network.
      splits: the data that `network` was trained on.
      outputs: the outputs of `network` on `splits`, from `extract_sets`.

    Returns:
      The model, to wrap in a `Predictor`.
    """
    class_count = len(splits.class_names)
    train_outputs = outputs.train
    spec = settings.specs[settings.detector]
    options = tune_detector(select_validation_set(outputs), spec, settings.options, settings.grid).options
    detector = fit_detector_on_outputs(outputs, spec, options)
    guard = None
    if train_outputs.frozen_features is not None:
        fold_ids = assign_image_folds(splits.train, train_outputs.frozen_features)
        guard, _ = fit_guard(train_outputs.frozen_features, train_outputs.labels, fold_ids, class_count)
    temperature, calibration_confidences = _calibrate_confidences(outputs)
    example_indices = sample_example_indices(train_outputs.labels)
    return Model(
        network=Network(network.backbone, network.variables, outputs.head),  # type: ignore[arg-type]
        preprocessing=splits.preprocessing,
        class_names=splits.class_names,
        detector=detector,
        held_out=_score_calibration_set(outputs, detector, guard, class_count),
        calibration_confidences=calibration_confidences,
        guard=guard,
        reject_rate=settings.reject_rate,
        accuracy=settings.accuracy,
        temperature=temperature,
        examples=TrainingExamples(train_outputs.features[example_indices], train_outputs.labels[example_indices]),
        training_hashes=truncate_content_hashes(splits.train),
        notes=splits.notes,
    )


def _score_calibration_set(
    outputs: OutputsBySet, detector: Detector, guard: Guard | None, class_count: int
) -> CalibrationScores:
    """Return the scores of the calibration images, grouped by predicted label."""
    scores = compute_calibration_scores(outputs, detector)
    predicted_labels = outputs.calibration.predict_labels()
    frozen_features = outputs.calibration.frozen_features
    if frozen_features is not None:  # folds have none, because their unrelated images are already excluded
        scores = np.asarray(apply_guard(guard, scores, frozen_features, predicted_labels))
    group_scores = pool_out_of_fold_scores if outputs.folds else group_by_label
    return group_scores(scores, predicted_labels, class_count)


def _calibrate_confidences(outputs: OutputsBySet) -> tuple[float, CalibrationConfidences]:
    """Fit the temperature on the calibration set, or on the test set if the calibration set has no labels."""
    labelled_outputs = outputs.sets[ID_SET_NAME] if outputs.calibration.labels is None else outputs.calibration
    if labelled_outputs.labels is None or not len(labelled_outputs.labels):
        return 1.0, CalibrationConfidences()
    logits = labelled_outputs.logits[:]
    correct_mask = labelled_outputs.predict_labels() == labelled_outputs.labels
    temperature = fit_temperature(logits, correct_mask)
    return temperature, CalibrationConfidences(compute_confidences(logits, temperature), correct_mask)


def truncate_content_hashes(image_set: ImageSet) -> np.ndarray:
    """Return the first 12 bytes of each image's content hash [n], as `Model.training_hashes` stores them."""
    return image_set.content_hashes.astype("S12")


def sample_example_indices(labels: np.ndarray) -> np.ndarray:
    """Return sorted indices into `labels` [n] of the examples that a model stores, with one limit for every class."""
    indices_by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    max_class_size = min(_MAX_EXAMPLES_PER_CLASS, math.ceil(_MAX_EXAMPLE_COUNT / len(indices_by_class)))
    samples = [indices[sample_rows(len(indices), max_class_size)] for indices in indices_by_class]
    return np.sort(np.concatenate(samples))
