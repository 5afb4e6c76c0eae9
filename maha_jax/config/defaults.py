"""Every config key, with its default and its allowed values. docs/config.md describes each."""

import contextvars
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ml_collections import ConfigDict

from maha_jax.base.trees import unflatten_dict
from maha_jax.base.types import Json, Options, Record
from maha_jax.config.grids import track_assignments
from maha_jax.config.plugins import NO_PLUGINS, Plugins
from maha_jax.models.backbones import BACKBONES
from maha_jax.ood.detectors.table import DETECTORS
from maha_jax.training.objectives import OBJECTIVES

type Config = ConfigDict | Record  # nested, or with dotted keys


class Constraint(NamedTuple):
    """A condition on the value of a config key."""

    predicate: Callable[[Json], bool]
    description: str  # completes "Config key KEY must be ..."


class KeySpec(NamedTuple):
    """A config key's default, which also sets its type, and its allowed values."""

    default: Json
    constraint: Constraint | None = None


def _require_range(low: int, high: int) -> Constraint:
    return Constraint(lambda value: low <= value <= high, f"from {low} to {high}")


def _define_choice(default: str, *alternatives: str) -> KeySpec:
    choices = dict.fromkeys((default, *alternatives))
    return KeySpec(default, Constraint(lambda value: value in choices, "one of " + ", ".join(choices)))


_POSITIVE = Constraint(lambda value: value > 0, "above 0")
_NON_NEGATIVE = Constraint(lambda value: value >= 0, "at least 0")
_OPEN_UNIT_INTERVAL = Constraint(lambda value: 0 < value < 1, "above 0 and below 1")
_BELOW_ONE = Constraint(lambda value: 0 <= value < 1, "at least 0 and below 1")
_UP_TO_ONE = Constraint(lambda value: 0 < value <= 1, "above 0 and at most 1")
_LOSS_CONSTRAINTS = {
    "alpha": _require_range(0, 1),
    "decay": _BELOW_ONE,
    "temperature": _POSITIVE,
    "outlier_ratio": Constraint(lambda value: 0.001 <= value <= 16, "from 0.001 to 16"),
}

