"""The test and calibration sets that the user defined: in the config, or as splits of the training source."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.data.assignment.classes import OUTLIER_CLASS_NAME, check_has_labels, match_classes
from maha_jax.data.image_set import ImageSet
from maha_jax.data.loading import load_source
from maha_jax.data.notes import Note, format_items, make_notes
from maha_jax.data.records import LayoutError, ReadOptions
from maha_jax.data.sources import parse_source


def load_predefined_splits(
    source_splits: Mapping[str, ImageSet],
    test_source: str,
    calibration_source: str,
    options: ReadOptions,
    source_class_names: tuple[str, ...],
) -> tuple[dict[str, ImageSet], tuple[Note, ...]]:
    """Collect the predefined "test" and "calibration" sets, with labels that match the training set's.

    Args:
      source_splits: the training source's other splits, by name.
      test_source: `data.test`, which overrides the source's split; may be empty.
      calibration_source: `data.calibration`, likewise.
      options: its `class_names` are the training set's.
      source_class_names: see `match_classes`.

    Returns:
      (the sets by split name, notes on the unused splits).

    Raises:
      InputError: if a source cannot be loaded, or a test set has no label or no training class.
    """
    class_names = tuple(options.class_names)
    splits = {}
    notes: tuple[Note, ...] = ()
    for split_name, image_set in source_splits.items():
        if image_set.labels is not None:
            splits[split_name] = match_training_classes(
                image_set, class_names, source_class_names, f"The {split_name} split"
            )
        elif split_name == "calibration" and not calibration_source:
            splits[split_name] = image_set
        else:
            notes += make_notes(
                f"The {split_name} split has no class directories, so it is not used", image_set.get_display_names()
            )
    if test_source:
        test_set = load_source(parse_source(test_source), options, "test")
        splits["test"] = match_training_classes(test_set, class_names, source_class_names, test_source)
    # A validation split that is the only held-out set, or is also `data.test`, both tests and calibrates.
    if "calibration" in splits and splits["calibration"].labels is not None:
        if "test" not in splits:
            splits["test"] = splits.pop("calibration")
        elif _is_subset(splits["calibration"], splits["test"]):
            del splits["calibration"]
    if calibration_source:
        if "calibration" in splits:
            notes += (Note("The source's validation split is not used, as data.calibration names other images"),)
        splits["calibration"] = _load_calibration_source(calibration_source, options, source_class_names)
        if not test_source and "test" in splits and _is_subset(splits["test"], splits["calibration"]):
            del splits["test"]  # `data.calibration` names this split, so none of it is left to test
    return splits, notes


def match_training_classes(
    image_set: ImageSet, class_names: tuple[str, ...], source_class_names: tuple[str, ...], source_name: str
) -> ImageSet:
    """Return `match_classes` of `image_set`; raise `InputError` if it has no label or no training class."""
    check_has_labels(image_set, source_name)
    image_set = match_classes(image_set, class_names, source_class_names, source_name)
    if image_set.labels.min() >= len(class_names):
        raise InputError(
            f"{source_name} has only classes that the training set lacks: "
            f"{format_items(image_set.class_names[len(class_names) :])}. "
            "Rename them to match, or give it as outliers."
        )
    return image_set


def _is_subset(image_set: ImageSet, superset: ImageSet) -> bool:
    return bool(np.isin(image_set.content_hashes, superset.content_hashes).all())


def _load_calibration_source(text: str, options: ReadOptions, source_class_names: tuple[str, ...]) -> ImageSet:
    """Labels are optional, and subdirectories may be days or cameras. They are classes if any has a class's name."""
    source = parse_source(text)
    try:
        image_set = load_source(source, options, "calibration")
    except LayoutError:
        return load_source(source, options._replace(requires_labels=False), "calibration")
    if image_set.labels is None:
        return image_set
    matched_set = match_classes(image_set, tuple(options.class_names), source_class_names, text)
    if matched_set.labels.min() < len(options.class_names):
        return matched_set
    if OUTLIER_CLASS_NAME in matched_set.class_names[len(options.class_names) :]:
        raise InputError(
            f"{text} has the outlier label -1, and no training class. Calibrate on in-distribution images."
        )
    notes = make_notes("Not training classes, so treated as unlabelled in-distribution images", image_set.class_names)
    return replace(image_set, labels=None, class_names=()).add_notes(*notes)
