"""The training log, as `metrics.jsonl` and as TensorBoard events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from maha_jax.base.files import copy_directory, write_text
from maha_jax.base.paths import AnyPath, get_local_directory, is_remote, remove_file
from maha_jax.runs.run_directory import METRICS_FILENAME, TENSORBOARD_DIRNAME

type LogRow = dict[str, float]

_EVENT_FILE_PREFIX = "events.out.tfevents."


class LogWriter(NamedTuple):
    """An open training log."""

    append_row: Callable[[LogRow], None]
    flush_to_storage: Callable[[], None]  # makes the rows durable, also in a bucket; call it before a checkpoint


def read_log(run_directory: AnyPath) -> list[LogRow]:
    """Return the valid rows of `metrics.jsonl`, if it exists. A killed process may have left a truncated line."""
    path = run_directory / METRICS_FILENAME
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            if "step" in row:
                rows.append(row)
    return rows


@contextlib.contextmanager
def open_log(run_directory: AnyPath, start_step: int) -> Iterator[LogWriter]:
    """Open the log for appending. Rows after `start_step` are removed, since training repeats those steps."""
    # Slow to import. Its SummaryWriter writes from a thread, where a full disk would cause a traceback and a hang.
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    retained_rows = [row for row in read_log(run_directory) if row["step"] <= start_step]
    local_directory = get_local_directory(run_directory)
    metrics_path = local_directory / METRICS_FILENAME
    events_directory = local_directory / TENSORBOARD_DIRNAME
    write_text(metrics_path, "".join(json.dumps(row) + "\n" for row in retained_rows))
    for directory in {run_directory, local_directory}:
        _remove_event_files(directory / TENSORBOARD_DIRNAME)
    events_directory.mkdir(exist_ok=True)
    events_path = events_directory / f"{_EVENT_FILE_PREFIX}{time.time():.0f}"
    with metrics_path.open("a") as metrics_file, contextlib.closing(RecordWriter(str(events_path))) as event_writer:

        def write_event(row: LogRow) -> None:
            scalars = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
            event = Event(wall_time=time.time(), step=int(row["step"]), summary={"value": scalars})
            event_writer.write(event.SerializeToString())
            event_writer.flush()

        def append_row(row: LogRow) -> None:
            finite_row = {name: value for name, value in row.items() if math.isfinite(value)}  # JSON has no NaN
            print(json.dumps(finite_row), file=metrics_file, flush=True)
            write_event(finite_row)

        def flush_to_storage() -> None:
            os.fsync(metrics_file.fileno())
            if is_remote(run_directory):
                write_text(run_directory / METRICS_FILENAME, metrics_path.read_text())
                copy_directory(events_directory, run_directory / TENSORBOARD_DIRNAME)

        for row in retained_rows:
            write_event(row)
        yield LogWriter(append_row, flush_to_storage)


def _remove_event_files(directory: AnyPath) -> None:
    if directory.exists():
        for path in list(directory.iterdir()):
            if path.name.startswith(_EVENT_FILE_PREFIX):
                remove_file(path)
