"""List and validate the runs of a sweep before any of them starts.

A setting is one combination of swept values. It has a run for each seed.
"""

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath
from maha_jax.config import NO_PLUGINS, Plugins, Settings, build_settings
from maha_jax.config.grids import check_lists_are_tuned
from maha_jax.config.request_checks import check_key_has_effect, check_request
from maha_jax.runs.run_directory import has_run, reconcile_run_settings

Overrides = Mapping[str, object]  # config values by dotted key


class PlannedRun(NamedTuple):
    """One setting with one seed."""

    setting_name: str
    settings: Settings
    directory: AnyPath


class SweepPlan(NamedTuple):
    """The runs of a sweep, in execution order."""

    config_file: str
    runs: list[PlannedRun]
    baseline_name: str  # the setting that the others are compared with
    axis_values: dict[str, dict[str, str]]  # by setting name, the value of each key that differs between settings


def expand_grid(axes: Sequence[str]) -> list[dict[str, str]]:
    """Return the overrides for each point of a grid.

    Args:
        axes: The values of `--grid`, each written as KEY=VALUE,VALUE.

    Raises:
        InputError: If an axis has no values, or repeats the key of another.
    """
    values_by_key: dict[str, list[str]] = {}
    for axis in axes:
        key, _, values = (part.strip() for part in axis.partition("="))
        if not values or key in values_by_key:
            raise InputError(f"Cannot use --grid={axis}. Give each key once, as in --grid=loss.alpha=0,0.5")
        values_by_key[key] = [value.strip() for value in values.split(",")]
    return [dict(zip(values_by_key, point, strict=True)) for point in itertools.product(*values_by_key.values())]


def make_plan(
    config_file: str,
    fixed_overrides: Overrides,
    swept_overrides: Sequence[Overrides],
    seeds: Sequence[object],
    workdir: AnyPath,
    plugins: Plugins = NO_PLUGINS,
) -> SweepPlan:
    """Plan a run for each setting and seed.

    Args:
        config_file: The path of a config file, or the name of a shipped config.
        fixed_overrides: Overrides for every run.
        swept_overrides: The overrides of each setting.
        seeds: Integers, or their strings.
        workdir: The sweep's directory. Runs go in `workdir`/SETTING/seedN.
        plugins: From `load_plugins`. Each run loads the same files.

    Returns:
        The plan. Its runs are ordered by seed first, so that an interrupted sweep has complete comparisons. Its
        baseline is the first setting with `loss.alpha` 0, or else the first setting.

    Raises:
        InputError: If a setting is invalid, repeated or without effect, if `seeds` is empty or has duplicates, or if
            `workdir` contains a run that conflicts with the plan.
    """
    swept_keys = dict.fromkeys(key for overrides in swept_overrides for key in overrides).keys()  # in order
    overridden_keys = swept_keys | fixed_overrides.keys()
    if "seed" in overridden_keys:
        raise InputError("A sweep takes its seeds from --seeds. Remove seed from the other flags.")
    if conflicting_keys := swept_keys & fixed_overrides.keys():
        key = min(conflicting_keys)
        raise InputError(f"{key} is both swept and fixed with --config.{key}. Remove one of them.")
    if has_run(workdir):
        raise InputError(f"{workdir} holds a single run. Choose another --workdir.")

    settings_by_name = _build_settings_by_name(build_settings(config_file, fixed_overrides, plugins), swept_overrides)
    flat_configs = {name: settings.get_flat_config() for name, settings in settings_by_name.items()}
    axes = [key for key in swept_keys if len({str(values[key]) for values in flat_configs.values()}) > 1]
    runs = []
    for seed, name in itertools.product(seeds, settings_by_name):
        settings = settings_by_name[name].apply_overrides({"seed": seed})
        has_detector_axis = any(
            key.startswith(("predict.detector", f"eval.{settings.predict.detector}.")) for key in axes
        )
        if has_detector_axis and settings.predict.detector not in settings.eval.detectors:  # the summary must show it
            detectors = ",".join([*settings.eval.detectors, settings.predict.detector])
            settings = settings.apply_overrides({"eval.detectors": detectors})
        run_directory = workdir / _make_directory_name(name) / f"seed{settings.train.seed}"
        settings = reconcile_run_settings(run_directory, settings, overridden_keys)
        runs.append(PlannedRun(name, settings, run_directory))
    if not runs or len({run.directory for run in runs}) < len(runs):
        raise InputError("List at least one seed, and each only once, as in --seeds=0,1,2")
    if not any(has_run(run.directory) for run in runs):  # a sweep that has started must stay resumable
        _check_sweep_request(list(settings_by_name.values()), set(swept_keys))
    zero_alpha_names = [name for name, settings in settings_by_name.items() if settings.train.loss["alpha"] == 0]
    baseline_name = zero_alpha_names[0] if zero_alpha_names else runs[0].setting_name
    axis_values = {name: {key: str(values[key]) for key in axes} for name, values in flat_configs.items()}
    return SweepPlan(config_file, runs, baseline_name, axis_values)


def _build_settings_by_name(base_settings: Settings, swept_overrides: Sequence[Overrides]) -> dict[str, Settings]:
    """Return the `Settings` of each setting by its name, such as "loss.alpha=0.5 epochs=2"."""
    settings_by_name: dict[str, Settings] = {}
    for overrides in swept_overrides:
        settings = base_settings.apply_overrides(overrides).resolve_paths_and_preprocessing()
        values = settings.get_flat_config()
        name = " ".join(f"{key}={values[key]}" for key in overrides) or "default"
        if any(values == other.get_flat_config() for other in settings_by_name.values()):
            raise InputError(f"The setting {name} repeats another. List each value once.")
        settings_by_name[name] = settings
    return settings_by_name


def _check_sweep_request(all_settings: Sequence[Settings], swept_keys: set[str]) -> None:
    """Like `Settings.check_request`, but each swept or changed value needs an effect in only one setting."""
    flat_configs = [settings.get_flat_config() for settings in all_settings]
    plugins = all_settings[0].plugins
    for values in flat_configs:
        check_request(values, changed_keys=())
        check_lists_are_tuned(values)
    for key in sorted(swept_keys.union(*(settings.changed_keys for settings in all_settings))):
        changed_configs = [settings.get_flat_config() for settings in all_settings if key in settings.changed_keys]
        for value in {values[key] for values in changed_configs}:
            check_key_has_effect(key, [values for values in changed_configs if values[key] == value], plugins)
        check_key_has_effect(key, flat_configs, plugins)


def _make_directory_name(setting_name: str) -> str:
    """Return a valid file name for a setting. If that loses characters, a hash keeps it unique."""
    full_name = setting_name.replace(" ", ",")
    safe_name = re.sub(r"[^\w.,=+-]", "_", full_name)[-120:]
    if safe_name == full_name:
        return safe_name
    return f"{safe_name}-{hashlib.sha256(full_name.encode()).hexdigest()[:8]}"
