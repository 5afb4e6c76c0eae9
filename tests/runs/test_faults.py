"""Fault injection in the commands: kills, signals, corrupt files, full disks and malicious archives."""

import errno
import gzip
import shutil
import signal
import sys
import tarfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from fork_server import ForkedProcess
from helpers import (
    assert_same_run,
    make_pattern_images,
    make_tiny_run_flags,
    read_directory_contents,
    read_final_state,
    read_results_json,
    run_cli_subprocess,
    run_python_subprocess,
    start_cli_processes,
    wait_for_exit_codes,
    wait_for_step,
)

from maha_jax import InputError, load_predictor
from maha_jax.base.errors import RunError
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.runs.lock import lock_directory
from maha_jax.runs.logs import read_log


def run_main_with_limit(resource_name, limit, *flags, setup_code="set_limit()"):
    """Return the stderr of `main`, which must fail cleanly once `setup_code` has called `set_limit`."""
    code = f"""
import resource, runpy
set_limit = lambda: resource.setrlimit(resource.{resource_name}, ({limit}, {limit}))
{setup_code}
runpy.run_module("maha_jax.main", run_name="__main__")
"""
    result = run_python_subprocess("-c", code, *flags)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def list_checkpoints(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def list_logged_steps(run_directory):
    return [row["step"] for row in read_log(run_directory)]


def read_run_outputs(run_directory):
    """Return everything that must not depend on whether the run was interrupted."""
    temporary_paths = [*run_directory.rglob("*.partial"), *run_directory.rglob("*.unfinished")]
    return {
        "state": [leaf.tobytes() for leaf in jax.tree.leaves(read_final_state(run_directory))],
        "log": [row | {"images_per_second": 0} for row in read_log(run_directory)],
        "results": read_results_json(run_directory),
        "scores": {name: scores.tobytes() for name, scores in np.load(run_directory / "scores.npz").items()},
        "model": (run_directory / "model" / "arrays.npz").read_bytes(),
        "temporary_files": sorted(path.name for path in temporary_paths),
    }


def test_run_killed_in_each_phase_matches_uninterrupted_run(data, tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    run_directory = tmp_path / "run"
    flags = make_tiny_run_flags(
        data, run_directory, checkpoint_seconds=600, data__memory_mb=0, data__far="digits_held_out"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def run_to_completion():
        with start_cli_processes("main", flags) as processes:
            return wait_for_exit_codes(processes, 0)[0]

    def run_until_killed(trigger, argument, *extra_flags):
        process = ForkedProcess([sys.executable, "-m", "kill_main", trigger, argument, *flags, *extra_flags])
        try:
            return wait_for_exit_codes([process], -signal.SIGKILL)[0]
        finally:
            process.kill()

    run_to_completion()
    expected_outputs = read_run_outputs(run_directory)
    shutil.rmtree(run_directory)
    shutil.rmtree(cache_directory)

    # Preparing data: a source's cache entry is incomplete, and the run directory does not exist yet.
    output = run_until_killed("rename", f"{cache_directory}/*")
    assert "Run directory:" in output
    assert "Images:" not in output
    assert list(cache_directory.rglob("*.partial"))
    assert not run_directory.exists()

    # Saving: the checkpoint of step 7 is incomplete.
    run_until_killed("rename", f"{run_directory}/checkpoints/7*/state/*", "--config.checkpoint_seconds=0")
    assert list_checkpoints(run_directory) == ["5", "6", "7.unfinished"]
    assert list_logged_steps(run_directory) == [5]

    # Training: the log is ahead of the latest checkpoint, and no further save has started.
    output = run_until_killed("log", "3")
    assert "Resuming at step 6." in output
    assert list_checkpoints(run_directory) == ["5", "6", "7.unfinished"]
    assert list_logged_steps(run_directory) == [5, 10, 15]

    # Evaluating: training has finished and the scores are written, but the results are incomplete.
    run_until_killed("rename", f"{run_directory}/results.json")
    assert list_checkpoints(run_directory) == ["24", "6"]
    assert (run_directory / "scores.npz").exists()
    assert list(run_directory.glob("*.partial"))
    assert not (run_directory / "results.json").exists()

    assert "Training had already finished" in run_to_completion()
    assert read_run_outputs(run_directory) == expected_outputs


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_saves_checkpoint_and_run_resumes_bit_for_bit(data, finished_run, tmp_path, signal_number, capsys):
    with start_cli_processes("main", make_tiny_run_flags(data, tmp_path, checkpoint_seconds=0)) as processes:
        wait_for_step(tmp_path, 7, processes[0])
        processes[0].send_signal(signal_number)
        (output,) = wait_for_exit_codes(processes, 130)
    assert f"Saved step {read_final_state(tmp_path).step}." in output
    with (tmp_path / "metrics.jsonl").open("a") as log_file:
        log_file.write('{"step": 20}\n{"ste')

    main(make_tiny_run_flags(data, tmp_path))
    assert "Resuming at step" in capsys.readouterr().err
    assert_same_run(tmp_path, finished_run)
    assert read_results_json(tmp_path)["detectors"] == read_results_json(finished_run)["detectors"]


@pytest.mark.parametrize("pattern", ["d/*", "manifest.ocdbt", "log/metadata"])
def test_truncated_checkpoint_falls_back_to_previous_checkpoint(
    data, finished_run, two_checkpoint_run, tmp_path, pattern, capsys
):
    run_directory = shutil.copytree(two_checkpoint_run, tmp_path / "run")
    paths = list((run_directory / "checkpoints" / "24").rglob(pattern))
    if pattern == "d/*":
        paths = [max(paths, key=lambda path: path.stat().st_size)]
    for path in paths:
        path.write_bytes(path.read_bytes()[:10])
    main([*make_tiny_run_flags(data, run_directory), "--noevaluate"])
    assert "Falling back to 23" in capsys.readouterr().err
    assert_same_run(run_directory, finished_run)


def test_full_disk_leaves_latest_checkpoint_intact(data, finished_run, two_checkpoint_run, tmp_path):
    """RLIMIT_FSIZE makes writes fail as a full disk does, and needs no privileges."""
    run_directory = shutil.copytree(two_checkpoint_run, tmp_path / "run", ignore=shutil.ignore_patterns("24"))
    original_files = read_directory_contents(run_directory / "checkpoints" / "23")
    set_limit_before_saving = """
from maha_jax.runs import training_callback
save_checkpoint = training_callback.save_checkpoint
def save_with_limit(*arguments):
    set_limit()
    save_checkpoint(*arguments)
training_callback.save_checkpoint = save_with_limit
"""
    stderr = run_main_with_limit(
        "RLIMIT_FSIZE", 2000, *make_tiny_run_flags(data, run_directory), setup_code=set_limit_before_saving
    )
    assert "Cannot save step 24" in stderr
    assert "Free some disk space" in stderr
    assert read_directory_contents(run_directory / "checkpoints" / "23") == original_files
    main([*make_tiny_run_flags(data, run_directory), "--noevaluate"])
    assert_same_run(run_directory, finished_run)
    assert list_checkpoints(run_directory) == ["23", "24"]


def test_transient_read_error_stops_run_and_keeps_checkpoint(data, run, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    original_files = read_directory_contents(run)
    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.restore", raise_io_error)
    with pytest.raises(RunError, match=r"Cannot read step 24.*Input/output"):
        main(make_tiny_run_flags(data, run))
    assert read_directory_contents(run) == original_files


def test_provisional_model_has_note_and_is_removed_when_training_resumes(data, two_checkpoint_run, tmp_path):
    run_directory = shutil.copytree(two_checkpoint_run, tmp_path / "try [2], \\ *", ignore=shutil.ignore_patterns("24"))
    evaluate([f"--workdir={run_directory}"])
    assert load_predictor(run_directory / "model").notes == (
        "Training is not finished: this model is from step 23 of 24.",
    )
    main([*make_tiny_run_flags(data, run_directory), "--noevaluate"])
    assert not list((run_directory / "model").iterdir())
    assert_same_run(run_directory, two_checkpoint_run)


def test_main_rejects_locked_run_directory_before_loading_data(data, run):
    with lock_directory(run):
        result = run_cli_subprocess("main", *make_tiny_run_flags(data, run))
    assert result.returncode == 1
    assert "Another process" in result.stderr
    assert "Images:" not in result.stderr


@pytest.mark.parametrize(
    ("changed_key", "message"),
    [("image", "other pixels"), ("label", "other labels"), ("class_names", r"names \(_c; z\)")],
)
@pytest.mark.parametrize("memory_mb", [0, 512])
def test_main_rejects_changed_training_data_and_names_difference(data, run, tmp_path, changed_key, message, memory_mb):
    arrays = dict(np.load(data / "train.npz"))
    path = tmp_path / "train.npz"
    test_images, test_labels = make_pattern_images(60, 1)
    np.savez(tmp_path / "test.npz", image=test_images, label=test_labels)
    flags = make_tiny_run_flags(
        data, run, data__train=path, data__test=tmp_path / "test.npz", data__memory_mb=memory_mb
    )
    np.savez(path, **arrays)
    main([*flags, "--noevaluate"])  # fills the source's cache, which the change must invalidate
    arrays[changed_key].flat[-1] = {"image": 255, "label": 0, "class_names": "z"}[changed_key]
    np.savez(path, **arrays)
    with pytest.raises(InputError, match=message):
        main(flags)


def test_main_rejects_decompression_bombs_and_path_traversal_within_memory_limit(data, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("image.npy", bytes(2**20))
        archive.infolist()[0].file_size = 2**40
    with zipfile.ZipFile(shutil.copy(data / "noise.npz", tmp_path / "escape.npz"), "a") as archive:
        archive.writestr("../evil.npy", b"")
    member = tarfile.TarInfo("data_batch_1.bin")
    member.size = 2**32
    tar_path = tmp_path / "downloads" / "manual" / "cifar-10-binary.tar.gz"
    tar_path.parent.mkdir(parents=True)
    tar_path.write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(2**22)) * 2**10)

    far_sources = f"{tmp_path / 'bomb.npz'},{tmp_path / 'escape.npz'},cifar10:test"
    flags = make_tiny_run_flags(data, tmp_path / "run", data__far=far_sources, data__dir=tmp_path)
    stderr = run_main_with_limit("RLIMIT_DATA", 3 * 2**30, *flags)
    assert "bomb.npz expands to 1024 GiB, past the limit" in stderr
    assert "escape.npz contains a path outside its root directory" in stderr
    assert "cifar-10-binary.tar.gz expands past the limit" in stderr
    assert not (tmp_path / "run").exists()
