"""Post-training int8 quantisation of an ONNX network, with standard QuantizeLinear and DequantizeLinear nodes.

Activations are uint8 with constant scales, so a result does not depend on the other images in its batch. Weights are
int8, with a scale for each output channel.
"""

import collections
from typing import NamedTuple

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from maha_jax.base.files import create_temporary_directory
from maha_jax.base.progress import create_progress_bar
from maha_jax.export.graph import GraphBuilder
from maha_jax.export.onnx_model import create_graph, load_graph, serialize_graph
from maha_jax.export.session import open_session, run_session

# Without VNNI, x86 adds the products of two adjacent input channels in a saturating int16: 255 × 128 < 2¹⁵.
_MAX_PAIR_SUM = 128
_MAX_WEIGHT = 127
_CHANNEL_ALIGNMENT = 4  # integer kernels pack this many input channels together
_RANGE_MARGIN = 1.1  # for activations beyond the calibration images' range: clipping costs far more than rounding
_SMOOTHING_EXPONENT = 0.7
_CLASS_TOKEN_WEIGHT = 64  # its error reaches the features directly, while attention averages the patches' errors
_DAMPING = 0.01


class _Statistics(NamedTuple):
    """Per-channel statistics of a tensor with d channels, over the calibration images."""

    minimum: np.ndarray  # [d]
    maximum: np.ndarray  # [d]
    mean: np.ndarray  # [d]
    second_moment: np.ndarray  # [d, d]


class _QuantizedInput(NamedTuple):
    """A layer's input x, as `tensor` ≈ (x − `shift`) / `smoothing`, in multiples of `scale`."""

    tensor: str
    scale: np.ndarray  # scalar
    shift: np.ndarray  # [d]
    smoothing: np.ndarray  # [d]


@threadpool_limits.wrap(1, user_api="blas")  # its idle threads would busy-wait between the many small products
def quantize_onnx_model(content: bytes, pixels: np.ndarray) -> bytes:
    """Quantises the convolutions and linear layers of a network from `build_onnx_model`.

    The first layer, and the layers that process a single token, are sensitive and cheap. They stay in float32, with
    weights that are stored as float16.

    Args:
      content: the serialised float32 network.
      pixels: the calibration images, uint8 [n, size, size, 3].

    Returns:
      The serialised network, with the same input and outputs.
    """
    with create_temporary_directory() as directory:  # folds BatchNorm into Conv, and a bias and its MatMul into Gemm
        open_session(content, simplified_path=directory / "model.onnx")
        model = onnx.load(directory / "model.onnx")
    float_graph = load_graph(model, "")
    constants = float_graph.constants
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm") and node.input[1] in constants]
    consumers = collections.defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            consumers[name].append(node)

    def get_activated_output(layer: onnx.NodeProto) -> str:
        has_relu = [node.op_type for node in consumers[layer.output[0]]] == ["Relu"]
        return consumers[layer.output[0]][0].output[0] if has_relu else layer.output[0]

    # A runtime computes a convolution in integers only if its output is quantised too.
    input_names = {layer.input[0] for layer in layers[1:]}
    output_names = {get_activated_output(layer) for layer in layers[1:] if layer.op_type == "Conv"}
    statistics = _collect_statistics(model, sorted(input_names | output_names), pixels)

    graph = create_graph("int8_")
    graph.constants.update(constants)
    quantized_inputs: dict[str, _QuantizedInput] = {}
    for node in model.graph.node:
        is_layer = any(node.output == layer.output for layer in layers)
        if is_layer and node.input[0] in quantized_inputs:
            _quantize_layer(graph, node, quantized_inputs[node.input[0]], statistics[node.input[0]])
        elif is_layer:
            node.input[1] = graph.add_cast(constants[node.input[1]].astype(np.float16), np.float32)
        graph.nodes.append(node)
        name = node.output[0]
        if name in statistics:
            linear_weights = [constants[user.input[1]] for user in consumers[name] if user.op_type == "Gemm"]
            quantized_inputs[name] = _add_quantized_input(graph, name, statistics[name], linear_weights)
            if not linear_weights:  # residual additions read the quantised tensor too
                node.output[0] = graph.nodes[-2].input[0] = f"{name}_float32"
                graph.nodes[-1].output[0] = name
                quantized_inputs[name] = quantized_inputs[name]._replace(tensor=name)
    return serialize_graph(graph, list(model.graph.output), {})


