"""Tuning on validation outliers: the choice equals a naive loop's, and neither test set affects it."""

import copy
import itertools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import make_clustered_features
from sklearn.metrics import roc_auc_score

from maha_jax import DETECTORS, InputError, fit_detector
from maha_jax.config import build_settings, load_config, settings_of
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import load_image_set
from maha_jax.evaluate import main
from maha_jax.evaluation.outputs import Outputs, OutputsBySet
from maha_jax.evaluation.tuning import select_validation_set, tune_detector
from maha_jax.runs.migrations.settings import fill_added_settings

FEATURES, LABELS, LOGITS, HEAD = make_clustered_features(400)
TUNED = {"data.val_outliers": "other/"}


def make_outputs(row_count, seed, noise=0.0):
    features = make_clustered_features(row_count, seed)[0]
    noisy_features = np.maximum(features + noise * np.random.default_rng(seed).normal(size=features.shape), 0)
    features = noisy_features.astype(np.float32)
    return Outputs(features, features @ HEAD[0] + HEAD[1])


OUTPUTS = OutputsBySet(
    Outputs(FEATURES, LOGITS, LABELS), {"id": make_outputs(9, 1)}, {}, HEAD, val_outliers=make_outputs(48, 2, 0.3)
)
VALIDATION_SET = select_validation_set(OUTPUTS)


