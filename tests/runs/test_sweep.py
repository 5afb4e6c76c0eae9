"""Planning, executing and summarising sweeps, and the experiment scripts that read them."""

import csv
import re
import runpy
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import scipy
from fork_server import ForkedProcess
from helpers import REPOSITORY_ROOT, make_tiny_run_flags, read_results_json

from maha_jax import InputError
from maha_jax.base.errors import RunError
from maha_jax.base.files import escape_csv_formula
from maha_jax.main import main as run_main_command
from maha_jax.report.comparison import FinishedRun, Sweep
from maha_jax.report.page import Gallery
from maha_jax.report.sweep_report import build_sweep_report
from maha_jax.runs import provenance
from maha_jax.runs.results import discard_results
from maha_jax.runs.run_directory import read_run, write_run
from maha_jax.runs.sweep_plan import expand_grid, make_plan
from maha_jax.sweep import main as run_sweep_command


def test_sweep_continues_after_failed_run_and_skips_finished_runs(data, tmp_path, capsys, monkeypatch):
    flags = [*make_tiny_run_flags(data, tmp_path), "--grid=loss.alpha=0.5,0", "--seeds=0"]
    monkeypatch.setattr("maha_jax.runs.sweep_runner.subprocess", SimpleNamespace(Popen=ForkedProcess, DEVNULL=None))
    failing_directory = tmp_path / "loss.alpha=0.5" / "seed0"
    failing_directory.mkdir(parents=True)
    (failing_directory / ".lock").mkdir()  # a directory cannot be locked
    with pytest.raises(RunError, match="1 of 2 runs failed"):
        run_sweep_command(flags)
    summary = (tmp_path / "summary.md").read_text()
    assert "Failed, and excluded from all results: loss.alpha=0.5, seed 0" in summary

    (failing_directory / ".lock").rmdir()
    device = read_results_json(tmp_path / "loss.alpha=0.0" / "seed0")["trained_with"]["device"]
    monkeypatch.setattr("maha_jax.runs.sweep_runner._query_devices", lambda: device)
    run_sweep_command(flags)
    assert "loss.alpha=0.0, seed 0: already finished" in capsys.readouterr().err
    method, baseline = (read_results_json(tmp_path / f"loss.alpha={alpha}" / "seed0") for alpha in (0.5, 0.0))
    with (tmp_path / "summary.csv").open() as file:
        rows = {tuple(row.values())[:4]: row for row in csv.DictReader(file)}
    row = rows["loss.alpha=0.5", "rmd", "far", "auroc"]
    expected = method["detectors"]["rmd"]["far"]["auroc"] - baseline["detectors"]["rmd"]["far"]["auroc"]
    assert (float(row["difference_mean"]), row["set_images"]) == (pytest.approx(expected), "38")
    assert r"AUROC $\uparrow$" in (tmp_path / "summary.tex").read_text()
    assert "paired difference from loss.alpha=0.0" in (tmp_path / "report.html").read_text()

    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "experiments")
    monkeypatch.setattr(
        "paper.run_command", lambda command: command([*make_tiny_run_flags(data, tmp_path), "--seeds=0"])
    )
    runpy.run_path(str(REPOSITORY_ROOT / "experiments" / "figure1.py"), run_name="__main__")
    output = capsys.readouterr()
    assert output.err.count("already finished") == 2
    assert f"{method['gaussianity']['log_likelihood']:.3f}" in output.out
    assert (tmp_path / "figure1" / "log_likelihood.pdf").exists()

    runpy.run_path(str(REPOSITORY_ROOT / "experiments" / "geometry.py"))["main"]([str(tmp_path / "loss.alpha=0.5")])
    assert "AUROC of the distance inside, far" in capsys.readouterr().out


