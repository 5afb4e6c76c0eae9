"""The extraction stage: a network's features and logits for each image set."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import RowArray, map_row_chunks, transform_rows
from maha_jax.base.types import Array
from maha_jax.data.image_set import ImageSet
from maha_jax.data.outliers import list_set_names_by_group
from maha_jax.data.splits import VAL_OUTLIERS_SET_NAME, Splits, load_image_set
from maha_jax.evaluation.passes import Passes, make_passes
from maha_jax.models.network import Head, Network
from maha_jax.ood.detectors.inputs import sample_rows
from maha_jax.ood.detectors.mahalanobis import fit_discriminant_head

ID_SET_NAME = "id"  # the name of the in-distribution test set
_MAX_FITTED_OUTLIER_COUNT = 500
PROBE_NAMES = ("a black frame", "a grey frame", "a white frame", "noise")  # synthetic images that should be rejected


class Outputs(NamedTuple):
    """A network's outputs for n images. Features and logits may be lazy. With feature files, any field may be None."""

    features: Array = None  # [n, d]
    logits: Array = None  # [n, k]
    labels: Array = None  # [n], the true labels
    images: ImageSet | None = None
    frozen_features: Array = None  # [n, d], pooled from the frozen layers

    def count_rows(self) -> int:
        """Returns n, from the features or else the logits."""
        return len(self.logits if self.features is None else self.features)

    def predict_labels(self) -> np.ndarray:
        """Returns the predicted labels [n]: the argmax of the logits."""
        return map_row_chunks(lambda logits: logits.argmax(axis=1), self.logits)


class Fold(NamedTuple):
    """The outputs of a network that was trained without the images in `held_out`."""

    train: Outputs
    held_out: Outputs
    head: Head
    outliers: dict[
        str, Outputs
    ]  # this fold's part of each outlier or shifted set, if the held-out images are the test set
    train_outlier_features: Array = None  # from `extract_outlier_features`


class OutputsBySet(NamedTuple):
    """The outputs of every image set: the input of fitting, calibration and evaluation."""

    train: Outputs
    sets: dict[str, Outputs]  # `ID_SET_NAME`, then the outlier sets
    groups: dict[str, list[str]]  # the names of the outlier sets under "near" and "far"; an empty group is omitted
    head: Head | None
    calibration: Outputs = Outputs()
    folds: tuple[Fold, ...] = ()  # with cross-validation, `calibration` is the concatenation of their `held_out`
    probes: Outputs = Outputs()  # in the order of `PROBE_NAMES`
    val_outliers: Outputs | None = None
    shifted: Mapping[str, Outputs] = MappingProxyType({})  # by the names of `name_shifted_sets`
    train_outlier_features: Array = None  # from `extract_outlier_features`

    def merge_shifted_sets(self) -> "OutputsBySet":
        """Returns a copy whose `sets` include the shifted sets, so that all are scored together."""
        return self._replace(sets={**self.sets, **self.shifted})

    @property
    def is_tested_on_calibration_set(self) -> bool:
        """Whether the calibration set is also the in-distribution test set."""
        return self.sets[ID_SET_NAME] is self.calibration

    def compute_error_mask(self) -> np.ndarray | None:
        """Returns the mask [n] of the misclassified test examples, or None if the test set lacks logits or labels."""
        test_outputs = self.sets[ID_SET_NAME]
        if test_outputs.logits is None or test_outputs.labels is None:
            return None
        return test_outputs.predict_labels() != test_outputs.labels


def compute_head_logits(features: RowArray, head: Head) -> RowArray:
    """Computes the logits [n, k] of `features` [n, d] with NumPy. The result is lazy if `features` is."""

    def apply_head(rows: Array) -> np.ndarray:
        return rows @ head.weights + head.bias

    return apply_head(features) if isinstance(features, np.ndarray) else transform_rows(apply_head, features)


