"""Two processes on loopback, with two devices each, compared with one process with one device."""

import json
import shutil
import signal

import jax
import numpy as np
import pytest
from helpers import (
    make_pattern_images,
    make_tiny_run_flags,
    read_final_state,
    read_results_json,
    start_cli_processes,
    wait_for_exit_codes,
    wait_for_step,
    write_pattern_images,
)

from maha_jax import InputError
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.runs.logs import read_log
from maha_jax.runs.run_directory import read_run
from maha_jax.training.state import create_initial_state

# Another summation order rounds differently, and a ReLU near 0 or the Mahalanobis loss's initial, nearly singular
# covariance would amplify the difference. So the compared runs use alpha=0 and a low learning rate. Their weights still
# change by far more than the tolerance, and the Gaussians and the log still depend on every batch.
STABLE_OVERRIDES = {"loss__alpha": 0, "optimizer__learning_rate": 1e-4, "checkpoint_seconds": 0}
SINGLE_CHECKPOINT_FLAG = "--config.checkpoint_seconds=600"


def start_two_hosts(command_name, flags, follower_flags=()):
    return start_cli_processes(command_name, flags, [*flags, *follower_flags], device_count=2)


def concatenate_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_same_updates(run_directory, reference_directory):
    """Assert that each field of the state changed by the same amount in both runs, and that their losses match."""
    run = read_run(reference_directory)
    initial_state = create_initial_state(run.settings.train, len(run.class_names))
    for fields in zip(
        initial_state, read_final_state(run_directory), read_final_state(reference_directory), strict=True
    ):
        initial, actual, expected = map(concatenate_leaves, fields)
        assert np.linalg.norm(actual - expected) < 0.002 * np.linalg.norm(expected - initial)
    for key in ("loss", "maha_loss"):
        actual = [row[key] for row in read_log(run_directory)]
        expected = [row[key] for row in read_log(reference_directory)]
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_two_streaming_hosts_match_one_device_after_sigterm_and_sigkill(data, tmp_path):
    write_pattern_images(tmp_path / "photos", 91, 0, class_names=["a", "<b>$x^$", "_c"])
    (tmp_path / "photos" / "a" / "corrupt.png").write_bytes(b"x")
    overrides = STABLE_OVERRIDES | {"data__train": tmp_path / "photos", "data__crop_area": 0.5}
    main([*make_tiny_run_flags(data, tmp_path / "one", **overrides), SINGLE_CHECKPOINT_FLAG])

    run_directory = tmp_path / "two"
    flags = make_tiny_run_flags(data, run_directory, data__memory_mb=0, **overrides)
    follower_flags = [f"--workdir={tmp_path / 'unused'}"]
    with start_two_hosts("main", flags, follower_flags) as processes:
        wait_for_step(run_directory, 2, processes[0])
        processes[1].send_signal(signal.SIGTERM)
        assert all("Saved step" in output for output in wait_for_exit_codes(processes, 130, 130))
    saved_step = int(read_final_state(run_directory).step)
    with start_two_hosts("main", flags, follower_flags) as processes:
        wait_for_step(run_directory, saved_step + 2, processes[0])
        processes[1].kill()
        # A collective with a killed host usually fails, but can hang until that host's heartbeat times out.
        messages_by_returncode = {1: "Lost contact with another host", -signal.SIGABRT: "stopped sending heartbeats"}
        output = processes[0].communicate(timeout=120)[0]
        assert processes[0].returncode in messages_by_returncode, output
        assert messages_by_returncode[processes[0].returncode] in output
        assert "Traceback" not in output
    with start_two_hosts("main", [*flags, SINGLE_CHECKPOINT_FLAG], follower_flags) as processes:
        leader_output, follower_output = wait_for_exit_codes(processes, 0, 0)

    assert "Resuming at step" in leader_output
    assert "Model:" in leader_output
    assert "Model:" not in follower_output
    assert not (tmp_path / "unused").exists()
    assert [row["step"] for row in read_log(run_directory)] == [5, 10, 15, 20, 24]
    assert_same_updates(run_directory, tmp_path / "one")
    assert read_results_json(run_directory)["data"] == read_results_json(tmp_path / "one")["data"]
    assert read_results_json(run_directory)["trained_with"]["device"] == "4 x cpu"


def test_two_hosts_evaluate_every_image_once_and_in_order(run, tmp_path):
    """The image count exceeds one chunk and is prime, so that no sharding divides it."""
    np.savez(tmp_path / "many.npz", image=make_pattern_images(4099, 5)[0])
    flags = [f"--workdir={run}", f"--far={tmp_path / 'many.npz'}"]
    evaluate(flags)
    expected_scores = dict(np.load(run / "scores.npz"))
    expected_counts = read_results_json(run)["counts"]
    shutil.rmtree(run / "features")
    with start_two_hosts("evaluate", flags) as processes:
        wait_for_exit_codes(processes, 0, 0)
    assert read_results_json(run)["counts"] == expected_counts
    assert read_results_json(run)["evaluated_with"]["device"] == "4 x cpu"
    for name, scores in np.load(run / "scores.npz").items():
        if name.startswith("msp/"):
            np.testing.assert_allclose(scores, expected_scores[name], atol=1e-4)


def test_moved_single_device_run_resumes_on_two_hosts(data, tmp_path):
    main([*make_tiny_run_flags(data, tmp_path / "one", **STABLE_OVERRIDES), "--noevaluate"])
    moved_directory = shutil.copytree(tmp_path / "one", tmp_path / "moved", ignore=shutil.ignore_patterns("24"))
    with start_two_hosts(
        "main", [*make_tiny_run_flags(data, moved_directory, **STABLE_OVERRIDES), "--noevaluate"]
    ) as processes:
        assert "Resuming at step 23" in wait_for_exit_codes(processes, 0, 0)[0]
    assert_same_updates(moved_directory, tmp_path / "one")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.seed=1", "Hosts 0 and 1 differ (seed: 0 against 1)"),
        ("--config.data.train={data}/test.npz", "not the same on host 1 (60 images)"),
        ("--config.data.near={data}/missing.npz", "On host 1: {data}/missing.npz does not exist"),
    ],
)
def test_error_on_one_host_is_reported_on_every_host(data, tmp_path, flag, message):
    with start_two_hosts("main", make_tiny_run_flags(data, tmp_path / "run"), [flag.format(data=data)]) as processes:
        assert all(message.format(data=data) in output for output in wait_for_exit_codes(processes, 1, 1))
    assert not (tmp_path / "run").exists()


def test_single_host_does_not_initialize_jax_distributed(data, run, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("initialize was called"))
    for name in ("JOB_ID", "NTASKS", "PROCID", "LOCALID", "STEP_NODELIST"):
        monkeypatch.setenv(f"SLURM_{name}", "2")
    main(make_tiny_run_flags(data, run))
    assert json.loads((run / "results.json").read_text())["step"] == 24


@pytest.mark.parametrize(
    "flags",
    [
        "--coordinator=127.0.0.1:1",
        "--coordinator=127.0.0.1 --num_processes=2 --process_id=0",
        "--coordinator=127.0.0.1:1 --num_processes=2 --process_id=2",
    ],
)
def test_main_rejects_incomplete_host_flags(data, tmp_path, flags):
    with pytest.raises(InputError, match="Give all of"):
        main([*make_tiny_run_flags(data, tmp_path), *flags.split()])
