"""gs:// paths, through etils.epath, against a fake bucket."""

import shutil
import threading
import time

import numpy as np
import pytest
from helpers import assert_same_run, make_pattern_images, make_tiny_run_flags, read_results_json, write_pattern_images

from maha_jax import InputError, load_predictor
from maha_jax.base.files import atomic_write, copy_directory
from maha_jax.base.paths import iterate_files, parse_path
from maha_jax.config import settings_of
from maha_jax.data.splits import load_splits
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.predict import main as predict
from maha_jax.runs.lock import lock_directory

pytestmark = pytest.mark.usefixtures("bucket")
REMOTE_RUN = parse_path("gs://b/run")
REMOTE_DATA = parse_path("gs://b/data")


def test_remote_run_resumes_after_interrupted_upload_and_loss_of_local_cache(
    data, finished_run, tmp_path, bucket, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    copy_directory(data, REMOTE_DATA)
    flags = make_tiny_run_flags(REMOTE_DATA, REMOTE_RUN, checkpoint_seconds=0, eval__report=True)
    write_bytes = type(REMOTE_RUN).write_bytes

    def write_or_interrupt(path, content):
        if "/checkpoints/21/state/ocdbt" in str(path):
            raise KeyboardInterrupt
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(REMOTE_RUN), "write_bytes", write_or_interrupt)
        main(flags)
    assert (REMOTE_RUN / "checkpoints" / "21").exists()
    shutil.rmtree(tmp_path / "cache")

    main(flags)
    output = capsys.readouterr()
    assert "Resuming at step 20" in output.err
    assert "Report: gs://b/run/report.html" in output.out
    assert sorted(path.name for path in (REMOTE_RUN / "checkpoints").iterdir()) == ["23", "24"]
    assert len(list((REMOTE_RUN / "tensorboard").iterdir())) == 1
    assert not (tmp_path / "gs:").exists()
    copy_directory(REMOTE_RUN, tmp_path / "copy")
    assert_same_run(tmp_path / "copy", finished_run)
    assert read_results_json(REMOTE_RUN)["detectors"] == read_results_json(finished_run)["detectors"]

    for path in (REMOTE_RUN / "checkpoints" / "24" / "state" / "d").iterdir():
        path.write_bytes(b"truncated")
    evaluate([f"--workdir={REMOTE_RUN}", "--config.eval.report=false"])
    assert "Falling back to 23" in capsys.readouterr().err
    assert read_results_json(REMOTE_RUN)["step"] == 23


def test_remote_run_with_glob_characters_removes_no_objects_of_other_runs(data, finished_run):
    other_run = parse_path("gs://b/run1")
    for name in ("checkpoints/5/a", "checkpoints/5.unfinished", "results.json", ".lease", "model/arrays.new.npz"):
        (other_run / name).write_bytes(b"other")
    main(make_tiny_run_flags(data, "gs://b/run[1]", checkpoint_seconds=0))
    assert [path.read_bytes() for path in iterate_files(other_run)] == [b"other"] * 5
    run_directory = parse_path("gs://b/run[1]")
    assert sorted(path.name for path in (run_directory / "checkpoints").iterdir()) == ["23", "24"]
    assert (run_directory / "model" / "arrays.npz").read_bytes() == (finished_run / "model" / "arrays.npz").read_bytes()

    (run_directory / "results.json").unlink()  # verifies that the fake expands globs, as gcsfs does
    assert not (other_run / "results.json").exists()


def test_remote_paths_work_for_image_directories_models_and_predictions(finished_run, tmp_path):
    write_pattern_images(tmp_path / "photos", 30, 0)
    (tmp_path / "photos" / "a" / "corrupt.png").write_bytes(b"x")
    (tmp_path / "photos" / "a" / "notes.txt").write_bytes(b"x")
    copy_directory(tmp_path / "photos", REMOTE_DATA)
    local_description, remote_description = (
        load_splits(
            settings_of("digits", {"data.train": source, "data.test": "", "predict.reject_rate": 0.2}).data
        ).describe_sets()
        for source in (tmp_path / "photos", REMOTE_DATA)
    )
    assert local_description == remote_description
    assert len(remote_description["train"]["unreadable"]) == 1

    copy_directory(finished_run / "model", REMOTE_RUN / "model")
    images, _ = make_pattern_images(5, 0)
    scores = [load_predictor(str(directory / "model"))(images).score for directory in (REMOTE_RUN, finished_run)]
    np.testing.assert_array_equal(*scores)
    predict([f"--model={REMOTE_RUN}/model", "--output=gs://b/out.csv", f"{REMOTE_DATA}/b"])
    assert parse_path("gs://b/out.csv").read_text().count("gs://b/data/b/") == 10


def test_atomic_write_keeps_previous_object_when_interrupted():
    (REMOTE_RUN / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(REMOTE_RUN / "a") as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert (REMOTE_RUN / "a").read_bytes() == b"old"


def test_lock_rejects_active_lease_and_replaces_expired_lease(tmp_path, monkeypatch):
    monkeypatch.setattr("maha_jax.runs.lock.LEASE_RENEWAL_SECONDS", 0.4)
    with lock_directory(REMOTE_RUN):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
        with pytest.raises(InputError, match="Another process"), lock_directory(REMOTE_RUN):
            pass
        expired_lease = (REMOTE_RUN / ".lease").read_text()
    assert not (REMOTE_RUN / ".lease").exists()
    (REMOTE_RUN / ".lease").write_text(expired_lease)
    with lock_directory(REMOTE_RUN):
        assert (REMOTE_RUN / ".lease").read_text() != expired_lease


def test_lock_exits_process_when_lease_is_lost(monkeypatch):
    exit_event = threading.Event()
    monkeypatch.setattr("os._exit", lambda status: exit_event.set())
    with lock_directory(REMOTE_RUN):
        for _ in range(500):
            (REMOTE_RUN / ".lease").write_text("another")
            time.sleep(0.02)
            if exit_event.is_set():
                break
    assert exit_event.is_set()


def test_main_rejects_unsupported_url_scheme(data):
    with pytest.raises(InputError, match="starts with gs://"):
        main(make_tiny_run_flags(data, "s3://b/run"))
