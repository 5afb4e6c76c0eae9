"""2D convolution: XLA's on accelerators, and mostly matrix products on the CPU.

XLA's CPU backend is fast at matrix products and slow at convolution gradients. On the CPU, activations therefore have
the layout [h, w, n, c], in which a linear map along h or w is one product with no copy. 3×3 convolutions at stride 1
use Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), which needs a quarter of the multiplications; the others use im2col.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from maha_jax.base.types import Array, Tree

_TILE_SIZE = 4  # Winograd's outputs per tile, along one axis
_POINT_COUNT = 6  # Winograd's interpolation points, along one axis
_GRADIENT_CHUNK_SIZE = 1024  # rows per partial kernel gradient: few enough that their transpose fits in the CPU cache
_MIN_MATMUL_CHANNELS = 8  # with fewer input channels, XLA's convolution is the faster forward pass
_MIN_BFLOAT16_CHANNELS = 128  # products with fewer input channels are memory-bound, so a cast would only add a pass
_XLA_FULL_SPEED_CHANNELS = 32  # the output channels that XLA's CPU convolution needs to run at full speed
_MAX_FUSED_TRANSFORM_PIXELS = 64  # up to this image area, one 2D transform is faster than two 1D transforms


class _Transforms(NamedTuple):
    """A Winograd transform for each spatial axis."""

    vertical: np.ndarray  # [6, tiles, h]
    horizontal: np.ndarray  # [6, tiles, w]


def get_spatial_axes(platform: str) -> tuple[int, int]:
    """Return the height and width axes of the layout that `convolve_2d` uses on `platform`. Channels are last."""
    return (0, 1) if platform == "cpu" else (1, 2)


def convolve_2d(x: jax.Array, kernel: jax.Array, stride: int, platform: str, precision: str) -> jax.Array:
    """Cross-correlate `x` with `kernel`, with size // 2 zeros of padding on each side.

    Args:
        x: [h, w, n, in] on the CPU, and [n, h, w, in] on accelerators.
        kernel: [size, size, in, out].
        stride: The stride along both spatial axes.
        platform: "cpu", or an accelerator's name.
        precision: "float32" or "bfloat16". Accelerators compute in this dtype and return it. The CPU always returns
            float32, and rounds only the operands of products with at least 128 input channels.

    Returns:
        An array with the layout of `x` and `out` channels.
    """
    dtype = jnp.dtype(precision)
    kernel_size, _, input_channels, _ = kernel.shape
    if platform != "cpu":
        return _convolve_xla(x.astype(dtype), kernel.astype(dtype), stride, "NHWC")
    if input_channels < _MIN_BFLOAT16_CHANNELS:
        dtype = jnp.dtype(jnp.float32)
    if kernel_size == 3 and stride == 1 and input_channels >= _MIN_MATMUL_CHANNELS:
        return _convolve_winograd(x, kernel, dtype)
    return _convolve_im2col(x, kernel, stride, dtype)


def _convolve_xla(x: jax.Array, kernel: jax.Array, stride: int, layout: str) -> jax.Array:
    padding = len(kernel) // 2
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=(layout, "HWIO", layout),
        precision="highest" if x.dtype == jnp.float32 else None,
    )


def _multiply_matrices(a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Return a @ b, with the operands rounded to `dtype` and accumulation in float32."""
    batch_shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = jnp.broadcast_to(a, batch_shape + a.shape[-2:])
    b = jnp.broadcast_to(b, batch_shape + b.shape[-2:])
    if dtype != jnp.float32:
        # The barrier stops XLA from folding a transpose into the product: bfloat16 is fast only without one.
        a, b = jax.lax.optimization_barrier((a.astype(dtype), b.astype(dtype)))
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _sum_outer_products(a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Return aᵀb [i, j] for `a` [rows, i] and `b` [rows, j]."""
    if a.shape[1] > b.shape[1]:  # a transpose is slow, so apply it to the smaller operand
        return _sum_outer_products(b, a, dtype).T
    chunk_count, remainder = divmod(len(a), _GRADIENT_CHUNK_SIZE)
    if remainder or chunk_count < 8:
        return _multiply_matrices(a.T, b, dtype)
    a_chunks = a.reshape(chunk_count, _GRADIENT_CHUNK_SIZE, -1)
    b_chunks = b.reshape(chunk_count, _GRADIENT_CHUNK_SIZE, -1)
    return _sum_batched_products(a_chunks, b_chunks, 0, dtype)


def _sum_batched_products(a: jax.Array, b: jax.Array, axis: int, dtype: DTypeLike) -> jax.Array:
    """Return aᵀb, summed over the batch axis `axis`."""
    # The barrier stops XLA from fusing the sum into the product, which is up to three times slower.
    return jax.lax.optimization_barrier(_multiply_matrices(a.mT, b, dtype)).sum(axis=axis)


def _convolve_dilated(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Apply XLA's convolution at stride 1 to `x` [h, w, n, c], without a transpose.

    The batch axis is merged into the width, and the kernel is dilated so that it skips the other images.
    """
    height, width, image_count, _ = x.shape
    kernel_size, _, input_channels, output_channels = kernel.shape
    # To reach enough output channels, pack several images along the channel axis and make the kernel block-diagonal.
    pack_size = math.gcd(image_count, max(_XLA_FULL_SPEED_CHANNELS // output_channels, 1))
    packed_kernel = jnp.einsum("hwio,ab->hwaibo", kernel, np.eye(pack_size, dtype=np.float32))
    dilation = image_count // pack_size
    padding = kernel_size // 2
    y = jax.lax.conv_general_dilated(
        x.reshape(1, height, width * dilation, pack_size * input_channels),
        packed_kernel.reshape(kernel_size, kernel_size, pack_size * input_channels, pack_size * output_channels),
        (1, 1),
        [(padding, padding), (padding * dilation, padding * dilation)],
        rhs_dilation=(1, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(height, width, image_count, output_channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_im2col(x: jax.Array, kernel: jax.Array, stride: int, dtype: DTypeLike) -> jax.Array:
    # This body runs only without a gradient. With few channels, patches are worth extracting only if one reuses them.
    if kernel.shape[2] < _MIN_MATMUL_CHANNELS:
        return _convolve_dilated(x, kernel) if stride == 1 else _convolve_xla(x, kernel, stride, "HWNC")
    return _run_im2col_forward(x, kernel, stride, dtype)[0]


def _extract_patches(x: jax.Array, kernel_size: int, stride: int) -> jax.Array:
    """Return the patches [h', w', n, kernel_size² · c] of `x` [h, w, n, c]."""
    height, width, image_count, channels = x.shape
    padding = kernel_size // 2
    padded = jnp.pad(x, [(padding, padding)] * 2 + [(0, 0)] * 2)
    strides = (stride, stride, 1, 1)
    shifted_inputs = [
        jax.lax.slice(padded, (top, left, 0, 0), (top + height, left + width, image_count, channels), strides)
        for top in range(kernel_size)
        for left in range(kernel_size)
    ]
    return jnp.concatenate(shifted_inputs, axis=-1)


def _flatten_to_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _run_im2col_forward(x: jax.Array, kernel: jax.Array, stride: int, dtype: DTypeLike) -> tuple[jax.Array, Tree]:
    patches = _extract_patches(x.astype(dtype), len(kernel), stride)
    y = _multiply_matrices(_flatten_to_matrix(patches), _flatten_to_matrix(kernel), dtype)
    return y.reshape(*patches.shape[:3], -1), (x, patches, kernel)


def _run_im2col_backward(stride: int, dtype: DTypeLike, residuals: Tree, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, patches, kernel = residuals
    dpatches = _multiply_matrices(_flatten_to_matrix(dy), _flatten_to_matrix(kernel).T, dtype).reshape(patches.shape)
    _, patches_vjp = jax.vjp(lambda x: _extract_patches(x, len(kernel), stride), x)
    (dx,) = patches_vjp(dpatches)
    dkernel = _sum_outer_products(_flatten_to_matrix(patches), _flatten_to_matrix(dy), dtype)
    return dx, dkernel.reshape(kernel.shape)


_convolve_im2col.defvjp(_run_im2col_forward, _run_im2col_backward)


@functools.cache
def _build_toom_cook_matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (Bᵀ [6, 6], G [6, 3], A [6, 4]) such that Aᵀ((G g) ⊙ (Bᵀ x)) correlates x [6] with g [3]."""
    # The sixth point is ∞. These points amplify rounding errors less than the usual 0, ±1, ±2.
    points = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])

    def build_vandermonde(term_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    return np.linalg.inv(build_vandermonde(_POINT_COUNT)).T, build_vandermonde(3), build_vandermonde(_TILE_SIZE)


@functools.cache
def _build_axis_transforms(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Bᵀ and A for an axis of `length` pixels, each [6, tiles, length], including tile overlap and padding."""
    tile_count = math.ceil(length / _TILE_SIZE)
    b_transposed, _, a = _build_toom_cook_matrices()
    input_transform, output_transform = np.zeros((2, _POINT_COUNT, tile_count, tile_count * _TILE_SIZE + 2), np.float32)
    for tile_index in range(tile_count):
        start = tile_index * _TILE_SIZE
        input_transform[:, tile_index, start : start + _POINT_COUNT] = b_transposed
        output_transform[:, tile_index, start : start + _TILE_SIZE] = a
    return input_transform[..., 1 : length + 1], output_transform[..., :length]


def _build_image_transforms(height: int, width: int) -> tuple[_Transforms, _Transforms]:
    """Return the input transforms (Bᵀ) and the output transforms (A)."""
    vertical_input, vertical_output = _build_axis_transforms(height)
    horizontal_input, horizontal_output = _build_axis_transforms(width)
    return _Transforms(vertical_input, horizontal_input), _Transforms(vertical_output, horizontal_output)


def _fuse_transforms(transforms: _Transforms) -> np.ndarray | None:
    """Return both axes' transforms as one matrix, or None if the image is too large for that to be faster."""
    pixel_count = transforms.vertical.shape[-1] * transforms.horizontal.shape[-1]
    if pixel_count > _MAX_FUSED_TRANSFORM_PIXELS:
        return None
    return np.einsum("ath,bsw->abtshw", transforms.vertical, transforms.horizontal).reshape(-1, pixel_count)


def _transform_to_points(x: jax.Array, transforms: _Transforms) -> jax.Array:
    """Transform `x` [h, w, n, c] to the Winograd domain, [6, tile groups, 6, rows, c]."""
    height, width, _, channels = x.shape
    fused_transform = _fuse_transforms(transforms)
    if fused_transform is not None:
        y = _multiply_matrices(fused_transform, x.reshape(height * width, -1))
        return y.reshape(_POINT_COUNT, 1, _POINT_COUNT, -1, channels)
    y = _multiply_matrices(transforms.vertical.reshape(-1, height), x.reshape(height, -1))
    y = _multiply_matrices(transforms.horizontal.reshape(-1, width), y.reshape(len(y), width, -1))
    return y.reshape(*transforms.vertical.shape[:2], _POINT_COUNT, -1, channels)


def _transform_from_points(y: jax.Array, transforms: _Transforms) -> jax.Array:
    """Apply the transpose of `_transform_to_points`, which gives [h, w, n, c]."""
    height = transforms.vertical.shape[-1]
    width = transforms.horizontal.shape[-1]
    fused_transform = _fuse_transforms(transforms)
    if fused_transform is not None:
        x = _multiply_matrices(fused_transform.T, y.reshape(len(fused_transform), -1))
    else:
        vertical = transforms.vertical.reshape(-1, height)
        horizontal = transforms.horizontal.reshape(-1, width)
        x = _multiply_matrices(vertical.T, y.reshape(len(vertical), -1))
        x = _multiply_matrices(horizontal.T, x.reshape(height, len(horizontal), -1))
    return x.reshape(height, width, -1, y.shape[-1])


def _build_kernel_transform() -> np.ndarray:
    """Return G ⊗ G [36, 9]."""
    _, g, _ = _build_toom_cook_matrices()
    return np.kron(g, g).astype(np.float32)


def _transform_kernel(kernel: jax.Array) -> jax.Array:
    """Transform `kernel` [3, 3, in, out] to the Winograd domain, [6, 1, 6, in, out]."""
    kernel_points = _multiply_matrices(_build_kernel_transform(), kernel.reshape(9, -1))
    return kernel_points.reshape(_POINT_COUNT, 1, _POINT_COUNT, *kernel.shape[2:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_winograd(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> jax.Array:
    # This body runs only without a gradient. Unless one reuses the transforms, they need more channels to break even.
    height, _, _, channels = x.shape
    if channels < 8 * height:
        return _convolve_dilated(x, kernel)
    return _run_winograd_forward(x, kernel, dtype)[0]


def _has_few_channels(x: jax.Array) -> bool:
    """Return whether the transforms, whose cost grows with the height of `x`, cost more than they save."""
    height, _, _, channels = x.shape
    return channels < 2 * height or channels <= 32


def _run_winograd_forward(x: jax.Array, kernel: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, Tree]:
    input_transforms, output_transforms = _build_image_transforms(*x.shape[:2])
    x_points = _transform_to_points(x, input_transforms)
    if _has_few_channels(x):
        y = _convolve_dilated(x, kernel)
    else:
        y_points = _multiply_matrices(x_points, _transform_kernel(kernel), dtype)
        y = _transform_from_points(y_points, output_transforms)
    return y, (x_points, kernel)


def _run_winograd_backward(dtype: DTypeLike, residuals: Tree, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_points, kernel = residuals
    input_transforms, output_transforms = _build_image_transforms(*dy.shape[:2])
    dy_points = _transform_to_points(dy, output_transforms)
    if _has_few_channels(dy):
        dx = _convolve_dilated(dy, kernel[::-1, ::-1].mT)
    else:
        dx_points = _multiply_matrices(dy_points, _transform_kernel(kernel.mT), dtype)
        dx = _transform_from_points(dx_points, input_transforms)
    dkernel_points = _sum_batched_products(x_points, dy_points, 1, dtype)
    dkernel = _multiply_matrices(_build_kernel_transform().T, dkernel_points.reshape(_POINT_COUNT**2, -1))
    return dx, dkernel.reshape(kernel.shape)


_convolve_winograd.defvjp(_run_winograd_forward, _run_winograd_backward)
