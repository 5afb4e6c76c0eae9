import jax
import numpy as np
import pytest

from maha_jax.models import resnet
from maha_jax.models.backbones import BackboneSettings, ForwardMode

pytestmark = pytest.mark.device


def test_resnet18_has_published_parameter_count():
    param_shapes = resnet.get_variable_shapes(BackboneSettings())["params"]
    head_param_count = (512 + 1) * 10
    assert sum(leaf.size for leaf in jax.tree.leaves(param_shapes)) + head_param_count == 11_173_962


def test_resnet_features_match_between_cpu_and_accelerator_layouts():
    images = np.random.default_rng(0).integers(256, size=(4, 12, 16, 3), dtype=np.uint8)
    settings = BackboneSettings(width=8)
    variables = resnet.init_variables(settings, np.random.default_rng(0))
    apply_backbone = jax.jit(resnet.apply_backbone, static_argnums=(0, 3))
    cpu_variables, cpu_images = jax.device_put((variables, images), jax.devices("cpu")[0])
    cpu_features, _ = apply_backbone(settings, cpu_variables, cpu_images, ForwardMode("cpu"))
    accelerator_features, _ = apply_backbone(settings, variables, images, ForwardMode("gpu"))
    np.testing.assert_allclose(accelerator_features, cpu_features, rtol=1e-4, atol=1e-6)

    kernel = variables["params"]["block4_1"]["conv2"]["kernel"]
    assert 0.99 < np.abs(kernel).max() * np.sqrt(9 * 64) <= 1, "kernels must be uniform in ±1/√fan_in, as in PyTorch"
