"""Config defaults and validation, and the conversion from a ConfigDict to each stage's settings."""

from maha_jax.config.defaults import Config, default_config, describe_differences, flatten_config
from maha_jax.config.files import list_shipped_configs, load_config
from maha_jax.config.plugin_files import load_plugins
from maha_jax.config.plugins import NO_PLUGINS, Plugins
from maha_jax.config.settings import SOURCE_KEYS, Settings, build_settings, settings_of
from maha_jax.config.validation import split_comma_list

__all__ = [
    "NO_PLUGINS",
    "SOURCE_KEYS",
    "Config",
    "Plugins",
    "Settings",
    "build_settings",
    "default_config",
    "describe_differences",
    "flatten_config",
    "list_shipped_configs",
    "load_config",
    "load_plugins",
    "settings_of",
    "split_comma_list",
]
