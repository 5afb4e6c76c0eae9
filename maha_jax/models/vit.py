"""DINOv2's vision transformers (Oquab et al., 2023). The features are the L2-normalised class token.

Layers keep the names and the order of the published weights. `settings.width` is the dimension of one attention head.
The public functions, apart from the three jitted operations, implement `BackboneInterface`.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array, Tree
from maha_jax.models.backbones import BACKBONES, BackboneSettings, ForwardMode, normalize_pixels
from maha_jax.models.pretrained import convert_tensors
from maha_jax.ood.linalg import normalize_rows

_LAYER_NORM_EPSILON = 1e-6
# {pattern: replacement}, applied in order. Where a pattern has alternatives, transformers' name precedes timm's.
_TENSOR_NAME_REPLACEMENTS = {
    r"^(encoder\.layer|blocks)\.": "block",
    r"attention\.attention\.|attn\.(?=qkv)|mlp\.": "",
    r"attention\.output\.dense|attn\.proj": "out",
    r"(layer_scale|ls)(\d)\.(lambda1|gamma)": r"scale\2",
    r"^(embeddings\.patch_embeddings\.projection|patch_embed\.proj)": "stem.patches",
    r"^(embeddings\.)?cls_token": "stem.class_token",
    r"^(embeddings\.position_embeddings|pos_embed)": "stem.positions",
    r"^layernorm": "norm",
}


# The ONNX translator matches these three jitted functions by name, and emits the runtime's own operators for them.
@jax.jit
def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """Standardise `x` [..., d] over its last axis, then apply `scale` [d] and `bias` [d]."""
    x = x - x.mean(axis=-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * scale + bias


@jax.jit
def exact_gelu(x: jax.Array) -> jax.Array:
    """Return the GELU of `x`, computed with erf instead of the tanh approximation."""
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))


@jax.jit
def attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Return softmax(queries @ keys) @ values [..., q, w], for inputs [..., q, w], [..., w, t] and [..., t, w]."""
    logits = queries @ keys
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Dividing after the product saves a pass over `weights`, the largest array.
    return weights @ values / weights.sum(axis=-1, keepdims=True)


def _apply_layer_norm(params: Tree, x: jax.Array) -> jax.Array:
    return layer_norm(x, params["weight"], params["bias"], _LAYER_NORM_EPSILON)


def _apply_linear(params: Tree, x: jax.Array) -> jax.Array:
    # XLA's CPU backend is fastest with 2D operands.
    y = x.reshape(-1, x.shape[-1]) @ params["weight"] + params["bias"]
    return y.reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _apply_block(params: Tree, x: jax.Array, head_dim: int, is_last: bool) -> jax.Array:
    """Apply a transformer block to the tokens `x` [n, t, d]. The last block computes only the class token."""
    image_count, _, feature_dim = x.shape
    normalized = _apply_layer_norm(params["norm1"], x)
    query_tokens = normalized
    if is_last:
        x = x[:, :1]
        query_tokens = normalized[:, :1]

    def project_to_heads(layer_name: str, tokens: jax.Array) -> jax.Array:
        projected = _apply_linear(params[layer_name], tokens)
        return projected.reshape(image_count, tokens.shape[1], -1, head_dim).swapaxes(1, 2)

    queries = project_to_heads("query", query_tokens) * head_dim**-0.5
    keys = project_to_heads("key", normalized).mT
    values = project_to_heads("value", normalized)
    attended = attention(queries, keys, values).swapaxes(1, 2).reshape(image_count, -1, feature_dim)
    x = x + params["scale1"] * _apply_linear(params["out"], attended)
    hidden = exact_gelu(_apply_linear(params["fc1"], _apply_layer_norm(params["norm2"], x)))
    return x + params["scale2"] * _apply_linear(params["fc2"], hidden)


def _get_grid_size(settings: BackboneSettings) -> int:
    """Return the number of patches along one side of an image."""
    return settings.image_size // BACKBONES[settings.architecture].patch_size


def _embed_patches(settings: BackboneSettings, stem_params: Tree, pixels: jax.Array) -> jax.Array:
    """Return the class token and the patch tokens, [n, 1 + patches, d], with position embeddings added."""
    image_count = pixels.shape[0]
    patch_size = BACKBONES[settings.architecture].patch_size
    grid_size = _get_grid_size(settings)
    x = normalize_pixels(settings, pixels)[:, : grid_size * patch_size, : grid_size * patch_size]
    patches = x.reshape(image_count, grid_size, patch_size, grid_size, patch_size, 3).swapaxes(2, 3)
    patch_tokens = _apply_linear(stem_params["patches"], patches.reshape(image_count, grid_size**2, -1))
    class_tokens = jnp.broadcast_to(stem_params["class_token"], (image_count, 1, patch_tokens.shape[-1]))
    return jnp.concatenate([class_tokens, patch_tokens], axis=1) + stem_params["positions"]


