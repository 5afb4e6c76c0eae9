"""Plugins: the example's values, errors in a user's file, code hashes, and stored runs and models."""

import runpy
import shutil
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    make_clustered_features,
    make_tiny_run_flags,
    read_directory_contents,
    read_final_state,
    read_results_json,
)
from jax.sharding import Mesh, PartitionSpec

from maha_jax import DetectorSpec, InputError, evaluate, fit_detector, load_predictor, predict, update
from maha_jax.config import build_settings, load_plugins, settings_of
from maha_jax.config.plugin_files import check_files_unchanged
from maha_jax.main import main
from maha_jax.models.network import Head
from maha_jax.runs.logs import read_log
from maha_jax.runs.model import get_model_request
from maha_jax.runs.run_directory import get_default_run_directory
from maha_jax.training.mesh import BATCH_AXIS
from maha_jax.training.objectives import LossInputs

EXAMPLE_PATH = REPOSITORY_ROOT / "examples" / "plugin.py"
SCORE_EDIT = ("return jnp.linalg.norm", "return -jnp.linalg.norm")
LOSS_EDIT = ("loss = 0.5 *", "loss = 2 *")
PLUGIN_OVERRIDES = {
    "loss__center_weight": 0.01,
    "predict__detector": "feature_norm",
    "eval__detectors": "msp,feature_norm",
}


def write_edited_example(directory, *replacements):
    source = EXAMPLE_PATH.read_text()
    for old_text, new_text in replacements:
        assert old_text in source
        source = source.replace(old_text, new_text)
    (directory / "plugin.py").write_text(source)
    return str(directory / "plugin.py")


