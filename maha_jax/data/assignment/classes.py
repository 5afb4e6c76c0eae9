"""Define a training set's classes, and match the labels of other sets to them."""

from dataclasses import replace

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.data.image_set import ImageSet
from maha_jax.data.notes import Note, format_items, make_notes
from maha_jax.data.records import OUTLIER_LABEL

OUTLIER_CLASS_NAME = "-1"


def check_has_labels(image_set: ImageSet, source_name: object) -> None:
    """Raise `InputError` if `image_set` is unlabelled."""
    if image_set.labels is None:
        raise InputError(
            f"{source_name} has no labels. Give an .npz file a 'label' array, or a directory one subdirectory per "
            "class, or list the images and their labels in a .csv file."
        )


def define_classes(image_set: ImageSet, source_name: object, keep_empty_classes: bool = False) -> ImageSet:
    """Return `image_set` with named classes numbered from 0, less those without images unless `keep_empty_classes`.

    Raises:
      InputError: if it is unlabelled, or has outliers.
    """
    check_has_labels(image_set, source_name)
    if outlier_count := np.count_nonzero(image_set.labels == OUTLIER_LABEL):
        raise InputError(
            f"{source_name} has {outlier_count:,} images with the label -1, which marks outliers and cannot train. "
            "Remove them or, if -1 is a class, number the classes from 0."
        )
    source_names = image_set.class_names
    if keep_empty_classes and source_names:
        return image_set
    label_values, labels = np.unique(image_set.labels, return_inverse=True)
    class_names = tuple(source_names[label] if source_names else str(label) for label in label_values)
    notes = make_notes("Classes with no readable image, excluded", sorted(set(source_names) - set(class_names)))
    return replace(image_set, labels=labels.astype(np.int32), class_names=class_names).add_notes(*notes)


def match_classes(
    image_set: ImageSet, class_names: tuple[str, ...], source_class_names: tuple[str, ...], source_name: object = ""
) -> ImageSet:
    """Renumber a labelled set so that its classes match the training set's by name.

    Args:
      image_set: the set to renumber.
      class_names: the training set's classes.
      source_class_names: the training source's list of names, before `define_classes`; empty if it has none. If only
        one of the two sources has names, and they are not the other's integers, labels match by index in that list.
      source_name: of `image_set`, for error messages.

    Returns:
      The set, whose class names are `class_names` followed by any unknown classes.

    Raises:
      InputError: if integer labels are offset from the training set's, or are not indices of its classes.
    """
    label_values, labels = np.unique(image_set.labels, return_inverse=True)
    class_labels = label_values[label_values != OUTLIER_LABEL].tolist()
    notes: tuple[Note, ...] = ()
    if image_set.class_names:
        names = _name_declared_labels(image_set, class_labels, class_names, bool(source_class_names))
    else:
        names, notes = _name_integer_labels(class_labels, source_class_names, source_name)
    _check_no_offset(names, source_class_names or class_names, source_name)
    names += [OUTLIER_CLASS_NAME] * (len(label_values) - len(class_labels))  # the largest value, if present
    all_names = tuple(dict.fromkeys([*class_names, *names]))
    label_by_name = {name: label for label, name in enumerate(all_names)}
    new_label_values = np.array([label_by_name[name] for name in names], np.int32)
    return replace(image_set, labels=new_label_values[labels], class_names=all_names).add_notes(*notes)


def _name_declared_labels(
    image_set: ImageSet, labels: list[int], class_names: tuple[str, ...], has_training_names: bool
) -> list[str]:
    """Return the names of `labels`, or their indices if the training set has only integers."""
    names = [image_set.class_names[label] for label in labels]
    # The names of image files are sorted, so one class more or fewer shifts the indices of the others.
    extra_count = len(image_set.class_names) - len(class_names)
    has_same_indices = extra_count == 0 or (extra_count > 0 and image_set.paths is None)
    if has_training_names or set(names) & set(class_names) or not has_same_indices:
        return names
    return list(map(str, labels))


def _name_integer_labels(
    labels: list[int], training_names: tuple[str, ...], source_name: object
) -> tuple[list[str], tuple[Note, ...]]:
    """Return the names of sorted `labels`, by value if `training_names` are integers and else by index; and notes."""
    name_by_value = {int(name): name for name in training_names if name.isdecimal()}
    are_indices = not labels or labels[-1] < len(training_names)
    # Indices into names that are sorted as text ("1", "10", "2") would be ambiguous.
    is_numeric_order = list(name_by_value) == sorted(name_by_value)
    if set(labels) <= set(name_by_value) or (
        len(name_by_value) == len(training_names) and not (are_indices and labels[0] == 0 and is_numeric_order)
    ):
        return [name_by_value.get(label, str(label)) for label in labels], ()
    if not are_indices:
        remedy = (
            f"Subtract the offset of {labels[0]}"
            if labels[0] > 0 and labels[-1] - labels[0] < len(training_names)
            else "Label unknown classes -1"
        )
        raise InputError(
            f"{source_name} has labels from {labels[0]} to {labels[-1]} and no class names, but the training classes "
            f"are numbered from 0 to {len(training_names) - 1}: {format_items(training_names)}. "
            f"{remedy}, or give the labels as class names."
        )
    names = [training_names[label] for label in labels]
    pairs = (f"{label} = {name}" for label, name in zip(labels, names, strict=True))
    return names, make_notes("There is no label 0, and labels are taken to count from 0", pairs if labels[0] else ())


def _check_no_offset(names: list[str], training_names: tuple[str, ...], source_name: object) -> None:
    """Raise `InputError` if both are integers that match only in part, and would all match after a shift."""
    if not all(name.isdecimal() for name in (*names, *training_names)):
        return
    values, training_values = set(map(int, names)), set(map(int, training_names))
    if values <= training_values or not values & training_values:
        return
    offsets = [1, -1, min(values) - min(training_values)] if len(values) == len(training_values) else [1, -1]
    for offset in offsets:
        if {value - offset for value in values} <= training_values:
            raise InputError(
                f"{source_name} has labels from {min(values)} to {max(values)}, and the training set from "
                f"{min(training_values)} to {max(training_values)}: an offset of {offset}. "
                "Number both alike, or give the images of unknown classes as outliers."
            )
