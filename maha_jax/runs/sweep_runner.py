"""Execute a sweep's plan. Each run is a subprocess, so that a failed run does not end the sweep."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.base.files import copy_directory, write_bytes, write_text
from maha_jax.base.paths import AnyPath, get_absolute_path, get_local_directory, is_remote, remove_file
from maha_jax.base.progress import log
from maha_jax.base.sharding import get_host_shard
from maha_jax.base.types import Record
from maha_jax.config import Settings
from maha_jax.config.plugin_files import check_files_unchanged
from maha_jax.data.assignment.restore import SplitAssignment
from maha_jax.data.splits import TRAIN_OUTLIERS_SET_NAME, DataSettings, load_splits
from maha_jax.report.aggregate import check_comparable
from maha_jax.report.comparison import FinishedRun, FinishedRuns, Sweep
from maha_jax.report.sweep_report import build_sweep_report
from maha_jax.runs.lock import lock_directory
from maha_jax.runs.logs import read_log
from maha_jax.runs.provenance import TRAINING_SOURCE_PATTERNS, describe_software
from maha_jax.runs.results import read_gallery, read_results, write_report
from maha_jax.runs.run_directory import (
    CHECKPOINTS_DIRNAME,
    FEATURES_DIRNAME,
    METRICS_FILENAME,
    REPORT_FILENAME,
    SUMMARY_FILE_STEM,
    check_sweep_directory,
    has_run,
    read_run,
    write_run,
)
from maha_jax.runs.sweep_plan import PlannedRun, SweepPlan

_COPY_MARKER_FILENAME = ".copying"  # in a run directory until `_reuse_training` has filled it


class SweepResult(NamedTuple):
    """The outcome of `run_sweep`."""

    finished_runs: FinishedRuns  # omits settings with no finished run
    failed_runs: list[str]  # their names
    summary: str  # empty if no run finished


class _DataSummary(NamedTuple):
    """What a sweep retains of the `Splits` of one `DataSettings`."""

    sets: Record  # as under `data` in `results.json`
    assignment: SplitAssignment
    training_inputs: object  # equal for two `DataSettings` if training reads the same from both


_DataSummaries = dict[DataSettings, _DataSummary]


def run_sweep(plan: SweepPlan, output_directory: AnyPath) -> SweepResult:
    """Execute the runs of `plan` that lack up-to-date results, and write the sweep's report and summaries.

    Args:
        plan: The result of `make_plan`.
        output_directory: The directory for the report and the summaries.

    Returns:
        The finished runs, the failed runs and a text summary. A failed run does not raise an exception.

    Raises:
        InputError: If a source cannot be loaded, `output_directory` is in use, or the runs would differ in software
            or devices.
    """
    check_sweep_directory(output_directory)
    # Loading validates every source before any run starts. It uses no device, since the runs need them.
    data_settings = dict.fromkeys(run.settings.data for run in plan.runs)
    data_summaries = {settings: _summarize_data(settings) for settings in data_settings}
    reusable_results = _read_reusable_results(plan, data_summaries)
    environment = describe_software(TRAINING_SOURCE_PATTERNS)
    has_pending_runs = len(reusable_results) < len(plan.runs)
    if has_pending_runs and any(has_run(run.directory) for run in plan.runs):
        environment["device"] = _query_devices()
        reusable_results = {
            directory: results
            for directory, results in reusable_results.items()
            if results["evaluated_with"]["device"] == environment["device"]
        }
    _check_same_environment(plan, environment)

    with lock_directory(output_directory):
        finished_runs, failed_runs = _execute_runs(plan, reusable_results, data_summaries)
        if not finished_runs:
            return SweepResult(finished_runs, failed_runs, "")
        title = get_absolute_path(output_directory).name
        report, summaries = build_sweep_report(
            title, Sweep(finished_runs, plan.axis_values, plan.baseline_name), failed_runs
        )
        for suffix in ("csv", "md", "tex"):
            write_text(output_directory / f"{SUMMARY_FILE_STEM}.{suffix}", summaries[suffix])
        write_report(output_directory, report)
    report_path = output_directory / REPORT_FILENAME
    summary = f"{summaries['txt']}\n\nReport: {report_path}, beside {SUMMARY_FILE_STEM}.md, .csv and .tex"
    return SweepResult(finished_runs, failed_runs, summary)


def _summarize_data(settings: DataSettings) -> _DataSummary:
    splits = load_splits(settings, shard=get_host_shard())
    sets = splits.describe_sets()
    fingerprints = [sets[name]["fingerprint"] for name in ("train", TRAIN_OUTLIERS_SET_NAME) if name in sets]
    # Cross-validation clusters the groups, and excludes the images that are unrelated to their class from training.
    group_ids = splits.train.group_ids.tobytes() if splits.needs_cross_validation else None
    return _DataSummary(sets, splits.assignment, (fingerprints, splits.class_names, group_ids))


def _read_reusable_results(plan: SweepPlan, data_summaries: _DataSummaries) -> dict[AnyPath, Record]:
    """Return the stored results that executing their run again would not change, by run directory."""
    reusable_results = {}
    for run in plan.runs:
        try:
            results = read_results(run.directory)
        except InputError:
            continue
        if results is not None and _is_up_to_date(results, run, data_summaries[run.settings.data].sets):
            reusable_results[run.directory] = results
    return reusable_results


def _is_up_to_date(results: Record, run: PlannedRun, data_description: Record) -> bool:
    expected_config = json.loads(json.dumps(run.settings.config_values))  # JSON stores tuples as lists
    return (
        results["step"] == results["total_steps"]
        and results["config"] == expected_config
        and results["data"] == data_description
        and describe_software().items() <= results["evaluated_with"].items()
        and (not run.settings.eval.report or (run.directory / REPORT_FILENAME).exists())
    )


def _query_devices() -> str:
    """Describe the devices from a subprocess, so that this process never holds the devices that its runs need."""
    code = "from maha_jax.runs.provenance import describe_devices; print(describe_devices())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]


def _check_same_environment(plan: SweepPlan, environment: Record) -> None:
    """Raise InputError if the runs would differ in software or devices. The report checks that only after training."""
    environments = {}
    for run in plan.runs:
        if has_run(run.directory):
            trained_with = read_run(run.directory).trained_with
            environments[str(run.directory)] = {"trained_with": {key: trained_with.get(key) for key in environment}}
        else:
            environments["the runs still to train"] = {"trained_with": environment}
    check_comparable(environments, ("trained_with",))


def _execute_runs(
    plan: SweepPlan, reusable_results: dict[AnyPath, Record], data_summaries: _DataSummaries
) -> tuple[FinishedRuns, list[str]]:
    """Execute each run that has no entry in `reusable_results`. Return the finished runs and the failed runs' names."""
    finished_runs: FinishedRuns = {run.setting_name: {} for run in plan.runs}
    failed_runs = []
    for run_number, run in enumerate(plan.runs, 1):
        seed = run.settings.train.seed
        run_name = f"{run.setting_name}, seed {seed}"
        results = reusable_results.get(run.directory)
        log.info(f"[{run_number}/{len(plan.runs)}] {run_name}{': already finished' if results else ''}")
        if results is None:
            check_files_unchanged(run.settings.plugins)
            _reuse_training(run, plan, data_summaries)
            exit_status = _run_subprocess(plan.config_file, run)
            results = read_results(run.directory) if exit_status == 0 else None
            check_files_unchanged(run.settings.plugins)
        if results is None:
            failed_runs.append(run_name)
        else:
            finished_run = FinishedRun(run.directory, results, read_log(run.directory), read_gallery(run.directory))
            finished_runs[run.setting_name][seed] = finished_run
    return {name: runs for name, runs in finished_runs.items() if runs}, failed_runs


