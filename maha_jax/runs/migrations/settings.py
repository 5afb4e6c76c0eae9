"""Config keys that earlier run formats lack."""

from collections.abc import Collection

from maha_jax.base.progress import log
from maha_jax.base.types import Record
from maha_jax.config import Settings
from maha_jax.config.defaults import KEY_SPECS
from maha_jax.config.grids import FIXED_KEY, join_option_names

# {config key: the value that reproduces the training of runs that predate the key}.
_ADDED_SETTINGS = {
    "min_steps": 0,
    "model.kept_patches": 1.0,
    "model.refit_ridge": 0.0,
    "optimizer.kind": "sgd",
    "optimizer.head_rate": 1.0,
    "loss.cosine_scale": 0.0,
    "data.fit": "crop",
    "data.interpolation": "bilinear",
    "data.crop_area": 1.0,
    "data.rotated": 0.0,
    "loss.feature_length": 0.0,
    "loss.logit_length": 0.0,
    "optimizer.muon_rate": 0.0,
}
_FIT_TEMPERATURE_KEY = "loss.fit_temperature"  # runs before format 4 lack it, and trained with a fixed temperature
_FIXED_TEMPERATURE_VERSIONS = ("0.2.", "0.3.")  # resuming rewrites the format, but not the version


def fill_added_settings(flat_config: Record) -> Record:
    """Return a stored `flat_config`, with each missing key set to the value that its run trained with."""
    changed_keys = (key for key, spec in KEY_SPECS.items() if flat_config.get(key, spec.default) != spec.default)
    return _ADDED_SETTINGS | {_FIT_TEMPERATURE_KEY: False, FIXED_KEY: join_option_names(changed_keys)} | flat_config


def omit_added_defaults(flat_config: Record) -> Record:
    """Return `flat_config` without the added keys that have their neutral value, so that its hash stays stable."""
    defaults = _ADDED_SETTINGS | {_FIT_TEMPERATURE_KEY: True}
    return {key: value for key, value in flat_config.items() if (key, value) not in defaults.items()}


def inherit_fixed_temperature(settings: Settings, started_version: str, explicit_keys: Collection[str]) -> Settings:
    """Return `settings` with a fixed temperature, and log that, if the run predates the key and no flag sets it.

    The default is now a fitted temperature, so such a run's original command would otherwise not resume it.

    Args:
      settings: from the config file and the flags.
      started_version: the release that started the stored run.
      explicit_keys: the config keys that flags set.
    """
    is_fitted_by_config = settings.get_flat_config()[_FIT_TEMPERATURE_KEY] and _FIT_TEMPERATURE_KEY not in explicit_keys
    if not (is_fitted_by_config and started_version.startswith(_FIXED_TEMPERATURE_VERSIONS)):
        return settings
    log.info(
        f"This run started in version {started_version} with a fixed temperature, so it keeps "
        f"{_FIT_TEMPERATURE_KEY}=false instead of the config's true. To fit the temperature, choose another --workdir."
    )
    return settings.apply_overrides({_FIT_TEMPERATURE_KEY: False})
