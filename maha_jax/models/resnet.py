"""ResNets (He et al., 2016) with the padding and initialisation of OpenOOD's CIFAR networks.

Both stems use that uniform initialisation, whereas torchvision's ImageNet networks sample from a normal distribution.
The module-level functions implement `BackboneInterface`.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.types import Tree
from maha_jax.models.backbones import BACKBONES, BackboneSettings, ForwardMode, normalize_pixels
from maha_jax.models.convolution import convolve_2d, get_spatial_axes
from maha_jax.models.initializers import sample_uniform_weights
from maha_jax.models.pretrained import convert_tensors

_PYTORCH_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def _apply_max_pool(x: jax.Array, spatial_axes: tuple[int, int]) -> jax.Array:
    """Max-pool non-negative `x` with a 3×3 window at stride 2.

    It is written with slices, so that its gradient avoids XLA's slow select-and-scatter.
    """
    for axis in spatial_axes:
        length = x.shape[axis]
        padded = jnp.pad(x, [(1, 1) if index == axis else (0, 0) for index in range(x.ndim)])
        shifted_inputs = (jax.lax.slice_in_dim(padded, start, start + length, 2, axis) for start in range(3))
        x = functools.reduce(jnp.maximum, shifted_inputs)
    return x


class ConvNorm(nn.Module):
    """A convolution without bias, then BatchNorm."""

    channels: int
    kernel_size: int
    stride: int
    make_norm: Callable[..., nn.Module]
    mode: ForwardMode

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.channels)
        kernel = self.param("kernel", nn.initializers.zeros, kernel_shape)  # `init_variables` samples it
        y = convolve_2d(x, kernel, self.stride, self.mode.platform, self.mode.precision)
        return self.make_norm(name="norm", dtype=y.dtype)(y)


class ResidualBlock(nn.Module):
    """A basic or bottleneck residual block."""

    channels: int
    stride: int
    is_bottleneck: bool
    make_conv: Callable[..., nn.Module]  # (channels, kernel_size, stride) -> ConvNorm

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.is_bottleneck:
            y = nn.relu(self.make_conv(self.channels, 1, 1, name="conv1")(x))
            y = nn.relu(self.make_conv(self.channels, 3, self.stride, name="conv2")(y))
            y = self.make_conv(4 * self.channels, 1, 1, name="conv3")(y)
        else:
            y = nn.relu(self.make_conv(self.channels, 3, self.stride, name="conv1")(x))
            y = self.make_conv(self.channels, 3, 1, name="conv2")(y)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = self.make_conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A ResNet from uint8 pixels [n, h, w, 3] to float32 features [n, d].

    In training, frozen stages use their running BatchNorm statistics. With `settings.frozen_norm`, all stages do.
    """

    settings: BackboneSettings
    mode: ForwardMode

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        settings = self.settings
        spatial_axes = get_spatial_axes(self.mode.platform)
        is_bottleneck = settings.dim > 8 * settings.width

        def make_conv_factory(stage: int) -> Callable[..., nn.Module]:
            make_norm = functools.partial(
                nn.BatchNorm,
                use_running_average=not self.mode.train or settings.frozen_norm or stage < settings.frozen_stages,
                momentum=settings.norm_momentum,
                axis_name=self.mode.axis_name,
            )
            return functools.partial(ConvNorm, make_norm=make_norm, mode=self.mode)

        x = jnp.moveaxis(normalize_pixels(settings, pixels), (1, 2), spatial_axes)
        make_stem_conv = make_conv_factory(0)
        if settings.stem == "imagenet":
            x = nn.relu(make_stem_conv(settings.width, kernel_size=7, stride=2, name="stem")(x))
            x = _apply_max_pool(x, spatial_axes)
        else:
            x = nn.relu(make_stem_conv(settings.width, kernel_size=3, stride=1, name="stem")(x))
        for stage, block_count in enumerate(BACKBONES[settings.architecture].stage_depths, 1):
            channels = settings.width * 2 ** (stage - 1)
            make_conv = make_conv_factory(stage)
            for block_index in range(block_count):
                stride = 2 if stage > 1 and block_index == 0 else 1
                x = ResidualBlock(channels, stride, is_bottleneck, make_conv, name=f"block{stage}_{block_index}")(x)
        return x.mean(axis=spatial_axes, dtype=jnp.float32)


