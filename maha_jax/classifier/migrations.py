"""Everything that is needed only to open models of the released formats 1 to 3."""

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Record, Tree
from maha_jax.ood.detectors.migrations import LINEAR_SCALE_KEY, LINEAR_SCORE_FUNCTIONS
from maha_jax.ood.thresholds import CalibrationScores

# The values that format 1 implies for the keys that it does not store.
_FORMAT_1_METADATA_DEFAULTS = {
    "preprocessing": {"fit": "crop", "interpolation": "bilinear", "levels": None},
    "accuracy": 0,
    "temperature": 1,
    "notes": (),
}
_FORMAT_1_NETWORK_DEFAULTS = {"frozen_stages": 0, "frozen_norm": False, "norm_momentum": 0.9, "kept_patches": 1.0}
_NO_LABEL = -1  # in "calibration_labels": the score belongs to the single threshold of all classes


def migrate_model(metadata: Record, arrays: Tree) -> tuple[Record, Tree]:
    """Convert a stored model of any format to the current format, without changing its decisions.

    Args:
      metadata: the contents of `model.json`.
      arrays: the contents of `arrays.npz`, as nested dicts.

    Returns:
      The converted `metadata` and `arrays`. The arguments are not modified.
    """
    if metadata["format_version"] < 2:
        metadata, arrays = _convert_format_1_to_2(metadata, arrays)
    if metadata["format_version"] < 3:
        metadata, arrays = _convert_format_2_to_3(metadata, arrays)
    if metadata["format_version"] < 4 and metadata["detector"]["name"] in LINEAR_SCORE_FUNCTIONS:
        arrays = arrays | {"detector": {LINEAR_SCALE_KEY: np.ones((), np.float32)}}
    return metadata, arrays


def _convert_format_1_to_2(metadata: Record, arrays: Tree) -> tuple[Record, Tree]:
    """Format 1 has one threshold for all classes, and stores neither confidences nor training data."""
    network = _FORMAT_1_NETWORK_DEFAULTS | {"image_size": metadata["image_size"]} | metadata["network"]
    default_arrays = {
        "calibration_labels": np.full(len(arrays["calibration_scores"]), _NO_LABEL),
        "calibration_confidences": np.empty(0, bool),
        "calibration_correct": np.empty(0, bool),
        "trained_on": np.empty(0, "S12"),
    }
    return _FORMAT_1_METADATA_DEFAULTS | metadata | {"network": network}, default_arrays | arrays


def _convert_format_2_to_3(metadata: Record, arrays: Tree) -> tuple[Record, Tree]:
    """Format 2 has no guard, one detector for all added classes, and overlapping groups of calibration scores."""
    metadata = metadata | {"guard": None, "allows_overlap": True, "added_detectors": []}
    arrays = dict(arrays)
    class_count = len(metadata["class_names"])

    calibration_labels = arrays.pop("calibration_labels")
    has_single_threshold = np.any(calibration_labels == _NO_LABEL)
    arrays["calibration_groups"] = np.maximum(calibration_labels, 0)
    arrays["class_groups"] = np.zeros(class_count, int) if has_single_threshold else np.arange(class_count)
    arrays["trained_on"] = arrays["trained_on"].astype("S12")  # float64 in a format 1 model that was saved again

    if added_arrays := arrays.get("added"):
        detector_arrays = {"detector": added_arrays["detector"], "shift": added_arrays["shift"]}
        arrays["added"] = {"head": added_arrays["head"], "0": detector_arrays}
        added_class_count = class_count - len(arrays["params"]["head"]["bias"])
        metadata["added_detectors"] = [
            {"detector": metadata["added_detector"], "guard": None, "class_count": added_class_count}
        ]
    return metadata, arrays


def find_overlapping_classes(calibration: CalibrationScores, min_score_count: int) -> np.ndarray:
    """Return the mask [k] of the classes whose threshold may use the scores of other groups.

    Only formats 1 and 2 allow that, for a class whose group has fewer than `min_score_count` scores.
    """
    class_count = len(calibration.class_groups)
    if not calibration.allows_overlap:
        return np.zeros(class_count, bool)
    group_sizes = np.bincount(calibration.group_ids, minlength=class_count)
    return group_sizes[calibration.class_groups] < min_score_count


def require_training_examples[T](examples: T | None, reject_rate: float) -> T:
    """Return a model's `examples`.

    Raises:
      InputError: if they are None, as in format 1. The message has the command that refits the model at `reject_rate`.
    """
    if examples is None:
        raise InputError(
            "This model is from version 0.2, and stores no training features, which adding classes requires. Refit it "
            f"with python -m maha_jax.evaluate --workdir=RUN --config.predict.reject_rate={reject_rate:g}"
        )
    return examples