def extract_outlier_features(network: Network, outliers: ImageSet | None, passes: Passes) -> RowArray | None:
    """Returns the features [m, d] of at most 500 training `outliers`, if there are any. All hosts must call it."""
    if outliers is None:
        return None
    return passes.extract_features(network, outliers.take(sample_rows(len(outliers), _MAX_FITTED_OUTLIER_COUNT)))


def extract_sets(
    network: Network, splits: Splits, folds: tuple[Fold, ...] = (), passes: Passes | None = None
) -> OutputsBySet:
    """Runs `network` on every image set. All hosts must call it.

    Args:
      network: the trained network.
      splits: the image sets.
      folds: from `cross_validate`. Their held-out outputs are the calibration set when `splits` has none.
      passes: from `make_passes`, to reuse its cache.

    Returns:
      The outputs on the leader, and an empty record on the other hosts.

    Raises:
      InputError: if `splits` has no calibration images and `folds` is empty.
    """
    passes = passes or make_passes()
    image_sets_by_name = splits._replace(train_outliers=None).get_image_sets()
    image_sets = [*image_sets_by_name.values(), _make_probes(splits)]
    features_by_set = [passes.extract_features(network, image_set) for image_set in image_sets]
    frozen_features_by_set = [passes.extract_frozen_features(network, image_set) for image_set in image_sets]
    outlier_features = extract_outlier_features(network, splits.train_outliers, passes)
    if hosts.get_host_index():
        return OutputsBySet(Outputs(), {}, {}, None)
    if splits.needs_cross_validation and not folds:
        raise InputError("There are no calibration images. Set data.holdout, or pass folds=cross_validate(...).")

    train_features = features_by_set[0]
    head = fit_head(network, train_features, splits.train.labels, len(splits.class_names))
    *set_outputs, probes = (
        Outputs(features, compute_head_logits(features, head), image_set.labels, image_set, frozen_features)
        for image_set, features, frozen_features in zip(
            image_sets, features_by_set, frozen_features_by_set, strict=True
        )
    )
    outputs_by_name = dict(zip(image_sets_by_name, set_outputs, strict=True))
    train = outputs_by_name.pop("train")
    calibration = outputs_by_name.pop("calibration")
    val_outliers = outputs_by_name.pop(VAL_OUTLIERS_SET_NAME, None)
    shifted = {name: outputs_by_name.pop(name) for name in splits.shifted}
    if folds:
        calibration = _concatenate_held_out_outputs(folds, splits.train)
    if not len(splits.test):
        outputs_by_name[ID_SET_NAME] = calibration
    groups = list_set_names_by_group(splits.outliers)
    return OutputsBySet(
        train, outputs_by_name, groups, head, calibration, folds, probes, val_outliers, shifted, outlier_features
    )


def fit_head(network: Network, features: RowArray, labels: Array, class_count: int) -> Head:
    """Returns the last layer to deploy.

    That is the trained layer or, if `network.refit_ridge` is set, a linear discriminant for `class_count` classes,
    fitted on the training `features` [n, d] and `labels` [n].
    """
    if not network.refit_ridge:
        return network.head
    return Head(*fit_discriminant_head(features, labels, class_count, network.refit_ridge))


def _concatenate_held_out_outputs(folds: tuple[Fold, ...], train_set: ImageSet) -> Outputs:
    features, logits, labels, image_sets, _ = zip(*(fold.held_out for fold in folds), strict=True)
    source_indices = np.concatenate([image_set.record_indices for image_set in image_sets])
    held_out_set = train_set.take_without_notes(np.searchsorted(train_set.record_indices, source_indices))
    return Outputs(np.concatenate(features), np.concatenate(logits), np.concatenate(labels), held_out_set)


def _make_probes(splits: Splits) -> ImageSet:
    shape = (splits.preprocessing.size, splits.preprocessing.size, 3)
    blank_frames = [np.full(shape, intensity, np.uint8) for intensity in (0, 128, 255)]
    noise = np.random.RandomState(0).randint(256, size=shape, dtype=np.uint8)
    return load_image_set(
        [*blank_frames, noise], None, splits.preprocessing._replace(intensity_range=None), requires_labels=False
    )
