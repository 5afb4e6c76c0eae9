"""Training and evaluation in a run directory. Every host calls these functions, and only the leader writes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath
from maha_jax.base.progress import log
from maha_jax.base.sharding import get_host_shard
from maha_jax.base.types import Options
from maha_jax.classifier.fitting import check_predict_settings
from maha_jax.config import Settings
from maha_jax.config.plugin_trials import try_plugins
from maha_jax.data.splits import Splits, load_splits
from maha_jax.evaluation.cross_validation import exclude_unrelated_images
from maha_jax.models.pretrained import get_weights_revision
from maha_jax.runs.cache import RunCache, open_cache
from maha_jax.runs.checkpoints import Checkpoint, compute_state_template, read_latest_checkpoint, save_checkpoint
from maha_jax.runs.evaluation import evaluate_checkpoint, load_fold_ids
from maha_jax.runs.host_consistency import check_hosts_consistent
from maha_jax.runs.lock import lock_directory
from maha_jax.runs.migrations.snapshot import add_snapshot_phase, load_snapshot
from maha_jax.runs.model import (
    check_no_pending_request,
    discard_provisional_model,
    get_model_request,
    read_final_model,
)
from maha_jax.runs.provenance import TRAINING_SOURCE_PATTERNS, describe_provenance
from maha_jax.runs.results import discard_results
from maha_jax.runs.run_directory import (
    Run,
    check_never_evaluated,
    find_run_from_leader,
    has_run,
    read_resumable_run,
    write_run,
)
from maha_jax.runs.training_callback import open_training_callback
from maha_jax.training.loop import count_training_steps, make_training_loop
from maha_jax.training.mesh import make_mesh
from maha_jax.training.state import create_initial_state


class RunHandle(NamedTuple):
    """An open run directory."""

    stored_run: Run | None  # None if the directory has no run yet
    request: Options  # the changes to the model that the command requests
    acquire_lock: Callable[[], None]  # for the leader; idempotent, and creates the directory


def train_run(
    run_directory: AnyPath, settings: Settings, explicit_keys: Collection[str] = (), *, evaluate: bool = True
) -> str | None:
    """Start or resume the run in `run_directory`, and train it to its last step.

    Args:
      run_directory: created only once the data and the pretrained weights have loaded.
      settings: their training keys must equal those of a stored run.
      explicit_keys: the config keys that flags set.
      evaluate: whether to write the model, the results and the report afterwards.

    Returns:
      The evaluation's summary; None if `evaluate` is false, and on all hosts but the leader.

    Raises:
      InputError: if the settings or the data are invalid or differ from the stored run's, or the directory is locked.
      RunError: if training diverges, or a checkpoint cannot be saved or restored.
    """
    make_mesh(settings.train.batch_size, settings.train.outlier_batch_size)  # raises if a batch cannot be sharded
    check_hosts_consistent(settings, "train and evaluate" if evaluate else "train")
    with open_run(run_directory, settings, explicit_keys) as handle:
        splits = _load_run_splits(settings, handle.stored_run, download_outliers=evaluate)
        if handle.stored_run is None:
            settings.check_holdout_has_effect(splits)
        check_predict_settings(settings.predict, splits)
        try_plugins(settings, splits)
        run = _build_run(run_directory, settings, splits, handle.stored_run)
        checkpoint = restore_state(run, lambda: _prepare_training(run, handle))
        if not evaluate:
            hosts.run_on_leader(lambda: check_no_pending_request(run, handle.request))
        cache = open_cache(run)
        checkpoint = train_network(run, checkpoint, splits, cache)
        summary = evaluate_checkpoint(run, checkpoint, splits, cache, handle.request) if evaluate else None
        hosts.run_on_leader(lambda: write_run(run))
        return summary


def evaluate_run(run_directory: AnyPath, settings: Settings, explicit_keys: Collection[str] = ()) -> str | None:
    """Evaluate the latest checkpoint in `run_directory`.

    Args:
      run_directory: must contain a run.
      settings: may name other test sets, outlier sets and detectors than the stored run's.
      explicit_keys: the config keys that flags set.

    Returns:
      The summary, on the leader; None on the other hosts.

    Raises:
      InputError: if there is no checkpoint, the data are invalid, or the directory is locked.
      RunError: if no checkpoint can be restored.
    """
    check_hosts_consistent(settings, "evaluate")
    with open_run(run_directory, settings, explicit_keys) as handle:
        if handle.stored_run is None:
            raise InputError(f"{run_directory} contains no run. Train one with python -m maha_jax.main.")
        run = handle.stored_run._replace(settings=settings)
        checkpoint = restore_state(run, lambda: _read_required_checkpoint(run))
        splits = _load_run_splits(settings, run, download_outliers=True)
        return evaluate_checkpoint(run, checkpoint, splits, open_cache(run), handle.request)


@contextlib.contextmanager
def open_run(run_directory: AnyPath, settings: Settings, explicit_keys: Collection[str]) -> Iterator[RunHandle]:
    """Lock and read the run in `run_directory`, if there is one. The lock is released after the block.

    An existing run is locked immediately, so that a second process fails before it loads any data. A new run is
    locked by `RunHandle.acquire_lock`, so that invalid data leaves no directory behind.

    Raises:
      InputError: if another process holds the lock, or `config.json` is invalid.
    """
    with contextlib.ExitStack() as stack:

        @functools.cache
        def acquire_lock() -> None:
            stack.enter_context(lock_directory(run_directory))

        if hosts.run_on_leader(lambda: has_run(run_directory)):
            acquire_lock()
        stored_run = find_run_from_leader(run_directory)
        stored_settings = stored_run.settings if stored_run else settings
        yield RunHandle(stored_run, get_model_request(settings, stored_settings, explicit_keys), acquire_lock)


def restore_state(run: Run, load_checkpoint: Callable[[], Checkpoint]) -> Checkpoint:
    """Call `load_checkpoint` on the leader, and broadcast its state. The other hosts' checkpoints have only that."""
    checkpoint = hosts.run_on_leader(load_checkpoint)
    state = hosts.broadcast_tree(checkpoint.state if checkpoint else None, lambda: compute_state_template(run))
    return checkpoint._replace(state=state) if checkpoint else Checkpoint(state, [])