def run_naive_loop(name, candidates):
    """Returns the validation AUROC of each candidate, from one `fit_detector` each."""
    train, id_outputs = VALIDATION_SET.train, VALIDATION_SET.id_outputs
    features, logits = (np.concatenate(arrays) for arrays in zip(id_outputs[:2], OUTPUTS.val_outliers[:2], strict=True))
    id_mask = np.arange(len(features)) < len(id_outputs.features)
    # The candidates are fitted on 320 of the 400 rows.
    candidates = [options | ({"k": round(0.8 * options["k"])} if "k" in options else {}) for options in candidates]
    detectors = (fit_detector(name, *train[:3:2], logits=train.logits, head=HEAD, **options) for options in candidates)
    score_all = jax.jit(lambda detectors, *inputs: [detector.score(*inputs) for detector in detectors])  # compiles once
    return [roc_auc_score(id_mask, scores) for scores in score_all(list(detectors), features, logits)]


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("md", {"ridge": (1e-6, 10.0)}),
        ("md++", {"ridge": (10.0, 1e-6)}),
        ("rmd", {"ridge": (1e-6, 10.0), "shrinkage_batch": (0, 16)}),
        ("rmd++", {"ridge": (0.1, 10.0), "background": (1.0, 0.5)}),
        ("knn", {"k": (50, 1, 400)}),
        ("vim", {"dim": (0, 3, 20)}),
        ("energy", {"temperature": (1.0, 10.0)}),
        ("gen", {"gamma": (0.1, 5.0), "top": (2, 100)}),
        ("react", {"percentile": (60.0, 99.0)}),
        ("ash", {"percentile": (10.0, 90.0)}),
        ("scale", {"percentile": (65.0, 100.0)}),
        ("nci", {"alpha": (1e-4, 0.1)}),
        ("nnguide", {"k": (5, 100)}),  # has no `fit_grid`, like a plugin
    ],
)
def test_tune_detector_matches_naive_loop(name, grid):
    defaults = DETECTORS[name].options
    candidates = [defaults | dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    expected_aurocs = run_naive_loop(name, candidates)
    tuning = tune_detector(VALIDATION_SET, name, defaults, grid)
    assert [record["options"] for record in tuning.candidates] == candidates
    np.testing.assert_allclose([record["auroc"] for record in tuning.candidates], expected_aurocs, atol=1e-9)
    assert len(set(expected_aurocs)) > 1
    assert tuning.options == candidates[np.argmax(expected_aurocs)]


@pytest.mark.parametrize(("name", "option", "values"), [("knn", "k", (401, 400)), ("vim", "dim", (24, 23))])
def test_tune_detector_drops_candidates_that_do_not_fit(name, option, values):
    defaults = DETECTORS[name].options
    tuning = tune_detector(VALIDATION_SET, name, defaults, {option: values})
    assert [record["options"][option] for record in tuning.candidates] == [values[1]]
    assert tune_detector(VALIDATION_SET, name, defaults, {option: values[:1]}) == (defaults, [])


def test_validation_set_shares_no_group_with_the_fitted_rows_and_ignores_group_numbering():
    images = load_image_set(np.zeros((40, 4, 4, 3), np.uint8), None, Preprocessing(4), requires_labels=False)
    row_indices = np.arange(40)
    held_out_rows = []
    for group_ids in (row_indices // 2, 99 - row_indices // 2):
        train = Outputs(row_indices, images=replace(images, group_ids=group_ids))
        fitted, _, held_out, *_ = select_validation_set(OUTPUTS._replace(train=train))
        assert (len(fitted.features), len(held_out.features)) == (32, 4)
        assert not np.isin(held_out.features // 2, fitted.features // 2).any()
        held_out_rows.append(held_out.features)
    np.testing.assert_array_equal(*held_out_rows)


def test_evaluate_stores_a_choice_that_is_independent_of_the_test_files(tmp_path):
    np.savez(tmp_path / "train.npz", features=FEATURES, labels=LABELS)
    np.savez(tmp_path / "val.npz", features=OUTPUTS.val_outliers.features)
    flags = [f"--{name}={tmp_path / name}.npz" for name in ("train", "test", "near")]
    flags += [f"--workdir={tmp_path / 'out'}", "--detectors=knn", "--config.eval.knn.k=200,1,50,999"]
    with pytest.raises(InputError, match="no validation outliers"):
        main(flags)
    expected_k = (200, 1, 50)[np.argmax(run_naive_loop("knn", [{"k": k} for k in (200, 1, 50)]))]
    for seed in (3, 4):
        test_features = make_outputs(64, seed, seed - 3).features
        np.savez(tmp_path / "test.npz", features=test_features)
        np.savez(tmp_path / "near.npz", features=make_outputs(64, seed + 2, 4 - seed).features)
        main([*flags, f"--val_outliers={tmp_path / 'val.npz'}", "--config.eval.report=false"])
        results = json.loads((tmp_path / "out" / "results.json").read_text())
        assert results["options"]["knn"]["k"] == expected_k
        assert [record["options"]["k"] for record in results["tuning"]["knn"]] == [200, 1, 50]
        expected_scores = fit_detector("knn", FEATURES, k=expected_k).score(test_features)
        np.testing.assert_allclose(np.load(tmp_path / "out" / "scores.npz")["knn/id"], expected_scores, rtol=1e-5)


def test_assigned_option_stays_fixed_even_at_its_default_and_after_storage():
    config = copy.deepcopy(load_config("digits", TUNED))
    config.eval.knn.k = 50
    config.eval.ash.percentile = [80, 70]
    settings = settings_of(config, {"eval.gen.gamma": "0.1", "eval.vim.dim": np.array([8, 4])})
    stored_settings = build_settings(json.loads(json.dumps(settings.config_values)), {})
    for grids in (settings.eval.grids, stored_settings.eval.grids):
        assert grids["knn"] == {}
        assert grids["ash"] == {"percentile": (80, 70)}
        assert grids["vim"] == {"dim": (8, 4)}
        assert grids["gen"] == {"top": (100, 10, 50, 200, 500, 1000)}


def test_folder_config_tunes_its_deployed_detector_from_its_own_values():
    grid = settings_of("folder", {"data.train": "photos/", **TUNED}).predict.grid
    assert (grid["ridge"][0], grid["background"]) == (1, (0.9, 1, 0.75, 0.5))


def test_older_run_keeps_its_changed_options_fixed():
    assert fill_added_settings({"eval.knn.k": 7, "eval.vim.dim": 0, "epochs": 3})["eval.fixed"] == "knn.k"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eval.knn.k": "10,50"}, "no validation outliers"),
        ({"eval.knn.k": "10,2.5", **TUNED}, "must be an integer"),
        ({"eval.knn.k": [], **TUNED}, "must be an integer"),
        ({"eval.ash.percentile": "50,101", **TUNED}, "from 0 to 100"),
        ({"eval.fixed": "knn.kk"}, "must list options"),
    ],
)
def test_settings_reject_invalid_list(overrides, message):
    with pytest.raises(InputError, match=message):
        settings_of("digits", overrides)
