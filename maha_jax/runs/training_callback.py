"""The callback that a run passes to the training loop: logging, checkpointing and graceful shutdown."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from maha_jax.base import hosts
from maha_jax.base.progress import create_progress_bar
from maha_jax.runs.checkpoints import Checkpoint, save_checkpoint
from maha_jax.runs.logs import LogRow, LogWriter, open_log
from maha_jax.runs.run_directory import Run
from maha_jax.training.loop import StepCallback, fetch_finite_state, make_divergence_error
from maha_jax.training.objectives import Metrics
from maha_jax.training.state import TrainState

_NULL_LOG_WRITER = LogWriter(append_row=lambda row: None, flush_to_storage=lambda: None)


@contextlib.contextmanager
def open_training_callback(run: Run, start_step: int, unlogged_rows: list[LogRow]) -> Iterator[StepCallback]:
    """Open the log and the progress bar, and handle SIGINT and SIGTERM, during the block. Every host must enter it.

    Args:
      run: its settings give `log_every` and `checkpoint_seconds`.
      start_step: the step count of the state from which training continues.
      unlogged_rows: from the checkpoint of `start_step`.

    Yields:
      The callback for the training loop. After a signal it saves a checkpoint and raises `KeyboardInterrupt`. It
      raises `RunError` if the loss or the state is not finite.
    """
    with contextlib.ExitStack() as stack:
        log_writer = (
            hosts.run_on_leader(lambda: stack.enter_context(open_log(run.directory, start_step))) or _NULL_LOG_WRITER
        )
        record_metrics = stack.enter_context(_open_metrics_recorder(run, start_step, unlogged_rows, log_writer))
        stop_event = stack.enter_context(_catch_stop_signals())
        pending_metrics: list[Metrics] = []
        last_save_time = time.monotonic()

        def start_save_flag_exchange() -> Callable[[], list[bool]]:
            """Hosts must save and stop at the same step, although their signals and clocks differ."""
            is_checkpoint_due = time.monotonic() - last_save_time >= run.settings.checkpoint_seconds
            return hosts.start_all_reduce_any(stop_event.is_set(), is_checkpoint_due)

        wait_for_save_flags = start_save_flag_exchange()

        def save_progress(step: int, checkpoint: Checkpoint) -> None:
            log_writer.flush_to_storage()
            save_checkpoint(run.directory, step, checkpoint)

        def handle_dispatch(step: int, state: TrainState, metrics: Metrics) -> None:
            nonlocal wait_for_save_flags, pending_metrics, last_save_time
            if any(wait_for_save_flags()) or step == run.total_steps:
                rows = record_metrics([*pending_metrics, metrics])
                checkpoint = Checkpoint(fetch_finite_state(step, state), rows)
                with hosts.synchronize_hosts():
                    hosts.run_on_leader(lambda: save_progress(step, checkpoint))
                pending_metrics = []
                last_save_time = time.monotonic()
                wait_for_stop_flag = hosts.start_all_reduce_any(stop_event.is_set())
                if any(wait_for_stop_flag()):
                    raise KeyboardInterrupt(f"Saved step {step}. Run the same command again to resume.")
            else:
                record_metrics(pending_metrics)  # lagging by one dispatch keeps the device busy while the host logs
                pending_metrics = [metrics]
            wait_for_save_flags = start_save_flag_exchange()

        yield handle_dispatch


@contextlib.contextmanager
def _open_metrics_recorder(
    run: Run, start_step: int, unlogged_rows: list[LogRow], log_writer: LogWriter
) -> Iterator[Callable[[list[Metrics]], list[LogRow]]]:
    """Yield a function that logs the metrics of a list of dispatches, and returns the rows not yet logged."""
    step = start_step
    buffered_rows = list(unlogged_rows)
    last_record_time = time.monotonic()
    with create_progress_bar("training", initial=start_step, total=run.total_steps, unit="step") as progress_bar:

        def record_metrics(dispatch_metrics: list[Metrics]) -> list[LogRow]:
            nonlocal step, last_record_time
            rows = _fetch_step_rows(dispatch_metrics)
            previous_record_time = last_record_time
            if rows:
                last_record_time = time.monotonic()
            for row in rows:
                step += 1
                if not math.isfinite(row["loss"]):
                    raise make_divergence_error(step)
                buffered_rows.append(row | {"seconds": (last_record_time - previous_record_time) / len(rows)})
                if step % run.settings.log_every == 0 or step == run.total_steps:
                    log_row = _average_step_rows(run, step, buffered_rows)
                    log_writer.append_row(log_row)
                    progress_bar.set_postfix(loss=log_row["loss"], accuracy=log_row["accuracy"], refresh=False)
                    buffered_rows.clear()
            progress_bar.update(len(rows))
            return list(buffered_rows)

        yield record_metrics


def _fetch_step_rows(dispatch_metrics: list[Metrics]) -> list[LogRow]:
    """Copy each dispatch's metrics, {name: [steps_per_dispatch]}, to the host, and return one row per step."""
    return [
        dict(zip(metrics, map(float, step_values), strict=True))
        for metrics in jax.device_get(dispatch_metrics)
        for step_values in zip(*metrics.values(), strict=True)
    ]


def _average_step_rows(run: Run, step: int, rows: list[LogRow]) -> LogRow:
    """Return the log's row for `step`: the mean of each metric over `rows`, the epoch and the throughput."""
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    means["images_per_second"] = run.settings.train.batch_size / means.pop("seconds")
    steps_per_epoch = run.total_steps // run.settings.train.epochs
    return {"step": step, "epoch": step / steps_per_epoch, **means}


@contextlib.contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set instead of terminating the process."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread can set a handler
    stop_signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signum: signal.signal(signum, lambda *_: stop_event.set()) for signum in stop_signals}
    try:
        yield stop_event
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
