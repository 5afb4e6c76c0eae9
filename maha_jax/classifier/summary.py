"""What a predictor needs besides its decision function. An ONNX export stores it as metadata."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from maha_jax.base.types import Json
from maha_jax.data.pixels import Preprocessing


class ModelSummary(NamedTuple):
    """A model's classes, preprocessing and notes, without its arrays."""

    class_names: tuple[str, ...]
    reject_rate: float
    preprocessing: Preprocessing
    calibration_sizes: tuple[int, ...]  # for each class, the number of scores that its p-values are ranked among
    pooled_classes: tuple[str, ...]
    notes: tuple[str, ...]
    caveats: tuple[str, ...]  # messages that `predict` logs before its results


def encode_summary(summary: ModelSummary) -> dict[str, str]:
    """Return the metadata of an ONNX export, whose values are JSON. Its keys are released, and must not change."""
    preprocessing = summary.preprocessing
    values = {
        "class_names": summary.class_names,
        "reject_rate": summary.reject_rate,
        "image_size": preprocessing.size,
        "fit": preprocessing.fit,
        "interpolation": preprocessing.interpolation,
        "levels": preprocessing.intensity_range,
        "draft_size": preprocessing.draft_size,
        "calibration_sizes": summary.calibration_sizes,
        "pooled_classes": summary.pooled_classes,
        "caveats": summary.caveats,
    }
    return {key: json.dumps(value) for key, value in values.items()}


def decode_summary(metadata: Mapping[str, str]) -> ModelSummary:
    """Invert `encode_summary`, except for the notes: they name training files, so an export omits them."""

    def decode_value(key: str) -> Json:
        value = json.loads(metadata[key])
        return tuple(value) if isinstance(value, list) else value

    return ModelSummary(
        class_names=decode_value("class_names"),
        reject_rate=decode_value("reject_rate"),
        preprocessing=Preprocessing(*map(decode_value, ("image_size", "fit", "interpolation", "levels"))),
        calibration_sizes=decode_value("calibration_sizes"),
        pooled_classes=decode_value("pooled_classes"),
        notes=(),
        caveats=decode_value("caveats"),
    )
