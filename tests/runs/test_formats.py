"""Every released format must open in every later release. Add a fixture for each new format, and never edit one.

Commit 051d581 wrote fixtures/format2 for the flags below, without caches, and fixtures/model1.
`half_finished` also contains the final weights and log of the same run at that commit.

Commit 368040d wrote fixtures/format3, without caches and with `data.train` made relative, and fixtures/model2.
`finished` and `half_finished` are one folder.py run, which calibrates on training images; `holdout` has `data.holdout`.
model2 is the model of `finished` with an added class, recalibrated. Each predictions.npz is that commit's output.
"""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, read_directory_contents, read_final_state, read_results_json
from scipy.special import expit

from maha_jax import InputError, load_predictor
from maha_jax.config import settings_of
from maha_jax.data.splits import load_splits
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.runs.logs import read_log
from maha_jax.runs.migrations.settings import inherit_fixed_temperature
from maha_jax.runs.run_directory import FORMAT_VERSION, get_default_run_directory, read_run

FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures"
FORMAT_2_FINISHED = FIXTURES / "format2" / "finished"
FORMAT_2_HALF_FINISHED = FIXTURES / "format2" / "half_finished"
FORMAT_3 = FIXTURES / "format3"
FORMAT_3_SOURCE_FLAG = f"--config.data.train={FORMAT_3 / 'images.npz'}"
FORMAT_2_FINISHED_FLAGS = [
    "--config=digits",
    "--config.model.width=1",
    "--config.eval.detectors=rmd,msp",
    "--config.eval.report=false",
    "--config.epochs=6",
    "--config.predict.detector=knn",
]


@pytest.fixture(scope="module")
def digits():
    return load_splits(settings_of("digits").data)


def test_run_format_2_model_reproduces_stored_results(digits):
    predictor = load_predictor(FORMAT_2_FINISHED / "model")
    results = read_results_json(FORMAT_2_FINISHED)
    accuracy = np.mean(predictor(digits.test.images).label == digits.test.labels.astype(str))
    assert accuracy == pytest.approx(results["accuracy"])
    accepted = predictor(digits.outliers["digits_held_out"].images.images).accepted
    assert accepted.mean() == pytest.approx(results["abstention"]["outliers"]["digits_held_out"]["accepted"], abs=0.005)


def test_model_format_1_keeps_its_crop_and_decisions_when_saved_again(digits, tmp_path):
    non_square_images = np.random.default_rng(0).integers(256, size=(8, 11, 17, 3), dtype=np.uint8)
    expected = np.load(FIXTURES / "model1" / "predictions.npz")
    load_predictor(FIXTURES / "model1").save(tmp_path)
    for model_directory in (FIXTURES / "model1", tmp_path):
        actual = load_predictor(model_directory)([non_square_images, digits.train.images[:40]])
        np.testing.assert_allclose(actual.score, expected["score"], rtol=1e-4)
        np.testing.assert_allclose(actual.p_value, expected["p_value"])
        np.testing.assert_array_equal([actual.label, actual.accepted], [expected["label"], expected["accepted"]])


def test_run_format_2_evaluation_reproduces_stored_scores(tmp_path):
    evaluate([f"--workdir={shutil.copytree(FORMAT_2_FINISHED, tmp_path / 'run')}"])
    expected_scores = np.load(FORMAT_2_FINISHED / "scores.npz")
    actual_scores = np.load(tmp_path / "run" / "scores.npz")
    np.testing.assert_allclose(expit(actual_scores["msp/id"]), expected_scores["msp/id"], atol=1e-4)
    assert read_results_json(tmp_path / "run")["detectors"]["rmd"]["near"] == pytest.approx(
        read_results_json(FORMAT_2_FINISHED)["detectors"]["rmd"]["near"], abs=0.01
    )


def test_run_format_2_resumes_with_original_command_and_rejects_other_data(tmp_path):
    run_directory = shutil.copytree(FORMAT_2_FINISHED, tmp_path / "run")
    expected = read_final_state(run_directory).objectives["mahalanobis"]
    shutil.rmtree(run_directory / "checkpoints" / "78")
    initial = read_final_state(run_directory).objectives["mahalanobis"]
    flags = [*FORMAT_2_FINISHED_FLAGS, f"--workdir={run_directory}", "--noevaluate"]
    with pytest.raises(InputError, match="different data"):
        main([*flags, "--config.data.train=digits:test"])
    main(flags)
    max_change = np.abs(expected.means - initial.means).max()
    actual = read_final_state(run_directory).objectives["mahalanobis"]
    np.testing.assert_allclose(actual.means, expected.means, atol=max_change / 100)
    assert read_log(run_directory)[:-1] == read_log(FORMAT_2_FINISHED)[:-1]
    assert json.loads((run_directory / "config.json").read_text())["format_version"] == FORMAT_VERSION
    assert read_run(run_directory).trained_with == read_run(FORMAT_2_FINISHED).trained_with
    assert read_run(run_directory).settings.train.loss["fit_temperature"] is False
    with pytest.raises(InputError, match=r"different run.*loss\.fit_temperature"):
        main([*flags, "--config.loss.fit_temperature=true"])


