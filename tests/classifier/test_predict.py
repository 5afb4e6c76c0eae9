"""`Predictor.predict`, `Predictor.stream` and the `predict` command."""

import csv
import itertools
import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from helpers import (
    ParsedHtml,
    make_pattern_images,
    read_results_json,
    run_python_subprocess,
    write_coloured_images,
    write_pattern_images,
)
from PIL import Image

from maha_jax import InputError, load_predictor
from maha_jax.base.errors import RunError
from maha_jax.evaluate import main as evaluate
from maha_jax.models.inference import get_inference_batch_size
from maha_jax.predict import main as predict

TEST_IMAGES, TEST_LABELS = make_pattern_images(60, 1)  # the test set of `finished_run`


@pytest.fixture(scope="module")
def model_directory(finished_run, tmp_path_factory):
    """A copy of the run's model, outside the run directory."""
    return shutil.copytree(finished_run / "model", tmp_path_factory.mktemp("models") / "copy")


@pytest.fixture(scope="module")
def predictor(model_directory):
    return load_predictor(model_directory)


def test_copied_model_reproduces_evaluation_scores_and_decisions(predictor, model_directory, finished_run, data):
    predictions = predictor(TEST_IMAGES)
    results = read_results_json(finished_run)
    np.testing.assert_allclose(predictions.score, np.load(finished_run / "scores.npz")["rmd/id"], rtol=1e-3, atol=1e-2)
    assert np.mean(predictions.label == np.array(predictor.class_names)[TEST_LABELS]) == results["accuracy"]
    outlier_predictions = predictor(np.load(data / "noise.npz")["image"])
    assert outlier_predictions.accepted.mean() == results["abstention"]["outliers"]["noise"]["accepted"]
    assert results["abstention"]["calibration_images"] == 30
    assert results["abstention"]["overall"]["images"] == 30
    assert "/" not in (model_directory / "model.json").read_text()


def test_predict_gives_same_score_for_every_input_type(predictor, tmp_path):
    image_path = tmp_path / "0.png"
    Image.fromarray(TEST_IMAGES[0]).save(image_path)
    inputs = [
        tmp_path,
        str(image_path),
        Image.open(image_path),
        TEST_IMAGES[0],
        image_path.read_bytes(),
        jax.numpy.asarray(TEST_IMAGES[:1]),
    ]
    assert len({predictor(image).score.item() for image in inputs}) == 1
    np.testing.assert_allclose(predictor(inputs).score, predictor(TEST_IMAGES[0]).score.item(), rtol=1e-4)
    greyscale_batch = TEST_IMAGES[:5, ..., 0]
    assert [len(predictor(images).label) for images in (inputs, TEST_IMAGES[0], greyscale_batch, [])] == [6, 1, 5, 0]


def test_predict_raises_on_invalid_input(predictor):
    with pytest.raises(InputError, match="uint8"):
        predictor(TEST_IMAGES / 255)
    with pytest.raises(InputError, match="channels first"):
        predictor(TEST_IMAGES[0].transpose(2, 0, 1))
    for shape in ((8, 8, 2), (20, 30, 5), (64, 64, 13)):
        with pytest.raises(InputError, match=f"one image with {shape[2]} channels"):
            predictor(np.zeros(shape, np.uint8))
    with pytest.raises(InputError, match="path is empty"):
        predictor("")


