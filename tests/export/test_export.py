"""`Predictor.export` and `predict --export`."""

import json
import os
import runpy
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import onnxruntime
import pytest
import scipy
from helpers import REPOSITORY_ROOT, make_coloured_images, run_python_subprocess
from onnx_runtimes import RUNTIME_NAMES, load_onnx_function
from PIL import Image

from maha_jax import InputError, load_predictor
from maha_jax.base.errors import RunError
from maha_jax.classifier import export, int8, onnx_cache
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.splits import load_image_set
from maha_jax.ood import drift
from maha_jax.predict import main as run_predict_command

RELEASED_MODEL_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "model1"


def assert_onnx_matches_predictor(onnx_path, predictor, images):
    session = onnxruntime.InferenceSession(onnx_path)
    output_names = [output.name for output in session.get_outputs()]
    assert output_names == ["label", "score", "p_value", "accepted", "probabilities"]
    class_names = np.array(json.loads(session.get_modelmeta().custom_metadata_map["class_names"]))
    expected = predictor(images)
    for runtime_name in RUNTIME_NAMES:
        run_model = load_onnx_function(runtime_name, onnx_path.read_bytes())
        labels, scores, _, accepted, probabilities = run_model(images).values()
        np.testing.assert_array_equal([class_names[labels], accepted], [expected.label, expected.accepted])
        np.testing.assert_allclose(scores, expected.score, rtol=0.01, atol=0.01 * expected.score.std())
        np.testing.assert_allclose(probabilities, expected.probabilities, atol=0.01)
        assert 0 < accepted.mean() < 1

    actual = load_predictor(onnx_path)(images)
    for name in ("label", "p_value", "accepted"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)


def test_onnx_export_of_transformer_with_added_class_matches_predictor_and_runs_in_example(colour_predictor, tmp_path):
    predictor = colour_predictor.add_classes(*make_coloured_images("yellow", 30, 2))
    images, _ = make_coloured_images("red blue yellow grey", 4, 1)
    predictor.export(tmp_path / "model.onnx")
    assert_onnx_matches_predictor(tmp_path / "model.onnx", predictor, images)

    Image.fromarray(images[0]).save(tmp_path / "a.png")
    result = run_python_subprocess(REPOSITORY_ROOT / "examples" / "serve_onnx.py", "model.onnx", "a.png", cwd=tmp_path)
    assert result.stdout == "a.png\tred\taccepted\n"


def test_serving_example_decodes_like_predictor_without_jax(tmp_path, monkeypatch):
    image = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    paths = [tmp_path / name for name in ("transparent.png", "16_bit.png", "large.jpg")]
    Image.fromarray(image).save(paths[0])
    Image.fromarray(image[..., 0].astype(np.uint16) * 16).save(paths[1])
    Image.fromarray(image[..., :3]).resize((64, 64)).save(paths[2])
    preprocessing = Preprocessing(8, "whole", intensity_range=(0, 4080))
    session = mock.Mock(**{"run.return_value": ([0], [True])})
    session.get_modelmeta().custom_metadata_map = {"class_names": '["a"]', "levels": "[0, 4080]", "draft_size": "12"}
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.split(".")[0] in ("jax", "maha_jax")]:
            patch.setitem(sys.modules, name, None)  # importing it then raises
        patch.setattr(onnxruntime, "InferenceSession", lambda path: session)
        patch.setattr(sys, "path", sys.path.copy())
        patch.setattr(sys, "argv", ["serve_onnx.py", "model.onnx", *map(str, paths)])
        patch.delenv("ORT_DISABLE_TELEMETRY")
        runpy.run_path(REPOSITORY_ROOT / "examples" / "serve_onnx.py")
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    for path, call in zip(paths, session.run.call_args_list, strict=True):
        served_image = call.args[1]["image"][0]
        np.testing.assert_array_equal(decode_image(served_image, preprocessing), decode_image(path, preprocessing))


def test_onnx_export_of_released_resnet_includes_centre_crop_and_overwrites_only_exports(tmp_path):
    onnx_path = tmp_path / "model.onnx"
    flags = [f"--model={RELEASED_MODEL_DIRECTORY}", f"--export={onnx_path}"]
    onnx_path.write_bytes(b"user data")
    with pytest.raises(InputError, match="not an earlier export"):
        run_predict_command(flags)
    onnx_path.unlink()
    run_predict_command(flags)
    export.check_export_path(onnx_path)

    digits = load_image_set("digits_held_out", None, Preprocessing(8), requires_labels=False).images[:100]
    padded_digits = np.pad(digits, [(0, 0), (0, 0), (2, 3), (0, 0)], constant_values=255)
    assert_onnx_matches_predictor(onnx_path, load_predictor(RELEASED_MODEL_DIRECTORY), padded_digits)


def test_jax_export_overwrites_only_earlier_exports(tmp_path):
    path = tmp_path / "model.jaxexport"
    predictor = load_predictor(RELEASED_MODEL_DIRECTORY)
    unrelated_export = bytes(jax.export.export(jax.jit(jax.numpy.sin))(1.0).serialize())
    for content in (b"", b"mine" * 100, unrelated_export):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not an earlier export"):
            predictor.export(path)
        assert path.read_bytes() == content
    path.unlink()
    predictor.export(path)
    export.check_export_path(path)


