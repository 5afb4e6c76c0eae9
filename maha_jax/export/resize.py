"""ONNX nodes that resize and crop a batch of images as Pillow does in the library's preprocessing.

Each axis is resampled by a matrix product, with weights computed from the input's shape. ONNX's Resize operator is not
portable: OpenVINO 2026.5 ignores its `antialias` attribute, and so returns other pixels for any image that shrinks.
"""

import functools

import numpy as np

from maha_jax.data.pixels import Preprocessing
from maha_jax.export.graph import GraphBuilder

_HEIGHT_AXIS = 1
_WIDTH_AXIS = 2
_make_float = functools.partial(np.array, dtype=np.float32)


def add_preprocessing(graph: GraphBuilder, images: str, preprocessing: Preprocessing) -> str:
    """Appends the nodes that turn images of any size into the network's input.

    Args:
      graph: the graph to extend.
      images: the name of a uint8 tensor [n, height, width, 3].
      preprocessing: the target `size`, the `fit` and the `interpolation`.

    Returns:
      The name of a uint8 tensor [n, size, size, 3].
    """
    size = preprocessing.size
    sides = graph.add_node("Shape", images, start=1, end=3)
    # Pillow 13 resizes the height first if it shrinks by over twice as much as the width. The order changes the result
    # wherever a bicubic overshoot is clipped between the passes.
    height_excess, width_excess = (graph.add_node("Sub", graph.add_node("Gather", sides, [i]), [size]) for i in (0, 1))
    excess_threshold = graph.add_node("Max", graph.add_node("Mul", width_excess, [2]), [0])
    is_height_first = graph.add_node("Greater", height_excess, excess_threshold)

    def add_passes(input_sides: str, *axes: int) -> str:
        input_images = graph.add_node("Slice", images, [0, 0], input_sides, [_HEIGHT_AXIS, _WIDTH_AXIS])
        pixels = graph.add_cast(graph.add_transpose(input_images, (0, 3, 1, 2)), np.float32)
        for axis in axes:
            weights = _add_filter_weights(graph, input_sides, axis, preprocessing)
            operands = (weights, pixels) if axis == _HEIGHT_AXIS else (pixels, graph.add_transpose(weights, (1, 0)))
            pixels = graph.add_node("Add", graph.add_node("MatMul", *operands), _make_float(0.5))
            pixels = graph.add_node("Clip", graph.add_node("Floor", pixels), _make_float(0), _make_float(255))
        return pixels

    # OpenVINO's If can return uninitialised memory. So both orders execute, and the unused one resizes a single pixel.
    height_first = add_passes(graph.add_node("Where", is_height_first, sides, [1]), _HEIGHT_AXIS, _WIDTH_AXIS)
    width_first = add_passes(graph.add_node("Where", is_height_first, [1], sides), _WIDTH_AXIS, _HEIGHT_AXIS)
    pixels = graph.add_cast(graph.add_node("Where", is_height_first, height_first, width_first), np.uint8)
    pixels = graph.add_node("Transpose", pixels, perm=[0, 2, 3, 1])
    return graph.add_node("Reshape", pixels, [-1, size, size, 3])  # the optimiser cannot infer this static shape


def _add_filter_weights(graph: GraphBuilder, sides: str, axis: int, preprocessing: Preprocessing) -> str:
    """Returns the float32 matrix [size, length] that resizes `axis` of an image with `sides`, and crops its centre."""
    size = preprocessing.size
    length = graph.add_node("Gather", sides, [axis - _HEIGHT_AXIS])
    short_side = graph.add_node("ReduceMin", sides)
    reference_length = length if preprocessing.fit == "whole" else short_side
    resized_length = graph.add_node("Div", graph.add_node("Mul", length, [size]), reference_length)
    # Half of the excess, rounded half to even like `round` in `compute_centre_box`.
    excess = graph.add_node("Sub", resized_length, [size])
    crop_start = graph.add_node("Add", excess, graph.add_node("Mod", graph.add_node("Div", excess, [2]), [2]))
    crop_start = graph.add_node("Div", crop_start, [2])

    def add_pixel_centres(indices: str, pixel_size: str) -> str:
        return graph.add_node("Mul", graph.add_node("Add", graph.add_node("Mul", indices, [2]), [1]), pixel_size)

    # Coordinates are integers, in units of 1 / (2 × resized_length) input pixels, so that they are exact even where a
    # runtime lowers the floating-point precision.
    input_indices = graph.add_node("Range", np.array(0), graph.add_node("Squeeze", length, [0]), np.array(1))
    output_indices = graph.add_node("Add", np.arange(size)[:, None], crop_start)
    offsets = graph.add_node(
        "Sub", add_pixel_centres(input_indices, resized_length), add_pixel_centres(output_indices, length)
    )
    filter_scale = graph.add_node("Mul", graph.add_node("Max", length, resized_length), [2])
    distances = graph.add_node("Div", graph.add_cast(offsets, np.float32), graph.add_cast(filter_scale, np.float32))
    distances = graph.add_node("Max", distances, graph.add_node("Neg", distances))  # OpenVINO may drop an Abs of shapes
    weights = _add_filter(graph, distances, preprocessing.interpolation)
    return graph.add_node("Div", weights, graph.add_node("ReduceSum", weights, [1]))


def _add_filter(graph: GraphBuilder, distances: str, interpolation: str) -> str:
    """Returns the triangle filter, or the cubic filter with a = −0.5 (Keys, 1981), at non-negative `distances`."""

    def add_ramp(support: int) -> str:
        return graph.add_node("Relu", graph.add_node("Sub", _make_float(support), distances))

    def add_cubic_term(support: int, quadratic_coefficient: float, cubic_coefficient: float) -> str:
        ramp = add_ramp(support)
        factor = graph.add_node("Mul", ramp, _make_float(cubic_coefficient))
        factor = graph.add_node("Add", factor, _make_float(quadratic_coefficient))
        return graph.add_node("Mul", graph.add_node("Mul", ramp, ramp), factor)

    if interpolation == "bilinear":
        return add_ramp(1)
    # The piecewise cubic, as a sum of truncated powers.
    return graph.add_node("Add", add_cubic_term(2, -0.5, 0.5), add_cubic_term(1, 1, -2))
