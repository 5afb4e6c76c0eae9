"""The table of backbones, their settings, and the interface that each one implements.

An implementation is imported on first use, so that validating a config does not import Flax.
"""

import importlib
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.types import Array, Tree


class BackboneSettings(NamedTuple):
    """A backbone's architecture, input normalisation and frozen layers. docs/config.md describes each field."""

    architecture: str = "resnet18"
    width: int = 64
    stem: str = "cifar"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    frozen_stages: int = 0  # from 0 to 5; the stem counts as the first stage
    frozen_norm: bool = False
    norm_momentum: float = 0.9
    image_size: int = 32
    kept_patches: float = 1.0  # the fraction of a transformer's patches that a training step uses

    @property
    def dim(self) -> int:
        """The feature dimension, d."""
        return BACKBONES[self.architecture].features_per_width * self.width

    @property
    def implementation(self) -> "BackboneInterface":
        """The Python module that implements `architecture`."""
        module_name = BACKBONES[self.architecture].module_name
        return cast(BackboneInterface, importlib.import_module(f"maha_jax.models.{module_name}"))


def normalize_pixels(settings: BackboneSettings, pixels: jax.Array) -> jax.Array:
    """Scale uint8 `pixels` [..., 3] to float32 in [0, 1], then standardise them by `settings.mean` and `std`."""
    return (pixels.astype(jnp.float32) / 255 - jnp.array(settings.mean)) / jnp.array(settings.std)


class ForwardMode(NamedTuple):
    """The options of one forward pass. A backbone's variables are the same in every mode."""

    platform: str  # "cpu", or an accelerator's name
    train: bool = False
    precision: str = "float32"
    axis_name: str | None = None  # the mesh axis over which batch statistics are averaged


class BackboneInterface(Protocol):
    """The functions that a backbone's module defines. `variables` is a dict of `params` and `batch_stats`."""

    def get_variable_shapes(self, settings: BackboneSettings) -> Tree:
        """Return the variables' pytree, with a `jax.ShapeDtypeStruct` at each leaf."""

    def init_variables(self, settings: BackboneSettings, rng: np.random.Generator) -> Tree:
        """Return randomly initialised variables, as host arrays."""

    def load_variables(self, settings: BackboneSettings, tensors: dict[str, np.ndarray]) -> Tree:
        """Convert pretrained `tensors` to variables. Raise InputError if they do not match `settings`."""

    def apply_backbone(
        self,
        settings: BackboneSettings,
        variables: Tree,
        inputs: jax.Array,
        mode: ForwardMode,
        keys: jax.Array | None = None,
    ) -> tuple[jax.Array, Tree]:
        """Run the forward pass.

        Args:
            settings: The backbone's settings.
            variables: Its variables.
            inputs: uint8 pixels [n, h, w, 3], or the result of `apply_frozen_layers` for them.
            mode: The options of this pass.
            keys: One PRNG key per image [n] in training, otherwise None.

        Returns:
            float32 features [n, d], and the updated `batch_stats`.
        """

    def apply_frozen_layers(self, settings: BackboneSettings, variables: Tree, pixels: jax.Array) -> jax.Array:
        """Return the frozen layers' activations for `pixels` [n, h, w, 3], which training computes once and caches.

        A backbone whose activations are not worth caching returns `pixels` itself.
        """

    def has_frozen_features(self, settings: BackboneSettings) -> bool:
        """Return whether `pool_frozen_activations` is available with these `settings`."""

    def pool_frozen_activations(self, activations: Array) -> Array:
        """Pool NumPy or JAX frozen `activations` into float32 frozen features [n, d], which training cannot change."""

    def select_trainable_params(self, settings: BackboneSettings, params: Tree) -> Tree:
        """Return the top-level entries of `params` that are not frozen."""

    def get_hidden_kernel_mask(self, params: Tree) -> Tree:
        """Return a boolean per leaf of `params`: True for the kernels that Muon may update."""


class BackboneSpec(NamedTuple):
    """A row of `BACKBONES`."""

    module_name: str  # the implementation, in `maha_jax.models`
    features_per_width: int  # the feature dimension divided by `BackboneSettings.width`
    stage_depths: tuple[int, ...]  # the number of blocks in each stage after the stem
    patch_size: int = 0  # a transformer's patch size in pixels; 0 for a convolutional network


BACKBONES = {
    "resnet4": BackboneSpec("resnet", 1, (1,)),  # for tests and smoke runs: it compiles in a third of resnet10's time
    "resnet10": BackboneSpec("resnet", 8, (1, 1, 1, 1)),
    "resnet18": BackboneSpec("resnet", 8, (2, 2, 2, 2)),
    "resnet50": BackboneSpec("resnet", 32, (3, 4, 6, 3)),
    "vit_small": BackboneSpec("vit", 6, (4, 2, 2, 4), patch_size=14),
    "vit_base": BackboneSpec("vit", 12, (4, 2, 2, 4), patch_size=14),
}
