"""Rules for slice, gather and scatter."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from maha_jax.base.types import Array
from maha_jax.export.equations import Shape, check_supported, get_input_shapes, get_output_shape
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule

_END_OF_AXIS = np.iinfo(np.int64).max  # a constant end index that is also valid for a symbolic dimension


def _add_slice(
    graph: GraphBuilder, x: Tensor, shape: Shape, starts: Shape, ends: Shape, strides: Shape | None = None
) -> Tensor:
    """Returns `x[starts:ends:strides]` on every axis of `x`, which has `shape`."""
    rank = len(shape)
    ends = [_END_OF_AXIS if end == dimension else end for end, dimension in zip(ends, shape, strict=True)]
    start_vector = graph.add_shape_vector(starts)
    end_vector = graph.add_shape_vector(ends)
    return graph.add_node("Slice", x, start_vector, end_vector, range(rank), strides or [1] * rank)


def _add_element_coordinates(
    graph: GraphBuilder, eqn: JaxprEqn, indices: Tensor, shape: Shape, window_sizes: Shape
) -> Tensor:
    """Returns the index into the operand of each element that a gather reads or a scatter writes.

    Args:
      graph: the graph to extend.
      eqn: the gather or scatter.
      indices: its start indices. They are clipped so that each window lies inside the operand.
      shape: the shape of the gather's output, or of the scatter's updates.
      window_sizes: the size of a window on each axis of the operand.

    Returns:
      An int64 tensor [*shape, operand rank], as GatherND and ScatterND take it.
    """
    window_axes, collapsed_axes, indexed_axes, operand_batch_axes, indices_batch_axes = eqn.params["dimension_numbers"]
    non_window_axes = [axis for axis in range(len(shape)) if axis not in window_axes]

    def compute_coordinates(start_indices: Array) -> Array:
        remaining_window_axes = iter(window_axes)
        coordinates = []
        for axis, dimension in enumerate(get_input_shapes(eqn)[0]):
            coordinate = jnp.zeros(shape, np.int32)
            if axis in operand_batch_axes:
                indices_axis = indices_batch_axes[operand_batch_axes.index(axis)]
                coordinate = jax.lax.broadcasted_iota(np.int32, shape, non_window_axes[indices_axis])
            elif axis not in collapsed_axes:
                coordinate = jax.lax.broadcasted_iota(np.int32, shape, next(remaining_window_axes))
            if axis in indexed_axes:
                start = jax.lax.index_in_dim(start_indices, indexed_axes.index(axis), -1, keepdims=False)
                start = start.clip(0, jnp.array(dimension) - window_sizes[axis])
                coordinate += jax.lax.broadcast_in_dim(start, shape, non_window_axes)
            coordinates.append(jnp.expand_dims(coordinate, -1))
        return jnp.concatenate(coordinates, axis=-1)

    jaxpr = jax.make_jaxpr(compute_coordinates)(eqn.invars[1].aval)
    (coordinates,) = graph.add_jaxpr(jaxpr, indices)
    return graph.add_cast(coordinates, np.int64)


def _translate_slice(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    params = eqn.params
    (shape,) = get_input_shapes(eqn)
    return _add_slice(graph, x, shape, params["start_indices"], params["limit_indices"], params["strides"])


def _translate_gather(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, indices: Tensor) -> Tensor:
    output_shape = get_output_shape(eqn)
    slice_sizes = eqn.params["slice_sizes"]
    if isinstance(indices, str) or indices.ndim > 1:
        return graph.add_node("GatherND", x, _add_element_coordinates(graph, eqn, indices, output_shape, slice_sizes))
    # One constant start index is a slice. With a symbolic batch size, JAX traces even `x[:, 1:]` as such a gather.
    start_by_axis = dict(zip(eqn.params["dimension_numbers"].start_index_map, indices.tolist(), strict=True))
    starts = [start_by_axis.get(axis, 0) for axis in range(len(slice_sizes))]
    ends = [start + size for start, size in zip(starts, slice_sizes, strict=True)]
    window = _add_slice(graph, x, get_input_shapes(eqn)[0], starts, ends)
    return graph.add_reshape(window, slice_sizes, output_shape)


def _translate_scatter(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    check_supported(eqn, not eqn.params["dimension_numbers"].update_window_dims)
    operand_shape, _, updates_shape = get_input_shapes(eqn)
    coordinates = _add_element_coordinates(graph, eqn, indices, updates_shape, [1] * len(operand_shape))
    return graph.add_node("ScatterND", x, coordinates, updates)


INDEXING_RULES: dict[str, TranslationRule] = {
    "slice": _translate_slice,
    "gather": _translate_gather,
    "scatter": _translate_scatter,
}
