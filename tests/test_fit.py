"""`fit_predictor` on images in memory or in a directory, with a tiny variant of folder.py."""

import numpy as np
import pytest
from helpers import make_coloured_images, write_coloured_images
from PIL import Image

from maha_jax import InputError, fit_predictor, load_predictor
from maha_jax.config import settings_of
from maha_jax.data.splits import splits_of
from maha_jax.training import loop
from maha_jax.training.loop import make_trainer

TEST_IMAGES, TEST_LABELS = make_coloured_images("blue green red", 200, 1)


@pytest.fixture(scope="module")
def id_predictions(colour_predictor):
    return colour_predictor(TEST_IMAGES)


def compute_class_reject_rates(reject_mask):
    """Return the mean of `reject_mask`, which has an entry for each of `TEST_IMAGES`, by true class."""
    return {name: reject_mask[name == TEST_LABELS].mean() for name in ("blue", "green", "red")}


def test_fit_predictor_classifies_known_classes(colour_predictor, id_predictions):
    probabilities = id_predictions.probabilities
    assert np.mean(id_predictions.label == TEST_LABELS) > 0.99
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    most_probable_classes = np.array(colour_predictor.class_names)[probabilities.argmax(axis=1)]
    np.testing.assert_array_equal(most_probable_classes, id_predictions.label)


def test_fit_predictor_meets_target_reject_rate_in_each_class(colour_predictor, id_predictions):
    assert colour_predictor.classes_with_too_few_images == []
    assert 0.01 < 1 - id_predictions.accepted.mean() < 0.1
    # Each upper bound is the target plus two standard deviations of a rate that 60 calibration scores set. Out-of-fold
    # thresholds are conservative, so a class may be far below its target.
    for class_name, reject_rate in compute_class_reject_rates(~id_predictions.accepted).items():
        assert reject_rate < 0.11, class_name
    # The classes differ in their median scores, so one threshold for all of them fails at a target of 0.5.
    for class_name, reject_rate in compute_class_reject_rates(id_predictions.p_value <= 0.5).items():
        assert 0.1 < reject_rate < 0.63, class_name


def test_fit_predictor_rejects_unknown_classes(colour_predictor):
    outlier_images, _ = make_coloured_images("yellow grey", 30, 2)
    assert colour_predictor(outlier_images).accepted.mean() < 0.05


def test_fit_predictor_on_directory_matches_arrays_without_output(
    colour_predictor, tiny_vit_overrides, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    image_directory = write_coloured_images(tmp_path / "photos", "blue green red", 60, 0)
    (image_directory / "red" / "corrupt.jpg").write_bytes(b"x")
    predictor = fit_predictor("photos", config=tiny_vit_overrides)
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
    assert "red/corrupt.jpg" in predictor.notes[0]
    predictor.save("model")
    np.testing.assert_array_equal(
        load_predictor("model")(TEST_IMAGES[::20]).score, colour_predictor(TEST_IMAGES[::20]).score
    )


def test_trainer_starts_every_call_from_initial_state(tiny_vit_overrides):
    """Otherwise a fold's network would already have been trained on its held-out images."""
    settings = settings_of("folder", tiny_vit_overrides | {"data.train": "."}).resolve_paths_and_preprocessing()
    train_set = splits_of(*make_coloured_images("blue green red", 60, 0), None, settings.data).train
    train_network = make_trainer(settings.train, 12)
    first_fingerprint = train_network(train_set).compute_fingerprint()
    subset_fingerprint = train_network(train_set.take(np.arange(0, 180, 2))).compute_fingerprint()
    repeat_fingerprint = train_network(train_set).compute_fingerprint()
    assert first_fingerprint == repeat_fingerprint != subset_fingerprint


def test_fit_predictor_trains_one_fold_network_on_large_set(tiny_vit_overrides, monkeypatch):
    original_function = loop.make_input_pipeline
    train_set_sizes = []

    def record_train_set_size(settings, train_set, *args):
        train_set_sizes.append(len(train_set))
        return original_function(settings, train_set, *args)

    monkeypatch.setattr(loop, "make_input_pipeline", record_train_set_size)
    monkeypatch.setattr("maha_jax.evaluation.cross_validation._SINGLE_FOLD_SIZE", 40)
    predictor = fit_predictor(*make_coloured_images("blue green red", 60, 0), config=tiny_vit_overrides)
    calibration_count = len(predictor.model.held_out.scores)
    assert train_set_sizes == [180 - calibration_count, 180]
    assert 40 <= calibration_count <= 80
    assert 1 - predictor(TEST_IMAGES).accepted.mean() < 0.15


def test_fit_predictor_with_one_class_rejects_other_classes(tiny_vit_overrides):
    predictor = fit_predictor(*make_coloured_images("red", 60, 0), config=tiny_vit_overrides)
    reject_rates = compute_class_reject_rates(~predictor(TEST_IMAGES).accepted)
    assert reject_rates["blue"] == reject_rates["green"] == 1
    assert 0 < reject_rates["red"] < 0.12


def test_saved_model_keeps_intensity_range_and_does_not_crop(tiny_vit_overrides, tmp_path):
    def make_wide_images(seed):
        """Return 16-bit images with a narrow intensity range. Every second one is brighter at its right edge."""
        pixels = np.random.default_rng(seed).integers(7400, 7450, size=(60, 8, 32), dtype=np.uint16)
        pixels[::2, :, -6:] += 100
        return list(map(Image.fromarray, pixels))

    labels = ["hot", "even"] * 30
    overrides = tiny_vit_overrides | {"min_steps": 0, "data.holdout": 0.4}
    fit_predictor(make_wide_images(0), labels, config=overrides).save(tmp_path)
    assert load_predictor(tmp_path)(make_wide_images(1)).label.tolist() == labels


def test_folder_configs_disable_augmentation_and_cropping():
    """A flip or a crop could change an image's true label."""
    for config_name in ("folder", "folder_base", "folder_resnet"):
        settings = settings_of(config_name, {"data.train": "."})
        assert not settings.train.augmentation.is_enabled
        assert settings.data.preprocessing.fit == "whole"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"groups": np.arange(60) // 4}, "at least 19 distinct training images"),
        ({"reject_rate": 0.01}, "at least 99"),
        ({"accuracy": 0.99}, "at least 99 accepted"),
    ],
)
def test_fit_predictor_raises_on_too_few_images_before_training(
    tiny_vit_overrides, monkeypatch, options, expected_message
):
    monkeypatch.setattr("maha_jax.training.loop.make_trainer", lambda *_: pytest.fail("Training started"))
    with pytest.raises(InputError, match=expected_message):
        fit_predictor(*make_coloured_images("blue red", 30, 0), config=tiny_vit_overrides, **options)
