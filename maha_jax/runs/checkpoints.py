"""Orbax checkpoints. They store host arrays, so they can be restored on any number and type of devices.

Orbax reads and writes in a temporary directory, and this module copies the files. Orbax's manager could work in the
run directory, but it cannot restore what it saved under a path with a bracket or a backslash.
"""

import contextlib
import re
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import jax
import orbax.checkpoint as ocp

from maha_jax.base.checksums import verify_manifest, write_manifest
from maha_jax.base.errors import RunError
from maha_jax.base.files import copy_directory, create_temporary_directory
from maha_jax.base.paths import AnyPath, is_remote, remove_directory, remove_file
from maha_jax.base.progress import log
from maha_jax.base.stored_keys import StoredKeys, encode_tree
from maha_jax.base.trees import flatten_named_leaves
from maha_jax.base.types import Array, Tree
from maha_jax.models.network import Head
from maha_jax.ood.gaussians import Gaussians
from maha_jax.runs.logs import LogRow
from maha_jax.runs.migrations.checkpoint_keys import migrate_checkpoint_keys
from maha_jax.runs.run_directory import CHECKPOINTS_DIRNAME, Run
from maha_jax.training.state import TrainState, get_state_shapes

_MAX_CHECKPOINT_COUNT = 2
# A checkpoint's directory is named STEP.unfinished while it is written or removed. A bucket cannot rename a
# directory, so there STEP.unfinished is a marker object beside it.
_UNFINISHED_SUFFIX = ".unfinished"
# {field name: stored key}. The stored keys are released, and never change.
_STORED_KEYS: dict[type, StoredKeys] = {
    TrainState: {
        "step": "step",
        "params": "params",
        "batch_stats": "batch_stats",
        "head": "head",
        "optimizer": "optimizer",
        "objectives": "objectives",
    },
    Head: {"weights": "weights", "bias": "bias"},
    Gaussians: {
        "means": "means",
        "covariance": "covariance",
        "mean_weights": "mean_weights",
        "covariance_weight": "covariance_weight",
    },
}


class Checkpoint(NamedTuple):
    """What training needs to resume."""

    state: TrainState
    unlogged_rows: list[LogRow]  # the metrics of each step since the last row of the log
    extra_arrays: dict[str, Array] | None = None  # restored arrays that are not in `state`, for `migrations`


def flatten_state(state: Tree) -> dict[str, Array]:
    """Return the leaves of `state` by stored key."""
    return flatten_named_leaves(encode_tree(state, _STORED_KEYS))


def unflatten_state(arrays: dict[str, Array], template: TrainState) -> TrainState:
    """Invert `flatten_state`, with the structure and the shapes of `template`."""
    leaves, structure = jax.tree.flatten(template)
    leaf_indices = flatten_state(jax.tree.unflatten(structure, range(len(leaves))))
    for key, index in leaf_indices.items():
        leaves[index] = arrays[key].reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def compute_state_template(run: Run) -> TrainState:
    """Return the training state of `run`, with a shape and dtype in place of each array."""
    return get_state_shapes(run.settings.train, len(run.class_names))


