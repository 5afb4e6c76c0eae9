import re

import jax
import numpy as np
import pytest
from references import compute_dinov2_class_token, make_dinov2_tensors, normalize_to_unit_norm

from maha_jax import InputError
from maha_jax.models import vit
from maha_jax.models.backbones import BackboneSettings, ForwardMode
from maha_jax.models.inference import extract_image_features, stream_feature_chunks
from maha_jax.models.network import Network

pytestmark = pytest.mark.device
SETTINGS = BackboneSettings("vit_small", 4, image_size=28, frozen_stages=4)
TENSORS = make_dinov2_tensors(4)
IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28, 3), dtype=np.uint8)
TIMM_NAME_FRAGMENTS = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layernorm": "norm",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "attention.attention.query": "attn.qkv",
}


def test_vit_features_match_reference_from_pixels_and_frozen_activations():
    network = Network(SETTINGS, vit.load_variables(SETTINGS, TENSORS), None)
    expected = normalize_to_unit_norm(
        np.array([compute_dinov2_class_token(TENSORS, (image / 255 - 0.5) / 0.25) for image in IMAGES])
    )
    assert expected.std(axis=0).mean() > 0.02, "the features must depend on the image"
    np.testing.assert_allclose(extract_image_features(network, IMAGES), expected, atol=1e-5)
    (frozen_activations,) = stream_feature_chunks(network, IMAGES, frozen_only=True).row_chunks
    np.testing.assert_allclose(extract_image_features(network, frozen_activations), expected, atol=1e-3)


def test_load_variables_accepts_timm_names():
    timm_tensors = {}
    for name, tensor in TENSORS.items():
        if "query" in name:
            tensor = np.concatenate([TENSORS[name.replace("query", layer)] for layer in ("query", "key", "value")])
        if not re.search("key|value|mask", name):
            timm_name = re.sub("|".join(TIMM_NAME_FRAGMENTS), lambda match: TIMM_NAME_FRAGMENTS[match[0]], name)
            timm_tensors[timm_name] = tensor
    expected = vit.load_variables(SETTINGS, TENSORS)
    jax.tree.map(np.testing.assert_array_equal, vit.load_variables(SETTINGS, timm_tensors), expected)
    with pytest.raises(InputError, match="do not match the network"):
        vit.load_variables(SETTINGS._replace(architecture="vit_base"), timm_tensors)


def test_resize_position_embeddings_matches_pytorch_bicubic_filter():
    """Downsampling by 2 uses the taps (−3, 19, 19, −3) / 32, with edge replication."""
    row_values = np.array([0.0, 1, 4, 9])
    embeddings = np.concatenate([[[7.0]], np.repeat(row_values, 4)[:, None]])
    top_value = (19 * 1 - 3 * 4) / 32
    bottom_value = (-3 * 1 + 19 * 4 + 16 * 9) / 32
    expected = [7, top_value, top_value, bottom_value, bottom_value]
    np.testing.assert_allclose(vit._resize_position_embeddings(embeddings, 2)[:, 0], expected)


def test_patch_dropout_keeps_class_token_and_fraction_of_patches():
    variables = vit.load_variables(SETTINGS, TENSORS)
    settings = SETTINGS._replace(kept_patches=0.25)
    tokens = np.random.default_rng(0).normal(size=(1, 5, 24)).astype(np.float32)

    @jax.jit
    def run_backbone(tokens, keys=None):
        return vit.apply_backbone(settings, variables, tokens, ForwardMode("cpu"), keys)[0]

    single_patch_tokens = np.concatenate([tokens[:, [0, patch_index]] for patch_index in range(1, 5)])
    single_patch_features = np.asarray(run_backbone(single_patch_tokens))
    dropout_features = np.asarray(run_backbone(tokens.repeat(32, axis=0), jax.random.split(jax.random.key(0), 32)))
    distances = np.abs(dropout_features[:, None] - single_patch_features).max(axis=2)
    assert distances.min(axis=1).max() < 1e-5
    assert set(distances.argmin(axis=1)) == {0, 1, 2, 3}