@pytest.fixture(scope="module")
def plugin_run(data, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    main([*make_tiny_run_flags(data, run_directory, **PLUGIN_OVERRIDES), f"--plugin={EXAMPLE_PATH}"])
    return run_directory


def test_center_loss_on_four_devices_matches_numpy():
    assert len(EXAMPLE_PATH.read_text().splitlines()) < 40
    objective = load_plugins([EXAMPLE_PATH]).objectives["center"]
    features, labels, _, (weights, bias) = make_clustered_features(16)
    centers = weights.T

    def compute_loss(features, labels):
        head = jax.lax.pcast(Head(jnp.asarray(weights), jnp.asarray(bias)), BATCH_AXIS, to="varying")
        inputs = LossInputs(features, head(features), labels, head)
        loss, new_centers, _ = objective.compute_loss(jnp.asarray(centers), inputs, objective.options)
        return loss, new_centers

    sharded = PartitionSpec(BATCH_AXIS)
    run_step = jax.shard_map(
        jax.value_and_grad(compute_loss, has_aux=True),
        mesh=Mesh(jax.devices("cpu"), (BATCH_AXIS,)),
        in_specs=sharded,
        out_specs=(PartitionSpec(), sharded),
    )
    (loss, new_centers), gradient = jax.jit(run_step)(features, labels)
    residuals = features - centers[labels]
    steps = [residuals[labels == label].sum(axis=0) / (1 + np.sum(labels == label)) for label in range(5)]
    np.testing.assert_allclose(loss, np.sum(residuals**2) / 32, rtol=1e-5)
    np.testing.assert_allclose(gradient, residuals / 16, atol=1e-6)
    np.testing.assert_allclose(new_centers, centers + 0.5 * np.array(steps), atol=1e-6)


def test_library_records_do_not_leak_between_calls():
    features, labels, *_ = make_clustered_features(20)
    distance = DetectorSpec(
        fit=lambda train, options: {"mean": train.features.mean(axis=0)},
        score=lambda arrays, features, logits, options: options["sign"] * abs(features - arrays["mean"]).sum(axis=1),
        options={"sign": 1},
    )
    total = distance._replace(score=lambda arrays, features, logits, options: features.sum(axis=1))
    first, second = (fit_detector(spec, features, labels, sign=-1) for spec in (distance, total))
    np.testing.assert_allclose(first.score(features), -abs(features - features.mean(axis=0)).sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(second.score(features), features.sum(axis=1), rtol=1e-5)
    assert settings_of("digits", {"eval.mine.sign": "-2"}, detectors={"mine": distance}).eval.detectors["mine"] == {
        "sign": -2
    }
    with pytest.raises(InputError, match=r"Unknown config key.*--plugin"):
        settings_of("digits", {"eval.mine.sign": -2})


def test_config_file_sets_plugin_keys(tmp_path):
    source = """
        from maha_jax.config import load_config
        def get_config():
            config = load_config("digits", {"loss.center_weight": 0.1})
            config.eval.feature_norm.order = 1
            return config
    """
    (tmp_path / "config.py").write_text(textwrap.dedent(source))
    settings = build_settings(tmp_path / "config.py", {}, load_plugins([EXAMPLE_PATH]))
    assert (settings.train.loss["center_weight"], settings.eval.detectors["feature_norm"]) == (0.1, {"order": 1})
    with pytest.raises(InputError, match="--plugin"):
        build_settings(tmp_path / "config.py", {})


def test_config_file_edit_of_deployed_detector_option_is_a_request():
    stored_settings = settings_of("digits")
    settings = stored_settings.apply_overrides({"eval.rmd.ridge": 0.1, "eval.knn.k": 3})
    assert get_model_request(settings, stored_settings, ()) == {"predict.detector": "rmd", "eval.rmd.ridge": 0.1}
    assert get_model_request(settings, stored_settings, ["eval.rmd.ridge"]) == {}


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (("axis=1)\n", "axis=1))\n"), "line 13: SyntaxError"),
        (("import jax.numpy as jnp", "1 / 0"), "line 6: ZeroDivisionError"),
        (('"feature_norm":', '"knn":'), "line 26: detector knn: that name is built in"),
        (('"center_rate": 0.5', '"alpha": 0.5'), "line 29: .*loss.alpha is an option of mahalanobis"),
        (("score=score_feature_norm, ", ""), "line 26: .*score must be a function"),
        (('"center_weight"', '"weight"'), "line 29: .*has no weight"),
        (("2.0}", "[2]}"), "line 26: .*option order must default"),
        ((", axis=1)\n", ", axis=0)\n"), "line 11: .*one score per row"),
        (("norm(features,", "norm(features - features.mean(axis=0),"), "line 26: .*depends on the other rows"),
        (("norm(features,", "norm(logits + 1,"), "line 13: .*score_inputs"),
        (("jnp.mean(", "("), "line 16: .*a scalar loss"),
        (("centers.at[inputs.labels].add(steps)", "steps"), "line 16: .*a state like"),
        (("inputs.features", "inputs.feature"), "line 18: .*AttributeError"),
    ],
)
def test_invalid_plugin_names_its_line_before_training(data, tmp_path, replacement, message):
    flags = make_tiny_run_flags(data, tmp_path / "run", **PLUGIN_OVERRIDES)
    with pytest.raises(InputError, match=f"plugin.py, {message}"):
        main([*flags, f"--plugin={write_edited_example(tmp_path, replacement)}"])
    assert not (tmp_path / "run").exists()


def test_default_run_directory_depends_only_on_enabled_objectives(tmp_path):
    def get_directory(weight, *replacements):
        plugins = load_plugins([write_edited_example(tmp_path, *replacements)])
        return get_default_run_directory("digits", build_settings("digits", {"loss.center_weight": weight}, plugins))

    assert get_directory(0, LOSS_EDIT) == get_default_run_directory("digits", settings_of("digits"))
    assert get_directory(0.1) == get_directory(
        0.1, SCORE_EDIT, ("Wen et al.", "Wen"), ("Objective\n", "Objective, calibrate\n")
    )
    assert get_directory(0.1) != get_directory(0.1, LOSS_EDIT)

    directories = set()
    for scale in (1, 2):
        (tmp_path / "center_constants.py").write_text(f"SCALE = {scale}")
        import_edit = ("import jax.numpy", "from center_constants import SCALE\nimport jax.numpy")
        directories.add(get_directory(0.1, import_edit, ("loss = 0.5", "loss = SCALE")))
    assert len(directories) == 2


