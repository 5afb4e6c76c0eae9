"""Accessors for the shapes and dtypes in a jaxpr equation."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from maha_jax.base.errors import InputError

type Shape = Sequence[int]  # a dimension may also be a symbolic affine function of the batch size


def is_static_shape(shape: Shape) -> bool:
    """Returns whether `shape` has no symbolic dimension."""
    return not any(map(jax.export.is_symbolic_dim, shape))


def get_aval(atom: Var | Literal) -> jax.core.ShapedArray:
    """Returns the abstract value (shape and dtype) of a jaxpr variable or literal."""
    assert isinstance(atom.aval, jax.core.ShapedArray)
    return atom.aval


def get_input_shapes(eqn: JaxprEqn) -> list[Shape]:
    """Returns the shape of each input of `eqn`."""
    return [get_aval(atom).shape for atom in eqn.invars]


def get_output_shape(eqn: JaxprEqn) -> Shape:
    """Returns the shape of the first output of `eqn`."""
    return get_aval(eqn.outvars[0]).shape


def get_input_dtype(eqn: JaxprEqn) -> np.dtype:
    """Returns the dtype of the first input of `eqn`."""
    return get_aval(eqn.invars[0]).dtype


def get_output_dtype(eqn: JaxprEqn) -> np.dtype:
    """Returns the dtype of the first output of `eqn`."""
    return get_aval(eqn.outvars[0]).dtype


def make_scalar(eqn: JaxprEqn, value: float) -> np.ndarray:
    """Returns `value` as a scalar constant with the dtype of the first input of `eqn`."""
    return np.array(value, get_input_dtype(eqn))


def check_supported(eqn: JaxprEqn, is_supported: bool) -> None:
    """Raises an `InputError` that names the primitive of `eqn`, unless `is_supported`."""
    if not is_supported:
        raise InputError(
            f"ONNX export does not support this use of the JAX primitive {eqn.primitive.name}. "
            "Choose another detector or backbone, or export as .jaxexport."
        )
