"""Updates of a run's `model/` directory.

A final model is an intact one from the end of training, and changes only on request. A model from an earlier step
is provisional, and follows the latest checkpoint. A model that is corrupt, or that a request refits, is first copied
to `replaced/`.
"""

import uuid
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np

from maha_jax.base.errors import CorruptFileError, InputError, RunError
from maha_jax.base.files import write_bytes
from maha_jax.base.progress import log
from maha_jax.base.types import Options
from maha_jax.classifier import serialization
from maha_jax.classifier.fitting import PredictSettings, check_predict_settings, fit_and_calibrate
from maha_jax.classifier.model import UNFINISHED_NOTE_PREFIX, Model, build_decision_rule
from maha_jax.config import Settings
from maha_jax.data.splits import Splits
from maha_jax.evaluation.outputs import OutputsBySet
from maha_jax.evaluation.tuning import select_validation_set, tune_detector
from maha_jax.models.network import Network
from maha_jax.ood.detectors.table import resolve_detector_options
from maha_jax.runs.migrations.model_format import is_model_format_1
from maha_jax.runs.run_directory import BACKUPS_DIRNAME, CHECKPOINTS_DIRNAME, MODEL_DIRNAME, Run, read_run

# The config keys that change a model without changing its weights. A request is a dict of values for some of them.
REQUEST_KEYS = ("predict.detector", "predict.reject_rate", "predict.accuracy", "data.calibration")


class Deployment(NamedTuple):
    """The result of `deploy_model`."""

    model: Model  # of the network under evaluation
    status: str  # the summary's text after the path of `model/`; empty if the directory was written


def get_model_request(settings: Settings, stored_settings: Settings, explicit_keys: Collection[str]) -> Options:
    """Return the values of the `REQUEST_KEYS` that differ from `stored_settings`, or that a flag sets to a value.

    If the config file changes a key that sets options of `predict.detector`, the request has both keys.
    """
    values = settings.get_flat_config()
    stored_values = stored_settings.get_flat_config()
    keys = [
        key for key in REQUEST_KEYS if values[key] != stored_values[key] or (key in explicit_keys and values[key] != "")
    ]
    option_prefixes = (f"eval.{settings.predict.detector}.", "data.val_outliers")
    for key in values.keys() - set(explicit_keys):
        if key.startswith(option_prefixes) and values[key] != stored_values.get(key, values[key]):
            keys += [key, "predict.detector"]
    return {key: values[key] for key in keys}


def read_final_model(run: Run) -> Model | None:
    """Return the model of `run`; None if it is missing, corrupt or provisional."""
    if not (run.directory / MODEL_DIRNAME / serialization.METADATA_FILENAME).exists():
        return None
    try:
        model = serialization.read_model(run.directory / MODEL_DIRNAME, run.settings.plugins.detectors)
    except CorruptFileError:
        return None
    is_provisional = any(note.startswith(UNFINISHED_NOTE_PREFIX) for note in model.notes)
    return None if is_provisional else model


def discard_provisional_model(run: Run) -> None:
    """Remove the model of `run` unless it is final. Call this before training, which would make it stale."""
    if not read_final_model(run):
        _quarantine_corrupt_model(run)
        serialization.remove_model(run.directory / MODEL_DIRNAME)


def check_final_model(run: Run, final_model: Model, network: Network, step: int, request: Options) -> None:
    """Check `final_model` against `network`, the checkpoint of `step`, before any features are computed.

    Raises:
      InputError: if `final_model` has added classes, or if there is a `request` and `step` is not the last.
      RunError: if `step` is the last, and the weights differ.
    """
    model_directory = run.directory / MODEL_DIRNAME
    if final_model.added_classes:
        raise InputError(
            f"{model_directory} has classes that its run lacks. Move it out of the run directory, and evaluate again."
        )
    if step < run.total_steps and request:
        raise InputError(
            f"{model_directory} is from step {run.total_steps}, and the latest intact checkpoint from step {step}. "
            f"Finish the training with python -m maha_jax.main before changing {min(request)}."
        )
    if step == run.total_steps and not _has_same_weights(final_model.network, network):
        raise RunError(
            f"{model_directory} and {run.directory / CHECKPOINTS_DIRNAME / str(step)} have different weights: the "
            "checkpoint is corrupt, or they are from different runs. The model is unchanged. Restore the checkpoint "
            "from a backup, or move the model out of the run directory to regenerate it from the checkpoint."
        )


def check_no_pending_request(run: Run, request: Options) -> None:
    """Raise `InputError` if `request` would change a final model, which a command with --noevaluate cannot do."""
    final_model = read_final_model(run) if request else None
    if final_model is None:
        return
    current_values = read_run(run.directory).settings.get_flat_config() | _get_requestable_values(final_model)
    for key, value in request.items():
        if value != current_values[key]:
            raise InputError(
                f"Only an evaluation can change {key} in {run.directory / MODEL_DIRNAME}. Remove --noevaluate."
            )


