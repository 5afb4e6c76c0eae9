"""Loading, overriding and validating configs."""

import re
import shutil

import pytest
from helpers import REPOSITORY_ROOT, run_cli_subprocess, run_python_subprocess, write_pattern_images

from maha_jax import InputError
from maha_jax.config import (
    build_settings,
    default_config,
    flatten_config,
    list_shipped_configs,
    load_config,
    settings_of,
)
from maha_jax.config.request_checks import check_feature_file_request
from maha_jax.data.splits import load_splits


def test_load_config_finds_shipped_configs_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {"cifar10", "cifar100", "cifar10_small", "digits"} <= list_shipped_configs().keys()
    assert load_config("configs/cifar10_small.py", {}).model.width == 16
    assert load_config("cifar100", {}).data.train == "cifar100:train"
    with pytest.raises(InputError, match="no config file"):
        load_config("custom/cifar10.py", {})


@pytest.mark.parametrize("name", ["cifar10", "cifar10_best"])
def test_small_config_differs_only_in_width_and_epochs(name):
    full_config = flatten_config(load_config(name, {}))
    small_config = flatten_config(load_config(f"{name}_small", {}))
    assert {key for key in full_config if full_config[key] != small_config[key]} == {"model.width", "epochs"}


def test_load_config_converts_overrides_to_key_type():
    config = load_config("digits", {"loss.alpha": "1", "data.mean": "0.1, 0.2,0.3", "loss.shrinkage": "False"})
    assert (config.loss.alpha, config.data.mean, config.loss.shrinkage) == (1.0, (0.1, 0.2, 0.3), False)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("loss.alpah", "0", "Did you mean loss.alpha"),
        ("loss", "0", "Unknown config key"),
        ("loss.alpha", "1.5", "from 0 to 1"),
        ("loss.alpha", "nan", "a number"),
        ("loss.decay", "1", "below 1"),
        ("epochs", "2.5", "an integer"),
        ("epochs", "None", "an integer"),
        ("batch_size", "0", "from 2"),
        ("data.flip", "maybe", "true or false"),
        ("data.std", "1,0,1", "above 0"),
        ("data.mean", "125,123,114", "data.mean must be from 0 to 1"),
        ("data.mean", "-0.5,0,0", "data.mean must be from 0 to 1"),
        ("data.std", "63,62,67", "data.std must be from 0 to 1"),
        ("data.crop_padding", "8", "below data.image_size"),
        ("eval.detectors", "rmd,nope", "Unknown detector"),
        ("eval.detectors", "", "at least one"),
        ("eval.knn.k", "0", "above 0"),
        ("eval.vim.dim", "64", "number of features"),
    ],
)
def test_load_config_rejects_invalid_override(key, value, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", {key: value})


def test_load_config_accepts_empty_training_source_which_settings_require():
    assert load_config("folder", {"epochs": 10}).epochs == 10
    assert load_config(REPOSITORY_ROOT / "configs" / "folder.py", {"loss": {"alpha": 0.5}}).loss.alpha == 0.5
    with pytest.raises(InputError, match=r"data\.train must be a source"):
        settings_of("folder")


@pytest.mark.parametrize(
    ("name", "other_overrides", "key", "value"),
    [
        ("digits", {}, "model.kept_patches", 0.5),
        ("digits", {}, "data.holdout", 0.2),
        ("digits", {"loss.alpha": 1}, "loss.feature_length", 10),
        ("digits", {"loss.alpha": 1}, "optimizer.head_rate", 10),
        ("digits", {"loss.alpha": 0}, "loss.decay", 0.5),
        ("digits", {"optimizer.momentum": 0}, "optimizer.nesterov", False),
        ("digits", {"model.architecture": "vit_small", "data.image_size": 28}, "model.stem", "imagenet"),
        ("digits", {"eval.detectors": "msp"}, "eval.knn.k", 3),
        ("digits", {"eval.report": False}, "eval.photos", False),
        ("folder", {}, "loss.logit_length", 25),
        ("folder", {}, "optimizer.nesterov", False),
        ("folder", {"model.frozen_stages": 5}, "optimizer.muon_rate", 0.02),
        ("folder", {"model.frozen_stages": 5, "loss.alpha": 0.5}, "loss.decay", 0.5),
        ("folder", {"model.frozen_stages": 5, "loss.alpha": 1}, "loss.statistics_gradient", True),
        ("folder_resnet", {}, "model.norm_momentum", 0.5),
    ],
)
def test_override_without_effect_raises_and_names_key(name, other_overrides, key, value):
    config = load_config(name, other_overrides | {"data.train": "photos"})
    with pytest.raises(InputError, match=f"Config key {key} would do nothing"):
        load_config(name, other_overrides | {key: value})
    with pytest.raises(InputError, match=f"Config key {key} would do nothing"):
        settings_of(config, {key: value})


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("digits", {"loss.alpha": 0, "loss.decay": "0.95", "loss.temperature": "2"}),  # the config's, and the default
        ("digits", {"data.test": "", "data.holdout": 0.2}),
        ("digits", {"eval.detectors": "msp", "predict.detector": "knn", "eval.knn.k": 3}),
        ("digits", {"data.mean": "0,0,0", "data.std": "1,1,1"}),
        ("cifar10_best", {"loss.alpha": 1}),
        ("cifar10_best", {"loss.logit_length": 25}),
        ("folder", {"data.test": "later_photos"}),
    ],
)
def test_inherited_or_effective_values_are_accepted(name, overrides):
    settings_of(name, overrides | {"data.train": "photos"})