def _collect_statistics(model: onnx.ModelProto, names: list[str], pixels: np.ndarray) -> dict[str, _Statistics]:
    """Returns the statistics of those tensors in `names` that can be quantised, by name."""
    outputs = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in names])
    # Concatenating serialised messages merges them, which appends the outputs.
    session = open_session(model.SerializeToString() + onnx.ModelProto(graph=outputs).SerializeToString())
    statistics: dict[str, _Statistics] = {}
    for image in create_progress_bar("quantising", pixels):
        for name, tensor in run_session(session, image[None], names).items():
            rows = np.moveaxis(tensor, 1, -1).reshape(-1, tensor.shape[1])
            is_token_matrix = tensor.ndim == 2
            if (is_token_matrix and len(rows) == 1) or rows.shape[1] % _CHANNEL_ALIGNMENT:
                continue
            row_weights = np.ones(len(rows), np.float32)
            row_weights[0] = _CLASS_TOKEN_WEIGHT if is_token_matrix else 1
            row_weights /= row_weights.sum() * len(pixels)
            weighted_rows = rows * np.sqrt(row_weights)[:, None]
            minimum, maximum, mean, second_moment = statistics.get(name, (np.inf, -np.inf, 0, 0))
            statistics[name] = _Statistics(
                np.minimum(minimum, rows.min(axis=0)),
                np.maximum(maximum, rows.max(axis=0)),
                mean + row_weights @ rows,
                second_moment + weighted_rows.T @ weighted_rows,
            )
    return statistics


def _add_quantized_input(
    graph: GraphBuilder, tensor: str, statistics: _Statistics, linear_weights: list[np.ndarray]
) -> _QuantizedInput:
    """Appends the nodes that round `tensor` to uint8.

    A few channels of a transformer are far larger than the rest. So if the linear layers with `linear_weights` [d, k]
    read `tensor`, part of each channel's range moves into their weights (SmoothQuant; Xiao et al., 2023).
    """
    minimum, maximum = statistics.minimum, statistics.maximum
    shift, smoothing = np.zeros_like(minimum), np.ones_like(minimum)
    if linear_weights:
        weights = np.abs(np.concatenate(linear_weights, axis=1))
        weight_norms = np.linalg.norm(weights / _floor_magnitudes(weights.max(axis=0)), axis=1)
        if np.median(minimum) < -0.25 * np.median(maximum):  # a one-sided activation, such as GELU, needs no shift
            shift = (minimum + maximum) / 2
            tensor = graph.add_node("Sub", tensor, shift)
        ranges = _floor_magnitudes(np.maximum(maximum - shift, shift - minimum))
        smoothing = ranges**_SMOOTHING_EXPONENT / _floor_magnitudes(weight_norms) ** (1 - _SMOOTHING_EXPONENT)
        tensor = graph.add_node("Mul", tensor, 1 / smoothing)
    lower_bound = _RANGE_MARGIN * np.min((minimum - shift) / smoothing, initial=0)
    upper_bound = _RANGE_MARGIN * np.max((maximum - shift) / smoothing, initial=1e-6)
    scale = np.array((upper_bound - lower_bound) / 255, np.float32)
    zero_point = np.array(np.round(-lower_bound / scale), np.uint8)
    tensor = graph.add_node("QuantizeLinear", tensor, scale, zero_point)
    return _QuantizedInput(graph.add_node("DequantizeLinear", tensor, scale, zero_point), scale, shift, smoothing)


