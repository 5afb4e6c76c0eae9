"""The CPU convolution and its gradients, checked against XLA's."""

import jax
import numpy as np
import pytest

from maha_jax.models.convolution import convolve_2d

pytestmark = pytest.mark.device


@pytest.mark.parametrize(
    ("height", "width", "image_count", "input_channels", "output_channels", "kernel_size", "stride", "precision"),
    [
        (32, 32, 8, 3, 8, 3, 1, "float32"),  # a stem, with enough rows to sum its kernel gradient in chunks
        (16, 16, 6, 8, 8, 3, 1, "float32"),  # few channels, so images are packed along the channel axis
        (16, 16, 3, 16, 16, 3, 1, "float32"),  # few channels, and an odd batch size
        (14, 10, 2, 128, 40, 3, 1, "float32"),  # Winograd with one transform per axis, and partial tiles
        (8, 8, 3, 64, 64, 3, 1, "float32"),  # Winograd with the fused 2D transform
        (1, 1, 5, 64, 64, 3, 1, "float32"),
        (7, 8, 2, 8, 16, 3, 2, "float32"),
        (7, 8, 2, 8, 16, 1, 2, "float32"),
        (4, 4, 2, 8, 16, 1, 1, "float32"),
        (15, 16, 2, 3, 8, 7, 2, "float32"),
        (8, 8, 2, 128, 128, 3, 1, "bfloat16"),
        (8, 8, 2, 128, 128, 3, 2, "bfloat16"),
    ],
)
def test_cpu_convolution_matches_xla(
    height, width, image_count, input_channels, output_channels, kernel_size, stride, precision
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(height, width, image_count, input_channels)).astype(np.float32)
    kernel = rng.normal(size=(kernel_size, kernel_size, input_channels, output_channels)).astype(np.float32)

    def convolve_reference(x, kernel):
        padding = [(kernel_size // 2, kernel_size // 2)] * 2
        layouts = ("HWNC", "HWIO", "HWNC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layouts)

    dy = rng.normal(size=jax.eval_shape(convolve_reference, x, kernel).shape).astype(np.float32)

    def compute_outputs_and_gradients(convolve):
        def run_forward_and_backward(x, kernel, dy):
            y, vjp = jax.vjp(convolve, x, kernel)
            return convolve(x, kernel), y, *vjp(dy)  # without a gradient, the forward pass takes another code path

        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(run_forward_and_backward)(x, kernel, dy)

    actual_arrays = compute_outputs_and_gradients(lambda x, kernel: convolve_2d(x, kernel, stride, "cpu", precision))
    expected_arrays = compute_outputs_and_gradients(convolve_reference)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert relative_error < (3e-6 if precision == "float32" else 0.02)
