"""Cross-validation, which calibrates a run that has no held-out images: train without each fold, then score it."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from maha_jax.base import hosts
from maha_jax.base.lazy import take_rows
from maha_jax.data.assignment.groups import assign_image_folds, select_group_representatives
from maha_jax.data.image_set import ImageSet
from maha_jax.data.notes import make_notes
from maha_jax.data.splits import Splits
from maha_jax.evaluation.outputs import Fold, Outputs, compute_head_logits, extract_outlier_features, fit_head
from maha_jax.evaluation.passes import Passes, make_passes
from maha_jax.models.network import Network
from maha_jax.ood.folds import FOLD_COUNT, NEVER_HELD_OUT, list_folds
from maha_jax.ood.guard import fit_guard
from maha_jax.training.loop import count_training_steps, make_trainer
from maha_jax.training.settings import TrainSettings
from maha_jax.training.state import build_inference_network, create_initial_state

UNRELATED_FOLD_ID = -2  # the fold id of an image that is excluded from both training and calibration
_SINGLE_FOLD_SIZE = 1000  # one fold of this many images gives a stable threshold, so the other folds are not trained
_ONE_CLASS_FOLD_COUNT = 10  # no network is trained, so more folds are cheap, and closer to the deployed detector

type TrainFn = Callable[[ImageSet], Network]


def plan_folds(settings: TrainSettings, train_set: ImageSet, passes: Passes) -> np.ndarray:
    """Assigns the training images to folds, using the features of the network before training.

    Args:
      settings: defines the initial network.
      train_set: n labelled images.
      passes: from `make_passes`. It keeps the frozen layers' activations for later passes.

    Returns:
      Fold ids [n], which may be `NEVER_HELD_OUT` or `UNRELATED_FOLD_ID`.
    """
    class_count = len(train_set.class_names)
    network = build_inference_network(settings, create_initial_state(settings, class_count), class_count)
    train_set = passes.add_frozen_activations(network, train_set)
    # The initial network's features are not needed again, so they stay out of the caller's cache.
    temporary_passes = make_passes()
    features = temporary_passes.extract_frozen_features(network, train_set)
    if features is None:
        features = temporary_passes.extract_features(network, train_set)

    fold_count = FOLD_COUNT if class_count > 1 else _ONE_CLASS_FOLD_COUNT
    fold_ids = assign_image_folds(train_set, features, fold_count)
    if settings.pretrained:  # the features of a randomly initialised network cannot identify unrelated images
        _, unrelated_mask = fit_guard(features, train_set.labels, fold_ids, class_count)
        related_rows = np.flatnonzero(~unrelated_mask)
        fold_ids[related_rows] = assign_image_folds(
            train_set.take(related_rows), take_rows(features, related_rows), fold_count
        )
        fold_ids[unrelated_mask] = UNRELATED_FOLD_ID
    if np.sum(fold_ids == 0) >= _SINGLE_FOLD_SIZE:
        fold_ids[fold_ids > 0] = NEVER_HELD_OUT
    return fold_ids


def exclude_unrelated_images(splits: Splits, fold_ids: np.ndarray) -> Splits:
    """Removes the training images whose id in `fold_ids` [n] is `UNRELATED_FOLD_ID`, and lists them in a note."""
    unrelated_mask = fold_ids == UNRELATED_FOLD_ID
    new_notes = make_notes(
        "Training set: Unrelated to their class, and left out", splits.train.get_display_names()[unrelated_mask]
    )
    return splits._replace(train=splits.train.take(~unrelated_mask), notes=(*splits.notes, *map(str, new_notes)))


def make_fold_trainer(settings: TrainSettings, splits: Splits, passes: Passes) -> TrainFn:
    """Returns a function that trains one fold's network on a subset of `splits.train`.

    It trains for as many epochs as the deployed network, so that both overfit about equally.
    """
    step_count = math.ceil(count_training_steps(settings, splits) * (FOLD_COUNT - 1) / FOLD_COUNT)
    return make_trainer(settings, step_count, passes.add_frozen_activations, splits.train_outliers)


def cross_validate(splits: Splits, fold_ids: np.ndarray, train_fn: TrainFn, passes: Passes) -> tuple[Fold, ...]:
    """Runs `compute_out_of_fold_outputs` on the training set, without its unrelated images.

    Args:
      splits: with n training images, including the unrelated ones. If it has no test set, the held-out images serve
        as one, so each fold's network also processes a part of each outlier and shifted set.
      fold_ids: [n], from `plan_folds`.
      train_fn: from `make_fold_trainer`.
      passes: from `make_passes`.

    Returns:
      The outputs of each fold on the leader, and an empty tuple on the other hosts.
    """
    scored_sets = {name: outliers.images for name, outliers in splits.outliers.items()} | dict(splits.shifted)
    outlier_sets = {} if len(splits.test) else scored_sets
    train_set = exclude_unrelated_images(splits, fold_ids).train
    return compute_out_of_fold_outputs(
        train_set, fold_ids[fold_ids != UNRELATED_FOLD_ID], train_fn, passes, outlier_sets, splits.train_outliers
    )


def compute_out_of_fold_outputs(
    train_set: ImageSet,
    fold_ids: np.ndarray,
    train_fn: TrainFn,
    passes: Passes,
    outlier_sets: Mapping[str, ImageSet],
    train_outliers: ImageSet | None = None,
) -> tuple[Fold, ...]:
    """Computes the outputs of each fold's images under a network that was trained without them.

    Args:
      train_set: n labelled images.
      fold_ids: [n]. An image with a negative id is in every training set.
      train_fn: trains a new network on a subset of `train_set`.
      passes: from `make_passes`.
      outlier_sets: each set is partitioned between the folds, since scores are comparable only under one network.
      train_outliers: those that `train_fn` trains on.

    Returns:
      The outputs of each fold on the leader, and an empty tuple on the other hosts. `Fold.held_out` has one image of
      each group, and none with conflicting labels.
    """
    calibration_mask = (
        np.isin(np.arange(len(train_set)), select_group_representatives(train_set)) & ~train_set.conflict_mask
    )
    fold_masks = [fold_mask for fold_mask in list_folds(fold_ids) if (fold_mask & calibration_mask).any()]

    def compute_fold(fold_index: int, fold_mask: np.ndarray) -> Fold | None:
        network = train_fn(train_set.take(~fold_mask))
        features = passes.extract_features(network, train_set)
        train_outlier_features = extract_outlier_features(network, train_outliers, passes)
        outlier_features = {}
        for name, outlier_set in outlier_sets.items():
            outlier_rows = np.array_split(np.arange(len(outlier_set)), len(fold_masks))[fold_index]
            outlier_features[name] = passes.extract_features(network, outlier_set.take(outlier_rows))

        def build_fold() -> Fold:
            train_rows = np.flatnonzero(~fold_mask)
            train_features = take_rows(features, train_rows)
            train_labels = train_set.labels[train_rows]
            head = fit_head(network, train_features, train_labels, len(train_set.class_names))
            held_out_rows = np.flatnonzero(fold_mask & calibration_mask)
            held_out_features = features[held_out_rows]
            held_out_set = train_set.take_without_notes(held_out_rows)
            held_out_logits = compute_head_logits(held_out_features, head)
            return Fold(
                train=Outputs(train_features, compute_head_logits(train_features, head), train_labels),
                held_out=Outputs(held_out_features, held_out_logits, held_out_set.labels, held_out_set),
                head=head,
                outliers={
                    name: Outputs(rows, compute_head_logits(rows, head)) for name, rows in outlier_features.items()
                },
                train_outlier_features=train_outlier_features,
            )

        return hosts.run_on_leader(build_fold)

    folds = [compute_fold(fold_index, fold_mask) for fold_index, fold_mask in enumerate(fold_masks)]
    return tuple(fold for fold in folds if fold is not None)
