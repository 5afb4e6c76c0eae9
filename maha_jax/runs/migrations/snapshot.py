"""Runs of format 3 that calibrate on a snapshot of the weights.

Such a run holds out a subset of its training images for the first two thirds of its steps, and scores that subset
with the weights of that step. Its checkpoints store those weights and the calibration mask under `early/`. Further
training moves them to `snapshot.npz`, and the run trains and calibrates as its release did.
"""

import numpy as np

from maha_jax.base import hosts
from maha_jax.base.array_files import read_arrays, write_arrays
from maha_jax.base.types import Array
from maha_jax.data.assignment.groups import assign_group_ids, select_group_representatives
from maha_jax.data.image_set import ImageSet
from maha_jax.data.splits import Splits
from maha_jax.evaluation.cross_validation import cross_validate
from maha_jax.evaluation.outputs import Fold, OutputsBySet, extract_sets
from maha_jax.evaluation.passes import Passes
from maha_jax.models.network import Network
from maha_jax.ood.folds import NEVER_HELD_OUT
from maha_jax.runs.checkpoints import Checkpoint, flatten_state, unflatten_state
from maha_jax.runs.run_directory import Run
from maha_jax.training.loop import StepCallback, TrainingLoop
from maha_jax.training.state import TrainState, build_inference_network

_SNAPSHOT_FILENAME = "snapshot.npz"
_CHECKPOINT_KEY_PREFIX = "early/"
_CALIBRATION_MASK_KEY = "late"
_MIN_GROUP_COUNT_FOR_TWO_FOLDS = 40

type Snapshot = dict[str, Array]  # the calibration mask [n], and a subset of the state's arrays by stored key


def load_snapshot(run: Run, checkpoint: Checkpoint) -> Snapshot:
    """Return the snapshot from `snapshot.npz` or else from `checkpoint`, on every host; empty if `run` has none."""

    def read_snapshot() -> Snapshot:
        if (run.directory / _SNAPSHOT_FILENAME).exists():
            return read_arrays(run.directory / _SNAPSHOT_FILENAME)
        return {
            key.removeprefix(_CHECKPOINT_KEY_PREFIX): array
            for key, array in (checkpoint.extra_arrays or {}).items()
            if key.startswith(_CHECKPOINT_KEY_PREFIX)
        }

    return hosts.broadcast_arrays(hosts.run_on_leader(read_snapshot))


def add_snapshot_phase(training_loop: TrainingLoop, run: Run, snapshot: Snapshot) -> TrainingLoop:
    """Wrap `training_loop` to train without the calibration images until the snapshot step, and store the snapshot."""
    snapshot_step = 2 * run.total_steps // 3

    def write_snapshot(arrays: Snapshot) -> None:
        hosts.run_on_leader(lambda: write_arrays(run.directory / _SNAPSHOT_FILENAME, arrays))

    def continue_training(state: TrainState, train_set: ImageSet, stop_step: int, callback: StepCallback) -> TrainState:
        write_snapshot(snapshot)  # new checkpoints do not include it
        if state.step <= snapshot_step:
            state = training_loop(state, train_set.take(~snapshot[_CALIBRATION_MASK_KEY]), snapshot_step, callback)
            write_snapshot(snapshot | {key: array for key, array in flatten_state(state).items() if key in snapshot})
        return training_loop(state, train_set, stop_step, callback)

    return continue_training


def extract_snapshot_outputs(
    run: Run, snapshot: Snapshot, state: TrainState, network: Network, splits: Splits, passes: Passes
) -> OutputsBySet:
    """Return `extract_sets` of `network`, which is built from `state`, with folds scored by the snapshot's weights."""
    passes = passes._replace(extract_frozen_features=lambda network, images: None)  # format 3 has no guard
    folds = _compute_snapshot_folds(run, snapshot, state, splits, passes) if splits.needs_cross_validation else ()
    return extract_sets(network, splits, folds, passes)


def _compute_snapshot_folds(
    run: Run, snapshot: Snapshot, state: TrainState, splits: Splits, passes: Passes
) -> tuple[Fold, ...]:
    """Score the calibration images with the snapshot's weights: in two folds, or in one if they have few groups."""
    snapshot_state = unflatten_state(flatten_state(state) | snapshot, state)
    snapshot_network = build_inference_network(run.settings.train, snapshot_state, len(run.class_names))
    train_set = assign_group_ids([splits.train], run.settings.data.near_copies)[0]
    calibration_mask = snapshot[_CALIBRATION_MASK_KEY]
    row_indices = np.intersect1d(select_group_representatives(train_set), np.flatnonzero(calibration_mask))
    fold_ids = np.where(calibration_mask, 0, NEVER_HELD_OUT)
    if len(row_indices) >= _MIN_GROUP_COUNT_FOR_TWO_FOLDS:
        order = np.lexsort((train_set.group_ids[row_indices], train_set.labels[row_indices]))
        first_fold_groups = train_set.group_ids[row_indices[order][::2]]
        fold_ids[calibration_mask & ~np.isin(train_set.group_ids, first_fold_groups)] = 1
    return cross_validate(splits._replace(train=train_set), fold_ids, lambda _: snapshot_network, passes)