def test_sweep_detects_plugin_edits(tmp_path):
    plugins = load_plugins([write_edited_example(tmp_path)])
    check_files_unchanged(plugins)
    edited_plugins = load_plugins([write_edited_example(tmp_path, SCORE_EDIT)])
    with pytest.raises(InputError, match="edited during the sweep"):
        check_files_unchanged(plugins)
    # A sweep reuses results only if their config is equal.
    assert (
        build_settings("digits", {}, plugins).config_values
        != build_settings("digits", {}, edited_plugins).config_values
    )


def test_run_trains_and_deploys_plugin_records(data, plugin_run, tmp_path):
    for row in read_log(plugin_run):
        expected_loss = (row["base_loss"] + row["maha_loss"]) / 2 + 0.01 * row["center/loss"]
        assert row["loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert set(read_results_json(plugin_run)["detectors"]) == {"msp", "feature_norm"}
    assert str(REPOSITORY_ROOT / "examples") not in (plugin_run / "config.json").read_text()

    images = np.load(data / "test.npz")["image"]
    expected_scores = np.load(plugin_run / "scores.npz")["feature_norm/id"]
    detectors = runpy.run_path(str(EXAMPLE_PATH))["DETECTORS"]
    update.main([f"--model={plugin_run / 'model'}", f"--output={tmp_path / 'model'}", "--reject_rate=0.1"])
    predictor = load_predictor(tmp_path / "model", detectors=detectors)
    np.testing.assert_allclose(predictor(images).score, expected_scores, rtol=1e-3)

    edited_path = write_edited_example(tmp_path, SCORE_EDIT)
    with pytest.raises(InputError, match="differs from the loaded one"):
        load_predictor(tmp_path / "model", detectors=runpy.run_path(edited_path)["DETECTORS"])(images)
    export_flags = [f"--model={tmp_path / 'model'}", f"--export={tmp_path / 'model.onnx'}"]
    for plugin_flags, message in (([], "is not loaded.*--plugin"), ([f"--plugin={edited_path}"], "differs from")):
        with pytest.raises(InputError, match=message):
            predict.main([*export_flags, *plugin_flags])
    predict.main([*export_flags, f"--plugin={EXAMPLE_PATH}"])  # an export verifies its own scores


def test_run_opens_without_plugin_and_follows_its_edits(data, plugin_run, tmp_path):
    run_directory = shutil.copytree(plugin_run, tmp_path / "run")
    workdir_flag = f"--workdir={run_directory}"
    original_model = read_directory_contents(run_directory / "model")
    with pytest.raises(InputError, match=r"feature_norm.*--plugin"):
        evaluate.main([workdir_flag])
    evaluate.main([workdir_flag, "--detectors=msp"])
    assert read_results_json(run_directory)["detectors"]["msp"] == read_results_json(plugin_run)["detectors"]["msp"]
    assert read_directory_contents(run_directory / "model") == original_model

    plugin_flag = f"--plugin={write_edited_example(tmp_path, SCORE_EDIT, LOSS_EDIT)}"
    with pytest.raises(InputError, match=r"different run.*code of the objective center"):
        main([*make_tiny_run_flags(data, run_directory, **PLUGIN_OVERRIDES), plugin_flag])
    with pytest.raises(InputError, match="objective center, which differs"):
        main([workdir_flag, plugin_flag])
    evaluate.main([workdir_flag, plugin_flag])
    scores, original_scores = (np.load(path / "scores.npz")["feature_norm/id"] for path in (run_directory, plugin_run))
    np.testing.assert_array_equal(scores, -original_scores)
    detectors = load_plugins([tmp_path / "plugin.py"]).detectors
    assert load_predictor(run_directory / "model", detectors=detectors).model.held_out.scores.max() < 0
    assert read_final_state(run_directory).step == 24