def train_network(run: Run, checkpoint: Checkpoint, splits: Splits, cache: RunCache) -> Checkpoint:
    """Train on `splits.train` from `checkpoint` to `run.total_steps`, with logging and checkpointing.

    Returns:
      The checkpoint of the last step.

    Raises:
      KeyboardInterrupt: after SIGINT or SIGTERM, once a checkpoint is saved.
      RunError: if training diverges, or a checkpoint cannot be saved.
    """
    start_step = int(checkpoint.state.step)
    if start_step == run.total_steps:
        log.info(
            f"Training had already finished, at step {start_step}." if start_step else "One class needs no training."
        )
        return checkpoint
    training_loop = make_training_loop(
        run.settings.train, run.total_steps, cache.passes.add_frozen_activations, splits.train_outliers
    )
    if snapshot := load_snapshot(run, checkpoint):
        training_loop = add_snapshot_phase(training_loop, run, snapshot)
    else:
        splits = exclude_unrelated_images(splits, load_fold_ids(run, splits, cache))
    log.info(f"Resuming at step {start_step}." if start_step else "Compiling the training step.")
    with open_training_callback(run, start_step, checkpoint.unlogged_rows) as callback:
        return Checkpoint(training_loop(checkpoint.state, splits.train, run.total_steps, callback), [])


def _load_run_splits(settings: Settings, stored_run: Run | None, *, download_outliers: bool) -> Splits:
    """Load the image sets, verified against `stored_run` if there is one, and log their sizes and notes."""
    training_set_metadata = stored_run.training_set_metadata if stored_run else None
    splits = load_splits(
        settings.data, training_set_metadata, download_outliers=download_outliers, shard=get_host_shard()
    )
    if stored_run and stored_run.outlier_fingerprint != _get_outlier_fingerprint(splits):
        raise InputError(
            f"data.train_outliers ({settings.data.train_outliers}) does not have the images that the run in "
            f"{stored_run.directory} trained on. Restore them, or train again in another --workdir."
        )
    image_counts = ", ".join(
        f"{name} {len(images):,}" for name, images in splits.get_image_sets().items() if len(images)
    )
    log.info(f"{len(splits.class_names)} classes. Images: {image_counts}.")
    for note in splits.notes:
        log.info(note)
    return splits


def _get_outlier_fingerprint(splits: Splits) -> str:
    return splits.train_outliers.fingerprint if splits.train_outliers else ""


def _build_run(run_directory: AnyPath, settings: Settings, splits: Splits, stored_run: Run | None) -> Run:
    if stored_run:
        return stored_run._replace(directory=run_directory, settings=settings, split_assignment=splits.assignment)
    trained_with = describe_provenance(TRAINING_SOURCE_PATTERNS)
    if revision := hosts.run_on_leader(lambda: get_weights_revision(settings.train.pretrained)):
        trained_with["pretrained_revision"] = revision
    return Run(
        directory=run_directory,
        settings=settings,
        class_names=splits.class_names,
        train_fingerprint=splits.train.fingerprint,
        total_steps=count_training_steps(settings.train, splits),
        trained_with=trained_with,
        intensity_range=splits.preprocessing.intensity_range,
        split_assignment=splits.assignment,
        outlier_fingerprint=_get_outlier_fingerprint(splits),
    )


def _prepare_training(run: Run, handle: RunHandle) -> Checkpoint:
    """Lock the directory, write the config, remove stale outputs, and return the checkpoint to continue from."""
    stored_run = handle.stored_run
    get_initial_state = functools.cache(lambda: create_initial_state(run.settings.train, len(run.class_names)))
    if stored_run is None:
        get_initial_state()  # before locking, so that missing or incompatible pretrained weights leave no directory
    handle.acquire_lock()
    # Another process may have written a run since `open_run`.
    current_run = read_resumable_run(run.directory, run.settings)
    if (
        stored_run is None
        and current_run
        and (
            current_run.training_set_metadata != run.training_set_metadata
            or current_run.outlier_fingerprint != run.outlier_fingerprint
        )
    ):
        raise InputError(f"Another run has just been started in {run.directory}. Choose another --workdir.")

    saved_checkpoint = read_latest_checkpoint(run)
    if saved_checkpoint is None:
        check_never_evaluated(run.directory)
    checkpoint = saved_checkpoint or Checkpoint(get_initial_state(), [])
    if stored_run and read_final_model(run):
        # A request is stored only once the model satisfies it, so that repeating a failed command repeats the request.
        if not handle.request:
            write_run(run)
        return checkpoint
    write_run(run)
    if checkpoint.state.step < run.total_steps:
        discard_results(run.directory)
        discard_provisional_model(run)
    elif saved_checkpoint is None:  # total_steps is 0, so training will save no checkpoint
        save_checkpoint(run.directory, 0, checkpoint)
    return checkpoint


def _read_required_checkpoint(run: Run) -> Checkpoint:
    checkpoint = read_latest_checkpoint(run)
    if checkpoint is None:
        check_never_evaluated(run.directory)
        raise InputError(f"{run.directory} has no checkpoint yet. Train it with python -m maha_jax.main.")
    return checkpoint