def test_export_writes_nothing_on_unknown_suffix_or_failed_verification(colour_predictor, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"ends in \.onnx"):
        colour_predictor.export(tmp_path / "model.pt")

    compute_outputs = export._compute_outputs

    def compute_outputs_with_reversed_channels(model, pixels):
        return compute_outputs(model, pixels[..., ::-1])

    monkeypatch.setattr(export, "_compute_outputs", compute_outputs_with_reversed_channels)
    with pytest.raises(RunError, match="Export verification failed"):
        colour_predictor.export(tmp_path / "model.jaxexport")
    assert not list(tmp_path.iterdir())


def test_int8_export_keeps_labels_and_reject_rate_when_calibrated_on_training_images(colour_predictor, tmp_path):
    onnx_path = tmp_path / "model.onnx"
    training_images, _ = make_coloured_images("blue green red", 60, 0)
    predictor = colour_predictor.with_promise(reject_rate=0.2)
    report = predictor.export(onnx_path, precision="int8", calibration_images=training_images)
    assert report["bytes"] == onnx_path.stat().st_size
    assert report["same_label"] == 1

    images, _ = make_coloured_images("blue green red", 200, 5)
    expected = predictor(images)
    int8_predictor = load_predictor(onnx_path)
    actual = int8_predictor(images)
    np.testing.assert_array_equal(actual.label, expected.label)
    assert actual.accepted.mean() == pytest.approx(expected.accepted.mean(), abs=0.01)
    for runtime_name in RUNTIME_NAMES:
        outputs = load_onnx_function(runtime_name, onnx_path.read_bytes())(images)
        assert outputs["accepted"].mean() == pytest.approx(expected.accepted.mean(), abs=0.01)
    with pytest.raises(InputError, match="can only predict"):
        int8_predictor.save(tmp_path / "model")
    with pytest.raises(InputError, match="can only predict"):
        load_predictor(onnx_path, reject_rate=0.1)


def test_int8_thresholds_follow_paired_scores_and_large_changes_raise(colour_predictor):
    model = colour_predictor.model
    scores = model.held_out.scores.max() + np.arange(100, dtype=np.float32)  # optimistic, as of training images
    expected = {"label": np.arange(100) % 3, "score": scores, "accepted": np.ones(100, bool)}
    actual = expected | {"score": np.where(np.arange(100) < 5, -2e6, 1.5 * scores - 7)}  # the guard rejects five
    mapped_scores = int8._map_calibration_scores(model, expected, actual).held_out.scores
    np.testing.assert_allclose(mapped_scores, 1.5 * model.held_out.scores - 7, atol=0.01)
    with pytest.raises(RunError, match="changes the labels"):
        int8._compare_outputs(expected, expected | {"label": np.zeros(100)}, 50)


def test_int8_export_raises_on_invalid_arguments(colour_predictor, tmp_path):
    images, _ = make_coloured_images("red", 15, 0)
    for filename, precision, calibration_images, expected_message in [
        ("model.onnx", "int4", None, "float32 or int8"),
        ("model.onnx", "int8", None, "needs calibration_images"),
        ("model.onnx", "int8", images, "at least 16 distinct"),
        ("model.onnx", "float32", images, "no effect"),
        ("model.jaxexport", "int8", images, "only available in ONNX"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            colour_predictor.export(tmp_path / filename, precision, calibration_images)
    (tmp_path / "model.onnx").write_bytes(b"not a model")
    with pytest.raises(InputError, match="is corrupt"):
        load_predictor(tmp_path / "model.onnx")


def test_cached_export_is_replaced_if_stale_or_corrupt_and_skipped_if_unsupported(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model_directory = shutil.copytree(RELEASED_MODEL_DIRECTORY, tmp_path / "model")
    predictor = load_predictor(model_directory)
    serialize_model = mock.Mock(return_value=export.serialize_model(predictor.model, is_onnx=True))
    monkeypatch.setattr(export, "serialize_model", serialize_model)

    def count_exports(targets=None):
        assert onnx_cache.load_cached_predictor(model_directory, targets, lambda: predictor) is not predictor
        return serialize_model.call_count

    assert [count_exports(), count_exports()] == [1, 1]
    (entry_path,) = (tmp_path / "cache").rglob("*.weights")
    entry_path.write_bytes(entry_path.read_bytes()[::-1] + b"\0")
    assert [count_exports(), count_exports(targets=0.5)] == [2, 3]
    predictor.with_promise(0.5).save(model_directory)
    monkeypatch.setattr(onnx_cache, "_MAX_CACHE_BYTES", 0)
    assert count_exports() == 4
    assert len(list((tmp_path / "cache").rglob("*.onnx"))) == 1
    serialize_model.side_effect = InputError("unsupported primitive")
    assert onnx_cache.load_cached_predictor(model_directory, 0.3, lambda: predictor) is predictor


@pytest.mark.parametrize(("min_count", "trial_count"), [(0, 0), (0, 1), (1, 1), (9, 40), (25_000, 100_000)])
def test_beta_binomial_tail_matches_scipy(min_count, trial_count):
    expected = scipy.stats.betabinom.sf(min_count - 1, trial_count, 4, 36)
    assert drift._compute_beta_binomial_tail(min_count, trial_count, 4, 36) == pytest.approx(expected, rel=1e-6)