def test_check_request_accepts_values_of_stored_run():
    settings = build_settings("digits", {"model.kept_patches": 0.5, "data.mean": "125,123,114"})
    settings.check_request(stored_settings=build_settings(settings.config_values, {}))
    with pytest.raises(InputError, match=r"model\.kept_patches"):
        settings.check_request()


def test_holdout_raises_if_training_source_has_test_split(tmp_path):
    write_pattern_images(tmp_path / "train", 30, 0)
    write_pattern_images(tmp_path / "test", 12, 1)
    overrides = {"data.test": "", "data.near": "", "data.far": "", "data.holdout": 0.4, "predict.reject_rate": 0.3}
    settings = settings_of("digits", overrides | {"data.train": tmp_path})
    with pytest.raises(InputError, match=r"data\.holdout would do nothing"):
        settings.check_holdout_has_effect(load_splits(settings.data))
    settings = settings.apply_overrides({"data.train": shutil.move(tmp_path / "train", tmp_path / "more" / "photos")})
    settings.check_holdout_has_effect(load_splits(settings.data))


def test_feature_file_request_ignores_network_size_and_rejects_model_keys():
    settings = settings_of({}).apply_overrides({"eval.vim.dim": 1000})
    check_feature_file_request(settings.get_flat_config(), settings.changed_keys)
    settings = settings.apply_overrides({"predict.reject_rate": 0.1})
    with pytest.raises(InputError, match=r"predict\.reject_rate would do nothing"):
        check_feature_file_request(settings.get_flat_config(), settings.changed_keys)


@pytest.mark.parametrize("source", ["def get_config(:", "x = 1", "def get_config():\n    return 3"])
def test_load_config_reports_path_of_invalid_file(tmp_path, source):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(InputError, match=r"Cannot load .*custom\.py"):
        load_config(str(tmp_path / "custom.py"), {})


def test_main_reports_invalid_override_in_one_line_and_writes_nothing(tmp_path):
    result = run_cli_subprocess("main", "--config=digits", "--config.loss.alpha", "-1", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "Error: Config key loss.alpha must be from 0 to 1, not -1.0.\n")
    assert not list(tmp_path.iterdir())


def test_command_modules_defer_slow_imports():
    result = run_python_subprocess(
        "-c", "import sys, maha_jax.main, maha_jax.evaluate, maha_jax.sweep; print(*sys.modules)"
    )
    imported_modules = set(result.stdout.split())
    assert "maha_jax.sweep" in imported_modules
    assert not {"tensorflow_datasets", "matplotlib", "orbax", "flax", "sklearn"} & imported_modules


def test_config_docs_list_every_key():
    documented_keys = set(re.findall(r"`([\w.+]+)`", (REPOSITORY_ROOT / "docs" / "config.md").read_text()))
    assert {key for key in flatten_config(default_config()) if key.count(".") < 2} <= documented_keys
