"""The user's detectors and objectives for one call, and their description in stored runs.

They travel inside `Settings`. No module-level table is modified, so one call's plugins cannot affect another call.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.plugins import PluginOrigin, decode_origin
from maha_jax.base.progress import log
from maha_jax.base.types import Options, Record
from maha_jax.config.grids import FIXED_KEY
from maha_jax.evaluation.scoring import EvalSettings
from maha_jax.ood.detectors.plugins import adapt_detector, make_detector_stub
from maha_jax.ood.detectors.table import DETECTORS, DetectorSpec
from maha_jax.training.objectives import OBJECTIVES, Objective
from maha_jax.training.plugins import DEFAULT_INFERENCE_HEAD, adapt_objective, make_objective_stub

PLUGINS_KEY = "plugins"  # of the description, in a stored config
_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_+-]*")
_RESERVED_DETECTOR_NAMES = ("all", "fixed", "gaussianity", *EvalSettings._fields)


class Plugins(NamedTuple):
    """Validated records by name. Each has an `origin`."""

    detectors: Mapping[str, DetectorSpec] = {}
    objectives: Mapping[str, Objective] = {}
    paths: tuple[str, ...] = ()  # the files that this process loaded them from

    def get_config_defaults(self) -> Options:
        """Return the config keys that the records add, with their defaults."""
        tables = {f"eval.{name}": spec.options for name, spec in self.detectors.items()}
        tables["loss"] = {key: value for row in self.objectives.values() for key, value in row.options.items()}
        return {f"{prefix}.{key}": value for prefix, options in tables.items() for key, value in options.items()}

    def get_detector_specs(self) -> dict[str, DetectorSpec]:
        """Return the built-in detectors, followed by these."""
        return {**DETECTORS, **self.detectors}

    def log_stubs(self) -> None:
        """Log a note for each record of a stored run whose code is missing or has changed."""
        for origin in self.list_origins():
            if origin.unavailable_reason:
                log.info(f"The run's {origin.kind} {origin.name} {origin.unavailable_reason}, so its code is not run.")

    def list_origins(self) -> list[PluginOrigin]:
        """Return the origin of every record."""
        return [row.origin for table in (self.detectors, self.objectives) for row in table.values() if row.origin]


NO_PLUGINS = Plugins()
PLUGIN_HINT = "If a plugin defines it, pass its file with --plugin."


def select_loss_options(values: Options) -> Options:
    """Return the values under `loss.` of a flat config, by option name."""
    return {key.removeprefix("loss."): value for key, value in values.items() if key.startswith("loss.")}


def build_plugins(
    detectors: Mapping[str, DetectorSpec] | None = None, objectives: Mapping[str, Objective] | None = None
) -> Plugins:
    """Validate the records that a caller of the library passes, by name. Raise as `add_records` does."""
    records: list[tuple[PluginOrigin, object]] = []
    for kind, table in (("detector", detectors or {}), ("objective", objectives or {})):
        if not isinstance(table, Mapping):
            raise InputError(f"{kind}s must be a dict of records by name, not a {type(table).__name__}.")
        records += [(PluginOrigin(kind, name), record) for name, record in table.items()]
    return add_records(records)


def add_records(records: Iterable[tuple[PluginOrigin, object]]) -> Plugins:
    """Validate and adapt `records`, each with its origin.

    Raises:
        InputError: If a record is malformed, or its name or the name of an objective's option is in use.
    """
    detectors: Record = {}
    objectives: Record = {}
    for origin, record in records:
        if not (isinstance(origin.name, str) and _NAME_PATTERN.fullmatch(origin.name)):
            raise origin.make_error("a name must start with a letter, and contain only letters, digits and _+-.")
        is_detector = origin.kind == "detector"
        table = detectors if is_detector else objectives
        if origin.name in table:
            raise origin.make_error(f"{table[origin.name].origin.path} defines that name too. Rename one of them.")
        if origin.name in ((*DETECTORS, *_RESERVED_DETECTOR_NAMES) if is_detector else OBJECTIVES):
            raise origin.make_error("that name is built in. Choose another.")
        if is_detector:
            detectors[origin.name] = adapt_detector(record, origin)  # type: ignore[arg-type]
            continue
        objective = adapt_objective(record, origin)  # type: ignore[arg-type]
        for other_name, other in (OBJECTIVES | objectives).items():
            if shared_keys := objective.options.keys() & other.options.keys():
                raise origin.make_error(f"loss.{min(shared_keys)} is an option of {other_name} already. Rename it.")
        objectives[origin.name] = objective
    return Plugins(detectors, objectives)


def describe_plugins(plugins: Plugins, loss_options: Options) -> Record:
    """Return what a run stores of `plugins`: hashes and defaults, but neither code nor a path."""

    def describe_record(record: DetectorSpec | Objective) -> Record:
        assert record.origin
        return record.origin.encode() | {"options": record.options, "loaded": not record.origin.unavailable_reason}

    return {
        "detectors": {name: describe_record(spec) | {"title": spec.title} for name, spec in plugins.detectors.items()},
        "objectives": {
            name: describe_record(row)
            | {
                "enabled": bool(row.get_weight(loss_options)),
                "changes_head": row.build_inference_head is not DEFAULT_INFERENCE_HEAD,
            }
            for name, row in plugins.objectives.items()
        },
    }


def restore_plugins(description: Record, values: Options, loaded: Plugins) -> tuple[Plugins, Options]:
    """Combine the plugins that a stored run describes with those that the user has loaded.

    A loaded detector replaces the stored one. The objectives that trained the run remain the enabled ones, and a
    loaded one is used only if its code is unchanged. Any other stored record becomes a stub.

    Args:
        description: From `describe_plugins`; empty if the run had no plugins.
        values: The run's flat config.
        loaded: The plugins of this command.

    Returns:
        The plugins, and `values` without the keys that no longer exist or that the user left at a detector's default.
    """
    values = dict(values)
    fixed_names = set(values[FIXED_KEY].split(","))
    detectors = dict(loaded.detectors)
    for name, stored in description.get("detectors", {}).items():
        stub = make_detector_stub(decode_origin("detector", name, stored), stored["title"], stored["options"])
        options = detectors.setdefault(name, stub).options
        for key, default in stub.options.items():
            if key not in options:
                fixed_names.discard(f"{name}.{key}")
            if key not in options or (values[f"eval.{name}.{key}"] == default and f"{name}.{key}" not in fixed_names):
                del values[f"eval.{name}.{key}"]
    values[FIXED_KEY] = ",".join(sorted(fixed_names))

    objectives = {}
    for name, stored in description.get("objectives", {}).items():
        row = loaded.objectives.get(name)
        if row and row.origin and row.origin.code_hash == stored["code"]:
            objectives[name] = row
        elif stored["enabled"]:
            origin = decode_origin("objective", name, stored, is_changed=row is not None)
            objectives[name] = make_objective_stub(origin, stored["options"], stored["changes_head"])
        else:
            for key in stored["options"]:
                del values[f"loss.{key}"]
    loss_options = select_loss_options(values)
    for name, row in loaded.objectives.items():
        is_new = name not in objectives and not row.options.keys() & loss_options.keys()
        if is_new and not row.get_weight(loss_options | row.options):
            objectives[name] = row
    return Plugins(detectors, objectives, loaded.paths), values
