"""Runs of configs/folder.py at a tiny size, which calibrate by cross-validation on the training images."""

import csv
import shutil

import numpy as np
import pytest
from helpers import (
    ParsedHtml,
    assert_same_run,
    make_coloured_images,
    read_directory_contents,
    read_results_json,
    run_python_subprocess,
    write_coloured_images,
)
from PIL import Image

from maha_jax import InputError, load_predictor
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.runs import training_callback
from maha_jax.training import loop


@pytest.fixture(scope="module")
def flags(tiny_vit_overrides, tmp_path_factory):
    image_directory = write_coloured_images(
        tmp_path_factory.mktemp("private directory") / "photos", "blue green red", 60, 0
    )
    override_flags = [f"--config.{key}={value}" for key, value in tiny_vit_overrides.items()]
    return ["--config=folder", f"--config.data.train={image_directory}", *override_flags]


@pytest.fixture(scope="module")
def reference_run(flags, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    main([*flags, f"--workdir={run_directory}"])
    return run_directory


def test_main_writes_same_model_as_fit_predictor(reference_run, colour_predictor):
    images = make_coloured_images("red grey", 5, 1)[0]
    for name, expected in zip(colour_predictor(images)._fields, colour_predictor(images), strict=True):
        np.testing.assert_array_equal(getattr(load_predictor(reference_run / "model")(images), name), expected)


def test_unlabelled_validation_directory_calibrates_without_accuracy(flags, tmp_path):
    write_coloured_images(tmp_path / "photos" / "train", "blue green red", 60, 0)
    (tmp_path / "photos" / "val").mkdir()
    for index, image in enumerate(make_coloured_images("blue green red", 10, 1)[0]):
        Image.fromarray(image).save(tmp_path / "photos" / "val" / f"{index}.png")
    source_flags = [f"--config.data.train={tmp_path / 'photos'}", "--config.data.near_copies=false"]
    main([*flags, *source_flags, f"--workdir={tmp_path / 'run'}"])
    results = read_results_json(tmp_path / "run")
    assert (results["data"]["train"]["count"], results["data"]["calibration"]["count"]) == (180, 30)
    assert results["abstention"]["overall"]["accuracy_when_accepted"] is None


def test_interrupted_run_resumes_and_trains_each_fold_once(flags, reference_run, tmp_path, monkeypatch):
    save_checkpoint = training_callback.save_checkpoint
    make_feed = loop.make_input_pipeline
    rows_per_network = []

    def save_and_interrupt_at_step_5(run_directory, step, checkpoint):
        if step == 5:
            save_checkpoint(run_directory, step, checkpoint)
            raise KeyboardInterrupt

    def record_training_rows(*arguments):
        rows_per_network.append(arguments[1].record_indices)
        return make_feed(*arguments)

    flags = [*flags, f"--workdir={tmp_path}", "--config.eval.report=false"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_callback, "save_checkpoint", save_and_interrupt_at_step_5)
        main([*flags, "--config.checkpoint_seconds=0"])
    monkeypatch.setattr(loop, "make_input_pipeline", record_training_rows)
    main(flags)
    assert_same_run(tmp_path, reference_run)
    assert (tmp_path / "model/arrays.npz").read_bytes() == (reference_run / "model/arrays.npz").read_bytes()
    deployed_rows, *fold_rows = rows_per_network
    assert (len(deployed_rows), len(fold_rows)) == (180, 3)
    assert set(np.bincount(np.concatenate(fold_rows))) == {2}  # each image is held out of one fold

    shutil.rmtree(tmp_path / "model")
    main(flags)
    assert len(rows_per_network) == 4


def test_report_starts_with_summary_and_contains_no_local_paths(reference_run):
    page = ParsedHtml(reference_run / "report.html")
    abstention = read_results_json(reference_run)["abstention"]
    # No reject rate is reported: on the calibration images it equals the target by construction.
    assert (abstention["overall"]["images"], abstention["overall"]["refused"]) == (180, None)
    assert abstention["overall"]["accuracy_when_accepted"] == 1
    assert sum(image_count for *_, image_count in abstention["confusion"]) == 180
    assert abstention["accepted_probes"] == []
    expected_texts = (
        "your photos",
        "Not verified yet. It is set to reject 5%",
        "--config.data.test",
        "Confusion matrix",
        "Each class",
    )
    offsets = [page.text.index(text) for text in expected_texts]
    assert offsets == sorted(offsets)
    assert "Not measured" in page.text
    assert "private directory" not in page.text
    assert str(reference_run.parents[1]) not in page.text


def test_evaluate_without_test_set_scores_outliers_with_fold_networks(reference_run, tmp_path):
    """New in-distribution images must have an AUROC near 0.5, and images of an unknown class an AUROC of 1."""
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    id_directory = write_coloured_images(tmp_path / "same", "blue green red", 40, 1)
    ood_directory = write_coloured_images(tmp_path / "other", "yellow", 1, 1)
    outlier_flags = [f"--near={id_directory}", f"--far={ood_directory}"]
    evaluate([f"--workdir={run_directory}", *outlier_flags, "--detectors=rmd++,maxlogit", "--config.eval.report=false"])
    detectors = read_results_json(run_directory)["detectors"]
    assert [metrics["near"]["auroc"] for metrics in detectors.values()] == pytest.approx([0.5, 0.5], abs=0.1)
    assert detectors["rmd++"]["far"]["auroc"] == 1


def test_evaluate_accepts_new_test_set_and_can_omit_photos(reference_run, tmp_path):
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    model_files = read_directory_contents(run_directory / "model")
    test_directory = write_coloured_images(tmp_path / "test", "blue red yellow", 30, 1)
    evaluate([f"--workdir={run_directory}", f"--config.data.test={test_directory}", "--config.eval.photos=false"])
    assert read_directory_contents(run_directory / "model") == model_files
    assert read_results_json(run_directory)["abstention"]["outliers"]["unknown"]["accepted"] == 0
    page = ParsedHtml(run_directory / "report.html")
    assert "0.0%of the unknown-class images in unknown are accepted" in page.text
    assert len(page.links) == len(list((run_directory / "figures").glob("*.png")))
    assert "your photos" not in page.text


def test_audit_lists_unrelated_and_mislabelled_images_and_training_excludes_unrelated(flags, reference_run, tmp_path):
    image_directory = write_coloured_images(tmp_path / "photos", "blue green red", 60, 0)
    for index, image in enumerate(255 - make_coloured_images("red green blue", 1, 9)[0]):
        Image.fromarray(image).save(image_directory / "red" / f"=unrelated{index}.png")
    flags = [*flags, f"--config.data.train={image_directory}"]
    main([*flags, f"--workdir={tmp_path / 'unrelated'}", "--config.eval.report=false"])
    scores = [
        load_predictor(run_directory / "model").model.held_out.scores
        for run_directory in (tmp_path / "unrelated", reference_run)
    ]
    np.testing.assert_array_equal(*scores)

    (image_directory / "blue" / "000.png").rename(image_directory / "green" / "000.png")
    main([*flags, f"--workdir={tmp_path / 'run'}"])
    with (tmp_path / "run" / "audit.csv").open(newline="") as file:
        rows = [(row["path"], row["label"], row["finding"], row["predicted"]) for row in csv.DictReader(file)]
    expected = [(f"red/=unrelated{index}.png", "red", "unrelated", "") for index in range(3)]
    assert rows == [*expected, ("green/000.png", "green", "mislabelled", "blue")]
    text = ParsedHtml(tmp_path / "run" / "report.html").text
    assert text.index("look unrelated to their class") < text.index("may be mislabelled") < text.index("predicted blue")


def test_operating_points_have_a_row_for_each_subdirectory(reference_run, tmp_path):
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    outlier_directory = write_coloured_images(tmp_path / "mixed", "red yellow", 20, 1)
    evaluate([f"--workdir={run_directory}", f"--near={outlier_directory}", "--config.eval.report=false"])
    points = read_results_json(run_directory)["abstention"]["operating_points"]
    rows = {row["set"]: row["accepted"] for row in points["rows"]}
    assert list(rows) == ["mixed", "mixed/red", "mixed/yellow"]
    for index, rate in enumerate(points["reject_rates"]):
        accepted = load_predictor(run_directory / "model", rate)(outlier_directory).accepted.reshape(2, 20).mean(axis=1)
        assert [row[index] for row in rows.values()] == pytest.approx([accepted.mean(), *accepted], abs=0.051)


def test_main_with_one_class_skips_training_and_rejects_too_few_images(flags, tmp_path):
    one_class_flags = [
        *flags,
        f"--workdir={tmp_path / 'run'}",
        f"--config.data.train={write_coloured_images(tmp_path / 'photos', 'red', 10, 0)}",
    ]
    with pytest.raises(InputError, match="at least 19"):
        main(one_class_flags)
    assert not (tmp_path / "run").exists()
    write_coloured_images(tmp_path / "photos", "red", 40, 0)
    main([*one_class_flags, "--config.eval.report=false"])
    evaluate([f"--workdir={tmp_path / 'run'}"])
    assert read_results_json(tmp_path / "run")["abstention"]["calibration_images"] == 40


def test_main_and_predict_need_no_linux_only_api(flags, tmp_path):
    code = """
import os, sys, psutil, platform
sys.modules.update(dict.fromkeys(["resource", "array_record", "grain", "tensorflow_datasets"]))
del os.pread, os.preadv, os.sched_getaffinity, psutil.RLIMIT_AS, psutil.Process.rlimit
os.process_cpu_count = os.cpu_count  # as Python defines it where there is no sched_getaffinity
platform.libc_ver = lambda: ("", "")
from maha_jax import main, predict, runtime
runtime.tune_process()
import jax  # the same devices as the pytest process, so that both share the compilation cache
jax.config.update("jax_num_cpu_devices", 4)
main.hosts.get_ordered_devices = lambda: jax.devices()[:1]
main.main([*sys.argv[1:], "--workdir=run", "--config.data.memory_mb=0", "--config.eval.report=false"])
predict.main(["--model=run/model", "new"])
"""
    write_coloured_images(tmp_path / "new", "red", 1, 1)
    result = run_python_subprocess("-c", code, *flags, cwd=tmp_path)
    assert result.stdout.splitlines()[-1].startswith("new/red/000.png,red,"), result.stderr
