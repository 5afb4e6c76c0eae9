"""Read and write a model directory: JSON and plain arrays, without paths, pickles or devices. See docs/runs.md.

`model.json` holds the checksum of the arrays file, so replacing `model.json` is the atomic commit of a write. Until
then the new arrays are staged in a second file, and a reader opens whichever file matches the checksum.
"""

import contextlib
from collections.abc import Mapping

from maha_jax.base.array_files import read_arrays, write_arrays
from maha_jax.base.checksums import hash_file, verify_json, write_checked_json
from maha_jax.base.errors import CorruptFileError, InputError
from maha_jax.base.files import check_format_version, read_json
from maha_jax.base.paths import AnyPath, move_file, remove_file
from maha_jax.base.stored_keys import decode_record, encode_record
from maha_jax.base.trees import flatten_named_leaves, unflatten_dict
from maha_jax.base.types import Json, Record, Tree
from maha_jax.classifier.migrations import migrate_model
from maha_jax.classifier.model import AddedClasses, AddedDetector, CalibrationConfidences, Model, TrainingExamples
from maha_jax.classifier.plugins import describe_plugin_detector, restore_plugin_detector
from maha_jax.data.pixels import Preprocessing
from maha_jax.models.backbones import BackboneSettings
from maha_jax.models.network import Head, Network
from maha_jax.ood.detectors import Detector
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.ood.guard import Guard
from maha_jax.ood.thresholds import CalibrationScores

FORMAT_VERSION = 4
METADATA_FILENAME = "model.json"
ARRAYS_FILENAME = "arrays.npz"
_STAGED_ARRAYS_FILENAME = "arrays.new.npz"

# {field name: stored key}. The stored keys are released, and must not change.
_MODEL_KEYS = {
    "class_names": "class_names",
    "reject_rate": "reject_rate",
    "accuracy": "accuracy",
    "temperature": "temperature",
    "notes": "notes",
}
_PREPROCESSING_KEYS = {"fit": "fit", "interpolation": "interpolation", "intensity_range": "levels"}
_BACKBONE_KEYS = {
    "architecture": "architecture",
    "width": "width",
    "stem": "stem",
    "mean": "mean",
    "std": "std",
    "frozen_stages": "frozen_stages",
    "frozen_norm": "frozen_norm",
    "norm_momentum": "norm_momentum",
    "image_size": "image_size",
    "kept_patches": "kept_patches",
}
_CALIBRATION_KEYS = {"scores": "calibration_scores", "group_ids": "calibration_groups", "class_groups": "class_groups"}
_CONFIDENCES_KEYS = {"values": "calibration_confidences", "correct_mask": "calibration_correct"}
_EXAMPLES_KEYS = {"features": "features", "labels": "labels"}
_HEAD_KEYS = {"weights": "kernel", "bias": "bias"}
_ADDED_HEAD_KEYS = {"weights": "weights", "bias": "bias"}


def has_model(directory: AnyPath) -> bool:
    """Return whether `directory` has a `model.json` that this package wrote."""
    if not (directory / METADATA_FILENAME).is_file():
        return False
    metadata = read_json(directory / METADATA_FILENAME)
    return isinstance(metadata, dict) and "arrays_sha256" in metadata


