"""Convert a config to each stage's settings. No ConfigDict is used outside this package."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.types import Options, Record
from maha_jax.classifier.fitting import PredictSettings
from maha_jax.config.defaults import Config, flatten_config
from maha_jax.config.files import read_config_file
from maha_jax.config.grids import check_lists_are_tuned, resolve_options
from maha_jax.config.plugins import NO_PLUGINS, PLUGINS_KEY, Plugins, build_plugins, describe_plugins
from maha_jax.config.request_checks import check_request, find_changed_keys, make_no_effect_error
from maha_jax.config.validation import build_config, select_detectors
from maha_jax.data.outliers import SOURCE_LIST_KEYS
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import DataSettings, Splits, build_absolute_source_overrides
from maha_jax.evaluation.scoring import EvalSettings
from maha_jax.models.backbones import BACKBONES, BackboneSettings
from maha_jax.models.pretrained import read_pretrained_preprocessing
from maha_jax.ood.calibration import compute_min_calibration_size
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.training.objectives import OBJECTIVES, OUTLIER_OPTIONS, Objective
from maha_jax.training.settings import Augmentation, OptimizerSettings, TrainSettings

SOURCE_KEYS = tuple(f"data.{key}" for key in ("train", "test", "calibration", *SOURCE_LIST_KEYS, "dir", "mirror"))
# Keys that do not affect the trained weights. The training source is identified by its content, not by its path.
_NON_TRAINING_PREFIXES = (
    "eval.",
    "predict.",
    "log_every",
    "checkpoint_seconds",
    "data.memory_mb",
    "data.near_copies",
    *SOURCE_KEYS,
)
# Keys under `data.` whose value, if it is 0 or empty, comes from the pretrained weights.
_PREPROCESSING_KEYS = ("image_size", "interpolation", "mean", "std")


class Settings(NamedTuple):
    """The settings of every stage, and the config that they were built from."""

    data: DataSettings
    train: TrainSettings
    predict: PredictSettings
    eval: EvalSettings
    log_every: int
    checkpoint_seconds: float
    config_values: Record  # the full config as nested dicts, and `describe_plugins`, for storage and display
    changed_keys: frozenset[str]  # those that overrides set to a value other than the config's and the default
    plugins: Plugins

    def get_flat_config(self) -> Options:
        """Return every config value by its dotted key."""
        return flatten_config({key: value for key, value in self.config_values.items() if key != PLUGINS_KEY})

    def get_training_config(self) -> Options:
        """Return the config values that, with the training data, determine the trained weights, by dotted key.

        A plugin's objective contributes its options and the hash of its code, but only if it is enabled.
        """
        values = {
            key: value for key, value in self.get_flat_config().items() if not key.startswith(_NON_TRAINING_PREFIXES)
        }
        for name, objective in self.plugins.objectives.items():
            if objective.origin and objective.get_weight(self.train.loss):
                values[f"code of the objective {name}"] = objective.origin.code_hash
            else:
                for option in objective.options:
                    del values[f"loss.{option}"]
        if self.data.train_outliers:  # `Run.outlier_fingerprint` identifies the images
            return values | {"data.train_outliers": "set"}
        return {key: value for key, value in values.items() if key.removeprefix("loss.") not in OUTLIER_OPTIONS}

    def apply_overrides(self, overrides: Mapping[str, object]) -> "Settings":
        """Return new settings with `overrides` applied, as in `build_settings`."""
        settings = build_settings(self.get_flat_config(), overrides, self.plugins)
        return settings._replace(changed_keys=settings.changed_keys | self.changed_keys)

    def check_request(self, stored_settings: "Settings | None" = None) -> None:
        """Raise `InputError` for a key without effect or out of range, unless `stored_settings` has the same value."""
        check_lists_are_tuned(self.get_flat_config())
        stored_values = stored_settings.get_flat_config() if stored_settings else None
        check_request(self.get_flat_config(), self.changed_keys, stored_values, self.plugins)
        for name in self.eval.detectors:
            self.eval.specs[name].check_available("To evaluate without it, name the others in eval.detectors.")

    def check_holdout_has_effect(self, splits: Splits) -> None:
        """Raise `InputError` if an override sets `data.holdout`, and the training source has its own test split."""
        has_source_test_split = self.data.holdout and not self.data.test and not splits.assignment.held_out
        if has_source_test_split and "data.holdout" in self.changed_keys:
            raise make_no_effect_error(
                "data.holdout", "data.train has its own held-out split", "give a source without such a split"
            )

    def resolve_paths_and_preprocessing(self) -> "Settings":
        """Return settings with absolute source paths, and with unset preprocessing from the pretrained weights."""
        overrides: Options = build_absolute_source_overrides(self.data)
        unset_keys = [key for key in _PREPROCESSING_KEYS if not self.config_values["data"][key]]
        if unset_keys:
            pretrained_values = read_pretrained_preprocessing(
                self.train.pretrained, BACKBONES[self.train.backbone.architecture]
            )
            overrides |= {f"data.{key}": pretrained_values[key] for key in unset_keys}
        return self.apply_overrides(overrides)


def settings_of(
    config: Config | str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    detectors: Mapping[str, DetectorSpec] | None = None,
    objectives: Mapping[str, Objective] | None = None,
) -> Settings:
    """Validate a config, and build each stage's settings from it.

    Args:
        config: A config, the path of a config file, or the name of a shipped config.
        overrides: Values by dotted key, such as `{"loss.alpha": 0}`. They may be strings from a command line.
        detectors: Your own detectors by name, as in a plugin's `DETECTORS`. Only these settings have them.
        objectives: Your own objectives by name, as in a plugin's `OBJECTIVES`.

    Returns:
        The settings. Pass `data`, `train`, `predict` and `eval` to their stages.

    Raises:
        InputError: If the file cannot be loaded, a key, a value or a record is invalid, or an override has no effect.
    """
    settings = build_settings(config, overrides or {}, build_plugins(detectors, objectives))
    settings.check_request()
    return settings


def build_settings(
    config: Config | str | os.PathLike[str], overrides: Mapping[str, object], plugins: Plugins = NO_PLUGINS
) -> Settings:
    """Like `settings_of`, but without `Settings.check_request`, which a stored run or a run of a sweep may fail."""
    base_values = read_config_file(config, plugins) if isinstance(config, str | os.PathLike) else flatten_config(config)
    overrides = flatten_config(overrides)
    validated_config = build_config(base_values, overrides, plugins)
    if not validated_config.data.train:
        raise InputError("Config key data.train must be a source, as in --config.data.train=photos/, not ''.")
    values = validated_config.to_dict()
    specs = plugins.get_detector_specs()
    train_settings = _build_train_settings(values, plugins)
    description = describe_plugins(plugins, train_settings.loss)
    predict_values = values["predict"] | {"specs": specs}
    predict_options, predict_grid = resolve_options(validated_config, specs[predict_values["detector"]])
    detectors = select_detectors(validated_config, plugins)
    grids = {name: resolve_options(validated_config, specs[name])[1] for name in detectors}
    eval_values = values["eval"] | {"detectors": detectors, "grids": grids, "specs": specs}
    return Settings(
        data=_build_data_settings(values),
        train=train_settings,
        predict=PredictSettings(options=predict_options, grid=predict_grid, **predict_values),
        eval=EvalSettings(**_select_keys(eval_values, EvalSettings._fields)),
        log_every=values["log_every"],
        checkpoint_seconds=values["checkpoint_seconds"],
        config_values=values | ({PLUGINS_KEY: description} if any(description.values()) else {}),
        changed_keys=find_changed_keys(flatten_config(values), overrides, base_values, plugins),
        plugins=plugins,
    )


def _build_data_settings(config: Record) -> DataSettings:
    data = config["data"]
    return DataSettings(
        preprocessing=Preprocessing(data["image_size"], data["fit"], data["interpolation"]),
        min_calibration_count=compute_min_calibration_size(config["predict"]["reject_rate"]),
        **_select_keys(data, DataSettings._fields),
    )


def _build_train_settings(config: Record, plugins: Plugins) -> TrainSettings:
    model = config["model"]
    return TrainSettings(
        backbone=BackboneSettings(**_select_keys(model | config["data"], BackboneSettings._fields)),
        optimizer=OptimizerSettings(**config["optimizer"]),
        augmentation=Augmentation(**_select_keys(config["data"], Augmentation._fields)),
        loss=config["loss"] | ({} if config["data"]["train_outliers"] else {"outlier_ratio": 0}),
        pretrained=model["pretrained"],
        precision=model["precision"],
        seed=config["seed"],
        epochs=config["epochs"],
        batch_size=config["batch_size"],
        min_steps=config["min_steps"],
        refit_ridge=model["refit_ridge"],
        objectives={**OBJECTIVES, **plugins.objectives},
    )


def _select_keys(values: Options, keys: tuple[str, ...]) -> Options:
    return {key: value for key, value in values.items() if key in keys}