def deploy_model(
    run: Run,
    final_model: Model | None,
    network: Network,
    step: int,
    splits: Splits,
    outputs: OutputsBySet,
    request: Options,
) -> Deployment:
    """Return the model of `network`, and write it to `model/` unless a final model there must stay.

    Args:
      run: the run under evaluation.
      final_model: from `read_final_model`, after `check_final_model`.
      network: from the checkpoint of `step`.
      step: at most `run.total_steps`.
      splits: the image sets of `outputs`.
      outputs: of `network`.
      request: from `get_model_request`.

    Raises:
      InputError: if the calibration set is too small for the requested targets. `model/` is then unchanged.
    """

    def fit_model(settings: Settings) -> Model:
        check_predict_settings(settings.predict, splits)
        return fit_and_calibrate(settings.predict, network, splits, outputs)

    if final_model is None:
        model = fit_model(run.settings)
        if step < run.total_steps:
            note = f"{UNFINISHED_NOTE_PREFIX}: this model is from step {step} of {run.total_steps}."
            model = model._replace(notes=(note, *model.notes))
        _quarantine_corrupt_model(run)
        serialization.write_model(run.directory / MODEL_DIRNAME, model)
        return Deployment(model, "")
    if step < run.total_steps:
        status = f", unchanged, from step {run.total_steps}. The metrics above are from step {step}."
        return Deployment(fit_model(run.settings), status)
    name = final_model.detector.name
    specs = run.settings.predict.specs
    if not (name in specs and specs[name].is_available) and "predict.detector" not in request:
        if request:
            final_model.detector.spec.check_available()
        status = f", unchanged. Its detector {name} needs --plugin, so the abstention metrics above are those of rmd."
        return Deployment(fit_model(run.settings.apply_overrides({"predict.detector": "rmd"})), status)
    return _apply_request(run, final_model, request, fit_model, outputs)


def _apply_request(
    run: Run, final_model: Model, request: Options, fit_model: Callable[[Settings], Model], outputs: OutputsBySet
) -> Deployment:
    """Rewrite `final_model` if `request` changes its targets, its detector or its calibration.

    So does a plugin that has changed the code of its detector.
    """
    current_values = _get_requestable_values(final_model)
    settings = run.settings.apply_overrides(
        current_values | {key: request[key] for key in REQUEST_KEYS if key in request}
    )
    model = final_model.replace_targets(settings.predict.reject_rate, settings.predict.accuracy)
    is_refitted = False
    is_outdated = not final_model.detector.spec.is_available
    if is_outdated or _is_refit_required(final_model, settings.predict, request, outputs):
        refitted_model = fit_model(settings)
        has_same_scores = np.array_equal(refitted_model.held_out.scores, final_model.held_out.scores)
        if is_outdated or is_model_format_1(final_model) or not has_same_scores:
            model = refitted_model
            is_refitted = True
    if not is_refitted and _get_requestable_values(model) == current_values:
        description = ", ".join(f"{key}={value}" for key, value in current_values.items())
        return Deployment(final_model, f", unchanged: {description}")
    build_decision_rule(model)  # raises if the calibration set cannot support the requested targets
    if is_refitted:
        _back_up_model(run, "was refitted with the current detector" if is_outdated else "was refitted, as requested")
    serialization.write_model(run.directory / MODEL_DIRNAME, model)
    return Deployment(model, "")


def _is_refit_required(final_model: Model, settings: PredictSettings, request: Options, outputs: OutputsBySet) -> bool:
    detector = final_model.detector
    stored_detector = (detector.name, resolve_detector_options(detector.spec, dict(detector.options)))
    if "data.calibration" in request:
        return True
    if "predict.detector" in request:
        options = tune_detector(
            select_validation_set(outputs), settings.specs[settings.detector], settings.options, settings.grid
        ).options
        if (settings.detector, options) != stored_detector:
            return True
    return bool(request) and is_model_format_1(final_model)


def _get_requestable_values(model: Model) -> Options:
    return {
        "predict.detector": model.detector.name,
        "predict.reject_rate": model.reject_rate,
        "predict.accuracy": model.accuracy,
    }


def _has_same_weights(stored_network: Network, network: Network) -> bool:
    leaf_pairs = zip(jax.tree.leaves(stored_network.variables), jax.tree.leaves(network.variables), strict=False)
    if not all(np.array_equal(*pair) for pair in leaf_pairs):
        return False
    if network.refit_ridge:  # the stored head was refitted after training
        return True
    # The head may be computed from the checkpoint's arrays, and then rounds differently on another device.
    return all(
        np.allclose(actual, expected, rtol=0, atol=0.01 * np.abs(expected).max())
        for actual, expected in zip(network.head, stored_network.head, strict=True)
    )


def _quarantine_corrupt_model(run: Run) -> None:
    """Move a corrupt model to `replaced/`: it may contain a recalibration, which no checkpoint can regenerate."""
    model_directory = run.directory / MODEL_DIRNAME
    if (model_directory / serialization.METADATA_FILENAME).exists() or (
        model_directory / serialization.ARRAYS_FILENAME
    ).exists():
        try:
            serialization.read_model(model_directory)
        except CorruptFileError:
            _back_up_model(run, "is corrupt, and is regenerated from the checkpoint")
            serialization.remove_model(model_directory)


def _back_up_model(run: Run, reason: str) -> None:
    model_directory = run.directory / MODEL_DIRNAME
    backup_directory = run.directory / BACKUPS_DIRNAME / f"model-{uuid.uuid4().hex[:8]}"
    for name in (serialization.METADATA_FILENAME, serialization.ARRAYS_FILENAME):
        if (model_directory / name).exists():
            write_bytes(backup_directory / name, (model_directory / name).read_bytes())
    log.info(f"{model_directory} {reason}. The previous files are in {backup_directory}.")
