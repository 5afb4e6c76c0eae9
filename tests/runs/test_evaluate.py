"""The evaluate command on runs and on feature files, its report, and the examples."""

import re
import runpy
import shutil

import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    ParsedHtml,
    make_clustered_features,
    make_outlier_features,
    make_tiny_run_flags,
    read_directory_contents,
    read_results_json,
    run_cli_subprocess,
)
from references import compute_reference_scores
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from maha_jax import DETECTORS, InputError, ood_metrics
from maha_jax.evaluate import main as evaluate
from maha_jax.evaluation import scoring
from maha_jax.evaluation.outputs import Outputs, OutputsBySet
from maha_jax.main import main
from maha_jax.report.plots import compute_roc_curve
from maha_jax.runs.checkpoints import read_latest_checkpoint, save_checkpoint
from maha_jax.runs.run_directory import read_run


def test_results_match_metrics_of_stored_scores(finished_run):
    results = read_results_json(finished_run)
    scores = np.load(finished_run / "scores.npz")
    assert results["counts"] == {"id": 60, "noise": 30, "grey": 21, "dark": 17, "near": 30, "far": 38}
    assert results["accuracy"] > 0.9
    for detector, by_set in results["detectors"].items():
        for set_name in ("noise", "grey", "dark"):
            assert by_set[set_name] == ood_metrics(scores[f"{detector}/id"], scores[f"{detector}/{set_name}"])
        for metric, value in by_set["far"].items():
            assert value == pytest.approx((by_set["grey"][metric] + by_set["dark"][metric]) / 2)
            low, high = results["intervals"][detector]["far"][metric]
            assert low <= value <= high
    assert results["config"]["model"]["width"] == 6
    assert results["evaluated_with"].keys() == {"version", "code", "libraries", "device"}


def test_evaluate_needs_only_run_directory(run, finished_run):
    (run / "results.json").unlink()
    result = run_cli_subprocess("evaluate", "--workdir=.", cwd=run)
    assert result.returncode == 0, result.stderr
    assert "fpr95_id_positive" in result.stdout
    expected_scores = np.load(finished_run / "scores.npz")["rmd/id"]
    np.testing.assert_allclose(np.load(run / "scores.npz")["rmd/id"], expected_scores, atol=1e-2)


def test_feature_cache_is_reused_until_data_or_checkpoint_changes(run, data, tmp_path):
    def run_evaluation():
        """Return the outliers' MSP scores, and the modification time of each cache file."""
        evaluate([f"--workdir={run}", f"--near={tmp_path / 'outliers.npz'}", "--far="])
        cache_mtimes = {path.name: path.stat().st_mtime_ns for path in (run / "features").iterdir()}
        return np.load(run / "scores.npz")["msp/outliers"], cache_mtimes

    shutil.copy(data / "noise.npz", tmp_path / "outliers.npz")
    first_scores, first_mtimes = run_evaluation()
    assert run_evaluation()[1] == first_mtimes

    np.savez(tmp_path / "outliers.npz", image=np.load(data / "noise.npz")["image"][::-1])
    np.testing.assert_allclose(run_evaluation()[0], first_scores[::-1], rtol=1e-5)

    checkpoint = read_latest_checkpoint(read_run(run))
    head = checkpoint.state.head._replace(weights=2 * checkpoint.state.head.weights)
    save_checkpoint(run, 25, checkpoint._replace(state=checkpoint.state._replace(head=head)))
    shutil.rmtree(run / "model")  # the saved model has the previous weights
    new_scores, new_mtimes = run_evaluation()
    assert new_scores.mean() > first_scores.mean()
    assert not new_mtimes.keys() & first_mtimes.keys()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--far=missing.npz", "missing"),
        ("--detectors=nope", "Unknown detector"),
        ("--config.epochs=9", "cannot change"),
    ],
)
def test_evaluate_with_invalid_flag_changes_no_files(run, flag, message):
    original_files = read_directory_contents(run)
    with pytest.raises(InputError, match=message):
        evaluate([f"--workdir={run}", flag])
    assert read_directory_contents(run) == original_files


