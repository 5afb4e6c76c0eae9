"""A run directory: its layout, its `config.json` and `splits.json`, and the checks that prevent overwriting it."""

import contextlib
import functools
import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from maha_jax.base import hosts
from maha_jax.base.checksums import verify_json, write_checked_json
from maha_jax.base.errors import CorruptFileError, InputError
from maha_jax.base.files import check_format_version, read_json
from maha_jax.base.paths import AnyPath, get_absolute_path
from maha_jax.base.stored_keys import decode_record, encode_record
from maha_jax.base.types import Json, Record
from maha_jax.config import NO_PLUGINS, Plugins, Settings, build_settings, describe_differences, flatten_config
from maha_jax.config.plugins import PLUGINS_KEY, restore_plugins
from maha_jax.data.assignment.restore import SplitAssignment, TrainingSetMetadata
from maha_jax.runs.migrations.settings import fill_added_settings, inherit_fixed_temperature, omit_added_defaults

FORMAT_VERSION = 4
# {field name: stored key}. The stored keys are released, and never change.
_RUN_KEYS = {
    "class_names": "class_names",
    "train_fingerprint": "train_fingerprint",
    "total_steps": "total_steps",
    "trained_with": "trained_with",
    "intensity_range": "levels",
    "outlier_fingerprint": "train_outliers_fingerprint",
}
_ASSIGNMENT_KEYS = {"held_out": "held_out", "calibration": "calibration"}

AUDIT_FILENAME = "audit.csv"
CONFIG_FILENAME = "config.json"
METRICS_FILENAME = "metrics.jsonl"
REPORT_FILENAME = "report.html"
RESULTS_FILENAME = "results.json"
SCORES_FILENAME = "scores.npz"
SPLITS_FILENAME = "splits.json"
SUMMARY_FILE_STEM = "summary"  # of a sweep's .csv, .md and .tex files
BACKUPS_DIRNAME = "replaced"
CHECKPOINTS_DIRNAME = "checkpoints"
FEATURES_DIRNAME = "features"
FIGURES_DIRNAME = "figures"
MODEL_DIRNAME = "model"
TENSORBOARD_DIRNAME = "tensorboard"
_OUTPUT_NAMES = (
    CHECKPOINTS_DIRNAME,
    METRICS_FILENAME,
    TENSORBOARD_DIRNAME,
    FEATURES_DIRNAME,
    RESULTS_FILENAME,
    SCORES_FILENAME,
    REPORT_FILENAME,
    FIGURES_DIRNAME,
    MODEL_DIRNAME,
    SPLITS_FILENAME,
    AUDIT_FILENAME,
)


class Run(NamedTuple):
    """A run's directory, its settings, and the metadata of its training set."""

    directory: AnyPath
    settings: Settings
    class_names: tuple[str, ...]
    train_fingerprint: str
    total_steps: int
    trained_with: Record  # the software and devices that started the training
    intensity_range: tuple[float, float] | None = None  # of high-bit-depth images, estimated from the training set
    split_assignment: SplitAssignment | None = None
    outlier_fingerprint: str = ""  # of `data.train_outliers`, if the run has any

    @property
    def training_set_metadata(self) -> TrainingSetMetadata:
        """What `load_splits` needs to verify the training set and reproduce the splits."""
        return TrainingSetMetadata(
            self.class_names, self.train_fingerprint, self.intensity_range, self.split_assignment
        )


def get_default_run_directory(config_name: str, settings: Settings) -> Path:
    """Return `runs/CONFIG-HASH`. The hash is stable across releases, so that repeating a command resumes its run."""
    training_items = sorted(omit_added_defaults(settings.get_training_config()).items())
    digest = hashlib.sha256(
        repr((training_items, settings.data.train + settings.data.train_outliers)).encode()
    ).hexdigest()
    return Path("runs") / f"{Path(config_name).stem}-{digest[:8]}"


def has_run(directory: AnyPath) -> bool:
    """Return whether `directory` has a `config.json`."""
    return (directory / CONFIG_FILENAME).exists()


def read_run(run_directory: AnyPath) -> Run:
    """Read the run in `run_directory`, on this host only.

    Raises:
      InputError: if `config.json` is missing, corrupt, from another program or in a newer format.
    """
    return _decode_run(run_directory, _read_run_files(run_directory), NO_PLUGINS)


def read_run_from_leader(run_directory: AnyPath, plugins: Plugins = NO_PLUGINS) -> Run:
    """Like `read_run`, but the leader reads the files, and every host gets the run, with its own `plugins`."""
    return _decode_run(run_directory, hosts.broadcast_leader_result(lambda: _read_run_files(run_directory)), plugins)


def find_run_from_leader(run_directory: AnyPath) -> Run | None:
    """Like `read_run_from_leader`, but return None if `run_directory` has no `config.json`."""
    return (
        read_run_from_leader(run_directory) if hosts.broadcast_leader_result(lambda: has_run(run_directory)) else None
    )


def _read_run_files(run_directory: AnyPath) -> Json:
    """Return the verified contents of `config.json` and `splits.json`, as JSON that hosts can exchange."""
    config_path = run_directory / CONFIG_FILENAME
    splits_path = run_directory / SPLITS_FILENAME
    if not has_run(run_directory):
        raise InputError(
            f"{run_directory} is not a run directory: it has no {CONFIG_FILENAME}. "
            "Set --workdir to the directory that training printed."
        )
    config = read_json(config_path)
    if isinstance(config, dict) and isinstance(config.get("format_version"), int):
        check_format_version(config["format_version"], FORMAT_VERSION, run_directory)
    assignment = None
    # Without a valid splits.json the assignment is recomputed, and `train_fingerprint` verifies it.
    with contextlib.suppress(FileNotFoundError, CorruptFileError):
        assignment = verify_json(read_json(splits_path), splits_path)
    return {"config": verify_json(config, config_path), "assignment": assignment}


