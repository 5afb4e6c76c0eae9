"""A deployable classifier as plain data, and its decision as a pure function of the features.

Shapes use n for images, d for features, k for classes and m for calibration images.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.classifier.migrations import find_overlapping_classes
from maha_jax.classifier.summary import ModelSummary
from maha_jax.data.notes import make_notes
from maha_jax.data.pixels import Preprocessing
from maha_jax.models.network import Head, Network
from maha_jax.ood.decision import compute_fraction_interval, compute_min_confidence
from maha_jax.ood.detectors import Detector
from maha_jax.ood.guard import Guard, apply_guard
from maha_jax.ood.thresholds import CalibrationScores, Thresholds, build_thresholds, compute_min_group_size

# The prefix of the note that marks a model from an intermediate checkpoint. It is stored, so it must not change.
UNFINISHED_NOTE_PREFIX = "Training is not finished"


class CalibrationConfidences(NamedTuple):
    """Confidences on labelled images that were not trained on, from which the accuracy target is calibrated."""

    values: np.ndarray = np.empty(0, bool)  # [m], the probability of the predicted class
    correct_mask: np.ndarray = np.empty(0, bool)  # [m], whether the predicted class is the true one


class TrainingExamples(NamedTuple):
    """A sample of the training features, with which classes can be added without the training images."""

    features: np.ndarray  # [n, d]
    labels: np.ndarray  # [n]


class AddedDetector(NamedTuple):
    """The detector for the classes that one update added. It is never refitted, so its calibration stays valid."""

    detector: Detector
    guard: Guard | None
    score_offset: np.ndarray  # scalar; it aligns this detector's threshold with those of the trained classes
    class_count: int


class AddedClasses(NamedTuple):
    """The classes that were added after training."""

    head: Head  # over all classes; it divides the probability between the trained classes and each added class
    detectors: tuple[AddedDetector, ...]  # one per update


class Model(NamedTuple):
    """Everything that a predictor needs, and that a model directory stores."""

    network: Network
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    detector: Detector
    held_out: CalibrationScores
    reject_rate: float  # the target fraction of in-distribution images to reject
    accuracy: float = 0  # the target accuracy among accepted images; 0 disables it
    temperature: float = 1
    calibration_confidences: CalibrationConfidences = CalibrationConfidences()
    guard: Guard | None = None
    examples: TrainingExamples | None = None
    added_classes: AddedClasses | None = None
    training_hashes: np.ndarray = np.empty(0, "S12")  # truncated content hashes, to exclude them from recalibration
    notes: tuple[str, ...] = ()  # messages on the images excluded and the decisions made while building the model

    def replace_targets(self, reject_rate: float | None, accuracy: float | None) -> "Model":
        """Return a copy with this target `reject_rate` and `accuracy`. None keeps the current value."""
        return self._replace(
            reject_rate=self.reject_rate if reject_rate is None else reject_rate,
            accuracy=self.accuracy if accuracy is None else accuracy,
        )

    def get_added_detectors(self) -> tuple[AddedDetector, ...]:
        """Return the detector of each update that added classes, oldest first."""
        return self.added_classes.detectors if self.added_classes else ()

    def get_detector_ids(self) -> np.ndarray:
        """Return the detector of each class [k]: 0 for a trained class, and i for a class from the i-th update."""
        added_class_counts = [added_detector.class_count for added_detector in self.get_added_detectors()]
        class_counts = [len(self.network.head.bias), *added_class_counts]
        return np.repeat(np.arange(len(class_counts)), class_counts)


class Scorer(NamedTuple):
    """The parts of a model that map features to labels, scores and probabilities, as a pytree for `jax.jit`."""

    head: Head
    temperature: float
    detector: Detector
    guard: Guard | None
    added_classes: AddedClasses | None
    detector_ids: np.ndarray  # [k]


class DecisionRule(NamedTuple):
    """A scorer, and the thresholds on score and confidence that an image must reach to be accepted."""

    scorer: Scorer
    thresholds: Thresholds
    min_confidence: float


def build_scorer(model: Model) -> Scorer:
    """Return the parts of `model` that `classify_features` needs."""
    detector_ids = model.get_detector_ids().astype(np.int32)
    return Scorer(model.network.head, model.temperature, model.detector, model.guard, model.added_classes, detector_ids)


def build_decision_rule(model: Model) -> DecisionRule:
    """Compute the thresholds for `model.reject_rate` and `model.accuracy` from the model's calibration data.

    Raises:
      InputError: if a target is out of range, or there are too few calibration images to support it.
    """
    thresholds = build_thresholds(model.held_out, model.get_detector_ids(), model.reject_rate)
    confidence_threshold = (
        compute_min_confidence(*model.calibration_confidences, model.accuracy) if model.accuracy else 0.0
    )
    return DecisionRule(build_scorer(model), thresholds, confidence_threshold)


def classify_features(
    scorer: Scorer, features: jax.Array, frozen_features: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Predict the class of each image, and score the image with the detector of that class.

    Args:
      scorer: the result of `build_scorer`.
      features: [n, d].
      frozen_features: [n, d], the input of the guard; None if the model has no guard.

    Returns:
      Labels [n], scores [n] and probabilities [n, k].
    """
    logits = scorer.head(features)
    labels = logits.argmax(axis=1)
    probabilities = jax.nn.softmax(logits / scorer.temperature)
    scores = apply_guard(scorer.guard, scorer.detector.score(features, logits), frozen_features, labels)
    if scorer.added_classes is None:
        return labels, scores, probabilities

    # The trained classes keep their relative probabilities; the added head sets only their total.
    joint_probabilities = jax.nn.softmax(scorer.added_classes.head(features))
    trained_probabilities, added_probabilities = jnp.split(joint_probabilities, [logits.shape[1]], axis=1)
    trained_total = trained_probabilities.sum(axis=1, keepdims=True)
    probabilities = jnp.concatenate([probabilities * trained_total, added_probabilities], axis=1)
    labels = probabilities.argmax(axis=1)
    detector_ids = jnp.asarray(scorer.detector_ids)[labels]
    for detector_id, added_detector in enumerate(scorer.added_classes.detectors, 1):
        is_assigned = detector_ids == detector_id
        added_scores = added_detector.detector.score(features) + added_detector.score_offset
        # Other images use label 0, because a label from a later update is out of range for this guard.
        added_scores = apply_guard(added_detector.guard, added_scores, frozen_features, labels * is_assigned)
        scores = jnp.where(is_assigned, added_scores, scores)
    return labels, scores, probabilities


