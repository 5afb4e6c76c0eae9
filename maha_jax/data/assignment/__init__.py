"""Step 3: assign images to the training, test and calibration splits.

The assignment depends only on image content, not on file names or a run's seed, so the runs of a sweep share their
splits. Groups are ordered by content hash, which is effectively random.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array
from maha_jax.data.image_set import ImageSet

_MAX_CALIBRATION_COUNT = 2000  # taken from a test set; the threshold is stable at this size


class SplitColumns(NamedTuple):
    """The arrays [n] that determine the assignment of a set's images."""

    labels: Array  # None for an unlabelled calibration set
    group_ids: np.ndarray
    content_hashes: np.ndarray
    conflict_mask: np.ndarray  # the images with more than one label


class AssignmentOptions(NamedTuple):
    """The parameters of `assign_splits`."""

    class_names: tuple[str, ...]  # of the training set; larger labels are unknown classes
    holdout_fraction: float
    min_calibration_count: int = 1
    requires_calibration: bool = True  # false for a benchmark, which may have too few images to set a threshold
    is_test_published: bool = False  # if so, the test set keeps its duplicates of training images
    stored_held_out_mask: np.ndarray | None = None  # a stored run's, which replaces the selection
    stored_calibration_hashes: tuple[str, ...] = ()  # a stored run's; reused if all are present and they are enough


class SplitIndices(NamedTuple):
    """Each split as sorted indices into the set that it is taken from."""

    train: np.ndarray  # into the source
    test: np.ndarray  # into the predefined test set, or else the source
    calibration: np.ndarray  # into the predefined calibration set, or else the same set as `test`
    unseen_mask: np.ndarray  # bool [len(test)]: the images whose group neither trains nor calibrates
    leaked: dict[str, np.ndarray]  # by split name: excluded, as they share a group with a training image
    unknown: dict[str, np.ndarray]  # by split name: excluded, as the training set lacks their class
    uses_cross_validation: bool


def get_split_columns(image_set: ImageSet) -> SplitColumns:
    """Return the arrays of `image_set` that `assign_splits` reads."""
    return SplitColumns(image_set.labels, image_set.group_ids, image_set.content_hashes, image_set.conflict_mask)


def assign_splits(
    source: SplitColumns, predefined: Mapping[str, SplitColumns], options: AssignmentOptions
) -> SplitIndices:
    """Assign images to splits, so that no group of the training split tests or calibrates.

    Args:
      source: the training source. Without a predefined test set, `options.holdout_fraction` of it tests.
      predefined: the user's "test" and "calibration" sets, if any, with group ids that match those of `source`.
      options: the classes and the sizes of the splits.

    Returns:
      The indices of each split, and of the excluded images.

    Raises:
      InputError: if a class is too small to split, a predefined set has only training images, or too few calibrate.
    """
    if options.stored_held_out_mask is not None:
        held_out_mask = options.stored_held_out_mask
    elif options.holdout_fraction and "test" not in predefined:
        held_out_mask = select_held_out_mask(source, options.holdout_fraction, options.class_names)
    else:
        held_out_mask = np.zeros(len(source.group_ids), bool)
    train = _take_columns(source, ~held_out_mask)

    selected, leaked, unknown = {}, {}, {}
    pools = {**predefined, "test": predefined.get("test", source)}
    for split_name, pool in pools.items():
        keep_mask = np.ones(len(pool.group_ids), bool) if split_name in predefined else held_out_mask
        leaked_mask = np.zeros_like(keep_mask)
        if not (split_name == "test" and options.is_test_published):
            leaked_mask = keep_mask & np.isin(pool.group_ids, train.group_ids)
            keep_mask = keep_mask & ~leaked_mask & ~pool.conflict_mask
        if split_name in predefined and not keep_mask.any():
            raise InputError(
                f"Every {split_name} image is also a training image or a near-duplicate. Use other images."
            )
        known_mask = np.ones_like(keep_mask) if pool.labels is None else pool.labels < len(options.class_names)
        selected[split_name] = np.flatnonzero(keep_mask & known_mask)
        unknown[split_name] = np.flatnonzero(keep_mask & ~known_mask)
        leaked[split_name] = np.flatnonzero(leaked_mask)

    test = _take_columns(pools["test"], selected["test"])
    pool_name = "calibration" if "calibration" in predefined else "test"
    pool = _take_columns(pools[pool_name], selected[pool_name])
    is_test_too_small = len(np.unique(test.group_ids)) < 2 * options.min_calibration_count
    uses_cross_validation = pool_name == "test" and not options.holdout_fraction and is_test_too_small
    if uses_cross_validation:
        _check_calibration_count(_count_foldable_groups(train), options.min_calibration_count, "training", train)
        calibration_rows = np.empty(0, int)
    else:
        calibration_rows = _select_calibration_rows(pool, train.group_ids, pool_name == "test", options)
        if options.requires_calibration:
            _check_calibration_count(len(calibration_rows), options.min_calibration_count, "held-out", pool)
    return SplitIndices(
        train=np.flatnonzero(~held_out_mask),
        test=selected["test"],
        calibration=selected[pool_name][calibration_rows],
        unseen_mask=~np.isin(test.group_ids, np.concatenate([train.group_ids, pool.group_ids[calibration_rows]])),
        leaked=leaked,
        unknown=unknown,
        uses_cross_validation=uses_cross_validation,
    )