def _count_blocks(settings: BackboneSettings) -> int:
    return sum(BACKBONES[settings.architecture].stage_depths)


def _count_frozen_blocks(settings: BackboneSettings) -> int:
    stages_after_stem = max(settings.frozen_stages - 1, 0)
    return sum(BACKBONES[settings.architecture].stage_depths[:stages_after_stem])


def _count_cached_blocks(settings: BackboneSettings) -> int:
    """Return the number of blocks in `apply_frozen_layers`: the frozen ones, but never the last block."""
    return min(_count_frozen_blocks(settings), _count_blocks(settings) - 1)


def apply_frozen_layers(settings: BackboneSettings, variables: Tree, pixels: jax.Array) -> jax.Array:
    """Return the tokens [n, 1 + patches, d] of uint8 `pixels` [n, h, w, 3] after the frozen blocks, except the last."""
    params = variables["params"]
    with jax.default_matmul_precision("highest"):
        tokens = _embed_patches(settings, params["stem"], pixels)
        for index in range(_count_cached_blocks(settings)):
            tokens = _apply_block(params[f"block{index}"], tokens, settings.width, False)
    return tokens


def has_frozen_features(settings: BackboneSettings) -> bool:
    """Return whether at least one block is frozen."""
    return _count_frozen_blocks(settings) > 0


def pool_frozen_activations(activations: Array) -> Array:
    """Return the class tokens [n, d] of `activations` [n, 1 + patches, d], centred and L2-normalised."""
    class_tokens = activations[:, 0].astype(np.float32)
    return normalize_rows(class_tokens - class_tokens.mean(axis=1, keepdims=True))


def _drop_patches(tokens: jax.Array, keys: jax.Array, keep_fraction: float) -> jax.Array:
    """Keep each image's class token and a random `keep_fraction` of its patches (PatchDropout; Liu et al., 2023)."""
    patch_count = tokens.shape[1] - 1
    permutations = jax.vmap(lambda key: jax.random.permutation(key, patch_count))(keys)
    patch_indices = 1 + permutations[:, : math.ceil(keep_fraction * patch_count)]
    token_indices = jnp.pad(patch_indices, [(0, 0), (1, 0)])  # index 0 is the class token
    return jnp.take_along_axis(tokens, token_indices[..., None], axis=1)


def apply_backbone(
    settings: BackboneSettings, variables: Tree, inputs: jax.Array, mode: ForwardMode, keys: jax.Array | None = None
) -> tuple[jax.Array, Tree]:
    """Run the forward pass.

    Args:
        settings: The backbone's settings.
        variables: Its variables.
        inputs: uint8 pixels [n, h, w, 3], or the tokens from `apply_frozen_layers`.
        mode: The options of this pass, of which only the precision is used.
        keys: One PRNG key per image [n] for patch dropout, or None to keep every patch.

    Returns:
        L2-normalised float32 features [n, d], and empty `batch_stats`.
    """
    params = variables["params"]
    block_count = _count_blocks(settings)
    tokens = apply_frozen_layers(settings, variables, inputs) if inputs.dtype == jnp.uint8 else inputs
    if keys is not None and settings.kept_patches < 1:
        tokens = _drop_patches(tokens, keys, settings.kept_patches)
    tokens = tokens.astype(jnp.float32)
    with jax.default_matmul_precision("highest" if mode.precision == "float32" else mode.precision):
        for index in range(_count_cached_blocks(settings), block_count):
            tokens = _apply_block(params[f"block{index}"], tokens, settings.width, index == block_count - 1)
    return normalize_rows(_apply_layer_norm(params["norm"], tokens[:, 0])), {}


def select_trainable_params(settings: BackboneSettings, params: Tree) -> Tree:
    """Return the top-level entries of `params` that are not frozen. The final norm is frozen with the last block."""
    names = [f"block{index}" for index in range(_count_frozen_blocks(settings), _count_blocks(settings))]
    if names:
        names.append("norm")
    if not settings.frozen_stages:
        names.append("stem")
    return {name: params[name] for name in names}


