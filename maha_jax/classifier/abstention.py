"""Measure a model's reject rate, accuracy and outlier accept rate on images that it was not trained on."""

import contextlib

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.lazy import map_row_chunks
from maha_jax.base.types import Record
from maha_jax.classifier.model import (
    DecisionRule,
    Model,
    build_decision_rule,
    describe_accuracy_target,
    list_pooled_classes,
)
from maha_jax.data.shifted import SHIFTED_PREFIX
from maha_jax.data.splits import Splits
from maha_jax.evaluation.outputs import ID_SET_NAME, PROBE_NAMES, Outputs, OutputsBySet
from maha_jax.ood.decision import compute_calibration_error, compute_confidences, compute_fraction_interval
from maha_jax.ood.guard import apply_guard

_TABULATED_REJECT_RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3)
_MAX_SUBDIRECTORY_COUNT = 50
_REJECTED_LABEL = -1  # in the confusion matrix


def compute_model_scores(
    model: Model, outputs: OutputsBySet, detector_scores: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the model's scores [n] by set name: its detector's `detector_scores`, with its guard applied."""
    sets = outputs.merge_shifted_sets().sets
    return {name: _apply_model_guard(model, sets[name], scores) for name, scores in detector_scores.items()}


def measure_abstention(
    model: Model, scores_by_set: dict[str, np.ndarray], outputs: OutputsBySet, splits: Splits
) -> Record:
    """Compute the `abstention` entry of `results.json`.

    Args:
      model: the model to measure.
      scores_by_set: the result of `compute_model_scores`.
      outputs: the network's outputs on each set.
      splits: the data behind `outputs`.

    Returns:
      The targets and the metrics; or the targets and a "problem", if the calibration set cannot support them. The
      measured reject rate is None if the test images are the calibration images, which meet the target by construction.
    """
    targets = {
        "reject_rate": model.reject_rate,
        "accuracy": model.accuracy,
        "calibration_images": len(model.held_out.scores),
    }
    try:
        rule = build_decision_rule(model)
    except InputError as error:  # a benchmark's test set may be too small to calibrate; its other results are valid
        return targets | {"problem": str(error)}

    test_outputs = outputs.sets[ID_SET_NAME]
    test_scores = scores_by_set[ID_SET_NAME]
    is_calibration_set = outputs.is_tested_on_calibration_set
    if is_calibration_set:
        # Leave-one-out: lower each score by more than any rounding error, so that it ranks below its stored copy.
        test_scores = test_scores - 1e-4 * test_scores.std()
    test_mask = np.ones(len(test_scores), bool) if is_calibration_set else splits.calibration.unseen_mask
    accept_mask = _compute_accept_mask(rule, test_outputs, test_scores)
    predicted_labels = test_outputs.predict_labels()
    has_labels = test_outputs.labels is not None  # false if unlabelled calibration images are the only held-out set
    labelled_mask = test_mask & has_labels
    true_labels = test_outputs.labels if has_labels else predicted_labels  # only read under `labelled_mask`
    correct_mask = predicted_labels == true_labels

    def measure_subset(subset_mask: np.ndarray) -> Record:
        reject_mask = np.empty(0, bool) if is_calibration_set else ~accept_mask[subset_mask]
        return {
            "images": int(subset_mask.sum()),
            **_measure_fraction("refused", reject_mask),
            **_measure_fraction("accuracy_when_accepted", correct_mask[subset_mask & accept_mask & labelled_mask]),
        }

    overall_metrics = measure_subset(test_mask)
    decided_labels = np.where(accept_mask, predicted_labels, _REJECTED_LABEL)
    expected_calibration_error = None
    if labelled_mask.any():
        test_confidences = _compute_output_confidences(test_outputs, model.temperature)[test_mask]
        expected_calibration_error = compute_calibration_error(test_confidences, correct_mask[test_mask])
    outlier_metrics = _measure_outlier_sets(rule, scores_by_set, outputs)
    shift_metrics = _measure_shifted_sets(rule, scores_by_set, outputs, overall_metrics)
    return targets | {
        **({"shifted": shift_metrics} if outputs.shifted else {}),
        "tested_on_calibration_images": is_calibration_set,
        "overall": overall_metrics,
        "classes": {
            class_name: measure_subset(labelled_mask & (true_labels == label))
            for label, class_name in enumerate(model.class_names)
        },
        "classes_with_too_few_images": list_pooled_classes(model),
        "confusion": _count_label_pairs(true_labels[labelled_mask], decided_labels[labelled_mask]),
        "calibration_error": expected_calibration_error,
        "accuracy_estimate": describe_accuracy_target(model) if model.accuracy else None,
        "outliers": outlier_metrics,
        "accepted_probes": _list_accepted_probes(model, rule, outputs.probes),
        "operating_points": _tabulate_operating_points(model, scores_by_set, outputs) if outlier_metrics else None,
    }


def _apply_model_guard(model: Model, outputs: Outputs, scores: np.ndarray) -> np.ndarray:
    if outputs.frozen_features is None:
        return scores
    return np.asarray(apply_guard(model.guard, scores, outputs.frozen_features, outputs.predict_labels()))


def _compute_output_confidences(outputs: Outputs, temperature: float) -> np.ndarray:
    return map_row_chunks(lambda logits: compute_confidences(logits, temperature), outputs.logits)


def _compute_accept_mask(rule: DecisionRule, outputs: Outputs, scores: np.ndarray) -> np.ndarray:
    min_scores = rule.thresholds.get_min_scores()[outputs.predict_labels()]
    is_confident = _compute_output_confidences(outputs, rule.scorer.temperature) >= rule.min_confidence
    return (scores >= min_scores) & is_confident


def _measure_fraction(key: str, mask: np.ndarray) -> Record:
    """Return the fraction of true values in `mask` under `key`, and its 95% confidence interval."""
    return {
        key: float(mask.mean()) if len(mask) else None,
        f"{key}_interval": list(compute_fraction_interval(mask)),
    }


def _count_label_pairs(true_labels: np.ndarray, decided_labels: np.ndarray) -> list[list[int]]:
    """Return the sparse confusion matrix, as rows of [true label, decided label, image count]."""
    label_pairs, image_counts = np.unique(np.stack([true_labels, decided_labels]), axis=1, return_counts=True)
    return np.vstack([label_pairs, image_counts]).T.tolist()


def _measure_outlier_sets(rule: DecisionRule, scores_by_set: dict[str, np.ndarray], outputs: OutputsBySet) -> Record:
    metrics = {}
    for set_name, set_outputs in outputs.sets.items():
        if set_name != ID_SET_NAME:
            accept_mask = _compute_accept_mask(rule, set_outputs, scores_by_set[set_name])
            metrics[set_name] = {"images": len(accept_mask), **_measure_fraction("accepted", accept_mask)}
    return metrics


def _measure_shifted_sets(
    rule: DecisionRule, scores_by_set: dict[str, np.ndarray], outputs: OutputsBySet, clean_metrics: Record
) -> Record:
    metrics = {
        ID_SET_NAME: {
            "reject_rate": clean_metrics["refused"],
            "accepted_accuracy": clean_metrics["accuracy_when_accepted"],
        }
    }
    for set_name, set_outputs in outputs.shifted.items():
        accept_mask = _compute_accept_mask(rule, set_outputs, scores_by_set[set_name])
        correct_mask = (set_outputs.predict_labels() == set_outputs.labels)[accept_mask]
        metrics[set_name.removeprefix(SHIFTED_PREFIX)] = {
            "reject_rate": float(np.mean(~accept_mask)),
            "accepted_accuracy": float(correct_mask.mean()) if len(correct_mask) else None,
        }
    return metrics


def _list_accepted_probes(model: Model, rule: DecisionRule, probe_outputs: Outputs) -> list[str]:
    detector_scores = model.detector.score(probe_outputs.features, probe_outputs.logits)
    scores = _apply_model_guard(model, probe_outputs, detector_scores)
    return np.array(PROBE_NAMES)[_compute_accept_mask(rule, probe_outputs, scores)].tolist()


def _tabulate_operating_points(model: Model, scores_by_set: dict[str, np.ndarray], outputs: OutputsBySet) -> Record:
    """Return the accept rate of each outlier set, and of each of its subdirectories, at several target reject rates."""
    rules = {}
    for reject_rate in sorted({*_TABULATED_REJECT_RATES, model.reject_rate}):
        with contextlib.suppress(InputError):  # too few calibration images for this rate
            rules[reject_rate] = build_decision_rule(model._replace(reject_rate=reject_rate))
    rows = []
    for set_name, set_outputs in outputs.sets.items():
        if set_name == ID_SET_NAME or set_outputs.images is None:
            continue
        scores = scores_by_set[set_name]
        accept_masks = np.array([_compute_accept_mask(rule, set_outputs, scores) for rule in rules.values()])
        for subset_name, subset_mask in _split_by_subdirectory(
            set_name, set_outputs.images.get_display_names()
        ).items():
            accept_rates = accept_masks[:, subset_mask].mean(axis=1).tolist()
            rows.append({"set": subset_name, "images": int(subset_mask.sum()), "accepted": accept_rates})
    return {"reject_rates": list(rules), "rows": rows}


def _split_by_subdirectory(set_name: str, image_paths: np.ndarray) -> dict[str, np.ndarray]:
    """Return masks [n] by name: one for the whole set, and one per subdirectory unless there is one or too many."""
    parent_directories = np.char.rpartition(image_paths, "/")[:, 0]
    subdirectories = np.unique(parent_directories).tolist()
    masks = {set_name: np.ones(len(parent_directories), bool)}
    if 1 < len(subdirectories) <= _MAX_SUBDIRECTORY_COUNT:
        masks |= {f"{set_name}/{directory}": parent_directories == directory for directory in subdirectories}
    return masks