@pytest.mark.parametrize(
    "make_view",
    [np.asarray, lambda buffer: buffer[1:], lambda buffer: Image.frombuffer("L", (8, 24), buffer)],
    ids=["array", "slice", "pil"],
)
def test_predict_copies_frames_from_generator_that_reuses_buffer(predictor, make_view):
    def generate_frames(buffer):
        for image in TEST_IMAGES[:8]:
            buffer[:] = image
            yield make_view(buffer)

    expected_scores = predictor([make_view(image.copy()) for image in TEST_IMAGES[:8]]).score
    assert np.all(expected_scores[1:] != expected_scores[:-1])
    np.testing.assert_array_equal(predictor(generate_frames(np.empty_like(TEST_IMAGES[0]))).score, expected_scores)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_predict_in_forked_process_raises_and_recommends_spawn(predictor):
    expected_exit_code = 7
    predictor(TEST_IMAGES[0])
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(20)
        try:
            predictor(TEST_IMAGES[0])
        except InputError as error:
            if "spawn" in str(error):
                os._exit(expected_exit_code)
        finally:
            os._exit(1)
    _, wait_status = os.waitpid(child_pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == expected_exit_code


def test_stream_read_ahead_is_bounded(predictor):
    batch_size = get_inference_batch_size(predictor.model.network.backbone)
    max_read_ahead = 2 * os.cpu_count() * batch_size  # two batches per decoding thread
    read_count = 0

    def generate_images():
        nonlocal read_count
        # The generator is finite, so that unbounded read-ahead fails the test instead of hanging it.
        for _ in range(4 * max_read_ahead):
            read_count += 1
            yield TEST_IMAGES[0]

    predicted_count = 0
    for batch in itertools.islice(predictor.stream(generate_images()), 3):
        predicted_count += len(batch.label)
        assert batch_size <= read_count - predicted_count <= max_read_ahead
    assert predicted_count == 3 * batch_size


def test_load_predictor_overrides_reject_rate(model_directory, predictor):
    predictions = load_predictor(model_directory, reject_rate=0.5)(TEST_IMAGES)
    np.testing.assert_array_equal(predictions.accepted, predictor(TEST_IMAGES).p_value > 0.5)
    assert 0.3 < predictions.accepted.mean() < 0.7
    with pytest.raises(InputError, match="at least 99"):
        load_predictor(model_directory, reject_rate=0.01)


@pytest.mark.parametrize(
    ("filename", "user_content"), [("out.csv", "path,label\na.png,cat\n"), ("out.jsonl", '{"path": "a.png"}\n')]
)
def test_command_overwrites_only_earlier_output_and_follows_symlink(model_directory, tmp_path, filename, user_content):
    write_pattern_images(tmp_path / "new", 3, 1)
    output_path = tmp_path / filename
    output_path.write_text(user_content)
    link_path = tmp_path / f"link_{filename}"
    link_path.symlink_to(filename)
    flags = [f"--model={model_directory}", f"--output={link_path}"]
    with pytest.raises(InputError, match="not an earlier output"):
        predict([*flags, str(tmp_path / "new")])
    assert output_path.read_text() == user_content

    output_path.unlink()
    for input_directory, expected_row_count in (("new", 3), ("new/a", 1)):
        predict([*flags, str(tmp_path / input_directory)])
        assert output_path.read_text().count(".png") == expected_row_count
    assert link_path.is_symlink()


def test_command_escapes_control_characters_on_stdout(model_directory, tmp_path, capfd):
    Image.fromarray(TEST_IMAGES[0]).save(tmp_path / "a\n\x1b[2J.png")
    predict([f"--model={model_directory}", str(tmp_path)])
    assert capfd.readouterr().out.splitlines()[1].startswith(rf"{tmp_path}/a\n\x1b[2J.png,a,")


@pytest.mark.parametrize("name", ["\u0645\u06cc\u200c\u0631\u0648\u062f", "9.41\u202fAM", "\u2068a\u2069\u00a0\u3000b"])
def test_command_preserves_invisible_characters_on_redirected_stdout(model_directory, tmp_path, capfd, name):
    Image.fromarray(TEST_IMAGES[0]).save(tmp_path / f"{name}.png")
    predict([f"--model={model_directory}", str(tmp_path)])
    assert next(csv.DictReader(capfd.readouterr().out.splitlines()))["path"] == f"{tmp_path}/{name}.png"


@pytest.mark.parametrize("detector", ["knn", "msp"])
def test_jax_export_accepts_any_batch_size(run, tmp_path, detector):
    export_path = tmp_path / "model.jaxexport"
    evaluate([f"--workdir={run}", f"--config.predict.detector={detector}"])
    predict([f"--model={run / 'model'}", f"--export={export_path}"])
    exported_function = jax.export.deserialize(bytearray(export_path.read_bytes()))
    predictor = load_predictor(run / "model")
    for batch_size in (1, 7):
        images, _ = make_pattern_images(batch_size, 5)
        actual = exported_function.call(images)
        expected = predictor(images)
        np.testing.assert_allclose(actual["score"], expected.score, atol=1e-4)
        np.testing.assert_array_equal(actual["accepted"], expected.accepted)
        np.testing.assert_array_equal(np.array(predictor.class_names)[np.asarray(actual["label"])], expected.label)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_command_writes_error_row_for_unreadable_image_and_continues(model_directory, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    write_pattern_images(tmp_path / "=new", 3, 1)
    (tmp_path / "=new" / "b" / "0.jpg").write_bytes(b"")
    with pytest.raises(RunError, match="1 of 4"):
        predict([f"--model={model_directory}", "=new", f"--output=out.{suffix}"])

    lines = (tmp_path / f"out.{suffix}").read_text().splitlines()
    if suffix == "csv":
        rows = list(csv.DictReader(lines))
        probability_columns = [f"probability_{class_name}" for class_name in ("a", "<b>$x^$", "_c")]
        first_probability = float(rows[0]["probability_a"])
        expected_error_row = ("'=new/b/0.jpg", "false", "")
    else:
        rows = [json.loads(line) for line in lines]
        probability_columns = ["probabilities"]
        first_probability = rows[0]["probabilities"]["a"]
        expected_error_row = ("=new/b/0.jpg", False, None)
    assert list(rows[0]) == ["path", "label", "score", "p_value", "accepted", "error", *probability_columns]
    assert first_probability > 0.5
    assert [bool(row["error"]) for row in rows] == [False, True, False, False]
    assert (rows[1]["path"], rows[1]["accepted"], rows[1]["score"]) == expected_error_row


def test_command_imports_no_jax_once_cached_and_matches_predictor(model_directory, predictor, tmp_path, capfd):
    write_pattern_images(tmp_path, 3, 1)
    flags = [f"--model={model_directory}", str(tmp_path)]
    predict(flags)
    result = run_python_subprocess("-X", "importtime", "-m", "maha_jax.predict", *flags)
    assert result.returncode == 0
    assert result.stdout.splitlines() == capfd.readouterr().out.splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not imported_modules & {"jax", "orbax", "scipy.stats", "tensorflow_datasets"}
    rows = list(csv.DictReader(result.stdout.splitlines()))
    expected = predictor(tmp_path)
    np.testing.assert_allclose([float(row["score"]) for row in rows], expected.score, rtol=1e-3, atol=1e-2)
    assert [float(row["p_value"]) for row in rows] == expected.p_value.tolist()


def test_command_raises_on_invalid_arguments_and_corrupt_model(model_directory, tmp_path):
    write_pattern_images(tmp_path / "new", 3, 1)
    corrupt_directory = shutil.copytree(model_directory, tmp_path / "truncated")
    arrays_path = corrupt_directory / "arrays.npz"
    arrays_path.write_bytes(arrays_path.read_bytes()[:-1])
    for flags, expected_message in [
        ([f"--model={model_directory}", "missing"], "does not exist"),
        ([f"--model={model_directory}", f"--output={tmp_path}/new/a/0.png"], "ends in .csv"),
        ([f"--model={tmp_path}"], "no model.json"),
        ([f"--model={corrupt_directory}"], "is corrupt"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            predict([*flags, str(tmp_path / "new")])


def test_command_writes_review_page_and_warns_of_drift(colour_predictor, tmp_path, capsys):
    colour_predictor.save(tmp_path / "model")
    image_directory = write_coloured_images(tmp_path / "photos", "red blue", 20, 3)
    report_path = tmp_path / "review.html"
    flags = [f"--model={tmp_path / 'model'}", f"--report={report_path}", str(image_directory)]
    predict(flags)
    assert "drift" not in capsys.readouterr().err

    write_coloured_images(image_directory, "yellow", 30, 3)
    (image_directory / "yellow").rename(image_directory / "<script>")
    predict(flags)
    assert "drift" in capsys.readouterr().err
    page = ParsedHtml(report_path)
    assert len(page.links) == 70
    assert "script" not in page.tags
    assert str(tmp_path) not in page.text
    assert page.text.rindex("<script>/") < page.text.index("Accepted, the least certain first")

    report_path.write_text("user content")
    with pytest.raises(InputError, match="not an earlier review"):
        predict(flags)
