"""Writing a model directory is atomic, and never overwrites unrelated files."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from maha_jax import InputError, Predictor, fit_detector, load_predictor
from maha_jax.classifier import serialization


def save_model_version(predictor, version, directory):
    """Save a model that has `version` both in `model.json` (temperature) and in `arrays.npz` (calibration scores)."""
    calibration = predictor.model.held_out
    calibration = calibration._replace(scores=np.full_like(calibration.scores, version))
    Predictor(predictor.model._replace(temperature=version, held_out=calibration)).save(directory)


def interrupt_rename(monkeypatch, interrupt_index):
    """Make the call of `Path.replace` at `interrupt_index` raise `KeyboardInterrupt`."""
    original_replace = Path.replace
    call_indices = itertools.count()

    def replace_or_interrupt(source, destination):
        if next(call_indices) == interrupt_index:
            raise KeyboardInterrupt
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_interrupt)


@pytest.mark.parametrize("interrupt_indices", list(itertools.product(range(3), repeat=2)))
def test_save_is_atomic_across_consecutive_interrupts(colour_predictor, tmp_path, monkeypatch, interrupt_indices):
    save_model_version(colour_predictor, 1, tmp_path)
    for version, interrupt_index in enumerate(interrupt_indices, 2):
        previous_version = load_predictor(tmp_path).model.temperature
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_rename(patch, interrupt_index)
            save_model_version(colour_predictor, version, tmp_path)
        model = load_predictor(tmp_path).model
        assert model.temperature == model.held_out.scores[0]
        assert model.temperature in (previous_version, version)
    save_model_version(colour_predictor, 9, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["arrays.npz", "model.json"]


@pytest.mark.parametrize("filename", ["model.json", "arrays.npz"])
def test_save_does_not_overwrite_unrelated_files(colour_predictor, tmp_path, filename):
    (tmp_path / filename).write_text("{}")
    with pytest.raises(InputError, match="but no maha_jax model"):
        colour_predictor.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize("name", ["msp", "gen"])
def test_format_3_model_keeps_its_score_scale_when_saved_again(colour_predictor, tmp_path, monkeypatch, name):
    model = colour_predictor.model._replace(detector=fit_detector(name))
    logits = np.float32([[1, 0, -1], [4, 0, 2]])
    probabilities = softmax(logits, axis=1)
    expected = {"msp": probabilities.max(axis=1), "gen": -np.sum((probabilities * (1 - probabilities)) ** 0.1, axis=1)}
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 3)
        Predictor(model).save(tmp_path / "format3")
    load_predictor(tmp_path / "format3").save(tmp_path / "saved_again")
    for directory in tmp_path.iterdir():
        actual = load_predictor(directory).model.detector.score(logits=logits)
        np.testing.assert_allclose(actual, expected[name], rtol=1e-5)
    Predictor(model).save(tmp_path / "current")
    actual = load_predictor(tmp_path / "current").model.detector.score(logits=logits)
    np.testing.assert_array_equal(actual, model.detector.score(logits=logits))
