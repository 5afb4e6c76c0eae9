"""Rules that replace a whole `jax.jit` function with one of the runtime's fused kernels, which are faster.

A function is matched by its name alone, so it must have the signature and the semantics of its rule.
"""

import math

from jax.extend.core import JaxprEqn

from maha_jax.export.equations import make_scalar
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule


def _translate_exact_gelu(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    """Computes x * (erf(x / √2) + 1) * 0.5. The runtime's pattern matcher requires this order of operations."""
    erf = graph.add_node("Erf", graph.add_node("Div", x, make_scalar(eqn, math.sqrt(2))))
    product = graph.add_node("Mul", x, graph.add_node("Add", erf, make_scalar(eqn, 1)))
    return graph.add_node("Mul", product, make_scalar(eqn, 0.5))


def _translate_layer_norm(
    graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, scale: Tensor, bias: Tensor, epsilon: Tensor
) -> Tensor:
    """Normalises over the last axis. `epsilon` must be a constant."""
    return graph.add_node("LayerNormalization", x, scale, bias, epsilon=float(epsilon))


def _translate_attention(graph: GraphBuilder, eqn: JaxprEqn, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Computes softmax(queries @ keys) @ values. `keys` is already transposed, and no scale is applied."""
    weights = graph.add_node("Softmax", graph.add_node("MatMul", queries, keys))
    return graph.add_node("MatMul", weights, values)


FUSED_RULES: dict[str, TranslationRule] = {
    "relu": lambda graph, eqn, x: graph.add_node("Relu", x),
    "exact_gelu": _translate_exact_gelu,
    "layer_norm": _translate_layer_norm,
    "attention": _translate_attention,
}
