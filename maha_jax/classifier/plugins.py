"""How a saved model identifies a plugin's detector. Its thresholds are valid only for the code that they came from."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.plugins import PluginOrigin, decode_origin
from maha_jax.base.types import Record
from maha_jax.classifier.model import Model
from maha_jax.ood.detectors.plugins import adapt_detector, make_detector_stub
from maha_jax.ood.detectors.table import DetectorSpec

_SAMPLE_SIZE = 16
_SCORE_TOLERANCE = 0.01  # relative to the range of the scores; another device rounds differently


def describe_plugin_detector(model: Model) -> Record:
    """Return the `plugin` entry of `model.json`: the hashes of the code, and scores that it gives."""
    spec = model.detector.spec
    assert spec.origin
    scores = _score_sample(model).tolist() if spec.is_available else spec.origin.sample_scores
    return spec.origin.encode() | {"title": spec.title, "sample_scores": scores}


def restore_plugin_detector(model: Model, stored: Record, detectors: Mapping[str, DetectorSpec]) -> Model:
    """Return `model` with its detector's spec from `detectors`; or with a stub, if that is missing or has changed.

    A record that is passed to the library has no hash, so the scores must be reproduced as well.
    """
    name = model.detector.name

    def replace_spec(spec: DetectorSpec) -> Model:
        return model._replace(detector=dataclasses.replace(model.detector, plugin_spec=spec))

    if not isinstance(detectors, Mapping):
        raise InputError(f"detectors must be a dict of records by name, not a {type(detectors).__name__}.")
    spec = adapt_detector(detectors[name], PluginOrigin("detector", name)) if name in detectors else None
    is_loaded = spec is not None and spec.is_available
    if spec and spec.origin and is_loaded and len({stored["code"], spec.origin.code_hash} - {""}) < 2:
        restored_model = replace_spec(spec)
        expected_scores = np.array(stored["sample_scores"])
        tolerance = _SCORE_TOLERANCE * np.ptp(expected_scores)
        if np.allclose(_score_sample(restored_model), expected_scores, rtol=1e-4, atol=tolerance):
            return restored_model
    origin = decode_origin("detector", name, stored, is_loaded)._replace(sample_scores=stored["sample_scores"])
    return replace_spec(make_detector_stub(origin, stored["title"], dict(model.detector.options)))


def _score_sample(model: Model) -> np.ndarray:
    """Return the scores of a few stored training features."""
    assert model.examples
    features = model.examples.features[:_SAMPLE_SIZE]
    return np.nan_to_num(model.detector.score(features, model.network.head(features)))