KEY_SPECS = {
    "seed": KeySpec(0, _require_range(0, 2**31 - 1)),
    "epochs": KeySpec(100, _require_range(1, 100_000)),
    "min_steps": KeySpec(0, _NON_NEGATIVE),
    "batch_size": KeySpec(128, _require_range(2, 2**16)),
    "model.architecture": _define_choice("resnet18", *BACKBONES),
    "model.stem": _define_choice("cifar", "imagenet"),
    "model.width": KeySpec(64, _require_range(1, 512)),
    "model.pretrained": KeySpec(""),
    "model.frozen_stages": KeySpec(0, _require_range(0, 5)),
    "model.frozen_norm": KeySpec(False),
    "model.norm_momentum": KeySpec(0.9, _BELOW_ONE),
    "model.kept_patches": KeySpec(1.0, _UP_TO_ONE),
    "model.refit_ridge": KeySpec(0.0, _NON_NEGATIVE),
    "model.precision": _define_choice("auto", "float32", "bfloat16"),
    "optimizer.kind": _define_choice("sgd", "adam"),
    "optimizer.head_rate": KeySpec(1.0, _POSITIVE),
    "optimizer.learning_rate": KeySpec(0.1, _POSITIVE),
    "optimizer.final_learning_rate": KeySpec(1e-6, _NON_NEGATIVE),
    "optimizer.warmup_epochs": KeySpec(0.0, _NON_NEGATIVE),
    "optimizer.momentum": KeySpec(0.9, _BELOW_ONE),
    "optimizer.nesterov": KeySpec(True),
    "optimizer.weight_decay": KeySpec(5e-4, _NON_NEGATIVE),
    "optimizer.muon_rate": KeySpec(0.0, _BELOW_ONE),
    **{
        f"loss.{name}": KeySpec(default, _LOSS_CONSTRAINTS.get(name, _NON_NEGATIVE))
        for objective in OBJECTIVES.values()
        for name, default in objective.options.items()
    },
    "data.train": KeySpec("cifar10:train"),
    "data.test": KeySpec("cifar10:test"),
    "data.calibration": KeySpec(""),
    "data.holdout": KeySpec(0.3, _BELOW_ONE),
    "data.near_copies": KeySpec(True),
    "data.near": KeySpec("paper"),
    "data.far": KeySpec("paper"),
    "data.train_outliers": KeySpec(""),
    "data.val_outliers": KeySpec(""),
    "data.shifted": KeySpec(""),
    "data.dir": KeySpec(""),
    "data.mirror": KeySpec(""),
    "data.image_size": KeySpec(32, Constraint(lambda value: value == 0 or 4 <= value <= 1024, "from 4 to 1024, or 0")),
    "data.fit": _define_choice("crop", "whole"),
    "data.interpolation": _define_choice("bilinear", "bicubic", ""),
    "data.mean": KeySpec((0.4914, 0.4822, 0.4465), Constraint(lambda value: len(value) in (0, 3), "three numbers")),
    "data.std": KeySpec(
        (0.2470, 0.2435, 0.2616),
        Constraint(lambda value: len(value) in (0, 3) and min(value, default=1) > 0, "three numbers above 0"),
    ),
    "data.flip": KeySpec(True),
    "data.crop_padding": KeySpec(4, _NON_NEGATIVE),
    "data.crop_area": KeySpec(1.0, _UP_TO_ONE),
    "data.rotated": KeySpec(0.0, _BELOW_ONE),
    "data.memory_mb": KeySpec(512, _NON_NEGATIVE),
    "eval.detectors": KeySpec("all"),
    "eval.fixed": KeySpec(""),
    "eval.resamples": KeySpec(200, _require_range(2, 10_000)),
    "eval.report": KeySpec(True),
    "eval.photos": KeySpec(True),
    **{
        f"eval.{name}.{option}": KeySpec(default)
        for name, detector in DETECTORS.items()
        for option, default in detector.options.items()
    },
    "predict.detector": _define_choice("rmd", *DETECTORS),
    "predict.reject_rate": KeySpec(0.05, _OPEN_UNIT_INTERVAL),
    "predict.accuracy": KeySpec(0.0, _BELOW_ONE),
    "log_every": KeySpec(50, _POSITIVE),
    "checkpoint_seconds": KeySpec(60.0, _NON_NEGATIVE),
}


# Set only while a config file runs, whose calls to `default_config` and `load_config` cannot name the plugins.
CONFIG_FILE_PLUGINS = contextvars.ContextVar("CONFIG_FILE_PLUGINS", default=NO_PLUGINS)


def get_key_specs(plugins: Plugins) -> dict[str, KeySpec]:
    """Return `KEY_SPECS` with the keys and the detector names of `plugins`."""
    key_specs = KEY_SPECS | {key: KeySpec(default) for key, default in plugins.get_config_defaults().items()}
    for name in plugins.objectives:
        if (key := f"loss.{name}_weight") in key_specs:
            key_specs[key] = key_specs[key]._replace(constraint=_NON_NEGATIVE)
    return key_specs | {"predict.detector": _define_choice("rmd", *plugins.get_detector_specs())}


def default_config(plugins: Plugins | None = None) -> ConfigDict:
    """Return a new, locked config with OpenOOD's recipe for CIFAR-10 and the Mahalanobis loss.

    In a config file it has the keys of the command's plugins too.
    """
    plugins = plugins or CONFIG_FILE_PLUGINS.get()
    defaults = track_assignments({key: spec.default for key, spec in get_key_specs(plugins).items()})
    return ConfigDict(unflatten_dict(defaults, ".")).lock()


def flatten_config(config: Config, prefix: str = "") -> Options:
    """Return the values of a config or a nested dict by dotted key, as in {"loss.alpha": 0.5}, after `prefix`."""
    values: Options = {}
    for key, value in config.items():
        if hasattr(value, "items"):  # a ConfigDict is not a Mapping
            values |= flatten_config(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def describe_differences(first: Mapping[str, object], second: Mapping[str, object]) -> str:
    """Return "KEY: A against B" for each key whose values differ in two flat dicts, or "" if they are equal."""
    keys = [key for key in {**first, **second} if first.get(key) != second.get(key)]
    return "; ".join(f"{key}: {first.get(key)} against {second.get(key)}" for key in keys)
