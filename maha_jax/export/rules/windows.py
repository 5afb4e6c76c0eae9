"""Rules for sliding-window primitives: convolution and pooling.

ONNX requires channels first, so each rule transposes its input and its output. The runtime cancels the transposes
between consecutive layers.
"""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from maha_jax.export.equations import check_supported
from maha_jax.export.graph import GraphBuilder, Tensor, TranslationRule


def _convert_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Converts JAX's (low, high) pair for each axis to ONNX's `pads`: all low values, then all high values."""
    return [int(low) for low, _ in padding] + [int(high) for _, high in padding]


def _translate_convolution(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor, kernel: Tensor) -> Tensor:
    params = eqn.params
    check_supported(eqn, params["batch_group_count"] == 1 and set(params["lhs_dilation"]) == {1})
    input_permutation, kernel_permutation, output_permutation = params["dimension_numbers"]
    output = graph.add_node(
        "Conv",
        graph.add_transpose(x, input_permutation),
        graph.add_transpose(kernel, kernel_permutation),
        strides=params["window_strides"],
        pads=_convert_padding(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.add_transpose(output, np.argsort(output_permutation).tolist())


def _translate_max_pool(graph: GraphBuilder, eqn: JaxprEqn, x: Tensor) -> Tensor:
    """Supports undilated windows over the two spatial axes of [n, height, width, channels]."""
    params = eqn.params
    window_shape = params["window_dimensions"]
    strides = params["window_strides"]
    padding = params["padding"]
    check_supported(eqn, len(window_shape) == 4)
    check_supported(eqn, {*params["base_dilation"], *params["window_dilation"]} == {1})
    for axis in (0, 3):  # the batch and the channels
        check_supported(eqn, window_shape[axis] == 1 and strides[axis] == 1 and padding[axis] == (0, 0))
    x = graph.add_transpose(x, (0, 3, 1, 2))
    output = graph.add_node(
        "MaxPool", x, kernel_shape=window_shape[1:3], strides=strides[1:3], pads=_convert_padding(padding[1:3])
    )
    return graph.add_transpose(output, (0, 2, 3, 1))


WINDOW_RULES: dict[str, TranslationRule] = {
    "conv_general_dilated": _translate_convolution,
    "reduce_window_max": _translate_max_pool,
}