def test_evaluate_replaces_model_only_for_predict_keys_and_keeps_replacement(run, data):
    original_files = read_directory_contents(run / "model")
    evaluate([f"--workdir={run}", f"--config.data.test={data / 'test.npz'}", "--config.eval.rmd.ridge=10"])
    assert read_directory_contents(run / "model") == original_files
    evaluate([f"--workdir={run}", "--config.predict.detector=msp"])
    evaluate([f"--workdir={run}", "--config.predict.reject_rate=0.2"])
    updated_files = read_directory_contents(run / "model")
    evaluate([f"--workdir={run}"])
    main(make_tiny_run_flags(data, run))
    assert read_directory_contents(run / "model") == updated_files != original_files
    assert (read_results_json(run)["default_detector"], read_results_json(run)["abstention"]["reject_rate"]) == (
        "msp",
        0.2,
    )


def test_evaluate_preserves_user_files(run):
    user_paths = [run / name for name in ("figures/run_custom.png", "features/user-file.npz", "model/notes.txt")]
    stale_cache_path = run / "features" / f"{'0' * 16}-5-{'0' * 12}-{'0' * 12}.npz"
    for path in (*user_paths, stale_cache_path):
        path.parent.mkdir(exist_ok=True)
        path.write_text("marker")
    evaluate([f"--workdir={run}", "--config.predict.detector=msp"])
    assert [path for path, content in sorted(read_directory_contents(run).items()) if content == b"marker"] == sorted(
        user_paths
    )


def test_report_is_self_contained_and_escapes_names(run, data, tmp_path):
    name = "<script>$\\x{$ 猫"
    shutil.copy(data / "noise.npz", tmp_path / f"{name}.npz")
    evaluate([f"--workdir={run}", f"--near={tmp_path / name}.npz", "--config.eval.report=true"])
    page = ParsedHtml(run / "report.html")
    assert "script" not in page.tags
    assert name in page.text
    assert "<b>$x^$" in page.text
    error_count = round(60 * (1 - read_results_json(run)["accuracy"]))
    assert len(page.links) == 10 + 2 * 18 + error_count  # figures, two full thumbnail sections, misclassified images
    assert all(link.startswith("data:image/png") for link in page.links)
    assert len(list((run / "figures").glob("*.pdf"))) == 10


