"""Rules for reductions over whole axes, including argmax, argmin and top-k."""

from functools import partial

import numpy as np
from jax.extend.core import JaxprEqn

from maha_jax.export.equations import get_output_dtype
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule


def _translate_reduction(op_type: str, graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    return graph.add_node(op_type, x, eqn.params["axes"], keepdims=0, noop_with_empty_axes=1)


def _translate_extremum(op_type: str, graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    if get_output_dtype(eqn) != np.bool:
        return _translate_reduction(op_type, graph, eqn, x)
    # ReduceMax and ReduceMin do not accept booleans in this opset.
    reduced = _translate_reduction(op_type, graph, eqn, graph.add_cast(x, np.int32))
    return graph.add_cast(reduced, bool)


def _translate_arg_reduction(op_type: str, graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    indices = graph.add_node(op_type, x, axis=eqn.params["axes"][0], keepdims=0)
    return graph.add_cast(indices, eqn.params["index_dtype"])


def _translate_top_k(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> list[Tensor]:
    values = graph.add_node("TopK", x, [eqn.params["k"]], axis=eqn.params["axis"])
    indices = f"{values}_indices"
    graph.nodes[-1].output.append(indices)
    return [values, graph.add_cast(indices, np.int32)]


REDUCTION_RULES: dict[str, TranslationRule] = {
    "reduce_sum": partial(_translate_reduction, "ReduceSum"),
    "reduce_max": partial(_translate_extremum, "ReduceMax"),
    "reduce_min": partial(_translate_extremum, "ReduceMin"),
    "reduce_or": partial(_translate_extremum, "ReduceMax"),
    "reduce_and": partial(_translate_extremum, "ReduceMin"),
    "argmax": partial(_translate_arg_reduction, "ArgMax"),
    "argmin": partial(_translate_arg_reduction, "ArgMin"),
    "top_k": _translate_top_k,
}