def get_hidden_kernel_mask(params: Tree) -> Tree:
    """Return a boolean per leaf of `params`: True for the weight matrices after the stem."""
    return jax.tree.map_with_path(lambda path, leaf: leaf.ndim == 2 and path[0].key != "stem", params)


def get_variable_shapes(settings: BackboneSettings) -> Tree:
    """Return the variables' pytree, with a `jax.ShapeDtypeStruct` at each leaf."""
    dim = settings.dim
    patch_size = BACKBONES[settings.architecture].patch_size

    def describe_array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float32)

    def describe_layer(*weight_shape: int) -> Tree:
        return {"weight": describe_array(*weight_shape), "bias": describe_array(weight_shape[-1])}

    stem = {
        "patches": describe_layer(3 * patch_size**2, dim),
        "class_token": describe_array(dim),
        "positions": describe_array(1 + _get_grid_size(settings) ** 2, dim),
    }
    block = {
        "norm1": describe_layer(dim),
        **{name: describe_layer(dim, dim) for name in ("query", "key", "value", "out")},
        "scale1": describe_array(dim),
        "norm2": describe_layer(dim),
        "fc1": describe_layer(dim, 4 * dim),
        "fc2": describe_layer(4 * dim, dim),
        "scale2": describe_array(dim),
    }
    blocks = {f"block{index}": block for index in range(_count_blocks(settings))}
    return {"params": {"stem": stem, **blocks, "norm": describe_layer(dim)}, "batch_stats": {}}


def init_variables(settings: BackboneSettings, rng: np.random.Generator) -> Tree:
    """Return random variables: matrices are N(0, 0.02²), biases and the class token are 0, and scales are 1."""

    def init_leaf(path: Tree, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if leaf.ndim == 2:
            return 0.02 * rng.standard_normal(leaf.shape, np.float32)
        return np.full(leaf.shape, path[-1].key not in ("bias", "class_token"), np.float32)

    return jax.tree.map_with_path(init_leaf, get_variable_shapes(settings))


def load_variables(settings: BackboneSettings, tensors: dict[str, np.ndarray]) -> Tree:
    """Convert `tensors` with transformers' or timm's names to variables for `settings.image_size`.

    Raises:
        InputError: If the tensors include register tokens, or do not match `settings`.
    """
    for pattern, replacement in _TENSOR_NAME_REPLACEMENTS.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    if "reg_token" in tensors or "embeddings.register_tokens" in tensors:
        raise InputError("Transformers with register tokens are not supported. Use DINOv2 weights without registers.")
    fused_names = [name for name in tensors if ".qkv." in name]  # timm concatenates the three projections
    for fused_name in fused_names:
        for layer_name, tensor in zip(("query", "key", "value"), np.split(tensors.pop(fused_name), 3), strict=True):
            tensors[fused_name.replace("qkv", layer_name)] = tensor
    if {"stem.patches.weight", "stem.class_token", "stem.positions"} <= tensors.keys():
        kernel = tensors["stem.patches.weight"]
        tensors["stem.patches.weight"] = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
        tensors["stem.class_token"] = tensors["stem.class_token"].ravel()
        positions = _resize_position_embeddings(tensors["stem.positions"][0], _get_grid_size(settings))
        tensors["stem.positions"] = positions.T  # `convert_tensors` transposes every matrix
    return convert_tensors(get_variable_shapes(settings), tensors, lambda path: ".".join(path[1:]))


def _resize_position_embeddings(embeddings: np.ndarray, grid_size: int) -> np.ndarray:
    """Resize `embeddings` [1 + patches, d] to [1 + grid_size², d], leaving the class token's row unchanged.

    Like the transformers library, it uses PyTorch's bicubic filter (a = −0.75, no antialiasing).
    """
    source_size = math.isqrt(len(embeddings))
    centers = (np.arange(grid_size)[:, None] + 0.5) * source_size / grid_size - 0.5
    tap_indices = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances = np.abs(centers - tap_indices)
    inner_weights = (1.25 * distances - 2.25) * distances * distances + 1
    outer_weights = -0.75 * (((distances - 5) * distances + 8) * distances - 4)
    tap_weights = np.where(distances <= 1, inner_weights, outer_weights)
    resize_matrix = np.einsum("nt,nto->no", tap_weights, np.eye(source_size)[tap_indices.clip(0, source_size - 1)])
    source_grid = embeddings[1:].reshape(source_size, source_size, -1)
    resized_grid = np.einsum("ai,bj,ijd->abd", resize_matrix, resize_matrix, source_grid, optimize=True)
    return np.concatenate([embeddings[:1], resized_grid.reshape(grid_size**2, -1)])
