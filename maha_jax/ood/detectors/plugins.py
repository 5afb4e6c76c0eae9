"""Adapts a user's `DetectorSpec` to the contract of the built-in detectors."""

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.plugins import PluginOrigin, check_options, translate_errors
from maha_jax.base.types import Array, Options
from maha_jax.ood.detectors.inputs import DetectorArrays, TrainingSet, fit_stateless
from maha_jax.ood.detectors.table import DetectorSpec

_FIT_INPUTS = ("features", "labels", "logits", "head")  # with "name", the parameters of `fit_detector`
_SCORE_INPUTS = ("features", "logits")


def adapt_detector(spec: DetectorSpec, origin: PluginOrigin) -> DetectorSpec:
    """Validates `spec`, and returns it with its defaults filled in and with functions that check their results.

    A spec that has an origin is adapted already.

    Raises:
      InputError: if `spec` is malformed.
    """
    if not isinstance(spec, DetectorSpec):
        raise origin.make_error(f"it must be a maha_jax.DetectorSpec, not a {type(spec).__name__}.")
    if spec.origin:
        return spec
    # An empty `fit_inputs` means that a detector has no state, so that calibration need not refit it for each fold.
    fit_inputs = spec.fit_inputs or ("" if spec.fit is fit_stateless else "features labels")
    _check_input_names(origin, "fit_inputs", fit_inputs or "features", _FIT_INPUTS)
    _check_input_names(origin, "score_inputs", spec.score_inputs, _SCORE_INPUTS)
    check_options(origin, spec.options)
    if reserved_names := spec.options.keys() & {"name", "outlier_features", "outlier_weight", *_FIT_INPUTS}:
        raise origin.make_error(f"the option name {min(reserved_names)} is reserved. Rename it.")
    grid = spec.grid or {}
    if not isinstance(grid, dict) or not all(key in spec.options and np.ndim(grid[key]) == 1 for key in grid):
        raise origin.make_error(f"grid must map names in options to lists of values, not {grid!r}.")
    fit_hint = f"inputs that are not in fit_inputs={fit_inputs!r} are None"
    score_hint = f"inputs that are not in score_inputs={spec.score_inputs!r} are None"
    user_fit = translate_errors(origin, "fit", spec.fit, fit_hint)
    user_score = translate_errors(origin, "score", spec.score, score_hint)

    def fit(train_set: TrainingSet, options: Options) -> DetectorArrays:
        fields = fit_inputs.replace("head", "weights bias").split()
        # Copies, since the inputs may be lazy, and other detectors are fitted on them later.
        inputs = {key: np.array(array[:]) if key in fields else None for key, array in train_set._asdict().items()}
        arrays = user_fit(TrainingSet(**inputs), dict(options))
        if not isinstance(arrays, dict) or not all(map(_is_named_array, arrays, arrays.values())):
            raise origin.make_error("fit must return a dict of arrays whose keys are identifiers.", spec.fit)
        return arrays

    def score(arrays: DetectorArrays, features: Array, logits: Array, options: Options) -> jax.Array:
        scores = user_score(arrays, features, logits, options)
        expected_shape = (logits if features is None else features).shape[:1]
        if (shape := getattr(scores, "shape", type(scores).__name__)) != expected_shape:
            problem = f"score must return one score per row, of shape {expected_shape}, not {shape}."
            raise origin.make_error(problem, spec.score)
        return jnp.asarray(scores, jnp.float32)

    return spec._replace(
        fit=fit,
        score=score,
        fit_inputs=fit_inputs,
        options=dict(spec.options),
        title=str(spec.title or origin.name),
        check=spec.check and translate_errors(origin, "check", spec.check),
        fit_grid=None,  # in a modified built-in record, these two would bypass the user's functions
        score_in_bulk=None,
        origin=origin,
    )


def make_detector_stub(origin: PluginOrigin, title: str, options: Options) -> DetectorSpec:
    """Returns a spec that stands for a stored detector whose code is unavailable. Fitting or scoring raises."""
    return DetectorSpec(origin.raise_unavailable, origin.raise_unavailable, options=options, title=title, origin=origin)


def _check_input_names(origin: PluginOrigin, field: str, names: object, valid_names: tuple[str, ...]) -> None:
    if not (isinstance(names, str) and names.split() and set(names.split()) <= set(valid_names)):
        raise origin.make_error(f"{field} must be one or more words of {' '.join(valid_names)!r}, not {names!r}.")


def _is_named_array(key: object, value: object) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    return isinstance(key, str) and key.isidentifier() and is_array