def get_variable_shapes(settings: BackboneSettings) -> Tree:
    """Return the variables' pytree, with a `jax.ShapeDtypeStruct` at each leaf."""
    # Every platform has the same variables, and the accelerators' graph is faster to trace.
    module = ResNet(settings, ForwardMode("gpu"))
    return jax.eval_shape(lambda: module.init(jax.random.key(0), jnp.zeros((1, 8, 8, 3), jnp.uint8)))


def init_variables(settings: BackboneSettings, rng: np.random.Generator) -> Tree:
    """Return variables with random kernels, and with BatchNorm as the identity."""

    def init_leaf(path: Tree, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key == "kernel":
            return sample_uniform_weights(rng, leaf.shape)
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)

    return jax.tree.map_with_path(init_leaf, get_variable_shapes(settings))


def apply_backbone(
    settings: BackboneSettings, variables: Tree, inputs: jax.Array, mode: ForwardMode, keys: jax.Array | None = None
) -> tuple[jax.Array, Tree]:
    """Return the features [n, d] of uint8 `inputs` [n, h, w, 3], and the updated `batch_stats`. `keys` is unused."""
    features, updated_variables = ResNet(settings, mode).apply(variables, inputs, mutable="batch_stats")
    return features, updated_variables["batch_stats"]


def apply_frozen_layers(settings: BackboneSettings, variables: Tree, pixels: jax.Array) -> jax.Array:
    """Return `pixels` unchanged: a ResNet's activations are larger than the image, so they are not cached."""
    return pixels


def has_frozen_features(settings: BackboneSettings) -> bool:
    """Return False: a ResNet has no frozen activations to pool."""
    return False


def select_trainable_params(settings: BackboneSettings, params: Tree) -> Tree:
    """Return the top-level entries of `params` after the first `settings.frozen_stages` stages."""
    return {name: subtree for name, subtree in params.items() if _parse_stage(name) >= settings.frozen_stages}


def _parse_stage(module_name: str) -> int:
    """Return the stage of a module named "stem" (0) or "block{stage}_{index}"."""
    return 0 if module_name == "stem" else int(module_name[len("block")])


def get_hidden_kernel_mask(params: Tree) -> Tree:
    """Return a boolean per leaf of `params`: True for the convolution kernels after the stem."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.ndim == 4 and path[0].key != "stem", params)


def load_variables(settings: BackboneSettings, tensors: dict[str, np.ndarray]) -> Tree:
    """Convert `tensors` with timm's or torchvision's names to variables, without their classifier layer.

    Raises:
        InputError: If the tensors do not match `settings`.
    """
    backbone_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("fc.")}
    return convert_tensors(get_variable_shapes(settings), backbone_tensors, _get_pytorch_name)


def _get_pytorch_name(path: tuple[str, ...]) -> str:
    """Map a variable's path, such as ("params", "block2_0", "conv1", "norm", "scale"), to "layer2.0.bn1.weight"."""
    _, module_name, *subpath = path
    if module_name == "stem":
        conv_name, norm_name = "conv1", "bn1"
    else:
        block_name = module_name.replace("block", "layer").replace("_", ".")
        layer_name = subpath[0]
        if layer_name == "shortcut":
            conv_name, norm_name = f"{block_name}.downsample.0", f"{block_name}.downsample.1"
        else:
            conv_name, norm_name = f"{block_name}.{layer_name}", f"{block_name}.{layer_name.replace('conv', 'bn')}"
    if "norm" in subpath:
        return f"{norm_name}.{_PYTORCH_NORM_NAMES[subpath[-1]]}"
    return f"{conv_name}.weight"
