"""Find and load config files."""

import os
import runpy
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from maha_jax.base.errors import InputError
from maha_jax.base.types import Options
from maha_jax.config.defaults import CONFIG_FILE_PLUGINS, flatten_config
from maha_jax.config.plugins import Plugins
from maha_jax.config.request_checks import check_request, find_changed_keys
from maha_jax.config.validation import build_config


def list_shipped_configs() -> dict[str, Path]:
    """Return the path of each config file that ships with the package, by its name without `.py`."""
    package_directory = Path(__file__).parents[1]
    config_directory = package_directory / "configs"  # in a wheel
    if not config_directory.is_dir():
        config_directory = package_directory.parent / "configs"  # in a checkout
    return {path.stem: path for path in sorted(config_directory.glob("*.py"))}


def load_config(name: str | os.PathLike[str], overrides: Mapping[str, object] | None = None) -> ConfigDict:
    """Run a config file, and return its validated config with `overrides` applied. `data.train` may be empty.

    Args:
        name: The path of a file that defines `get_config()`. If there is no such file, the name of a shipped
            config, as `digits` or `configs/digits.py`.
        overrides: Values by dotted key, or in nested dicts. They may be strings from a command line.

    Raises:
        InputError: If the file is missing or raises an exception, a key or a value is invalid, or an override has no
            effect.
    """
    plugins = CONFIG_FILE_PLUGINS.get()
    file_values = read_config_file(name, plugins)
    overrides = flatten_config(overrides or {})
    config = build_config(file_values, overrides, plugins)
    values = flatten_config(config)
    check_request(values, find_changed_keys(values, overrides, file_values, plugins))
    return config


def read_config_file(name: str | os.PathLike[str], plugins: Plugins) -> Options:
    """Return the unvalidated values of a config file by dotted key. `load_config` describes `name` and the errors."""
    path = _find_config_file(name)
    token = CONFIG_FILE_PLUGINS.set(plugins)
    try:
        return flatten_config(runpy.run_path(str(path))["get_config"]())
    except Exception as error:  # the file is the user's code, and may raise anything
        raise InputError(
            f"Cannot load {path}: {type(error).__name__}: {error}\n"
            "A config file defines get_config(), which returns a modified maha_jax.config.default_config(). "
            "A plugin's keys need its file in --plugin."
        ) from error
    finally:
        CONFIG_FILE_PLUGINS.reset(token)


def _find_config_file(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped_paths = list_shipped_configs()
    if path.stem not in shipped_paths or path.parent not in (Path(), Path("configs")):
        raise InputError(f"There is no config file {name}. Give a path, or one of: {', '.join(shipped_paths)}.")
    return shipped_paths[path.stem]
