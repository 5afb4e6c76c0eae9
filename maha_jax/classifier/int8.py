"""Quantise a model's network to int8, move its thresholds to the int8 scores, and compare it with the original."""

from typing import NamedTuple

import jax
import numpy as np
import scipy

from maha_jax.base.errors import InputError, RunError
from maha_jax.base.progress import log
from maha_jax.base.types import Array, ArrayLike, Record
from maha_jax.classifier.model import Model, apply_decision_rule, build_decision_rule
from maha_jax.data.assignment.groups import select_group_representatives
from maha_jax.data.splits import load_image_set
from maha_jax.export.onnx_model import build_onnx_model
from maha_jax.export.quantization import quantize_onnx_model
from maha_jax.export.session import open_session, run_in_parallel
from maha_jax.models.inference import compute_features, make_extractor
from maha_jax.ood.guard import UNRELATED_SCORE

_MIN_IMAGE_COUNT = 16
_MAX_IMAGE_COUNT = 128
_MAX_QUANTIZATION_IMAGE_COUNT = 64
_BLEND_COUNT = 64
_MIN_PAIR_COUNT = 8
_MAX_CHANGES = {"labels": 0.02, "reject rate": 0.01, "AUROC": 0.01}
_STANDARD_ERROR_COUNT = 3  # a change fails the check only if sampling noise cannot explain its excess

type _Outputs = dict[str, np.ndarray]  # of `apply_decision_rule`


class QuantizedModel(NamedTuple):
    """An int8 network, and the model whose decision rule applies to its features."""

    network_content: bytes  # an ONNX model whose outputs are the arguments of `apply_decision_rule`
    model: Model
    report: Record


def quantize_model(model: Model, calibration_images: ArrayLike) -> QuantizedModel:
    """Quantise `model`'s network. `Predictor.export` documents the arguments and the errors."""
    pixels = _load_pixels(model, calibration_images)
    log.info(f"Quantising to int8 on {len(pixels)} images.")

    def compute_feature_dict(pixels: Array) -> dict[str, jax.Array]:
        features, frozen_features = compute_features(model.network.backbone, model.network.variables, pixels, "gpu")
        return {"features": features} | ({} if frozen_features is None else {"frozen_features": frozen_features})

    float_content = build_onnx_model(compute_feature_dict, model.preprocessing, {})
    content = quantize_onnx_model(float_content, pixels[:_MAX_QUANTIZATION_IMAGE_COUNT])

    # Training images score far above the thresholds. Blends of two images score around and below them, like outliers.
    first_indices = np.arange(_BLEND_COUNT) % len(pixels)
    second_indices = (first_indices + 1 + np.arange(_BLEND_COUNT) // len(pixels)) % len(pixels)
    test_pixels = np.concatenate([pixels, pixels[first_indices] // 2 + pixels[second_indices] // 2])
    expected = make_extractor(model.network, apply_decision_rule, build_decision_rule(model))(test_pixels)
    features = compute_onnx_features(content, test_pixels)
    model = _map_calibration_scores(model, expected, decide_on_features(model, features))
    return QuantizedModel(content, model, _compare_outputs(expected, decide_on_features(model, features), len(pixels)))


def compute_onnx_features(network_content: bytes, pixels: np.ndarray) -> list[np.ndarray]:
    """Return the features [n, d], and the frozen features if there are any, of `pixels` [n, size, size, 3]."""
    return list(run_in_parallel(open_session(network_content), pixels).values())


def decide_on_features(model: Model, features: list[np.ndarray]) -> _Outputs:
    """Apply `model`'s decision rule to the result of `compute_onnx_features`."""
    return jax.device_get(jax.jit(apply_decision_rule)(build_decision_rule(model), *features))


def _load_pixels(model: Model, images: ArrayLike) -> np.ndarray:
    """Return a random sample of the distinct `images`, in random order."""
    image_set = load_image_set(images, None, model.preprocessing, requires_labels=False)
    indices = np.random.default_rng(0).permutation(select_group_representatives(image_set))[:_MAX_IMAGE_COUNT]
    if len(indices) < _MIN_IMAGE_COUNT:
        raise InputError(
            f"calibration_images must have at least {_MIN_IMAGE_COUNT} distinct images, and has {len(indices)}. "
            "Add images of every class; the training images are suitable."
        )
    return image_set.images[indices]


def _map_calibration_scores(model: Model, expected: _Outputs, actual: _Outputs) -> Model:
    """Return `model` with its calibration scores moved by a robust line from float32 to int8 scores, per detector.

    The paired scores only determine that line. So the reject rate holds whether or not their images were trained on.
    """
    calibration = model.held_out
    scores = calibration.scores.copy()
    detector_ids = model.get_detector_ids()
    is_comparable = (
        (expected["label"] == actual["label"]) & _is_regular(expected["score"]) & _is_regular(actual["score"])
    )
    for detector_id in np.unique(detector_ids):
        pair_mask = is_comparable & (detector_ids[expected["label"]] == detector_id)
        if len(np.unique(expected["score"][pair_mask])) >= _MIN_PAIR_COUNT:
            line = scipy.stats.theilslopes(actual["score"][pair_mask], expected["score"][pair_mask], method="joint")
            detector_groups = calibration.class_groups[detector_ids == detector_id]
            score_mask = np.isin(calibration.group_ids, detector_groups) & _is_regular(scores)
            scores[score_mask] = line.intercept + line.slope * scores[score_mask]
    return model._replace(held_out=calibration._replace(scores=scores))


def _is_regular(scores: np.ndarray) -> np.ndarray:
    """Return the mask of the `scores` that are finite, and that the guard has not replaced."""
    return np.isfinite(scores) & (scores > UNRELATED_SCORE)


def _compare_outputs(expected: _Outputs, actual: _Outputs, image_count: int) -> Record:
    """Return metrics of the float32 and the int8 outputs, whose first `image_count` rows are not blends.

    Raises:
      RunError: if a metric changes by significantly more than `_MAX_CHANGES` allows.
    """

    def measure_images(outputs: _Outputs) -> dict[str, np.ndarray]:
        image_scores, blend_scores = np.split(outputs["score"], [image_count])
        return {
            "labels": (outputs["label"] == expected["label"])[:image_count].astype(float),
            "reject rate": 1.0 - outputs["accepted"],
            "AUROC": (1 + np.sign(image_scores[:, None] - blend_scores).mean(axis=0)) / 2,
        }

    expected_values, actual_values = measure_images(expected), measure_images(actual)
    for name, max_change in _MAX_CHANGES.items():
        changes = actual_values[name] - expected_values[name]
        if not abs(changes.mean()) <= max_change + _STANDARD_ERROR_COUNT * scipy.stats.sem(changes):
            raise RunError(
                f"Export verification failed: int8 changes the {name} by {abs(changes.mean()):.1%} (tolerance="
                f"{max_change:.0%}). Pass calibration_images of every class, or export with precision=float32."
            )
    return {
        "images": image_count,
        "blends": _BLEND_COUNT,
        "same_label": float(actual_values["labels"].mean()),
        "reject_rate": [float(values["reject rate"].mean()) for values in (expected_values, actual_values)],
        "auroc": [float(values["AUROC"].mean()) for values in (expected_values, actual_values)],
    }
