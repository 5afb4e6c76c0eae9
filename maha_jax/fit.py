"""`fit_predictor`: run every stage in sequence, without a run directory and without printing."""

import os
from collections.abc import Mapping

from maha_jax.base.errors import InputError
from maha_jax.base.sharding import get_host_shard
from maha_jax.base.types import ArrayLike
from maha_jax.classifier.fitting import check_predict_settings, fit_and_calibrate
from maha_jax.classifier.predictor import Predictor
from maha_jax.config import Config, flatten_config, settings_of
from maha_jax.config.plugin_trials import try_plugins
from maha_jax.data.splits import load_splits, splits_of
from maha_jax.evaluation.outputs import Fold, extract_sets
from maha_jax.evaluation.passes import make_passes
from maha_jax.models.inference import check_not_forked
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.training.objectives import Objective

_DEFAULT_CONFIG_NAME = "folder"
_IGNORED_SOURCE_KEYS = ("data.test", "data.calibration", "data.near", "data.far", "data.shifted")


def fit_predictor(
    images: ArrayLike,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    reject_rate: float | None = None,
    config: Config | str | os.PathLike[str] | None = None,
    *,
    accuracy: float | None = None,
    detectors: Mapping[str, DetectorSpec] | None = None,
    objectives: Mapping[str, Objective] | None = None,
) -> Predictor:
    """Train and calibrate a classifier that abstains.

    Args:
      images: a source (a directory of class directories, a .csv, an .npz or a tfds name); or, with `labels`, n images
        as paths, encoded bytes, PIL images or arrays.
      labels: [n], the class name or integer label of each image.
      groups: [n], equal for images that are not independent, such as those of one patient.
      reject_rate: the target fraction of in-distribution images to reject. By default the config's, 0.05.
      config: a ConfigDict, a config file or the name of a shipped config, whose data sources are ignored; or a dict of
        overrides for folder.py, such as {"epochs": 10}. By default folder.py.
      accuracy: the target accuracy among accepted images. To reach it, low-confidence images are rejected too.
      detectors: your own detectors by name, of which `predict.detector` in `config` may select one.
      objectives: your own objectives by name, whose options `config` sets under `loss.`.

    Returns:
      The predictor. Its `notes` list the images that were excluded.

    Raises:
      InputError: if the data or the config is invalid, there are too few independent images for the targets, or this
        process was forked.
    """
    # These modules import Optax, which is slow to import, and which prediction does not need.
    from maha_jax.evaluation.cross_validation import (
        cross_validate,
        exclude_unrelated_images,
        make_fold_trainer,
        plan_folds,
    )
    from maha_jax.training.loop import count_training_steps, make_trainer

    check_not_forked()
    is_source = isinstance(images, str | os.PathLike)
    if is_source and (labels is not None or groups is not None or not os.fspath(images)):
        raise InputError(
            "A source must be a non-empty path, and provides its labels. Pass labels and groups only with a list or "
            "an array of images."
        )
    train_source = os.fspath(images) if is_source else "."  # a placeholder, since the config requires data.train
    config, overrides = _build_fit_config(config, train_source, reject_rate, accuracy)
    settings = settings_of(
        config, overrides, detectors=detectors, objectives=objectives
    ).resolve_paths_and_preprocessing()
    if is_source:
        splits = load_splits(settings.data, shard=get_host_shard())
    else:
        splits = splits_of(images, labels, groups, settings.data, shard=get_host_shard())
    settings.check_holdout_has_effect(splits)
    check_predict_settings(settings.predict, splits)
    try_plugins(settings, splits)

    passes = make_passes()
    train_network = make_trainer(
        settings.train,
        count_training_steps(settings.train, splits),
        passes.add_frozen_activations,
        splits.train_outliers,
    )
    folds: tuple[Fold, ...] = ()
    if splits.needs_cross_validation:
        fold_ids = plan_folds(settings.train, splits.train, passes)
        folds = cross_validate(splits, fold_ids, make_fold_trainer(settings.train, splits, passes), passes)
        splits = exclude_unrelated_images(splits, fold_ids)
    network = train_network(splits.train)
    outputs = extract_sets(network, splits, folds, passes)
    return Predictor(fit_and_calibrate(settings.predict, network, splits, outputs))


def _build_fit_config(
    config: Config | str | os.PathLike[str] | None, train_source: str, reject_rate: float | None, accuracy: float | None
) -> tuple[Config | str | os.PathLike[str], dict[str, object]]:
    overrides: dict[str, object] = dict.fromkeys(_IGNORED_SOURCE_KEYS, "")
    if config is None or isinstance(config, dict):
        overrides |= flatten_config(config or {})
        config = _DEFAULT_CONFIG_NAME
    if reject_rate is not None:
        overrides["predict.reject_rate"] = reject_rate
    if accuracy is not None:
        overrides["predict.accuracy"] = accuracy
    overrides["data.train"] = train_source
    return config, overrides
