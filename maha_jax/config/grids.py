"""Detector options in a config: which ones the user fixed, and which values tuning tries for the others.

`eval.fixed` lists the options that were assigned, such as "knn.k". It is stored with a run, because a value alone does
not show whether it was assigned or is the default.
"""

from collections.abc import Iterable, Mapping

from ml_collections import ConfigDict, FieldReference

from maha_jax.base.errors import InputError
from maha_jax.base.types import Json, Options
from maha_jax.ood.detectors.inputs import Grid
from maha_jax.ood.detectors.table import DetectorSpec, resolve_detector, resolve_detector_options

FIXED_KEY = "eval.fixed"


class _OptionReference(FieldReference):
    """A config field that accepts a number or a list, and appends its name to `eval.fixed` when it is assigned."""

    def __init__(self, default: float, name: str, fixed_names: FieldReference) -> None:
        super().__init__(default, field_type=object)
        self._name, self._fixed_names = name, fixed_names

    def __setstate__(self, state: Options) -> None:
        self.__dict__.update(state)  # the base class restores only its own attributes in a copy

    def set(self, value: Json, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        if hasattr(self, "_name"):  # the base constructor sets the default through this method
            self._fixed_names.set(f"{self._fixed_names.get()},{self._name}")


def is_option_key(key: str) -> bool:
    """Return whether a config key has the form `eval.DETECTOR.OPTION`."""
    return key.startswith("eval.") and key.count(".") == 2


def track_assignments(defaults: Options) -> Options:
    """Return the flat `defaults` of a new config, with fields that keep `eval.fixed` up to date."""
    fixed_names = FieldReference(defaults[FIXED_KEY])
    references = {
        key: _OptionReference(defaults[key], join_option_names([key]), fixed_names)
        for key in filter(is_option_key, defaults)
    }
    return defaults | references | {FIXED_KEY: fixed_names}


def join_option_names(keys: Iterable[str]) -> str:
    """Return the value of `eval.fixed` that lists the detector options among the config `keys`."""
    return ",".join(sorted(key.removeprefix("eval.") for key in set(filter(is_option_key, keys))))


def find_fixed_options(base_values: Options, overrides: Mapping[str, object], valid_keys: Iterable[str]) -> str:
    """Return `eval.fixed`: that of `overrides`, or else that of `base_values` plus the options in `overrides`.

    Raises:
        InputError: If the one in `overrides` names something that is not a detector option among `valid_keys`.
    """
    names = str(overrides.get(FIXED_KEY, base_values.get(FIXED_KEY, join_option_names(base_values))))
    keys = {f"eval.{name.strip()}" for name in names.split(",") if name.strip()}
    if FIXED_KEY in overrides and keys - {key for key in valid_keys if is_option_key(key)}:
        raise InputError(f"Config key {FIXED_KEY} must list options like knn.k, not {names!r}.")
    return join_option_names(keys if FIXED_KEY in overrides else keys.union(overrides))


def resolve_options(config: ConfigDict, spec: DetectorSpec) -> tuple[Options, Grid]:
    """Return the untuned options of the detector `spec`, and the values to try if there are validation outliers.

    A list replaces the detector's grid, and its minimum is the untuned value. An option that is neither a list nor
    fixed tries its own value first, which then wins a tie.

    Raises:
        InputError: If a value is out of range.
    """
    name, _ = resolve_detector(spec)
    values = dict(config.eval.get(name, {}))
    lists = {option: value for option, value in values.items() if isinstance(value, tuple)}
    options = resolve_detector_options(spec, values | {option: min(value) for option, value in lists.items()})
    fixed_names = config.eval.fixed.split(",")
    grid = {
        option: tuple(dict.fromkeys((options[option], *candidates)))
        for option, candidates in (spec.grid or {}).items()
        if f"{name}.{option}" not in fixed_names
    } | lists
    for option, candidates in grid.items():
        for candidate in candidates:
            resolve_detector_options(spec, {option: candidate})
    return options, grid


def check_lists_are_tuned(values: Options) -> None:
    """Raise `InputError` if a detector option in the flat config `values` is a list, without validation outliers."""
    list_keys = [key for key in values if is_option_key(key) and isinstance(values[key], tuple)]
    if list_keys and not values["data.val_outliers"]:
        raise InputError(
            f"Config key {list_keys[0]} is a list, but there are no validation outliers to choose a value on. "
            "Set data.val_outliers (for evaluate, --val_outliers), or give one value."
        )
