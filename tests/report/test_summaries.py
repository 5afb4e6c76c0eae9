"""The tables of evaluations and sweeps, on generated results."""

import csv
import io
import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest

from maha_jax.ood.detectors import DETECTORS
from maha_jax.ood.metrics import METRIC_NAMES
from maha_jax.report import sweep_report
from maha_jax.report.comparison import FinishedRun, Sweep
from maha_jax.report.page import Gallery
from maha_jax.report.table import Table
from maha_jax.report.tables import format_results_summary, format_summary_files, tabulate_detectors

SPECIAL_NAMES = ["a_b&c%d#e$f^g~h\\i{j}", '[x]*<y>|"z"--`', "Müller ą α кошки 猫 🙂\n\0", "=1+1"]
LONG_NAMES = ["W" * 60, "imagenet_2012_validation_without_overlapping_classes", "tinyimagenet_val", "places365"]
TWO_SETS = {"near": ["cifar100"], "far": ["svhn"]}
EIGHT_SETS = {"near": LONG_NAMES[1:], "far": [*SPECIAL_NAMES, LONG_NAMES[0]]}


def make_results(seed=0, groups=TWO_SETS, detectors=("rmd", "knn"), shifted_names=()):
    """Return the content of a `results.json` with random metrics."""
    rng = np.random.default_rng(seed)
    set_names = [*itertools.chain(*groups.values()), *groups]

    def draw_values(keys):
        return {key: rng.uniform(0.05, 0.95) for key in keys}

    metrics = {detector: {name: draw_values(METRIC_NAMES) for name in set_names} for detector in detectors}
    results = {
        "accuracy": rng.uniform(),
        "counts": {"id": 10_000} | dict.fromkeys(set_names, 500),
        "groups": groups,
        "detectors": metrics,
        "intervals": {
            detector: {
                name: {key: [x - 0.05, x + 0.05] for key, x in values.items()} for name, values in by_set.items()
            }
            for detector, by_set in metrics.items()
        },
        "aurc": draw_values(detectors),
        "options": {detector: {"k": 10, "bank_size": 5} for detector in detectors},
        **{key: {} for key in ("config", "data", "trained_with", "evaluated_with")},
        **{"step": 1, "total_steps": 1},
    }
    if shifted_names:
        results["full_spectrum"] = {detector: dict.fromkeys(set_names, rng.uniform()) for detector in detectors}
        results["shifted"] = {
            name: {"count": 70, "accuracy": 0.5, "reject_rate": draw_values(detectors), "aurc": results["aurc"]}
            for name in ("id", *shifted_names)
        }
    return results


def make_sweep(axes, seed_count=2, **result_options):
    """Return a `Sweep` over the grid `axes`, whose settings are named by their values, as in "0.5 1"."""
    points = list(itertools.product(*axes.values()))
    runs = {
        " ".join(point): {
            seed: FinishedRun(f"{point}/{seed}", make_results(10 * index + seed, **result_options), [], None)
            for seed in range(seed_count)
        }
        for index, point in enumerate(points)
    }
    return Sweep(runs, {" ".join(point): dict(zip(axes, point, strict=True)) for point in points}, " ".join(points[0]))


@pytest.fixture
def summarize_sweep(monkeypatch):
    """A function from a `Sweep` to its summaries by suffix. It renders no figure."""
    monkeypatch.setattr(sweep_report, "render_gallery", lambda *_: Gallery({}, {}, {}))
    return lambda sweep: sweep_report.build_sweep_report("title", sweep, [])[1]


def read_csv_rows(text, *key_columns):
    return {tuple(row[key] for key in key_columns): row for row in csv.DictReader(io.StringIO(text))}


