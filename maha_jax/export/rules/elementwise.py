"""Rules for elementwise primitives: arithmetic, comparison, logic, selection and dtype conversion."""

from functools import partial

import numpy as np
from jax.extend.core import JaxprEqn

from maha_jax.export.equations import (
    check_supported,
    get_input_dtype,
    get_input_shapes,
    get_output_dtype,
    make_scalar,
)
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule


def _translate_elementwise(op_type: str, graph: GraphBuilder, eqn: JaxprEqn, *inputs: Tensor) -> Tensor:
    # The runtime fuses a bias with adjacent nodes only if the bias is a vector. Flattening it preserves the rank of
    # the output only if another input, which is not a constant, has that rank.
    has_ranked_variable = any(
        isinstance(x, str) and len(shape) > 0 for x, shape in zip(inputs, get_input_shapes(eqn), strict=True)
    )
    if has_ranked_variable:
        inputs = tuple(map(_flatten_bias, inputs))
    return graph.add_node(op_type, *inputs)


def _flatten_bias(x: Tensor) -> Tensor:
    """Returns a constant of shape [1, ..., 1, d] as [d], and any other tensor unchanged."""
    if isinstance(x, np.ndarray) and x.shape[-1:] == (x.size,):
        return x.ravel()
    return x


def _translate_sub(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, y: Tensor) -> Tensor:
    # The runtime folds BatchNorm's mean into the preceding convolution only if it is applied by an Add.
    if isinstance(y, np.ndarray) and y.dtype.kind == "f":
        return _translate_elementwise("Add", graph, eqn, x, np.asarray(-y))
    return _translate_elementwise("Sub", graph, eqn, x, y)


def _translate_logical(op_type: str, graph: GraphBuilder, eqn: JaxprEqn, *inputs: Tensor) -> Tensor:
    check_supported(eqn, get_output_dtype(eqn) == np.bool)  # on integers, these primitives are bitwise
    return graph.add_node(op_type, *inputs)


def _translate_select(graph: GraphBuilder, eqn: JaxprEqn, condition: Tensor, *cases: Tensor) -> Tensor:
    check_supported(eqn, get_input_dtype(eqn) == np.bool)
    on_false, on_true = cases
    if get_output_dtype(eqn) == np.bool:  # ONNX Runtime's Where does not accept boolean cases
        on_true = graph.add_cast(on_true, np.uint8)
        on_false = graph.add_cast(on_false, np.uint8)
        return graph.add_cast(graph.add_node("Where", condition, on_true, on_false), bool)
    return graph.add_node("Where", condition, on_true, on_false)


ELEMENTWISE_RULES: dict[str, TranslationRule] = {
    # Arithmetic
    "add": partial(_translate_elementwise, "Add"),
    "sub": _translate_sub,
    "mul": partial(_translate_elementwise, "Mul"),
    "div": partial(_translate_elementwise, "Div"),
    "max": partial(_translate_elementwise, "Max"),
    "min": partial(_translate_elementwise, "Min"),
    "neg": partial(_translate_elementwise, "Neg"),
    "abs": partial(_translate_elementwise, "Abs"),
    "sign": partial(_translate_elementwise, "Sign"),
    # Powers and transcendental functions
    "pow": partial(_translate_elementwise, "Pow"),
    "integer_pow": lambda graph, eqn, x: graph.add_node("Pow", x, make_scalar(eqn, eqn.params["y"])),
    "square": lambda graph, eqn, x: graph.add_node("Mul", x, x),
    "sqrt": partial(_translate_elementwise, "Sqrt"),
    "rsqrt": lambda graph, eqn, x: graph.add_node("Reciprocal", graph.add_node("Sqrt", x)),
    "exp": partial(_translate_elementwise, "Exp"),
    "log": partial(_translate_elementwise, "Log"),
    "log1p": lambda graph, eqn, x: graph.add_node("Log", graph.add_node("Add", x, make_scalar(eqn, 1))),
    "erf": partial(_translate_elementwise, "Erf"),
    "erfc": lambda graph, eqn, x: graph.add_node("Sub", make_scalar(eqn, 1), graph.add_node("Erf", x)),
    "tanh": partial(_translate_elementwise, "Tanh"),
    "logistic": partial(_translate_elementwise, "Sigmoid"),
    # Comparison
    "eq": partial(_translate_elementwise, "Equal"),
    "ne": lambda graph, eqn, x, y: graph.add_node("Not", graph.add_node("Equal", x, y)),
    "lt": partial(_translate_elementwise, "Less"),
    "le": partial(_translate_elementwise, "LessOrEqual"),
    "gt": partial(_translate_elementwise, "Greater"),
    "ge": partial(_translate_elementwise, "GreaterOrEqual"),
    "is_finite": lambda graph, eqn, x: graph.add_node("Less", graph.add_node("Abs", x), make_scalar(eqn, np.inf)),
    # Logic and selection
    "and": partial(_translate_logical, "And"),
    "or": partial(_translate_logical, "Or"),
    "not": partial(_translate_logical, "Not"),
    "select_n": _translate_select,
    # Conversion and identity
    "convert_element_type": lambda graph, eqn, x: graph.add_cast(x, eqn.params["new_dtype"]),
    "stop_gradient": lambda graph, eqn, x: x,
    "copy": lambda graph, eqn, x: x,
}
