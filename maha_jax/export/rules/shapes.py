"""Rules for primitives that reshape, join, split or pad arrays, or that create an array from a shape."""

import itertools

import numpy as np
from jax.extend.core import JaxprEqn

from maha_jax.export.equations import check_supported, get_input_shapes, get_output_dtype, get_output_shape
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule


def _translate_dim_as_value(graph: GraphBuilder, eqn: JaxprEqn) -> Tensor:
    return graph.add_cast(graph.add_dimension_scalar(eqn.params["dim"]), get_output_dtype(eqn))


def _translate_iota(graph: GraphBuilder, eqn: JaxprEqn) -> Tensor:
    shape = eqn.params["shape"]
    axis = eqn.params["dimension"]
    start, limit, step = map(graph.add_dimension_scalar, (0, shape[axis], 1))
    indices = graph.add_cast(graph.add_node("Range", start, limit, step), eqn.params["dtype"])
    return graph.add_broadcast(indices, [shape[axis]], shape, [axis])


def _translate_broadcast(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    return graph.add_broadcast(x, get_input_shapes(eqn)[0], get_output_shape(eqn), eqn.params["broadcast_dimensions"])


def _translate_reshape(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    check_supported(eqn, eqn.params["dimensions"] is None)  # otherwise it also transposes
    return graph.add_reshape(x, get_input_shapes(eqn)[0], get_output_shape(eqn))


def _translate_stack(graph: GraphBuilder, eqn: JaxprEqn, *inputs: Tensor) -> Tensor:
    axis = eqn.params["axis"]
    expanded_inputs = [graph.add_node("Unsqueeze", x, [axis]) for x in inputs]
    return graph.add_node("Concat", *expanded_inputs, axis=axis)


def _translate_unstack(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> list[Tensor]:
    axis = eqn.params["axis"]
    return [graph.add_node("Gather", x, np.array(index, np.int64), axis=axis) for index in range(len(eqn.outvars))]


def _translate_split(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))
    return [graph.add_node("Slice", x, [start], [end], [eqn.params["axis"]]) for start, end in bounds]


def _translate_pad(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, padding_value: Tensor) -> Tensor:
    low_padding, high_padding, interior_padding = zip(*eqn.params["padding_config"], strict=True)
    check_supported(eqn, not any(interior_padding))
    return graph.add_node("Pad", x, low_padding + high_padding, padding_value)


SHAPE_RULES: dict[str, TranslationRule] = {
    "dim_as_value": _translate_dim_as_value,
    "iota": _translate_iota,
    "broadcast_in_dim": _translate_broadcast,
    "reshape": _translate_reshape,
    "squeeze": lambda graph, eqn, x: graph.add_reshape(x, get_input_shapes(eqn)[0], get_output_shape(eqn)),
    "transpose": lambda graph, eqn, x: graph.add_transpose(x, eqn.params["permutation"]),
    "concatenate": lambda graph, eqn, *inputs: graph.add_node("Concat", *inputs, axis=eqn.params["dimension"]),
    "stack": _translate_stack,
    "unstack": _translate_unstack,
    "split": _translate_split,
    "tile": lambda graph, eqn, x: graph.add_node("Tile", x, graph.add_shape_vector(eqn.params["reps"])),
    "pad": _translate_pad,
}
