"""Image classifiers that abstain on out-of-distribution inputs. A higher score always means in-distribution."""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING

from maha_jax import runtime
from maha_jax.base import __version__
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import LazyArray
from maha_jax.classifier.predictor import Predictions, Predictor, load_predictor

if TYPE_CHECKING:
    from maha_jax.jax_api import *  # noqa: F403

__all__ = [
    "DETECTORS",
    "Abstainer",
    "Detector",
    "DetectorSpec",
    "Gaussians",
    "InputError",
    "LazyArray",
    "Objective",
    "Predictions",
    "Predictor",
    "__version__",
    "calibrate",
    "fit_detector",
    "fit_predictor",
    "init_gaussians",
    "load_predictor",
    "mahalanobis_loss",
    "ood_intervals",
    "ood_metrics",
    "risk_coverage",
    "runtime",
]


def __getattr__(name: str) -> object:
    """Import JAX only when a name needs it, so that `predict` can start without it."""
    if name == "config":
        return importlib.import_module("maha_jax.config")
    if name in __all__:
        return getattr(importlib.import_module("maha_jax.jax_api"), name)
    raise AttributeError(f"module 'maha_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
