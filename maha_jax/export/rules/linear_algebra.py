"""The rule for `dot_general`, which covers matrix products and `einsum`."""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from maha_jax.export.equations import Shape, get_input_shapes, get_output_shape
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule

type Axes = Sequence[int]


def _translate_dot_general(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, y: Tensor) -> Tensor:
    """Multiplies `x` as [*batch, free, contracting] by `y` as [*batch, contracting, free]."""
    (x_contracting_axes, y_contracting_axes), (x_batch_axes, y_batch_axes) = eqn.params["dimension_numbers"]
    x_shape, y_shape = get_input_shapes(eqn)
    x_free_axes = [axis for axis in range(len(x_shape)) if axis not in (*x_contracting_axes, *x_batch_axes)]
    y_free_axes = [axis for axis in range(len(y_shape)) if axis not in (*y_contracting_axes, *y_batch_axes)]
    x, x_matrix_shape = _reshape_to_matrices(graph, x, x_shape, x_batch_axes, x_free_axes, x_contracting_axes)
    y, y_matrix_shape = _reshape_to_matrices(graph, y, y_shape, y_batch_axes, y_contracting_axes, y_free_axes)
    product_shape = [*x_matrix_shape[:-1], y_matrix_shape[-1]]
    return graph.add_reshape(graph.add_node("MatMul", x, y), product_shape, get_output_shape(eqn))


def _reshape_to_matrices(
    graph: GraphBuilder, x: Tensor, shape: Shape, batch_axes: Axes, row_axes: Axes, column_axes: Axes
) -> tuple[Tensor, Shape]:
    """Returns `x` as [*batch, rows, columns], with `row_axes` and `column_axes` each merged, and that shape."""
    permutation = [*batch_axes, *row_axes, *column_axes]
    transposed_shape = [shape[axis] for axis in permutation]
    row_count = math.prod(shape[axis] for axis in row_axes)
    column_count = math.prod(shape[axis] for axis in column_axes)
    matrix_shape = [*(shape[axis] for axis in batch_axes), row_count, column_count]
    return graph.add_reshape(graph.add_transpose(x, permutation), transposed_shape, matrix_shape), matrix_shape


LINEAR_ALGEBRA_RULES: dict[str, TranslationRule] = {
    "dot_general": _translate_dot_general,
}