def apply_decision_rule(
    rule: DecisionRule, features: jax.Array, frozen_features: jax.Array | None = None
) -> dict[str, jax.Array]:
    """Classify each image, and accept or reject it.

    Args:
      rule: the result of `build_decision_rule`.
      features: [n, d].
      frozen_features: [n, d], the input of the guard; None if the model has no guard.

    Returns:
      The arrays "label", "score", "p_value" and "accepted", each [n], and "probabilities" [n, k].
    """
    labels, scores, probabilities = classify_features(rule.scorer, features, frozen_features)
    p_values, accept_mask = rule.thresholds.apply_thresholds(scores, labels)
    accept_mask &= probabilities.max(axis=1) >= rule.min_confidence
    return {
        "label": labels,
        "score": scores,
        "p_value": p_values,
        "accepted": accept_mask,
        "probabilities": probabilities,
    }


def list_pooled_classes(model: Model) -> list[str]:
    """Return the names of the classes for which the target reject rate holds only jointly with other classes."""
    thresholds = build_thresholds(model.held_out, model.get_detector_ids(), model.reject_rate)
    min_score_count = compute_min_group_size(model.reject_rate)
    has_several_classes = np.bincount(thresholds.class_groups) > 1
    is_pooled_group = has_several_classes | (thresholds.group_sizes < min_score_count)
    is_pooled_group[thresholds.class_groups[find_overlapping_classes(model.held_out, min_score_count)]] = True
    return np.array(model.class_names)[is_pooled_group[thresholds.class_groups]].tolist()


def describe_accuracy_target(model: Model) -> str:
    """Return a note with the calibration accuracy behind `model.accuracy`, and its 95% confidence interval."""
    confidence_values, correct_mask = model.calibration_confidences
    accepted_correct_mask = correct_mask[confidence_values >= build_decision_rule(model).min_confidence]
    lower_bound, upper_bound = compute_fraction_interval(accepted_correct_mask)
    return (
        f"The accuracy target of {100 * model.accuracy:g}% is an estimate: {accepted_correct_mask.sum()} of the "
        f"{len(accepted_correct_mask)} held-out images that reach the confidence threshold are correct (95% interval: "
        f"{lower_bound:.1%} to {upper_bound:.1%}). The same images set that threshold, so accuracy on new images may "
        "be lower."
    )


def summarize_model(model: Model) -> ModelSummary:
    """Return the `ModelSummary` of `model`. It raises like `build_decision_rule`."""
    thresholds = build_decision_rule(model).thresholds
    caveats = [note for note in model.notes if note.startswith(UNFINISHED_NOTE_PREFIX)]
    if model.accuracy:
        caveats.append(describe_accuracy_target(model))
    return ModelSummary(
        class_names=model.class_names,
        reject_rate=model.reject_rate,
        preprocessing=model.preprocessing,
        calibration_sizes=tuple(thresholds.group_sizes[thresholds.class_groups].tolist()),
        pooled_classes=tuple(list_pooled_classes(model)),
        notes=model.notes,
        caveats=tuple(caveats),
    )


def describe_thresholds(model: Model) -> list[str]:
    """Return notes on the classes that share a threshold and on the accuracy target, where `model` has them."""
    heading = "Classes that share a threshold, as some have too few held-out images"
    notes = [str(note) for note in make_notes(heading, list_pooled_classes(model))]
    if model.accuracy:
        notes.append(describe_accuracy_target(model))
    return notes
