"""Convert config values to their keys' types, and validate them."""

import math
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from maha_jax.base.errors import InputError, make_unknown_name_error
from maha_jax.base.types import Json, Options
from maha_jax.config.defaults import Config, default_config, flatten_config, get_key_specs
from maha_jax.config.grids import find_fixed_options, is_option_key, resolve_options
from maha_jax.config.plugins import PLUGIN_HINT, Plugins
from maha_jax.models.backbones import BACKBONES

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", tuple: "numbers like 0.5,0.5,0.5"}


def split_comma_list(text: str) -> list[str]:
    """Return the distinct non-empty items of comma-separated `text`, stripped and in order."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def select_detectors(config: ConfigDict, plugins: Plugins) -> dict[str, Options]:
    """Return the validated options of each detector in `eval.detectors`, by name. `all` omits unavailable ones."""
    specs = plugins.get_detector_specs()
    names = [name for name, spec in specs.items() if spec.is_available]
    if config.eval.detectors != "all":
        names = split_comma_list(config.eval.detectors)
    for name in names:
        if name not in specs:
            raise InputError(f"{make_unknown_name_error('detector', name, specs)} {PLUGIN_HINT}")
    return {name: resolve_options(config, specs[name])[0] for name in names}


def build_config(config: Config, overrides: Mapping[str, object], plugins: Plugins) -> ConfigDict:
    """Return a validated, locked copy of `config` with `overrides` applied.

    Args:
        config: A config. Missing keys take their defaults.
        overrides: Values by dotted key. They may be strings from a command line.
        plugins: They add keys and detector names.

    Raises:
        InputError: If a key is unknown, or a value is invalid or conflicts with another.
    """
    result = default_config(plugins)
    key_specs = get_key_specs(plugins)
    for key, raw_value in (flatten_config(config) | dict(overrides)).items():
        if key not in key_specs:
            hint = f" {PLUGIN_HINT}" if key.startswith(("loss.", "eval.")) else ""
            raise InputError(f"{make_unknown_name_error('config key', key, key_specs)}{hint}")
        default, constraint = key_specs[key]
        accepts_list = is_option_key(key) and not isinstance(default, str)
        value = (_convert_option if accepts_list else _convert_value)(key, raw_value, type(default))
        if constraint and not constraint.predicate(value):
            hint = f" {PLUGIN_HINT}" if key == "predict.detector" else ""
            raise InputError(f"Config key {key} must be {constraint.description}, not {value!r}.{hint}")
        result.update_from_flattened_dict({key: value})
    result.eval.fixed = find_fixed_options(flatten_config(config), overrides, key_specs)
    _validate_detectors(result, plugins)
    _validate_combinations(result)
    return result


def _convert_option(key: str, value: Json, value_type: type) -> Json:
    """Convert a detector option: one value, or a tuple of several distinct candidates."""
    items = value.strip("()[] ").split(",") if isinstance(value, str) else value
    items = [item for item in items if str(item).strip()] if np.iterable(items) else [value]
    values = tuple(dict.fromkeys(_convert_value(key, item, value_type) for item in items or [value]))
    return values if len(values) > 1 else values[0]


def _convert_value(key: str, value: Json, value_type: type) -> Json:
    text = str(value).strip()
    try:
        if value_type is bool:
            return _BOOLEANS[text.lower()]
        if value_type is float:
            return _parse_finite_float(text)
        if value_type is tuple:
            items = filter(str.strip, text.strip("()[]").split(",")) if isinstance(value, str) else value
            return tuple(map(_parse_finite_float, items))
        return value_type(text)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"Config key {key} must be {_TYPE_DESCRIPTIONS[value_type]}, not {value!r}.") from None


def _parse_finite_float(value: Json) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{number} is not finite")
    return number


def _validate_detectors(config: ConfigDict, plugins: Plugins) -> None:
    for spec in plugins.get_detector_specs().values():
        resolve_options(config, spec)
    if not select_detectors(config, plugins):
        raise InputError("Config key eval.detectors is empty. Name at least one detector, or all.")


def _validate_combinations(config: ConfigDict) -> None:
    """Check the constraints that involve more than one key."""
    model = config.model
    if (model.frozen_stages or model.frozen_norm) and not model.pretrained:
        raise InputError(
            "Only pretrained layers can be frozen. "
            "Set model.pretrained, or --config.model.frozen_stages=0 --config.model.frozen_norm=false."
        )
    if config.data.train_outliers and config.loss.exposure_weight and config.loss.alpha == 1:
        raise InputError(
            "Outlier exposure needs the last layer, which loss.alpha=1 does not train. Lower loss.alpha, or use "
            "--config.loss.exposure_weight=0 --config.loss.background_weight=0.5."
        )
    patch_size = BACKBONES[model.architecture].patch_size
    if patch_size and config.data.image_size % patch_size:
        raise InputError(f"Config key data.image_size must be a multiple of {patch_size}, this network's patch size.")

    upper_bounds = {
        "optimizer.warmup_epochs": (config.epochs, "epochs"),
        # The margin allows a constant learning rate.
        "optimizer.final_learning_rate": (config.optimizer.learning_rate * (1 + 1e-9), "the learning rate"),
        "data.crop_padding": (config.data.image_size or 224, "data.image_size"),
    }
    values = flatten_config(config)
    for key, (bound, bound_name) in upper_bounds.items():
        if values[key] >= bound:
            raise InputError(f"Config key {key} must be below {bound_name} ({bound:g}), not {values[key]}.")