def test_sweep_trains_once_for_keys_that_do_not_affect_training(data, finished_run, tmp_path, capsys, monkeypatch):
    def run_in_process(command, **_):
        run_main_command(command[3:])
        return SimpleNamespace(wait=lambda: 0)

    monkeypatch.setattr("maha_jax.runs.sweep_runner.subprocess", SimpleNamespace(Popen=run_in_process, DEVNULL=None))
    monkeypatch.setattr("maha_jax.runs.sweep_runner._query_devices", provenance.describe_devices)
    monkeypatch.setattr("maha_jax.runs.run.make_training_loop", lambda *_: pytest.fail("a run trained again"))
    monkeypatch.setattr("maha_jax.report.sweep_report.render_gallery", lambda *_: Gallery({}, {}, {}))
    shutil.copytree(finished_run, tmp_path / "predict.detector=rmd" / "seed0")
    flags = [*make_tiny_run_flags(data, tmp_path), "--grid=predict.detector=energy,rmd", "--seeds=0"]
    with monkeypatch.context() as patch:
        patch.setattr("maha_jax.runs.sweep_runner._link_directory", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            run_sweep_command(flags)
    run_sweep_command(flags)

    results = read_results_json(tmp_path / "predict.detector=energy" / "seed0")
    assert results["default_detector"] == "energy"
    assert results["detectors"]["rmd"] == read_results_json(finished_run)["detectors"]["rmd"]
    summary = capsys.readouterr().out
    assert re.search(
        rf"\nEnergy +energy +[\d.]+ +{100 * results['detectors']['energy']['near']['auroc']:.1f} ", summary
    )
    assert "no effect" not in summary


def test_evaluation_replaces_only_its_own_summaries(run):
    assert (run / "summary.csv").read_text().startswith("detector,set,metric,")
    (run / "summary.tex").write_text("the user's table")
    discard_results(run)
    assert [path.read_text() for path in run.glob("summary.*")] == ["the user's table"]


def test_geometry_separates_outliers_inside_and_outside_span_of_means():
    """Unit Gaussians at ±6 along the first axis; one set of outliers is between them, and one is off that axis."""
    rng = np.random.default_rng(0)
    axes = np.eye(8)
    labels = np.arange(20_000) % 2
    train, test, near, far = rng.standard_normal((4, len(labels), 8)) + np.outer(12 * labels - 6, axes[0])
    sets = {"id": test, "between": near * (1 - axes[0]), "off": far + 20 * axes[1]}
    measure_geometry = runpy.run_path(str(REPOSITORY_ROOT / "experiments" / "geometry.py"))["compute_geometry_metrics"]
    metrics = measure_geometry(train, labels, sets, {"near": ["between"], "far": ["off"]})
    percentile_95, median = scipy.stats.chi2.ppf([0.95, 0.5], 1)
    np.testing.assert_allclose(list(metrics.values()), [36, 36, percentile_95, 36, median, 100, 50, 50, 100], rtol=0.05)


@pytest.mark.parametrize(
    "dotted_key",
    ["config.loss.decay", "data.noise.fingerprint", "evaluated_with.libraries.jax", "trained_with.code", "step"],
)
def test_sweep_report_rejects_seeds_that_differ(finished_run, dotted_key):
    runs = {seed: FinishedRun(f"seed{seed}", read_results_json(finished_run), [], None) for seed in (0, 1)}
    section = runs[1].results
    *parents, key = dotted_key.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = "other"
    with pytest.raises(InputError, match=dotted_key):
        build_sweep_report("title", Sweep({"default": runs}, {"default": {}}, "default"), [])


@pytest.mark.parametrize(("key", "value"), [("code", "older"), ("device", "8 x TPU")])
def test_sweep_rejects_other_code_or_device_before_training(data, finished_run, tmp_path, key, value):
    existing_directory = shutil.copytree(finished_run, tmp_path / "default" / "seed0")
    run = read_run(existing_directory)
    write_run(run._replace(trained_with=run.trained_with | {key: value}))
    with pytest.raises(InputError, match=rf"seed0 and the runs still to train differ.*{key}: {value}"):
        run_sweep_command([*make_tiny_run_flags(data, tmp_path), "--seeds=0,1"])
    assert not (existing_directory.parent / "seed1").exists()


def test_code_hash_ignores_comments_and_docstrings(tmp_path, monkeypatch):
    def hash_code(source):
        (tmp_path / "step.py").write_text(source)
        return provenance.describe_software()["code"]

    monkeypatch.setattr(provenance, "__file__", str(tmp_path / "runs" / "provenance.py"))
    assert hash_code("x = 1\n") == hash_code('"""A\nstep."""\n\n# why\nx = 1  # one\n') != hash_code("x = 2\n")


def test_make_plan_accepts_keys_with_effect_in_some_settings(tmp_path):
    grid = expand_grid(["loss.alpha=0,1", "loss.decay=0.5,0.9"])
    assert len(make_plan("digits", {"loss.feature_length": 10}, grid, [0], tmp_path).runs) == 4


def test_make_plan_covers_product_of_axes_and_seeds(tmp_path):
    plan = make_plan("digits", {}, expand_grid(["loss.alpha=0.5,0", "epochs=1, 2"]), [0, 1], tmp_path)
    assert len({run.directory for run in plan.runs}) == 8
    assert plan.baseline_name == "loss.alpha=0.0 epochs=1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=loss.alpah=0,1"], "Did you mean"),
        (["--grid=loss.alpha"], "Give each key once"),
        (["--grid=loss.alpha=0,2"], "from 0 to 1"),
        (["--grid=loss.alpha=0,0.0"], "repeats another"),
        (["--grid=seed=0,1"], "--seeds"),
        (["--seeds=0,0"], "only once"),
        (["--grid=epochs=1,2", "--config.epochs=3"], "both swept and fixed"),
        (["--grid=loss.decay=0,0.9", "--config.loss.alpha=0"], "would do nothing"),
        (["--grid=eval.knn.k=1,5", "--config.eval.detectors=rmd"], "would do nothing"),
        (["--grid=loss.decay=0.95,0.99", "--config.loss.alpha=0"], "loss.decay would do nothing"),
        (["--grid=data.holdout=0,0.2"], "data.holdout would do nothing"),
        (["--grid=epochs=1,2", "--config.model.kept_patches=0.5"], "model.kept_patches would do nothing"),
        (["--config.data.std=63,62,67"], "from 0 to 1"),
        (["--config.data.far=missing.npz"], "does not exist"),
    ],
)
def test_sweep_rejects_invalid_flags_before_writing(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_sweep_command(["--config=digits", f"--workdir={tmp_path}", *flags])
    assert not list(tmp_path.iterdir())


def test_escape_csv_formula_prefixes_only_formulas():
    assert [escape_csv_formula(text) for text in ("=1+1", " @x", "a=b")] == ["'=1+1", "' @x", "a=b"]