def _convert_lists_to_tuples(record: Record) -> Record:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}


def _decode_run(run_directory: AnyPath, run_files: Json, loaded_plugins: Plugins) -> Run:
    config = run_files["config"]
    try:
        del config["format_version"]
        metadata = _convert_lists_to_tuples(config.pop("run"))
        description = config.pop(PLUGINS_KEY, {})
        plugins, values = restore_plugins(description, fill_added_settings(flatten_config(config)), loaded_plugins)
        settings = build_settings(values, {}, plugins)
        assignment = None
        if run_files["assignment"]:
            stored_assignment = _convert_lists_to_tuples(run_files["assignment"])
            assignment = decode_record(SplitAssignment, stored_assignment, _ASSIGNMENT_KEYS)
        build_run = functools.partial(Run, get_absolute_path(run_directory), settings, split_assignment=assignment)
        return decode_record(build_run, metadata, _RUN_KEYS)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{run_directory / CONFIG_FILENAME} is not the config of a maha_jax run. Choose another --workdir."
        ) from error


def write_run(run: Run) -> None:
    """Write `config.json`, and `splits.json` if `run` has a split assignment."""
    config = {"format_version": FORMAT_VERSION, **run.settings.config_values, "run": encode_record(run, _RUN_KEYS)}
    write_checked_json(run.directory / CONFIG_FILENAME, config)
    if run.split_assignment:
        write_checked_json(run.directory / SPLITS_FILENAME, encode_record(run.split_assignment, _ASSIGNMENT_KEYS))


def reconcile_run_settings(run_directory: AnyPath, settings: Settings, explicit_keys: Collection[str]) -> Settings:
    """Return the settings with which to start or resume a run in `run_directory`. Every host must call this.

    Args:
      run_directory: need not exist.
      settings: from the config file and the flags.
      explicit_keys: the config keys that flags set, which are never inherited from a stored run.

    Raises:
      InputError: as `check_resumable` does.
    """
    stored_run = find_run_from_leader(run_directory)
    if stored_run:
        settings = inherit_fixed_temperature(settings, stored_run.trained_with["version"], explicit_keys)
    hosts.run_on_leader(lambda: check_resumable(run_directory, stored_run, settings))
    return settings


def read_resumable_run(run_directory: AnyPath, settings: Settings) -> Run | None:
    """Return the run in `run_directory`, or None if it has none, after `check_resumable`. On this host only."""
    stored_run = read_run(run_directory) if has_run(run_directory) else None
    check_resumable(run_directory, stored_run, settings)
    return stored_run


def check_resumable(run_directory: AnyPath, stored_run: Run | None, settings: Settings) -> None:
    """Check that training with `settings` overwrites nothing in `run_directory`, whose run is `stored_run`.

    Raises:
      InputError: if `stored_run` has other training settings; or, without a `stored_run`, if `run_directory` is a
        file or contains a name that a run writes.
    """
    if stored_run is None:
        if run_directory.exists() and not run_directory.is_dir():
            raise InputError(f"{run_directory} is a file. Choose a directory for --workdir.")
        _check_names_unused(run_directory, _OUTPUT_NAMES)
    elif changes := describe_differences(stored_run.settings.get_training_config(), settings.get_training_config()):
        plugin_note = ", and with the version of --plugin that trained it" if "code of the objective" in changes else ""
        raise InputError(
            f"{run_directory} contains a different run ({changes}). "
            f"Choose another --workdir, or resume it without --config{plugin_note}."
        )


def check_never_evaluated(run_directory: AnyPath) -> None:
    """Raise `InputError` if a run without a checkpoint has a model or results, which retraining would replace."""
    for name in (f"{MODEL_DIRNAME}/model.json", f"{MODEL_DIRNAME}/arrays.npz", RESULTS_FILENAME):
        if (run_directory / name).exists():
            raise InputError(
                f"{run_directory} has {name}, but no checkpoint. Nothing was changed. "
                f"Restore {CHECKPOINTS_DIRNAME}/ from a backup, or train again in another --workdir."
            )


def check_results_directory(output_directory: AnyPath) -> None:
    """Raise `InputError` if results of feature files would replace anything but earlier results of feature files."""
    if has_run(output_directory):
        raise InputError(
            f"{output_directory} holds a trained run, whose results this would replace. Choose another --workdir."
        )
    results_path = output_directory / RESULTS_FILENAME
    results = read_json(results_path) if results_path.exists() else None
    has_earlier_results = isinstance(results, dict) and "evaluated_with" in results
    if not has_earlier_results:
        _check_names_unused(output_directory, _OUTPUT_NAMES)


def check_sweep_directory(output_directory: AnyPath) -> None:
    """Raise `InputError` if a sweep's summaries would replace anything but those of an earlier sweep."""
    table_path = output_directory / f"{SUMMARY_FILE_STEM}.csv"
    has_earlier_summary = table_path.exists() and table_path.read_bytes().startswith(b"setting,detector,set,")
    if not has_earlier_summary:
        summary_names = (f"{SUMMARY_FILE_STEM}.{suffix}" for suffix in ("csv", "md", "tex"))
        _check_names_unused(output_directory, (*_OUTPUT_NAMES, CONFIG_FILENAME, *summary_names))


def _check_names_unused(directory: AnyPath, names: tuple[str, ...]) -> None:
    if existing_names := [name for name in names if (directory / name).exists()]:
        raise InputError(
            f"{directory} already contains {', '.join(existing_names)}, which would be overwritten. "
            "Choose another --workdir."
        )
