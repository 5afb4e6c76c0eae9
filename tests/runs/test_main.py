"""End-to-end tests of the main command: its output files and its input checks."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    make_tiny_run_flags,
    read_directory_contents,
    read_final_state,
    read_results_json,
    run_cli_subprocess,
)

from maha_jax import InputError, load_predictor
from maha_jax.base.errors import RunError
from maha_jax.main import main
from maha_jax.runs.logs import read_log
from maha_jax.runs.run_directory import read_run

PUBLISHED_RESULTS = json.loads((REPOSITORY_ROOT / "experiments" / "results" / "digits.json").read_text())


def test_readme_command_reproduces_published_metrics(tmp_path):
    default_xla_environment = os.environ | {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    result = run_cli_subprocess("main", "--config=configs/digits.py", cwd=tmp_path, env=default_xla_environment)
    assert result.returncode == 0, result.stderr
    (run_directory,) = (tmp_path / "runs").iterdir()
    results = read_results_json(run_directory)
    assert results["accuracy"] > 0.97
    # The tolerances cover the differences in rounding between devices.
    assert results["accuracy"] == pytest.approx(PUBLISHED_RESULTS["accuracy"], abs=0.02)
    auroc = results["detectors"]["rmd"]["near"]["auroc"]
    scores = np.load(run_directory / "scores.npz")
    assert auroc == pytest.approx(PUBLISHED_RESULTS["detectors"]["rmd"]["near"]["auroc"], abs=0.04)
    id_scores = scores["rmd/id"]
    ood_scores = scores["rmd/digits_held_out"]
    assert auroc == pytest.approx(np.mean(id_scores[:, None] > ood_scores), abs=1e-4)
    assert len(results["detectors"]) == 16
    assert run_directory.name in result.stdout
    assert f"{100 * results['detectors']['rmd']['near']['auroc']:.1f}" in result.stdout


def test_best_config_deploys_classifier_of_unrotated_classes(data, tmp_path):
    flags = make_tiny_run_flags(data, tmp_path, epochs=10, data__image_size=8, data__crop_padding=1)
    flags = [flag for flag in flags if "detector" not in flag]
    main([*flags, "--config=cifar10_best_small"])
    results = read_results_json(tmp_path)
    test_set = np.load(data / "test.npz")
    assert results["default_detector"] == "fdbd"
    assert results["accuracy"] > 0.9
    predictions = load_predictor(tmp_path / "model")(test_set["image"])
    np.testing.assert_allclose(predictions.score, np.load(tmp_path / "scores.npz")["fdbd/id"], rtol=1e-3)
    expected_labels = test_set["class_names"][test_set["label"]]
    assert np.mean(predictions.label == expected_labels) == pytest.approx(results["accuracy"])


def test_alpha_1_deploys_the_gaussians_as_its_last_layer(data, tmp_path):
    main(make_tiny_run_flags(data, tmp_path, loss__alpha=1, epochs=10))
    test_set = np.load(data / "test.npz")
    predictions = load_predictor(tmp_path / "model")(test_set["image"])
    accuracy = np.mean(predictions.label == test_set["class_names"][test_set["label"]])
    assert accuracy == pytest.approx(read_results_json(tmp_path)["accuracy"])
    assert accuracy > 0.9


def test_network_without_frozen_layers_calibrates_by_cross_validation(data, tmp_path):
    main(make_tiny_run_flags(data, tmp_path, data__test="", data__holdout=0))
    results = read_results_json(tmp_path)
    test_set = np.load(data / "test.npz")
    assert (results["abstention"]["calibration_images"], results["audit"]) == (90, [])
    assert load_predictor(tmp_path / "model")(test_set["image"]).accepted.mean() > 0.8
    assert results["abstention"]["outliers"]["dark"]["images"] == 17


def test_log_has_consistent_metrics_every_log_interval(finished_run):
    log_rows = read_log(finished_run)
    assert [row["step"] for row in log_rows] == [5, 10, 15, 20, 24]
    for row in log_rows:
        assert row["loss"] == pytest.approx((row["base_loss"] + row["maha_loss"]) / 2, rel=1e-5)
        assert min(row[key] for key in ("accuracy", "shrinkage", "within_class_variance", "images_per_second")) > 0
    assert log_rows[-1]["base_loss"] < log_rows[0]["base_loss"]
    assert b"within_class_variance" in next((finished_run / "tensorboard").iterdir()).read_bytes()


def test_non_finite_loss_stops_run_and_keeps_last_finite_checkpoint(data, tmp_path):
    with pytest.raises(RunError, match="not finite at step"):
        main(make_tiny_run_flags(data, tmp_path, optimizer__learning_rate=1e12, checkpoint_seconds=0))
    state = read_final_state(tmp_path)
    assert state.step >= 1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    assert not (tmp_path / "results.json").exists()


def test_finished_run_is_not_retrained(data, run, capsys):
    original_files = read_directory_contents(run / "checkpoints")
    main(make_tiny_run_flags(data, run, data__far=""))
    assert "already finished" in capsys.readouterr().err
    assert read_directory_contents(run / "checkpoints") == original_files
    assert list(read_results_json(run)["groups"]) == ["near"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss__alpha": 0.25}, "loss.alpha: 0.5 against 0.25"),
        ({"data__train": "test.npz"}, "different data.*60 training images, not 90"),
        ({"data__far": "missing.npz"}, r"missing \(far\).*does not exist"),
    ],
)
def test_rejected_command_leaves_run_unchanged(data, run, monkeypatch, overrides, message):
    monkeypatch.chdir(data)
    original_files = read_directory_contents(run)
    with pytest.raises(InputError, match=message):
        main(make_tiny_run_flags(data, run, **overrides))
    assert read_directory_contents(run) == original_files


@pytest.mark.parametrize("name", ["config.json", "results.json", "metrics.jsonl"])
def test_main_rejects_directory_with_files_of_another_program(data, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="another --workdir"):
        main(make_tiny_run_flags(data, tmp_path))
    assert read_directory_contents(tmp_path) == {tmp_path / name: b"{}"}


def test_main_rejects_batch_size_not_divisible_by_device_count(data, tmp_path, monkeypatch):
    monkeypatch.setattr("maha_jax.base.hosts.get_ordered_devices", lambda: jax.devices("cpu"))
    with pytest.raises(InputError, match="multiple of 4"):
        main(make_tiny_run_flags(data, tmp_path / "new", batch_size=18))
    assert not (tmp_path / "new").exists()


def test_run_resumes_after_data_is_moved(data, run, tmp_path):
    main(make_tiny_run_flags(shutil.copytree(data, tmp_path / "moved"), run))
    assert read_run(run).settings.data.train == str(tmp_path / "moved" / "train.npz")


def test_read_run_rejects_newer_format_version(run):
    stored_config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(stored_config | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        read_run(run)
