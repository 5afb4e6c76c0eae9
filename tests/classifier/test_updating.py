"""Adding classes, recalibrating and changing the targets, through `Predictor` and the `update` command."""

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, make_coloured_images, read_directory_contents, write_coloured_images

from maha_jax import InputError, Predictor, load_predictor
from maha_jax.classifier.model import CalibrationConfidences, build_decision_rule
from maha_jax.update import main as update

TRAINING_IMAGES, _ = make_coloured_images("blue green red", 60, 0)  # the training set of colour_predictor
ID_IMAGES, _ = make_coloured_images("blue green red", 40, 1)


def get_thresholds(predictor):
    return dict(
        zip(predictor.class_names, build_decision_rule(predictor.model).thresholds.get_min_scores(), strict=True)
    )


def make_dark_images(images_per_class, seed):
    """Return images of the trained classes at 75% brightness, as a covariate shift."""
    images, _ = make_coloured_images("blue green red", images_per_class, seed)
    return images // 4 * 3


def test_add_classes_learns_new_classes_and_preserves_existing_decisions(colour_predictor):
    extended_predictor = colour_predictor.add_classes(*make_coloured_images("yellow", 60, 2)).add_classes(
        *make_coloured_images("grey", 60, 3)
    )
    assert extended_predictor.class_names == ("blue", "green", "red", "yellow", "grey")
    assert len(colour_predictor.class_names) == 3

    expected = colour_predictor(ID_IMAGES)
    actual = extended_predictor(ID_IMAGES)
    np.testing.assert_array_equal([actual.label, actual.accepted], [expected.label, expected.accepted])
    np.testing.assert_allclose(actual.score, expected.score, rtol=1e-4)

    images, labels = make_coloured_images("yellow grey", 100, 4)
    predictions = extended_predictor(images)
    assert np.mean(predictions.label == labels) > 0.98
    assert 0 < 1 - predictions.accepted.mean() < 0.1
    outlier_images = 255 - images[:20] // 3
    assert not extended_predictor(outlier_images).accepted.any()


def test_add_classes_raises_on_existing_class_few_images_and_format_1(colour_predictor):
    with pytest.raises(InputError, match="already has the classes red"):
        colour_predictor.add_classes(*make_coloured_images("red", 30, 2))
    with pytest.raises(InputError, match="at least 19"):
        colour_predictor.add_classes(*make_coloured_images("yellow", 10, 2))
    with pytest.raises(InputError, match="stores no training features"):
        load_predictor(REPOSITORY_ROOT / "tests" / "fixtures" / "model1").add_classes(
            *make_coloured_images("yellow", 30, 2)
        )


@pytest.mark.parametrize("name", ["Hair line", "hair_line", "hair-line ", "CAFE\u0301"])
def test_add_classes_raises_on_other_spelling_of_existing_class(colour_predictor, name):
    predictor = Predictor(colour_predictor.model._replace(class_names=("caf\u00e9", "hair line", "red")))
    images, _ = make_coloured_images("yellow", 20, 2)
    with pytest.raises(InputError, match=r"already has the classes .* \(given as"):
        predictor.add_classes(images, [name] * 20)


def test_recalibrate_restores_reject_rate_under_covariate_shift(colour_predictor):
    test_images = make_dark_images(60, seed=6)
    assert colour_predictor(test_images).accepted.mean() < 0.7
    recalibrated_predictor = colour_predictor.recalibrate(make_dark_images(60, seed=5))
    assert 0.89 < recalibrated_predictor(test_images).accepted.mean() < 1


def test_recalibrate_raises_on_training_images(colour_predictor):
    with pytest.raises(InputError, match="there are 0"):
        colour_predictor.recalibrate(TRAINING_IMAGES)


def test_recalibrate_reports_threshold_change_and_excludes_near_duplicates(colour_predictor):
    dark_images = make_dark_images(30, seed=5)
    near_duplicates = TRAINING_IMAGES[::10].copy()
    near_duplicates[:, 5:7, 7:9] += 3
    *_, exclusion_note, summary_note = colour_predictor.recalibrate(
        np.concatenate([dark_images, near_duplicates])
    ).notes
    assert exclusion_note.startswith("Training images, excluded from calibration (18)")
    old_reject_rate = 1 - colour_predictor(dark_images).accepted.mean()
    assert f"on 90 images, of which the previous thresholds rejected {old_reject_rate:.0%}" in summary_note
    old_median = np.median(list(get_thresholds(colour_predictor).values()))
    assert f"moved from {old_median:.4g} to" in summary_note