def select_held_out_mask(columns: SplitColumns, fraction: float, class_names: tuple[str, ...]) -> np.ndarray:
    """Return a mask [n] of `fraction` of each class's groups. Groups with a label conflict are never held out.

    Raises:
      InputError: if a class has only one group.
    """
    labels = columns.labels
    group_ids = np.unique(columns.group_ids, return_inverse=True)[1]
    group_labels = labels[find_representative_indices(group_ids, columns.content_hashes)]
    eligible_groups = np.setdiff1d(group_ids, group_ids[columns.conflict_mask])
    is_group_held_out = np.zeros(len(group_labels), bool)
    for label in np.unique(labels):
        group_count = len(np.unique(group_ids[labels == label]))
        if group_count < 2:
            raise InputError(
                f"The class {class_names[label]} is too small to split: it has 1 distinct image, and "
                "needs one to train on and one to test. Add images, or remove the class."
            )
        class_groups = eligible_groups[group_labels[eligible_groups] == label]
        held_out_count = np.clip(round(fraction * len(class_groups)), 1, group_count - 1)
        is_group_held_out[class_groups[:held_out_count]] = True
    # A class whose groups also contain other classes may have no training image left.
    for label in np.setdiff1d(labels, labels[~is_group_held_out[group_ids]]):
        is_group_held_out[group_ids[labels == label].min()] = False
    return is_group_held_out[group_ids]


def find_representative_indices(group_ids: np.ndarray, content_hashes: np.ndarray) -> np.ndarray:
    """Return the index of each group's smallest hash, in the order of the group ids. Both arguments are [n]."""
    order = np.lexsort((content_hashes, group_ids))
    return order[np.unique(group_ids[order], return_index=True)[1]]


def _take_columns(columns: SplitColumns, selection: np.ndarray) -> SplitColumns:
    return SplitColumns._make(None if column is None else column[selection] for column in columns)


def _select_calibration_rows(
    pool: SplitColumns, train_group_ids: np.ndarray, is_test_set: bool, options: AssignmentOptions
) -> np.ndarray:
    """Select one image per group that does not train; from a test set, for only half of those groups."""
    rows = find_representative_indices(pool.group_ids, pool.content_hashes)
    rows = rows[~np.isin(pool.group_ids[rows], train_group_ids)]
    if not is_test_set:
        return np.sort(rows)
    stored_hashes = np.array(options.stored_calibration_hashes, bytes)
    _, stored_rows, _ = np.intersect1d(pool.content_hashes, stored_hashes, return_indices=True)
    if len(stored_rows) == len(stored_hashes) >= options.min_calibration_count:
        return np.sort(stored_rows)
    row_count = max(min(len(rows) // 2, _MAX_CALIBRATION_COUNT), options.min_calibration_count)
    return np.sort(np.random.RandomState(0).permutation(rows)[:row_count])


def _count_foldable_groups(train: SplitColumns) -> int:
    """Count the groups that cross-validation can hold out. A class's only group always trains."""
    labels, group_ids = np.unique(np.stack([train.labels, train.group_ids])[:, ~train.conflict_mask], axis=1)
    return len(np.unique(group_ids[np.bincount(labels)[labels] > 1]))


def _check_calibration_count(available_count: int, min_count: int, pool_name: str, pool: SplitColumns) -> None:
    if available_count >= min_count:
        return
    message = (
        f"The target reject rate needs at least {min_count} distinct {pool_name} images to calibrate on, "
        f"and there are {available_count}."
    )
    image_count = len(pool.group_ids)
    group_count = len(np.unique(pool.group_ids))
    if group_count < image_count:
        message += f" Duplicates and groups count once: the {image_count:,} images form {group_count:,} groups."
    if not available_count:
        raise InputError(f"{message} Add images.")
    min_reject_rate = math.ceil(1000 / (available_count + 1)) / 1000
    raise InputError(f"{message} Add images, or raise the rate to {min_reject_rate:g}.")
