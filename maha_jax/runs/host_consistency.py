"""The check that all hosts of a job run the same command with the same software."""

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.config import SOURCE_KEYS, Settings, describe_differences, flatten_config
from maha_jax.data.outliers import SOURCE_LIST_KEYS, parse_outlier_sources
from maha_jax.runs.provenance import describe_software


def check_hosts_consistent(settings: Settings, task_name: str) -> None:
    """Raise `InputError` on every host if any two differ in `settings`, `task_name` or software.

    Source paths may differ between hosts, since the loaded image sets are compared by content.
    """
    if hosts.get_host_count() == 1:
        return
    description = {
        key: bool(value) if key in SOURCE_KEYS else value for key, value in settings.get_flat_config().items()
    }
    description |= {
        f"{key} sets": len(parse_outlier_sources(getattr(settings.data, key), key)) for key in SOURCE_LIST_KEYS
    }
    description |= flatten_config(settings.config_values.get("plugins", {}), "plugins.")
    del description["data.dir"], description["data.mirror"]
    host_descriptions = hosts.gather_json(description | {"task": task_name} | flatten_config(describe_software()))
    for host_index, host_description in enumerate(host_descriptions):
        if changes := describe_differences(host_descriptions[0], host_description):
            raise InputError(
                f"Hosts 0 and {host_index} differ ({changes}). Use the same software and command on every host."
            )
