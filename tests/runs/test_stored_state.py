"""Integrity of a run's stored files: corruption is detected, and the model changes only on request."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    make_pattern_images,
    make_tiny_run_flags,
    read_directory_contents,
    read_results_json,
)

from maha_jax import InputError, load_predictor
from maha_jax.base.errors import RunError
from maha_jax.data import assignment
from maha_jax.data.splits import load_splits
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.runs import checkpoints
from maha_jax.runs.run_directory import read_run


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def read_model(run_directory):
    return load_predictor(run_directory / "model").model


@pytest.fixture
def calibration_source(tmp_path):
    np.savez(tmp_path / "calibration.npz", image=make_pattern_images(45, 7)[0])
    return tmp_path / "calibration.npz"


def test_missing_checkpoints_stop_both_commands_and_change_nothing(data, run):
    shutil.rmtree(run / "checkpoints")
    original_files = read_directory_contents(run)
    for command, flags in ((main, make_tiny_run_flags(data, run)), (evaluate, [f"--workdir={run}"])):
        with pytest.raises(InputError, match=r"has model/model\.json, but no checkpoint"):
            command(flags)
    assert read_directory_contents(run) == original_files


def test_flipped_bit_in_the_only_checkpoint_is_reported_as_corrupt(run):
    flip_bit(find_largest_file(run / "checkpoints"))
    original_files = read_directory_contents(run)
    with pytest.raises(RunError, match=r"is corrupt.*does not match its checksum"):
        evaluate([f"--workdir={run}"])
    assert read_directory_contents(run) == original_files


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file])
def test_final_model_survives_fallback_to_an_earlier_checkpoint(data, run, two_checkpoint_run, corrupt_file, capsys):
    shutil.copytree(two_checkpoint_run / "checkpoints" / "23", run / "checkpoints" / "23")
    corrupt_file(find_largest_file(run / "checkpoints" / "24"))
    model_files = read_directory_contents(run / "model")
    evaluate([f"--workdir={run}"])
    assert "Checkpoint 24 is corrupt" in capsys.readouterr().err
    with pytest.raises(InputError, match="Finish the training"):
        evaluate([f"--workdir={run}", "--config.predict.reject_rate=0.2"])
    main(make_tiny_run_flags(data, run))
    assert read_results_json(run)["step"] == 24
    assert read_directory_contents(run / "model") == model_files


def test_released_checkpoint_without_checksums_is_checked_against_the_model(tmp_path):
    fixtures = REPOSITORY_ROOT / "tests" / "fixtures" / "format3"
    run_directory = shutil.copytree(fixtures / "holdout", tmp_path / "run")
    checkpoint = checkpoints.read_latest_checkpoint(read_run(run_directory))
    checkpoint.state.params["stem"]["kernel"].view(np.uint32)[0, 0, 0, 0] ^= 1
    shutil.rmtree(run_directory / "checkpoints")
    checkpoints.save_checkpoint(run_directory, 12, checkpoint)
    (run_directory / "checkpoints" / "12" / "checksums.json").unlink()
    original_files = read_directory_contents(run_directory)
    with pytest.raises(RunError, match="the checkpoint is corrupt"):
        evaluate([f"--workdir={run_directory}", f"--config.data.train={fixtures / 'images.npz'}"])
    assert read_directory_contents(run_directory) == original_files


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [("model.json", truncate_file), ("arrays.npz", flip_bit), ("model.json", lambda path: path.unlink())],
)
def test_corrupt_model_is_backed_up_and_regenerated(data, run, name, corrupt_file):
    expected = read_directory_contents(run / "model")
    corrupt_file(run / "model" / name)
    corrupt_contents = sorted(read_directory_contents(run / "model").values())
    main(make_tiny_run_flags(data, run))
    assert read_directory_contents(run / "model") == expected
    assert sorted(read_directory_contents(run / "replaced").values()) == corrupt_contents


def test_corrupt_derived_files_are_regenerated(data, run):
    expected = read_results_json(run)["detectors"]
    (run / "figures").mkdir()
    (run / "figures" / "run_gallery.json").write_text('{"figures": {"a')
    truncate_file(run / "splits.json")
    truncate_file(run / "results.json")
    for path in (run / "features").iterdir():
        flip_bit(path)
    main(make_tiny_run_flags(data, run, data__memory_mb=0))
    assert read_results_json(run)["detectors"]["rmd"] == expected["rmd"]
    assert read_run(run).split_assignment is not None


@pytest.mark.parametrize(
    ("name", "read_file"), [("config.json", read_run), ("model/model.json", read_model)], ids=["config", "model"]
)
def test_changed_json_value_is_detected_and_reformatting_is_not(run, name, read_file):
    text = json.dumps(json.loads((run / name).read_text()), indent=4).replace("\n", "\r\n")
    (run / name).write_text(text, encoding="utf-8-sig")
    read_file(run)
    (run / name).write_text(text.replace("0.38", "0.39", 1))
    with pytest.raises(InputError, match="does not match its checksum"):
        read_file(run)


def test_request_is_compared_with_the_model_not_the_stored_config(data, run):
    evaluate([f"--workdir={run}", "--config.predict.reject_rate=0.3"])
    assert read_model(run).reject_rate == 0.3
    with pytest.raises(InputError, match="Remove --noevaluate"):
        main([*make_tiny_run_flags(data, run, predict__reject_rate=0.05), "--noevaluate"])
    main(make_tiny_run_flags(data, run, predict__reject_rate=0.05))
    assert read_model(run).reject_rate == 0.05


def test_interrupted_request_from_a_config_file_applies_when_repeated(data, run, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    config_path = tmp_path / "stricter.py"
    config_path.write_text(
        "from maha_jax.config import load_config\n"
        "get_config = lambda: load_config('digits', {'predict.reject_rate': 0.2})"
    )
    flags = [*make_tiny_run_flags(data, run), f"--config={config_path}"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("maha_jax.runs.evaluation.extract_sets", raise_interrupt)
        main(flags)
    main(flags)
    assert read_model(run).reject_rate == read_run(run).settings.predict.reject_rate == 0.2


def test_unreachable_request_fails_each_time_and_keeps_the_model(data, run):
    original_files = read_directory_contents(run / "model")
    for _ in range(2):
        with pytest.raises(InputError, match="at least"):
            main(make_tiny_run_flags(data, run, predict__reject_rate=0.001))
    assert read_directory_contents(run / "model") == original_files


def test_calibration_source_recalibrates_once_and_a_new_rate_keeps_it(run, calibration_source):
    original_files = sorted(read_directory_contents(run / "model").values())
    expected = np.sort(load_predictor(run / "model")(np.load(calibration_source)["image"]).score)
    for _ in range(2):
        evaluate([f"--workdir={run}", f"--config.data.calibration={calibration_source}"])
    assert sorted(read_directory_contents(run / "replaced").values()) == original_files
    evaluate([f"--workdir={run}", "--config.predict.reject_rate=0.1", "--config.predict.detector=rmd"])
    assert read_model(run).reject_rate == 0.1
    np.testing.assert_allclose(np.sort(read_model(run).held_out.scores), expected, rtol=1e-3, atol=1e-2)


def test_stored_split_assignment_is_not_derived_again(data, tmp_path, monkeypatch):
    def list_content_hashes(splits):
        return {name: images.content_hashes.tolist() for name, images in splits.get_image_sets().items()}

    flags = make_tiny_run_flags(data, tmp_path, data__test="", data__holdout=0.5, epochs=1)
    main([*flags, "--noevaluate"])
    run = read_run(tmp_path)
    expected = list_content_hashes(load_splits(run.settings.data))
    assert (len(run.split_assignment.held_out), len(run.split_assignment.calibration)) == (45, 22)

    # Reordering the groups simulates a later release that splits differently.
    monkeypatch.setattr(assignment, "find_representative_indices", lambda group_ids, _: np.argsort(-group_ids))
    assert list_content_hashes(load_splits(run.settings.data)) != expected
    assert list_content_hashes(load_splits(run.settings.data, run.training_set_metadata)) == expected


def test_checkpoint_keys_do_not_depend_on_field_names(monkeypatch):
    renamed_head = namedtuple("Head", "kernel offset")
    monkeypatch.setitem(checkpoints._STORED_KEYS, renamed_head, {"kernel": "weights", "offset": "bias"})
    assert checkpoints.flatten_state({"head": renamed_head(1, 2)}) == {"head/weights": 1, "head/bias": 2}