def test_accuracy_target_rejects_low_confidence_images(colour_predictor):
    baseline = colour_predictor(ID_IMAGES)
    sorted_confidences = np.sort(baseline.probabilities.max(axis=1))
    correct_mask = np.arange(120) >= 60  # the less confident half is misclassified
    model = colour_predictor.model._replace(
        calibration_confidences=CalibrationConfidences(sorted_confidences, correct_mask)
    )
    predictions = Predictor(model).with_promise(accuracy=0.98)(ID_IMAGES)
    is_confident = baseline.probabilities.max(axis=1) >= sorted_confidences[60]
    np.testing.assert_array_equal(predictions.accepted, baseline.accepted & is_confident)


def test_updates_preserve_thresholds_of_other_classes(colour_predictor, tmp_path):
    extended_predictor = colour_predictor.add_classes(*make_coloured_images("yellow", 30, 2))
    calibration_images = make_coloured_images("red yellow", 40, 5)[0] // 10 * 9
    recalibrated_predictor = extended_predictor.recalibrate(calibration_images).with_promise(0.1)
    old_thresholds = get_thresholds(extended_predictor.with_promise(0.1))
    new_thresholds = get_thresholds(recalibrated_predictor)
    assert {name for name in old_thresholds if old_thresholds[name] != new_thresholds[name]} == {"red", "yellow"}
    assert recalibrated_predictor.notes[-1].endswith("whose thresholds are unchanged (2): blue; green.")

    recalibrated_predictor.add_classes(*make_coloured_images("grey", 30, 3)).save(tmp_path)
    final_predictor = load_predictor(tmp_path)
    assert final_predictor.reject_rate == 0.1
    assert get_thresholds(final_predictor).items() > new_thresholds.items()
    images, _ = make_coloured_images("blue red yellow", 10, 6)
    expected_scores = recalibrated_predictor(images).score
    np.testing.assert_allclose(final_predictor(images).score, expected_scores, rtol=1e-4, atol=1e-4)
    assert final_predictor.notes[-1].startswith("Added grey: 100% of its 30 held-out images")


def test_command_matches_library_and_preserves_original_model(colour_predictor, tmp_path):
    colour_predictor.save(tmp_path / "old")
    original_files = read_directory_contents(tmp_path / "old")
    flags = [
        f"--model={tmp_path / 'old'}",
        "--reject_rate=0.1",
        f"--add={write_coloured_images(tmp_path / 'new_classes', 'yellow', 30, 2)}",
        f"--calibrate={write_coloured_images(tmp_path / 'calibration', 'blue red', 20, 7)}",
    ]
    with pytest.raises(InputError, match="already contains a model"):
        update([*flags, f"--output={tmp_path / 'old'}"])
    update([*flags, f"--output={tmp_path / 'new'}"])
    assert read_directory_contents(tmp_path / "old") == original_files

    calibration_images, _ = make_coloured_images("blue red", 20, 7)
    library_predictor = (
        colour_predictor.with_promise(0.1)
        .add_classes(*make_coloured_images("yellow", 30, 2))
        .recalibrate(calibration_images)
    )
    images, _ = make_coloured_images("red yellow grey", 5, 8)
    actual = load_predictor(tmp_path / "new")(images)
    expected = library_predictor(images)
    for field in ("label", "score", "p_value", "accepted", "probabilities"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))


def test_calibrate_on_outliers_selects_lowest_sufficient_reject_rate(colour_predictor, tmp_path, capsys):
    # In-distribution (red) images simulate hard outliers, so that the result is far from the default reject rate.
    outlier_images = np.concatenate([make_coloured_images("red", 20, 8)[0], make_coloured_images("yellow", 19, 8)[0]])
    np.savez(tmp_path / "outliers.npz", image=outlier_images)
    colour_predictor.save(tmp_path / "old")
    flags = [f"--model={tmp_path / 'old'}", f"--output={tmp_path / 'new'}", f"--outliers={tmp_path / 'outliers.npz'}"]
    with pytest.raises(InputError, match="with --outlier_accept_rate"):
        update(flags)

    update([*flags, "--outlier_accept_rate=0.2"])
    calibrated_predictor = load_predictor(tmp_path / "new")
    max_accepted_count = 7  # (7 + 1) / (39 + 1) = 0.2
    assert calibrated_predictor(outlier_images).accepted.sum() <= max_accepted_count
    lower_rate_predictor = colour_predictor.with_promise(calibrated_predictor.reject_rate - 0.001)
    assert lower_rate_predictor(outlier_images).accepted.sum() > max_accepted_count
    assert f"the reject rate is now {100 * calibrated_predictor.reject_rate:g}%" in capsys.readouterr().err
    with pytest.raises(InputError, match="at least 99 distinct outliers"):
        colour_predictor.calibrate_on_outliers(outlier_images, outlier_accept_rate=0.01)
