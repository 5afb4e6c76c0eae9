"""Linear algebra shared by the loss and the detectors."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maha_jax.base.types import Array


def matmul(left: ArrayLike, right: ArrayLike) -> jax.Array:
    """Returns `left @ right` at full float32 precision. JAX's default is TF32 on a GPU and bfloat16 on a TPU."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def divide_or_zero(numerator: ArrayLike, denominator: jax.Array) -> jax.Array:
    """Returns `numerator / denominator`, or 0 (with a finite gradient) where `denominator` is 0."""
    is_zero = denominator == 0
    return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))


def normalize_rows(rows: Array) -> Array:
    """Scales NumPy or JAX `rows` [..., d] to unit L2 norm.

    A zero row stays zero. There is no epsilon, so the result does not depend on the scale of the input.
    """
    xp = rows.__array_namespace__()
    squared_norms = (rows * rows).sum(axis=-1, keepdims=True)
    return rows / xp.sqrt(xp.where(squared_norms == 0, 1, squared_norms))