def _floor_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """Returns `magnitudes` with a positive lower bound, so that a dead channel is a valid divisor."""
    return np.maximum(magnitudes, 1e-3 * magnitudes.max() + 1e-12)


def _quantize_layer(graph: GraphBuilder, layer: onnx.NodeProto, x: _QuantizedInput, statistics: _Statistics) -> None:
    """Replaces the inputs of a Conv or a Gemm with `x`, int8 weights, and an int32 bias that cancels the mean error."""
    stored_weights = graph.constants[layer.input[1]]
    is_convolution = layer.op_type == "Conv"
    has_bias = len(layer.input) > 2
    bias = (
        graph.constants[layer.input[2]] if has_bias else np.zeros(stored_weights.shape[not is_convolution], "float32")
    )
    # As [input channels, kernel positions, output channels]. A Conv stores [output, input, height, width].
    weights = np.moveaxis(stored_weights, 0, -1) if is_convolution else stored_weights
    weights = weights.reshape(len(weights), -1, len(bias))
    smoothed_weights = weights * x.smoothing[:, None, None]
    magnitudes = [smoothed_weights, smoothed_weights[::2] + smoothed_weights[1::2]]
    scales = np.max([np.abs(array).max(axis=(0, 1)) for array in magnitudes], axis=0) / _MAX_WEIGHT
    mean_output = bias + statistics.mean @ weights.sum(axis=1)
    scales = np.maximum(scales, (np.abs(mean_output) + 1e-12) / (2**29 * x.scale))  # keeps the bias within int32
    covariance = statistics.second_moment - np.outer(statistics.mean, statistics.mean)
    integer_weights = _round_weights(smoothed_weights / scales, covariance / np.outer(x.smoothing, x.smoothing))
    bias = mean_output - (statistics.mean - x.shift) / x.smoothing @ integer_weights.sum(axis=1) * scales
    if is_convolution:
        integer_weights = np.moveaxis(integer_weights, -1, 0)

    def add_dequantized(values: np.ndarray, scales: np.ndarray, axis: int) -> str:
        return graph.add_node("DequantizeLinear", values, scales, np.zeros(len(scales), values.dtype), axis=axis)

    layer.input[:] = [
        x.tensor,
        add_dequantized(integer_weights.reshape(stored_weights.shape).astype(np.int8), scales, int(not is_convolution)),
        add_dequantized(np.round(bias / (x.scale * scales)).astype(np.int32), x.scale * scales, 0),
    ]


def _round_weights(weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Rounds `weights` [d, ...] to integers, such that rows 2i and 2i + 1 sum to at most `_MAX_PAIR_SUM` in magnitude.

    Rows are rounded in order of decreasing input variance. Each compensates for the errors of the earlier ones, as far
    as the input's `covariance` [d, d] correlates it with them (GPTQ; Frantar et al., 2023).
    """
    order = np.argsort(np.diag(covariance))
    covariance = covariance[np.ix_(order, order)].astype(np.float64)
    damping = _DAMPING * np.abs(np.diag(covariance)).mean() + 1e-12
    cholesky_factor = np.linalg.cholesky(covariance + damping * np.eye(len(order)))
    feedback = np.ascontiguousarray((cholesky_factor / np.diag(cholesky_factor)).T, np.float32)
    rows = weights.reshape(len(weights), -1)
    errors, rounded_rows = np.zeros_like(rows), np.zeros_like(rows)
    for rank, index in reversed(list(enumerate(order))):
        target = rows[index] + feedback[rank, rank + 1 :] @ errors[rank + 1 :]
        paired_row = rounded_rows[index ^ 1]
        target = target.clip(-_MAX_PAIR_SUM - paired_row, _MAX_PAIR_SUM - paired_row)
        rounded_rows[index] = target.clip(-_MAX_WEIGHT, _MAX_WEIGHT).round()
        errors[rank] = rows[index] - rounded_rows[index]
    return rounded_rows.reshape(weights.shape)