def test_compute_roc_curve_area_matches_sklearn():
    rng = np.random.default_rng(0)
    scores = {"id": rng.normal(1, 1, 2000), "x": rng.normal(0, 1, 500)}
    outlier_accept_rates, id_accept_rates = compute_roc_curve(scores, ["x"])
    expected = roc_auc_score(np.arange(2500) < 2000, np.concatenate(list(scores.values())))
    assert np.trapezoid(id_accept_rates, outlier_accept_rates) == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def feature_file_flags(tmp_path, monkeypatch):
    """The flags that evaluate three feature files, which this writes to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    features, labels, logits, (weights, bias) = make_clustered_features(400)
    np.savez("train.npz", features=features, labels=labels, logits=logits, weights=weights, bias=bias)
    features, labels, logits, _ = make_clustered_features(32, seed=1)
    np.savez("test.npz", features=features, labels=labels, logits=logits)
    outliers = make_outlier_features(32)
    np.savez("other.npz", features=outliers, logits=outliers @ weights + bias)
    return ["--workdir=out", "--train=train.npz", "--test=test.npz", "--far=other.npz", "--config.eval.report=false"]


def test_evaluate_scores_feature_files_without_run(feature_file_flags, tmp_path):
    evaluate([*feature_file_flags, "--config.eval.report=true"])
    train, test = np.load("train.npz"), np.load("test.npz")
    expected = compute_reference_scores(
        "vim", train["features"], train["labels"], (train["weights"], train["bias"]), test["features"]
    )
    np.testing.assert_allclose(np.load("out/scores.npz")["vim/id"], expected, atol=1e-3)
    assert len(read_results_json(tmp_path / "out")["detectors"]) == 16
    assert "saved features" in ParsedHtml(tmp_path / "out" / "report.html").text


def test_evaluate_skips_detectors_that_need_missing_logits(feature_file_flags, tmp_path, capsys):
    for name in ("train", "test", "other"):
        np.savez(name, **{key: value for key, value in np.load(f"{name}.npz").items() if key in ("features", "labels")})
    evaluate(feature_file_flags)
    assert set(read_results_json(tmp_path / "out")["detectors"]) == {"md", "rmd", "md++", "rmd++", "knn"}
    assert "msp (needs logits)" in capsys.readouterr().err
    with pytest.raises(InputError, match="needs logits"):
        evaluate([*feature_file_flags, "--detectors=rmd,msp"])


def update_feature_file(name, **transforms):
    """Apply each function in `transforms` to the array of that name."""
    arrays = dict(np.load(f"{name}.npz"))
    np.savez(name, **arrays | {key: transform(arrays[key]) for key, transform in transforms.items()})


def test_evaluate_omits_detectors_that_cannot_use_probabilities(feature_file_flags, tmp_path, capsys):
    for name in ("train", "test", "other"):
        update_feature_file(name, logits=lambda logits: softmax(logits, axis=1))
    evaluate(feature_file_flags)
    evaluated_names = set(read_results_json(tmp_path / "out")["detectors"])
    assert set(DETECTORS) - evaluated_names == {"energy", "maxlogit", "vim", "nnguide"}
    assert "vim (needs raw logits" in capsys.readouterr().err
    with pytest.raises(InputError, match="not probabilities"):
        evaluate([*feature_file_flags, "--detectors=msp,vim"])


def test_evaluate_stage_omits_nnguide_for_a_network_with_negative_energies():
    features, labels, logits, _ = make_clustered_features(32)
    set_outputs = Outputs(features, logits - 10, labels)
    outputs = OutputsBySet(set_outputs, {"id": set_outputs, "other": set_outputs}, {"far": ["other"]}, None)
    assert list(scoring.evaluate(scoring.EvalSettings({"nnguide": {}, "msp": {}}), outputs).scores) == ["msp"]


def test_evaluate_assigns_rows_to_sets_by_their_labels(feature_file_flags, tmp_path):
    update_feature_file("test", labels=lambda labels: np.r_[-1, 5, 9, labels[3:]][:, None])
    np.savez("other.npz", **np.load("other.npz"), labels=np.repeat([2, -1], [12, 20]))
    evaluate([*feature_file_flags, "--detectors=maxlogit"])
    results = read_results_json(tmp_path / "out")
    assert (results["accuracy"], results["groups"]) == (1, {"near": ["unknown"], "far": ["other"]})
    test_scores, other_scores = (np.load(f"{name}.npz")["logits"].max(axis=1) for name in ("test", "other"))
    for name, expected in {"id": test_scores[3:], "unknown": test_scores[:3], "other": other_scores[12:]}.items():
        np.testing.assert_array_equal(np.load("out/scores.npz")[f"maxlogit/{name}"], expected)


@pytest.mark.parametrize(
    ("name", "transforms", "message"),
    [
        ("test", {"labels": lambda labels: labels + 1}, "offset of 1"),
        ("test", {"labels": lambda labels: labels + 100}, "no label is a training class"),
        ("other", {"features": lambda features: features / 5}, r"other\.npz: .* differs from logits"),
    ],
)
def test_evaluate_rejects_inconsistent_feature_files(feature_file_flags, tmp_path, name, transforms, message):
    update_feature_file(name, **transforms)
    with pytest.raises(InputError, match=message):
        evaluate(feature_file_flags)
    assert not (tmp_path / "out").exists()


def test_evaluate_rejects_feature_files_with_run_directory_or_mismatched_dimensions(feature_file_flags, run):
    with pytest.raises(InputError, match="holds a trained run"):
        evaluate([*feature_file_flags, f"--workdir={run}"])
    np.savez("other.npz", features=np.ones((3, 5)))
    with pytest.raises(InputError, match="number of features"):
        evaluate(feature_file_flags)


@pytest.mark.parametrize(
    ("argv", "expected_auroc_count"),
    [
        (["own_training_loop.py"], 1),
        (["from_arrays.py"], 1),
        (["compare_detectors.py", "train.npz", "test.npz", "other.npz"], 16),
    ],
)
def test_example_reports_high_auroc(feature_file_flags, argv, expected_auroc_count, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", argv)
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / argv[0]), run_name="__main__")
    aurocs = [float(value) for value in re.findall(r"AUROC ([\d.]+)", capsys.readouterr().out)]
    assert len(aurocs) == expected_auroc_count
    assert min(aurocs) > 0.8