def check_model_destination(directory: AnyPath) -> None:
    """Raise `InputError` if `directory` is a file, or if writing a model there would overwrite unrelated files."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Choose a directory for the model.")
    if has_model(directory):
        return
    conflicting_filenames = [
        filename for filename in (METADATA_FILENAME, ARRAYS_FILENAME) if (directory / filename).exists()
    ]
    if conflicting_filenames:
        raise InputError(
            f"{directory} already contains {' and '.join(conflicting_filenames)}, but no maha_jax model. "
            "Choose another directory."
        )


def remove_model(directory: AnyPath) -> None:
    """Remove the files of a model from `directory`, and leave any others."""
    for filename in (ARRAYS_FILENAME, _STAGED_ARRAYS_FILENAME, METADATA_FILENAME):
        remove_file(directory / filename)


def write_model(directory: AnyPath, model: Model) -> None:
    """Write `model` to `directory`, atomically replacing any model that is already there.

    Raises:
      InputError: if `check_model_destination` rejects `directory`.
    """
    check_model_destination(directory)
    _complete_interrupted_write(directory)
    staged_path = directory / _STAGED_ARRAYS_FILENAME
    write_arrays(staged_path, flatten_named_leaves(_encode_arrays(model)))
    write_checked_json(
        directory / METADATA_FILENAME, _encode_metadata(model) | {"arrays_sha256": hash_file(staged_path)}
    )
    move_file(staged_path, directory / ARRAYS_FILENAME)


def read_model(directory: AnyPath, detectors: Mapping[str, DetectorSpec] | None = None) -> Model:
    """Read the model in `directory`, which may be of any released format.

    A detector from a plugin takes its code from `detectors`. Unless that code is unchanged, scoring raises.

    Raises:
      CorruptFileError: if one file is missing, lacks an entry, or does not match its checksum.
      InputError: if `directory` has no model, or one of a newer format.
    """
    metadata_path = directory / METADATA_FILENAME
    if not metadata_path.is_file():
        error_type = CorruptFileError if (directory / ARRAYS_FILENAME).exists() else InputError
        raise error_type(
            f"{directory} has no {METADATA_FILENAME}. Pass the model/ directory of a run; "
            "python -m maha_jax.evaluate writes it."
        )
    metadata = _convert_lists_to_tuples(verify_json(read_json(metadata_path), metadata_path))
    try:
        check_format_version(metadata["format_version"], FORMAT_VERSION, directory)
        arrays = unflatten_dict(read_arrays(_find_arrays_file(directory, metadata)))
        model = _decode_model(*migrate_model(metadata, arrays))
        return restore_plugin_detector(model, metadata["plugin"], detectors or {}) if "plugin" in metadata else model
    except (KeyError, TypeError) as error:
        raise CorruptFileError(f"{metadata_path} is not a complete maha_jax model ({error}). Copy it again.") from error


def _find_arrays_file(directory: AnyPath, metadata: Record) -> AnyPath:
    for path in (directory / ARRAYS_FILENAME, directory / _STAGED_ARRAYS_FILENAME):
        if path.exists() and hash_file(path) == metadata["arrays_sha256"]:
            return path
    raise CorruptFileError(
        f"{directory / ARRAYS_FILENAME} is corrupt, or from another model. Copy the whole directory again."
    )


def _complete_interrupted_write(directory: AnyPath) -> None:
    """Rename staged arrays that are already committed, so that the next write does not overwrite them."""
    if not ((directory / _STAGED_ARRAYS_FILENAME).exists() and has_model(directory)):
        return
    with contextlib.suppress(CorruptFileError):
        arrays_path = _find_arrays_file(directory, read_json(directory / METADATA_FILENAME))
        if arrays_path.name == _STAGED_ARRAYS_FILENAME:
            move_file(arrays_path, directory / ARRAYS_FILENAME)


def _encode_arrays(model: Model) -> Tree:
    """Return the contents of `arrays.npz`, as nested dicts."""
    network = model.network
    arrays = {
        "params": network.variables["params"] | {"head": encode_record(network.head, _HEAD_KEYS)},
        "batch_stats": network.variables["batch_stats"],
        **_encode_detector_arrays(model.detector, model.guard),
        **encode_record(model.held_out, _CALIBRATION_KEYS),
        **encode_record(model.calibration_confidences, _CONFIDENCES_KEYS),
        "trained_on": model.training_hashes,
    }
    if model.examples:
        arrays["examples"] = encode_record(model.examples, _EXAMPLES_KEYS)
    if model.added_classes:
        arrays["added"] = {"head": encode_record(model.added_classes.head, _ADDED_HEAD_KEYS)}
        for index, (detector, guard, score_offset, _) in enumerate(model.added_classes.detectors):
            arrays["added"][str(index)] = _encode_detector_arrays(detector, guard) | {"shift": score_offset}
    return arrays


def _encode_detector_arrays(detector: Detector, guard: Guard | None) -> Tree:
    arrays: Tree = {"detector": detector.arrays}
    if guard:
        arrays["guard"] = {"detector": guard.detector.arrays, "max_distances": guard.max_distances}
    return arrays


def _encode_metadata(model: Model) -> Record:
    """Return the contents of `model.json`, without the checksums."""
    return {
        "format_version": FORMAT_VERSION,
        **encode_record(model, _MODEL_KEYS),
        "image_size": model.preprocessing.size,
        "preprocessing": encode_record(model.preprocessing, _PREPROCESSING_KEYS),
        "network": encode_record(model.network.backbone, _BACKBONE_KEYS),
        **_encode_detector_metadata(model.detector, model.guard),
        "added_detectors": [
            _encode_detector_metadata(detector, guard) | {"class_count": class_count}
            for detector, guard, _, class_count in model.get_added_detectors()
        ],
        "allows_overlap": model.held_out.allows_overlap,
        **({"plugin": describe_plugin_detector(model)} if model.detector.plugin_spec else {}),
    }


def _encode_detector_metadata(detector: Detector, guard: Guard | None) -> Record:
    def encode_detector(detector: Detector) -> Record:
        return {"name": detector.name, "options": dict(detector.options), "dim": detector.dim}

    return {"detector": encode_detector(detector), "guard": encode_detector(guard.detector) if guard else None}


def _convert_lists_to_tuples(value: Json) -> Json:
    """Settings are static arguments of `jax.jit`, so their values must be hashable."""
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value


def _decode_model(metadata: Record, arrays: Tree) -> Model:
    network = _decode_network(metadata, arrays)
    detector, guard = _decode_detector_and_guard(metadata, arrays, len(network.head.bias))
    preprocessing = decode_record(
        Preprocessing, metadata["preprocessing"], _PREPROCESSING_KEYS, size=metadata["image_size"]
    )
    examples = decode_record(TrainingExamples, arrays["examples"], _EXAMPLES_KEYS) if "examples" in arrays else None
    model: Model = decode_record(
        Model,
        metadata,
        _MODEL_KEYS,
        network=network,
        preprocessing=preprocessing,
        detector=detector,
        guard=guard,
        held_out=decode_record(CalibrationScores, arrays, _CALIBRATION_KEYS, allows_overlap=metadata["allows_overlap"]),
        calibration_confidences=decode_record(CalibrationConfidences, arrays, _CONFIDENCES_KEYS),
        examples=examples,
        training_hashes=arrays["trained_on"],
    )
    if "added" in arrays:
        model = model._replace(added_classes=_decode_added_classes(metadata, arrays["added"]))
    class_count = len(model.added_classes.head.bias if model.added_classes else network.head.bias)
    if len(model.class_names) != class_count:
        raise KeyError(f"class_names must have {class_count} entries")
    return model


def _decode_network(metadata: Record, arrays: Tree) -> Network:
    params = dict(arrays["params"])
    head = decode_record(Head, params.pop("head"), _HEAD_KEYS)
    batch_stats = arrays.get("batch_stats", {})  # a transformer has none
    backbone = decode_record(BackboneSettings, metadata["network"], _BACKBONE_KEYS)
    return Network(backbone, {"params": params, "batch_stats": batch_stats}, head)


def _decode_detector_and_guard(metadata: Record, arrays: Tree, class_count: int) -> tuple[Detector, Guard | None]:
    def decode_detector(settings: Record, detector_arrays: Tree) -> Detector:
        options = tuple(settings["options"].items())
        return Detector(settings["name"], options, settings["dim"], class_count, detector_arrays)

    detector = decode_detector(metadata["detector"], arrays.get("detector", {}))  # some, such as msp, have no arrays
    if not metadata["guard"]:
        return detector, None
    guard_detector = decode_detector(metadata["guard"], arrays["guard"]["detector"])
    return detector, Guard(guard_detector, arrays["guard"]["max_distances"])


def _decode_added_classes(metadata: Record, added_arrays: Tree) -> AddedClasses:
    head = decode_record(Head, added_arrays["head"], _ADDED_HEAD_KEYS)
    detectors = []
    for index, detector_metadata in enumerate(metadata["added_detectors"]):
        detector_arrays = added_arrays[str(index)]
        detector, guard = _decode_detector_and_guard(detector_metadata, detector_arrays, len(head.bias))
        detectors.append(AddedDetector(detector, guard, detector_arrays["shift"], detector_metadata["class_count"]))
    return AddedClasses(head, tuple(detectors))