def get_auroc(sweep, setting, seed, detector="rmd"):
    return sweep.finished_runs[setting][seed].results["detectors"][detector]["near"]["auroc"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_fits_default_article(summarize_sweep, tmp_path):
    detectors = [*DETECTORS, *SPECIAL_NAMES, LONG_NAMES[0]]
    sweep = make_sweep(
        {"loss.alpha": ["0.0", "0.5"], "model.pretrained": SPECIAL_NAMES[:1] + LONG_NAMES[:2]}, groups=EIGHT_SETS
    )
    texts = [
        format_summary_files(make_results(0, TWO_SETS, DETECTORS))["tex"],
        format_summary_files(make_results(0, EIGHT_SETS, detectors, 5 * LONG_NAMES + SPECIAL_NAMES))["tex"],
        summarize_sweep(sweep)["tex"],
    ]
    body = "\\clearpage\n".join(texts)
    (tmp_path / "paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-draftmode", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert not re.findall("Overfull.*|Float too large.*|Missing character.*", (tmp_path / "paper.log").read_text())


def test_latex_has_every_value_with_its_interval_once():
    results = make_results(0, EIGHT_SETS, DETECTORS)
    cells = re.findall(r"([\d.]+)}? & {\\scriptsize \[([\d.]+), ([\d.]+)\]}", format_summary_files(results)["tex"])
    expected = [
        tuple(f"{100 * value:.1f}" for value in (values[metric], *results["intervals"][detector][name][metric]))
        for detector, by_set in results["detectors"].items()
        for name, values in by_set.items()
        for metric in METRIC_NAMES[:3]
    ]
    assert sorted(cells) == sorted(expected)


def test_best_cells_include_ties_and_prefer_low_fpr():
    results = make_results(groups={"near": ["a"]}, detectors=["rmd", "knn", "unloaded"])
    for by_set, value in zip(results["detectors"].values(), (0.9001, 0.8999, 0.5), strict=True):
        by_set["near"] = by_set["a"] = dict.fromkeys(METRIC_NAMES, value)
    assert tabulate_detectors(results)[0].best_cells == {(0, 1), (1, 1), (2, 2), (2, 3)}
    assert tabulate_detectors(results)[0].rows[2][0] == "unloaded"
    results["config"] = {"plugins": {"detectors": {"unloaded": {"title": "Ours"}}}}
    assert re.search(r"\nOurs & 50.0 .*textbf\{50.0\}.*textbf\{50.0\}", format_summary_files(results)["tex"])


def test_names_stay_text_and_csv_keeps_precision():
    results = make_results(groups=EIGHT_SETS, shifted_names=["places365"])
    files = format_summary_files(results)
    rows = read_csv_rows(files["csv"], "detector", "set", "metric")
    row = rows["knn", "'=1+1", "aupr_in"]
    assert float(row["value"]) == results["detectors"]["knn"]["=1+1"]["aupr_in"]
    assert [float(row["low"]), float(row["high"])] == results["intervals"]["knn"]["=1+1"]["aupr_in"]
    assert [rows["knn", "places365", metric]["set_images"] for metric in ("auroc", "reject_rate")] == ["500", "70"]
    expected_latex = r"a\_b\&c\%d\#e\$f\textasciicircum{}g\textasciitilde{}h\textbackslash{}i\{j\}"
    assert expected_latex in files["tex"].replace("\\\\", "")  # without its line breaks
    assert r"a\|\<b\>\&\_%" in Table("<i>", ["set"], [["a|<b>&_%"]]).format_markdown()


def test_summary_shows_shifted_sets_and_tuned_options():
    results = make_results(shifted_names=["fog"])
    results["tuning"] = {"knn": [{"options": {"k": k, "bank_size": 5}} for k in (1, 10)]}
    reject_rate, aurc = (100 * results["shifted"]["fog"][key]["rmd"] for key in ("reject_rate", "aurc"))
    for text in (format_results_summary(results), format_summary_files(results)["tex"]):
        assert re.search(rf"Clean.*\nfog[ &]+70[ &]+50.0[ &]+{reject_rate:.1f}[ &]+{aurc:.2f}", text)
        assert f"{100 * results['full_spectrum']['knn']['far']:.1f}" in text.partition("Full-spectrum")[2]
        assert "Chosen on validation outliers: KNN k=10." in text


def test_sweep_pairs_by_seed_with_other_axes_held_equal(summarize_sweep):
    sweep = make_sweep({"epochs": ["1", "2"], "loss.alpha": ["0.0", "0.5"]}, seed_count=3)
    del sweep.finished_runs["2 0.0"][0]
    summaries = summarize_sweep(sweep)
    rows = read_csv_rows(summaries["csv"], "epochs", "loss.alpha", "detector", "set", "metric")
    row = rows["2", "0.5", "rmd", "near", "auroc"]
    values = [get_auroc(sweep, "2 0.5", seed) for seed in range(3)]
    differences = [values[seed] - get_auroc(sweep, "2 0.0", seed) for seed in (1, 2)]
    actual = [float(row[key]) for key in ("mean", "std", "seeds", "difference_mean", "difference_std", "paired_seeds")]
    expected = [np.mean(values), np.std(values, ddof=1), 3, np.mean(differences), np.std(differences, ddof=1), 2]
    assert (actual, row["baseline"]) == (pytest.approx(expected), "2 0.0")
    assert not rows["2", "0.0", "rmd", "near", "auroc"]["difference_mean"]
    assert f"{100 * expected[3]:+.1f} ± {100 * expected[4]:.1f}" in summaries["txt"]

    plot = next(plot for plot in sweep_report._generate_setting_plots(sweep) if plot.stem == "auroc")
    assert [text.get_text() for text in plot.figure.legends[0].get_texts()] == ["epochs=1", "epochs=2"]
    assert plot.figure.axes[0].containers[1].lines[0].get_ydata()[1] == pytest.approx(expected[0])


def test_ablations_are_compared_with_one_baseline():
    sweep = make_sweep({"loss.alpha": ["0.0", "0.5"], "batch_size": ["128", "32"]})
    del sweep.axis_values["0.0 32"], sweep.finished_runs["0.0 32"]
    assert list(map(sweep.find_baseline, sweep.finished_runs)) == [None, "0.0 128", "0.0 128"]


def test_sweep_shows_detectors_that_axes_change():
    sweep = make_sweep({"eval.knn.k": ["1", "5"], "eval.ash.percentile": ["65", "90"]}, detectors=["rmd", "knn", "ash"])
    assert [
        [(entry.detector, entry.setting, entry.baseline) for entry in entries]
        for entries in sweep.list_main_comparisons()
    ] == [
        [("knn", "1 65", None), ("knn", "5 65", "1 65")],
        [("ash", "1 65", None), ("ash", "1 90", "1 65")],
    ]
    sweep = make_sweep({"predict.detector": ["rmd", "knn"]}, seed_count=1)
    sweep.finished_runs["knn"][0].results["default_detector"] = "knn"
    difference = sweep.list_main_comparisons()[0][1].differences["near", "auroc"].mean
    assert difference == get_auroc(sweep, "knn", 0, "knn") - get_auroc(sweep, "rmd", 0)


@pytest.mark.parametrize("omitting_seed", [0, 1])
def test_sweep_reports_detector_that_one_seed_omits(summarize_sweep, omitting_seed):
    sweep = make_sweep({"eval.knn.k": ["1", "5"]})
    runs = sweep.finished_runs["5"]
    runs[omitting_seed] = runs[omitting_seed]._replace(results=make_results(detectors=["rmd"]))
    summaries = summarize_sweep(sweep)
    row = read_csv_rows(summaries["csv"], "setting", "detector", "set", "metric")["5", "knn", "near", "auroc"]
    expected = get_auroc(sweep, "5", 1 - omitting_seed, "knn")
    assert (float(row["mean"]), row["seeds"], row["paired_seeds"]) == (expected, "1", "1")
    assert f"5, seed {omitting_seed} omitted KNN" in summaries["txt"]
    assert re.search(r"\n5 +1 ", summaries["txt"])  # the row's seed count
