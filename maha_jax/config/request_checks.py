"""Checks of the values that a user requests. Stored runs may violate them, so opening a run does not apply them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Options
from maha_jax.config.defaults import get_key_specs
from maha_jax.config.grids import check_lists_are_tuned
from maha_jax.config.plugins import NO_PLUGINS, Plugins, select_loss_options
from maha_jax.config.validation import split_comma_list
from maha_jax.models.backbones import BACKBONES, BackboneSettings
from maha_jax.ood.detectors.table import DETECTORS, DetectorSpec
from maha_jax.training.objectives import MAHALANOBIS_OPTIONS, OUTLIER_OPTIONS, Objective


class NoEffectRule(NamedTuple):
    """A condition under which config keys cannot affect a run."""

    keys: tuple[str, ...]
    predicate: Callable[[Options], bool]  # of the flat config
    reason: str  # completes "Config key KEY would do nothing, since ..."
    remedy: str  # completes "Remove it, or ..."


def _is_transformer(values: Options) -> bool:
    return BACKBONES[values["model.architecture"]].patch_size > 0


def _is_backbone_frozen(values: Options) -> bool:
    return values["model.frozen_stages"] > len(BACKBONES[values["model.architecture"]].stage_depths)


def _define_detector_rule(name: str, spec: DetectorSpec) -> NoEffectRule:
    def is_unused(values: Options) -> bool:
        return not {name, "all"} & {*split_comma_list(values["eval.detectors"]), values["predict.detector"]}

    keys = tuple(f"eval.{name}.{option}" for option in spec.options)
    return NoEffectRule(keys, is_unused, f"{name} is not evaluated", f"add {name} to eval.detectors")


def _define_objective_rule(name: str, objective: Objective) -> NoEffectRule:
    def is_disabled(values: Options) -> bool:
        return not objective.get_weight(select_loss_options(values))

    keys = tuple(f"loss.{option}" for option in objective.options if option != f"{name}_weight")
    return NoEffectRule(keys, is_disabled, f"the weight of the objective {name} is 0", "raise that weight")


_MAHALANOBIS_KEYS = tuple(f"loss.{option}" for option in MAHALANOBIS_OPTIONS)
_FEATURE_FILE_KEY_PREFIXES = (
    "eval.",
    "data.test",
    "data.near",
    "data.far",
    "data.val_outliers",
    "data.shifted",
    "data.memory_mb",
)

# fmt: off
NO_EFFECT_RULES = (
    NoEffectRule(
        ("model.kept_patches",), lambda values: not _is_transformer(values),
        "a ResNet has no patches", "set model.architecture to a transformer",
    ),
    NoEffectRule(
        ("model.stem", "model.frozen_norm", "model.norm_momentum"), _is_transformer,
        "a transformer has neither a convolutional stem nor BatchNorm", "set model.architecture to a ResNet",
    ),
    NoEffectRule(
        ("model.frozen_norm", "model.norm_momentum", "optimizer.muon_rate"), _is_backbone_frozen,
        "every stage of the backbone is frozen", "lower model.frozen_stages",
    ),
    NoEffectRule(
        ("model.norm_momentum",), lambda values: values["model.frozen_norm"],
        "the BatchNorm statistics are frozen", "set model.frozen_norm=false",
    ),
    NoEffectRule(
        ("optimizer.nesterov",), lambda values: values["optimizer.kind"] != "sgd" or not values["optimizer.momentum"],
        "it applies only to SGD with momentum", "set optimizer.kind=sgd, with optimizer.momentum above 0",
    ),
    NoEffectRule(
        _MAHALANOBIS_KEYS, lambda values: values["loss.alpha"] == 0,
        "loss.alpha=0 disables the Mahalanobis loss", "raise loss.alpha",
    ),
    NoEffectRule(
        _MAHALANOBIS_KEYS, lambda values: _is_backbone_frozen(values) and values["loss.alpha"] < 1,
        "the Mahalanobis loss trains only the backbone, which is frozen", "lower model.frozen_stages",
    ),
    NoEffectRule(
        ("loss.fit_temperature", "loss.statistics_gradient"), _is_backbone_frozen,
        "it changes only the gradient of the backbone, which is frozen", "lower model.frozen_stages",
    ),
    NoEffectRule(
        ("loss.feature_length", "loss.logit_length", "loss.cosine_scale", "optimizer.head_rate"),
        lambda values: values["loss.alpha"] == 1,
        "loss.alpha=1 disables the cross-entropy, which trains the last layer", "lower loss.alpha",
    ),
    NoEffectRule(
        ("loss.feature_length", "loss.logit_length"), lambda values: values["loss.cosine_scale"] > 0,
        "loss.cosine_scale takes precedence", "set loss.cosine_scale=0",
    ),
    NoEffectRule(  # 0 has an effect: it enables cross-validation if the test set is too small to calibrate
        ("data.holdout",), lambda values: bool(values["data.test"] and values["data.holdout"]),
        "data.test provides the test images", "set data.test to an empty value",
    ),
    NoEffectRule(
        (*(f"loss.{option}" for option in OUTLIER_OPTIONS), "eval.rmd++.outlier_weight"),
        lambda values: not values["data.train_outliers"],
        "there are no training outliers", "set data.train_outliers",
    ),
    NoEffectRule(
        ("loss.background_weight",), _is_backbone_frozen,
        "it changes only the gradient of the backbone, which is frozen", "lower model.frozen_stages",
    ),
    NoEffectRule(
        ("eval.photos",), lambda values: not values["eval.report"],
        "no report is written", "set eval.report=true",
    ),
    *map(_define_detector_rule, DETECTORS, DETECTORS.values()),
)
# fmt: on


def find_changed_keys(
    values: Options, overridden_keys: Iterable[str], base_values: Options, plugins: Plugins
) -> frozenset[str]:
    """Return the `overridden_keys` whose entry in `values` is neither that of `base_values` nor the default."""
    key_specs = get_key_specs(plugins)
    return frozenset(
        key for key in overridden_keys if values[key] not in (base_values.get(key), key_specs[key].default)
    )


def make_no_effect_error(key: str, reason: str, remedy: str) -> InputError:
    """Return the error for a config `key` that has no effect. `NoEffectRule` describes `reason` and `remedy`."""
    return InputError(f"Config key {key} would do nothing, since {reason}. Remove it, or {remedy}.")


def check_key_has_effect(key: str, flat_configs: Sequence[Options], plugins: Plugins = NO_PLUGINS) -> None:
    """Raise `InputError` if a row of `NO_EFFECT_RULES` applies to `key` in every one of `flat_configs`."""
    plugin_rules = [_define_detector_rule(*item) for item in plugins.detectors.items()]
    plugin_rules += [
        _define_objective_rule(*item) for item in plugins.objectives.items() if f"{item[0]}_weight" in item[1].options
    ]
    rules = [rule for rule in (*NO_EFFECT_RULES, *plugin_rules) if key in rule.keys]
    matching_rules = [[rule for rule in rules if rule.predicate(values)] for values in flat_configs]
    if all(matching_rules):
        raise make_no_effect_error(key, matching_rules[0][0].reason, matching_rules[0][0].remedy)


def check_request(
    values: Options, changed_keys: Collection[str], stored_values: Options | None = None, plugins: Plugins = NO_PLUGINS
) -> None:
    """Check the config that a user requests for a run.

    Args:
        values: The validated flat config.
        changed_keys: The keys that must have an effect, from `find_changed_keys`.
        stored_values: The flat config of the run to resume or evaluate, if any. Its values are always accepted.
        plugins: Those whose keys `values` has.

    Raises:
        InputError: If a changed key has no effect, or a value is outside the range that the network supports.
    """
    new_keys = {key for key, value in values.items() if stored_values is None or value != stored_values.get(key)}
    for key in sorted(new_keys.intersection(changed_keys)):
        check_key_has_effect(key, [values], plugins)
    for key in ("data.mean", "data.std"):
        if key in new_keys and not all(0 <= value <= 1 for value in values[key]):
            raise InputError(
                f"Config key {key} must be from 0 to 1, as pixels are scaled to that range, not {values[key]}. "
                "Divide statistics of pixels from 0 to 255 by 255."
            )
    feature_count = BackboneSettings(values["model.architecture"], values["model.width"]).dim
    if np.min(values["eval.vim.dim"]) >= feature_count:
        raise InputError(
            f"Config key eval.vim.dim must be below the number of features ({feature_count}), "
            f"not {values['eval.vim.dim']}."
        )


def check_feature_file_request(values: Options, changed_keys: Collection[str], plugins: Plugins = NO_PLUGINS) -> None:
    """Like `check_request`, for an evaluation of feature files, which has no network and writes no model."""
    check_lists_are_tuned(values)
    for key in sorted(changed_keys):
        if not key.startswith(_FEATURE_FILE_KEY_PREFIXES) or key == "data.near_copies":
            raise make_no_effect_error(key, "feature files have neither images nor a model", "evaluate a run")
        check_key_has_effect(key, [values | {"predict.detector": ""}], plugins)
