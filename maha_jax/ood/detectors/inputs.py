"""The training set that detectors are fitted on, and the functions that several detectors share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array, Options
from maha_jax.ood.linalg import matmul

type DetectorArrays = dict[str, Array]  # a detector's fitted state; saved models store these keys
type Grid = dict[str, tuple[float, ...]]  # the candidate values of each option to tune
# (features [m, d], logits [m, k]) -> scores [m, c], with a column for each of c candidates
type GridScorer = Callable[[Array, Array], Array]


class UnsuitableLogitsError(InputError):
    """The logits would make one detector's scores meaningless. Other detectors may still use them."""

    def __init__(self, detector_name: str, requirement: str) -> None:
        super().__init__(f"The {detector_name} detector needs {requirement}. Pass those, or use another detector.")
        self.requirement = requirement


class TrainingSet(NamedTuple):
    """Validated inputs of `fit_detector`. Features and logits may be lazy, and an unused field may be None."""

    features: Array  # [n, d]
    labels: Array  # [n]
    logits: Array  # [n, k]
    weights: Array  # [d, k]
    bias: Array  # [k]
    outlier_features: Array = None  # [m, d], of known outliers

    def get_axis_sizes(self) -> tuple[int | None, int | None]:
        """Returns (d, k). A size is None if no array has that axis."""
        if self.weights is not None:
            return self.weights.shape
        dim = None if self.features is None else self.features.shape[1]
        num_classes = None if self.logits is None else self.logits.shape[1]
        return dim, num_classes


def sample_rows(row_count: int, max_sample_size: int) -> np.ndarray:
    """Samples at most `max_sample_size` distinct indices below `row_count`, with a fixed seed, in ascending order."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_sample_size])


def fit_stateless(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns no arrays, as the fit function of a detector without state."""
    return {}


def store_head(train_set: TrainingSet, options: Options) -> DetectorArrays:
    """Returns the last layer's `weights` [d, k] and `bias` [k], as the fit function of a detector that needs them."""
    return {"weights": train_set.weights, "bias": train_set.bias}


def apply_head(arrays: DetectorArrays, features: jax.Array) -> jax.Array:
    """Returns the logits [n, k] of `features` [n, d] under the last layer from `store_head`."""
    return matmul(features, arrays["weights"]) + arrays["bias"]


def share_fit(fit: Callable, score: Callable) -> Callable[[TrainingSet, list[Options]], GridScorer]:
    """Returns the `fit_grid` function of a detector whose `fit` ignores the options. It fits and compiles once."""

    def fit_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
        hashable_candidates = tuple(tuple(options.items()) for options in candidates)
        return functools.partial(_score_candidates, score, hashable_candidates, fit(train_set, candidates[0]))

    return fit_grid


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_candidates(score: Callable, candidates: tuple, *inputs: DetectorArrays | jax.Array) -> jax.Array:
    return jnp.stack([score(*inputs, dict(options)) for options in candidates], axis=1)
