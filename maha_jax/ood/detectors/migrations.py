"""The `msp` and `gen` scores of model formats 1 to 3, which saturate in float32.

Those models' calibration scores have ties that no conversion can break, so they keep the formulas that produced them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from maha_jax.base.types import Options
from maha_jax.ood.detectors.confidence import compute_log_entropy_terms
from maha_jax.ood.detectors.inputs import DetectorArrays

LINEAR_SCALE_KEY = "linear_scale"  # stored; its presence in a detector's arrays selects `LINEAR_SCORE_FUNCTIONS`


def _score_linear_msp(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    return jax.nn.softmax(logits).max(axis=1)


def _score_linear_gen(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    return -jnp.exp(compute_log_entropy_terms(logits, options)).sum(axis=1)


LINEAR_SCORE_FUNCTIONS: dict[str, Callable] = {"msp": _score_linear_msp, "gen": _score_linear_gen}
