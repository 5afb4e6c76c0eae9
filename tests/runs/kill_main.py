"""Run `maha_jax.main`, and send SIGKILL to this process at a deterministic point.

python -m kill_main rename PATTERN FLAG...    just before a file is renamed to a path that matches PATTERN
python -m kill_main log ROW_COUNT FLAG...     once the training log has ROW_COUNT rows
"""

import fnmatch
import itertools
import os
import runpy
import signal
import sys

from tensorboardX import RecordWriter


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before_rename(pattern):
    """Every atomic write ends with a rename, so this leaves a partial file."""

    def check_event(event, arguments):
        if event == "os.rename" and fnmatch.fnmatch(str(arguments[1]), pattern):
            kill_process()

    sys.addaudithook(check_event)


def kill_after_log_rows(row_count):
    """The event file is flushed once per row, after that row is in metrics.jsonl."""
    flush_counter = itertools.count(1)
    flush = RecordWriter.flush

    def flush_and_count(writer):
        flush(writer)
        if next(flush_counter) == int(row_count):
            kill_process()

    RecordWriter.flush = flush_and_count


if __name__ == "__main__":
    install_trigger = {"rename": kill_before_rename, "log": kill_after_log_rows}[sys.argv.pop(1)]
    install_trigger(sys.argv.pop(1))
    runpy.run_module("maha_jax.main", run_name="__main__")