def save_checkpoint(run_directory: AnyPath, step: int, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically as that of `step`, and remove all but the latest two checkpoints.

    Raises:
      RunError: if writing fails, as on a full disk. Earlier checkpoints stay intact.
    """
    checkpoints_directory = run_directory / CHECKPOINTS_DIRNAME
    save_args = ocp.args.Composite(
        state=ocp.args.StandardSave(flatten_state(checkpoint.state)),
        log=ocp.args.JsonSave({"unlogged": checkpoint.unlogged_rows}),
    )
    try:
        _prune_checkpoints(checkpoints_directory)
        with create_temporary_directory() as staging_directory, _create_manager(staging_directory) as manager:
            manager.save(step, args=save_args)
            write_manifest(staging_directory / str(step))
            _commit_checkpoint(staging_directory, checkpoints_directory, step)
    except Exception as error:  # TensorStore reports a full disk as a ValueError
        with contextlib.suppress(Exception):
            _prune_checkpoints(checkpoints_directory)
        raise RunError(
            f"Cannot save step {step} in {checkpoints_directory}: {_summarize_error(error)}\n"
            "Earlier checkpoints are intact. "
            f"Free some disk space, there and in {tempfile.gettempdir()}, and run the command again."
        ) from error
    _prune_checkpoints(checkpoints_directory)


def read_latest_checkpoint(run: Run) -> Checkpoint | None:
    """Restore the latest checkpoint of `run` that is not corrupt, and move any later one to `corrupt-STEP-ID`.

    Returns:
      The checkpoint, with NumPy arrays; None if none was saved.

    Raises:
      RunError: if every checkpoint is corrupt, or on a transient I/O error. No file is changed.
    """
    checkpoints_directory = run.directory / CHECKPOINTS_DIRNAME
    errors_by_step: dict[int, str] = {}
    for step in _list_finished_steps(checkpoints_directory):
        with create_temporary_directory() as staging_directory:
            # Outside the try block, since an I/O error during the copy does not indicate corruption.
            copy_directory(checkpoints_directory / str(step), staging_directory / str(step))
            try:
                checkpoint = _restore_checkpoint(staging_directory, step, compute_state_template(run))
            except Exception as error:  # the exception type depends on where a file was truncated
                if _is_transient_error(error):
                    raise RunError(
                        f"Cannot read step {step} in {checkpoints_directory} ({_summarize_error(error)}). Try again."
                    ) from error
                errors_by_step[step] = _summarize_error(error)
                continue
        for corrupt_step, reason in errors_by_step.items():
            new_path = _quarantine_checkpoint(checkpoints_directory, corrupt_step)
            log.info(
                f"Checkpoint {corrupt_step} is corrupt ({reason}), and was moved to {new_path}. Falling back to {step}."
            )
        return checkpoint
    if errors_by_step:
        raise RunError(
            f"Every checkpoint in {checkpoints_directory} is corrupt ({errors_by_step[max(errors_by_step)]}). "
            "Nothing was changed. Restore them from a backup, or train again in another --workdir."
        )
    return None


def _create_manager(directory: Path) -> ocp.CheckpointManager:
    leader_only = ocp.options.MultiprocessingOptions(active_processes={0})  # the state is replicated on every host
    options = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False, create=False, multiprocessing_options=leader_only
    )
    return ocp.CheckpointManager(directory, options=options)


def _list_entry_names(directory: AnyPath) -> set[str]:
    return {path.name for path in directory.iterdir()} if directory.exists() else set()


def _list_finished_steps(checkpoints_directory: AnyPath) -> list[int]:
    """Return the steps of the completely written checkpoints, in descending order."""
    names = _list_entry_names(checkpoints_directory)
    steps = (int(name) for name in names if name.isdecimal() and name + _UNFINISHED_SUFFIX not in names)
    return sorted(steps, reverse=True)


def _commit_checkpoint(staging_directory: Path, checkpoints_directory: AnyPath, step: int) -> None:
    """Copy the checkpoint of `step`, which counts as finished only once all of its files are there."""
    final_path = checkpoints_directory / str(step)
    unfinished_path = checkpoints_directory / f"{step}{_UNFINISHED_SUFFIX}"
    if is_remote(checkpoints_directory):
        unfinished_path.write_bytes(b"")
        copy_directory(staging_directory / str(step), final_path)
        remove_file(unfinished_path)
    else:
        copy_directory(staging_directory / str(step), unfinished_path)
        unfinished_path.rename(final_path)


def _prune_checkpoints(checkpoints_directory: AnyPath) -> None:
    """Remove old checkpoints, and the unfinished ones of killed processes."""
    is_bucket = is_remote(checkpoints_directory)
    for step in _list_finished_steps(checkpoints_directory)[_MAX_CHECKPOINT_COUNT:]:
        unfinished_path = checkpoints_directory / f"{step}{_UNFINISHED_SUFFIX}"
        if is_bucket:
            unfinished_path.write_bytes(b"")
        else:
            (checkpoints_directory / str(step)).rename(unfinished_path)
    for name in _list_entry_names(checkpoints_directory):
        if re.fullmatch(rf"\d+{re.escape(_UNFINISHED_SUFFIX)}", name):
            remove_directory(checkpoints_directory / name.removesuffix(_UNFINISHED_SUFFIX))
            if is_bucket:
                remove_file(checkpoints_directory / name)
            else:
                remove_directory(checkpoints_directory / name)


def _restore_checkpoint(staging_directory: Path, step: int, template: TrainState) -> Checkpoint:
    verify_manifest(staging_directory / str(step))
    restore_args = ocp.args.Composite(state=ocp.args.StandardRestore(), log=ocp.args.JsonRestore())
    with _create_manager(staging_directory) as manager:
        items = manager.restore(step, args=restore_args)
    arrays = migrate_checkpoint_keys(flatten_named_leaves(items["state"]))
    extra_arrays = {key: arrays[key] for key in arrays.keys() - flatten_state(template).keys()}
    return Checkpoint(unflatten_state(arrays, template), items["log"]["unlogged"], extra_arrays)


def _quarantine_checkpoint(checkpoints_directory: AnyPath, step: int) -> AnyPath:
    """Move the corrupt checkpoint of `step`, so that the step can be saved again. Return its new path."""
    new_path = checkpoints_directory / f"corrupt-{step}-{uuid.uuid4().hex[:8]}"
    copy_directory(checkpoints_directory / str(step), new_path)
    remove_directory(checkpoints_directory / str(step))
    return new_path


def _is_transient_error(error: Exception) -> bool:
    """Return whether `error` is a failure of the system, as opposed to a corrupt or missing file."""
    if isinstance(error, OSError | MemoryError) and not isinstance(error, FileNotFoundError):
        return True
    # TensorStore reports the cause only in its message. Error code 2 is ENOENT.
    return bool(re.search(r"os_error_code='(?!2')|^UNAVAILABLE|^RESOURCE_EXHAUSTED", str(error)))


def _summarize_error(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
