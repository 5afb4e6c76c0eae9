"""Find a stored run's training set again in its source."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.data.assignment.classes import match_classes
from maha_jax.data.image_set import ImageSet
from maha_jax.data.intensity import IntensityRange
from maha_jax.data.migrations import derive_held_out_masks
from maha_jax.data.notes import format_items


class DataMismatchError(InputError):
    """The source no longer contains the run's training set."""


class SplitAssignment(NamedTuple):
    """The images that a run selected, by content hash."""

    held_out: tuple[str, ...]  # those of the training source that do not train
    calibration: tuple[str, ...]  # those of the test set that calibrate


class TrainingSetMetadata(NamedTuple):
    """What a run stores about its training set."""

    class_names: tuple[str, ...]
    fingerprint: str
    intensity_range: IntensityRange | None
    assignment: SplitAssignment | None = None  # None in run formats 2 and 3


def restore_classes(image_set: ImageSet, metadata: TrainingSetMetadata, source_name: object) -> ImageSet:
    """Return `image_set` with the run's labels, which may skip classes; raise `DataMismatchError` for other classes."""
    matched_set = match_classes(image_set, metadata.class_names, image_set.class_names)
    lacks_classes = not set(metadata.class_names) <= set(image_set.class_names)
    lacks_images = len(image_set) < int(metadata.fingerprint.split("-")[0])
    if matched_set.class_names != metadata.class_names or (lacks_classes and lacks_images):
        changed_names = sorted(set(image_set.class_names) ^ set(metadata.class_names))
        raise _make_mismatch_error(source_name, f"other class names ({format_items(changed_names)})")
    return matched_set


def restore_held_out_mask(
    image_set: ImageSet, metadata: TrainingSetMetadata, holdout_fraction: float, has_test_set: bool, source_name: object
) -> np.ndarray:
    """Return the mask [n] of the images that the run did not train on.

    Args:
      image_set: the whole training source, with group ids.
      metadata: the run's.
      holdout_fraction: `data.holdout`, for a run that stored no assignment.
      has_test_set: whether there is a predefined test set now.
      source_name: for the error message.

    Raises:
      DataMismatchError: if the remaining images do not have the run's fingerprint.
    """
    candidate_masks: Iterable[np.ndarray]
    if metadata.assignment is None:
        candidate_masks = derive_held_out_masks(image_set, holdout_fraction, has_test_set)
    else:
        candidate_masks = [np.isin(image_set.content_hashes, np.array(metadata.assignment.held_out, bytes))]
    fingerprints = []
    for mask in candidate_masks:
        fingerprints.append(image_set.take(~mask).fingerprint)
        if fingerprints[-1] == metadata.fingerprint:
            return mask
    raise _make_mismatch_error(source_name, _describe_difference(fingerprints, metadata.fingerprint))


def _describe_difference(fingerprints: list[str], expected_fingerprint: str) -> str:
    expected_count, expected_pixel_hash, _ = expected_fingerprint.split("-")
    # A candidate with the expected image count gives the more specific message.
    closest = min(fingerprints, key=lambda fingerprint: not fingerprint.startswith(f"{expected_count}-"))
    image_count, pixel_hash, _ = closest.split("-")
    if image_count != expected_count:
        return f"{int(image_count):,} training images, not {int(expected_count):,}"
    if pixel_hash != expected_pixel_hash:
        return "as many images, but with other pixels or in another order"
    return "the same images with other labels"


def _make_mismatch_error(source_name: object, difference: str) -> DataMismatchError:
    return DataMismatchError(
        f"The run directory holds a run on different data: {source_name} has {difference}. "
        "Point --config.data.train at the original data, or train in another --workdir."
    )