def _reuse_training(run: PlannedRun, plan: SweepPlan, data_summaries: _DataSummaries) -> None:
    """If `run` has not started, copy the finished training of a run in `plan` that would give the same weights."""

    def describe_training(settings: Settings) -> object:
        return settings.get_training_config(), data_summaries[settings.data].training_inputs

    marker_path = run.directory / _COPY_MARKER_FILENAME
    if has_run(run.directory) and not marker_path.exists():
        return
    data_summary = data_summaries[run.settings.data]
    for other in plan.runs:
        is_intact = has_run(other.directory) and not (other.directory / _COPY_MARKER_FILENAME).exists()
        if is_intact and describe_training(other.settings) == describe_training(run.settings):
            source = read_run(other.directory)
            is_trained = (other.directory / CHECKPOINTS_DIRNAME / str(source.total_steps)).exists()
            if is_trained and source.train_fingerprint == data_summary.sets["train"]["fingerprint"]:
                break
    else:
        return
    log.info(f"Reusing the training of {other.setting_name}.")
    assignment = data_summary.assignment
    with lock_directory(run.directory):
        write_text(marker_path, "")
        write_run(source._replace(directory=run.directory, settings=run.settings, split_assignment=assignment))
        if (other.directory / METRICS_FILENAME).exists():
            write_bytes(run.directory / METRICS_FILENAME, (other.directory / METRICS_FILENAME).read_bytes())
        _link_directory(other.directory / CHECKPOINTS_DIRNAME, run.directory / CHECKPOINTS_DIRNAME)
        _link_directory(*(get_local_directory(each.directory) / FEATURES_DIRNAME for each in (other, run)))
        remove_file(marker_path)


def _link_directory(source_directory: AnyPath, target_directory: AnyPath) -> None:
    """Copy `source_directory` if it exists, as hard links where possible. Runs replace files, and never modify them."""
    if not source_directory.exists():
        return
    if not is_remote(source_directory):
        with contextlib.suppress(OSError):  # as on a file system without hard links
            shutil.copytree(source_directory, target_directory, copy_function=os.link)
            return
    copy_directory(source_directory, target_directory)


def _run_subprocess(config_file: str, run: PlannedRun) -> int:
    """Train and evaluate `run` with `maha_jax.main`, and return the exit status."""
    flags = ["--nocheck_request", *(f"--config.{key}={value}" for key, value in run.settings.get_flat_config().items())]
    flags += [f"--plugin={path}" for path in run.settings.plugins.paths]
    command = [sys.executable, "-m", "maha_jax.main", f"--config={config_file}", f"--workdir={run.directory}", *flags]
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.terminate()  # the run saves a checkpoint before it exits
        process.wait()
        raise KeyboardInterrupt("Run the same command again to resume.") from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