def test_fixed_temperature_is_inherited_only_from_earlier_releases_and_logged(caplog):
    settings = settings_of("digits")
    with caplog.at_level("INFO", "maha_jax"):
        assert inherit_fixed_temperature(settings, "0.4.0", ()).train.loss["fit_temperature"]
        assert not caplog.text
        assert not inherit_fixed_temperature(settings, "0.3.0", ()).train.loss["fit_temperature"]
    assert "loss.fit_temperature=false" in caplog.text


def test_half_finished_run_format_2_ends_on_the_released_weights(tmp_path):
    """The run uses Muon, T2FNorm and rotations, so the momentum and the rotation logits' head must both migrate."""
    run_directory = shutil.copytree(FORMAT_2_HALF_FINISHED, tmp_path / "run")
    initial_state = read_final_state(run_directory)
    expected = np.load(run_directory / "final_weights.npz")
    main([f"--workdir={run_directory}", "--noevaluate"])
    resumed_state = read_final_state(run_directory)
    assert (initial_state.step, resumed_state.step) == (46, 52)
    weight_getters = {
        "head": lambda state: state.head.weights,
        "conv": lambda state: state.params["block2_0"]["conv1"]["kernel"],
    }
    for name, get_weights in weight_getters.items():
        max_change = np.abs(expected[name] - get_weights(initial_state)).max()
        np.testing.assert_allclose(get_weights(resumed_state), expected[name], atol=max_change / 100)
    released_lines = (run_directory / "final_metrics.jsonl").read_text().splitlines()
    expected_losses = [json.loads(line)["loss"] for line in released_lines]
    assert [row["loss"] for row in read_log(run_directory)] == pytest.approx(expected_losses, rel=1e-4)


def test_default_run_directory_matches_first_release():
    assert get_default_run_directory("digits", settings_of("digits")).name == "digits-6a68607c"


def assert_released_predictions(model_directory, predictions_path):
    expected = np.load(predictions_path)
    actual = load_predictor(model_directory)(expected["image"])
    np.testing.assert_allclose(actual.score, expected["score"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(actual.probabilities, expected["probabilities"], atol=1e-3)
    for name in ("label", "p_value", "accepted"):
        np.testing.assert_array_equal(getattr(actual, name), expected[name])


def test_model_format_2_keeps_its_decisions_and_stored_keys_when_saved_again(tmp_path):
    released_directory = FIXTURES / "model2"
    load_predictor(released_directory).save(tmp_path)
    for directory in (released_directory, tmp_path):
        assert_released_predictions(directory, released_directory / "predictions.npz")
    renamed_keys = {"calibration_labels": "calibration_groups", "added/shift": "added/0/shift"}
    actual = np.load(tmp_path / "arrays.npz")
    for key, array in np.load(released_directory / "arrays.npz").items():
        np.testing.assert_array_equal(actual[renamed_keys.get(key, key.replace("added/det", "added/0/det"))], array)
    expected, actual = (
        json.loads((directory / "model.json").read_text()) for directory in (released_directory, tmp_path)
    )
    assert actual["added_detectors"][0]["detector"] == expected.pop("added_detector")
    assert {key for key in expected if actual[key] != expected[key]} == {"arrays_sha256", "format_version"}


@pytest.mark.parametrize("name", ["finished", "holdout"])
def test_run_format_3_keeps_its_model_and_regenerates_the_same_one(tmp_path, name):
    run_directory = shutil.copytree(FORMAT_3 / name, tmp_path / "run")
    model_files = read_directory_contents(run_directory / "model")
    evaluate([f"--workdir={run_directory}", FORMAT_3_SOURCE_FLAG])
    assert read_directory_contents(run_directory / "model") == model_files
    for key in ("accuracy", "counts", "data"):
        assert read_results_json(run_directory)[key] == read_results_json(FORMAT_3 / name)[key]

    shutil.rmtree(run_directory / "model")
    main([f"--workdir={run_directory}", FORMAT_3_SOURCE_FLAG])
    assert_released_predictions(run_directory / "model", FORMAT_3 / name / "predictions.npz")


def test_half_finished_run_format_3_ends_on_the_released_state(tmp_path):
    run_directory = shutil.copytree(FORMAT_3 / "half_finished", tmp_path / "run")
    assert read_final_state(run_directory).step == 5
    main([f"--workdir={run_directory}", FORMAT_3_SOURCE_FLAG])
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4),
        *(read_final_state(directory)._replace(params=None) for directory in (run_directory, FORMAT_3 / "finished")),
    )
    assert_released_predictions(run_directory / "model", FORMAT_3 / "finished" / "predictions.npz")
