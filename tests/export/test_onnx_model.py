"""Translated ONNX models, compared with JAX for the computation and with Pillow for the resizing."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_runtimes import RUNTIME_NAMES, load_onnx_function
from PIL import Image

from maha_jax.base.errors import InputError
from maha_jax.data.pixels import Preprocessing, compute_centre_box
from maha_jax.export.onnx_model import build_onnx_model
from maha_jax.export.quantization import quantize_onnx_model
from maha_jax.models.backbones import BackboneSettings, ForwardMode
from maha_jax.models.resnet import ResNet
from maha_jax.ood.detectors import DETECTORS, fit_detector


def make_noise_images(image_count, height, width):
    return np.random.default_rng(0).integers(256, size=(image_count, height, width, 3), dtype=np.uint8)


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def compute_pixel_features(pixels):
    """Returns features [n, 12] for 2×2 images."""
    return pixels.reshape(-1, 12) / 255 - 0.25


def open_session(content, optimized_model_path=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if optimized_model_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized_model_path)
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def export_and_compare_with_jax(function, image_size):
    """Asserts that the ONNX model of `function` is valid and matches JAX at two batch sizes, and returns the model."""
    content = build_onnx_model(function, Preprocessing(image_size), {})
    onnx.checker.check_model(content, full_check=True)
    images = make_noise_images(5, image_size, image_size)
    expected_outputs = jax.device_get(jax.jit(function)(images))
    for runtime_name in RUNTIME_NAMES:
        run_model = load_onnx_function(runtime_name, content)
        for batch_size in (1, 5):
            for name, actual in run_model(images[:batch_size]).items():
                expected = expected_outputs[name][:batch_size]
                message = f"{name} in {runtime_name}"
                np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5, err_msg=message, strict=True)
    return content


def count_optimized_operators(content, directory):
    """Returns the number of nodes of each type after ONNX Runtime's graph optimisation."""
    optimized_model_path = directory / "optimized.onnx"
    open_session(content, optimized_model_path)
    return collections.Counter(node.op_type for node in onnx.load(optimized_model_path).graph.node)


def assert_int8_is_close_to_float32(content, image_size, directory, expected_operator_counts):
    """Asserts that both runtimes give nearly the float32 "features", whatever else is in the batch."""
    calibration_images, images = np.split(make_noise_images(24, image_size, image_size), [16])
    expected = load_onnx_function("onnxruntime", content)(images)["features"]
    int8_content = quantize_onnx_model(content, calibration_images)
    onnx.checker.check_model(int8_content, full_check=True)
    assert count_optimized_operators(int8_content, directory) >= collections.Counter(expected_operator_counts)
    for runtime_name in RUNTIME_NAMES:
        run_model = load_onnx_function(runtime_name, int8_content)
        actual = run_model(images)["features"]
        assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected), runtime_name
        beside_white_image = run_model(np.stack([images[0], np.full_like(images[0], 255)]))["features"]
        np.testing.assert_allclose(beside_white_image[0], actual[0], rtol=1e-5, atol=1e-6)
    return int8_content


def test_int8_linear_layers_handle_large_and_dead_channels_and_cannot_saturate(tmp_path):
    channel_scales = np.array([300, 0, *[1] * 254], np.float32)
    weights = np.abs(sample_normal(256, 256)) / np.maximum(channel_scales, 1)[:, None]  # equal signs saturate most

    def apply_layers(pixels):
        tokens = (pixels / 255 - 0.5).reshape(-1, 12) @ (sample_normal(12, 256) * channel_scales) + channel_scales
        tokens = tokens @ weights + sample_normal(256)
        return {"features": tokens.reshape(pixels.shape[0], -1)}

    content = build_onnx_model(apply_layers, Preprocessing(8), {})
    int8_content = assert_int8_is_close_to_float32(content, 8, tmp_path, {"QGemm": 1})
    assert len(int8_content) < 0.4 * len(content)
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(int8_content).graph.initializer)
    (int8_weights,) = (array.astype(int) for array in constants if array.dtype == np.int8 and array.ndim == 2)
    assert 255 * np.abs(int8_weights[::2] + int8_weights[1::2]).max() < 2**15


@pytest.mark.parametrize("runtime_name", RUNTIME_NAMES)
@pytest.mark.parametrize("fit", ["crop", "whole"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_matches_pillow_within_one_intensity_level(runtime_name, fit, interpolation):
    content = build_onnx_model(lambda pixels: {"pixels": pixels}, Preprocessing(16, fit, interpolation), {})
    run_model = load_onnx_function(runtime_name, content)
    resampling = Image.Resampling[interpolation.upper()]
    shapes = [(16, 16), (16, 17), (19, 16), (1, 1), (1, 40), (3, 3), (7, 5), (9, 60), (333, 20), (375, 500), (97, 64)]
    for height, width in shapes:
        images = make_noise_images(2, height, width)
        box = compute_centre_box(width, height, 16) if fit == "crop" else None
        expected = np.stack([Image.fromarray(image).resize((16, 16), resampling, box) for image in images])
        actual = run_model(images)["pixels"]
        np.testing.assert_allclose(actual.astype(int), expected, atol=1, err_msg=f"{height}x{width}")
        assert np.mean(actual != expected) < 0.05


def test_decision_function_matches_jax_and_keeps_output_order_and_metadata():
    calibration_scores = np.sort(sample_normal(3, 19), axis=1)

    def compute_decision(pixels):
        logits = (pixels.reshape(-1, 12) / 255 - 0.5) @ sample_normal(12, 3)
        labels = logits.argmax(axis=1)
        scores = jnp.log(logits[:, 0])  # NaN for some images
        ranks = jnp.where(
            jnp.isfinite(scores), 1 + (jnp.asarray(calibration_scores)[labels] <= scores[:, None]).sum(axis=1), 0
        )
        return {
            "label": labels,
            "score": scores,
            "p_value": ranks / 20,
            "accepted": ranks > jnp.array([1, 2, 3])[labels],
            "probabilities": jax.nn.softmax(logits),
        }

    export_and_compare_with_jax(compute_decision, 2)
    assert 0 < np.isnan(compute_decision(make_noise_images(5, 2, 2))["score"]).sum() < 5

    metadata = {"class_names": '["é", "b", "c"]'}
    session = open_session(build_onnx_model(compute_decision, Preprocessing(2), metadata))
    input_signatures = [(tensor.name, tensor.shape) for tensor in session.get_inputs()]
    assert input_signatures == [("image", ["n", "height", "width", 3])]
    output_names = [tensor.name for tensor in session.get_outputs()]
    assert output_names == ["label", "score", "p_value", "accepted", "probabilities"]
    assert session.get_modelmeta().custom_metadata_map == metadata


@pytest.mark.parametrize(("architecture", "stem"), [("resnet18", "cifar"), ("resnet50", "imagenet")])
def test_resnet_matches_jax_and_runtime_fuses_its_layers(architecture, stem, tmp_path):
    network = ResNet(BackboneSettings(architecture, 4, stem), ForwardMode("gpu"))
    rng = np.random.default_rng(0)

    def sample_variable(path, leaf):
        values = rng.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        if leaf.ndim > 1:
            return np.float32(values)
        mean = 1 if path[-1].key in ("scale", "var") else 0
        return np.float32(values / 8 + mean)

    variable_shapes = jax.eval_shape(network.init, jax.random.key(0), make_noise_images(1, 18, 18))
    variables = jax.tree.map_with_path(sample_variable, variable_shapes)
    content = export_and_compare_with_jax(lambda pixels: {"features": network.apply(variables, pixels)}, 18)
    operator_counts = count_optimized_operators(content, tmp_path)
    resize_content = build_onnx_model(lambda pixels: {"pixels": pixels}, Preprocessing(18), {})
    operator_counts -= count_optimized_operators(resize_content, tmp_path)
    assert operator_counts["Transpose"] <= 3  # the transposes between layers cancel
    assert operator_counts["Mul"] <= 4  # BatchNorm's scales are folded into the kernels
    assert operator_counts["FusedConv"] >= 9
    if architecture == "resnet18":
        assert_int8_is_close_to_float32(content, 18, tmp_path, {"QLinearConv": 19})


# The names of these three functions are keys of FUSED_RULES.
@jax.jit
def layer_norm(x, scale, bias, epsilon):
    return nn.LayerNorm(epsilon).apply({"params": {"scale": scale, "bias": bias}}, x)


@jax.jit
def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


@jax.jit
def attention(queries, keys, values):
    return jnp.einsum("nhts,nhsd->nhtd", jax.nn.softmax(queries @ keys), values)


@pytest.mark.parametrize("is_jitted", [True, False])
def test_transformer_matches_jax_and_jitted_functions_use_fused_rules(is_jitted, tmp_path):
    apply_layer_norm, apply_gelu, apply_attention = (
        function if is_jitted else function.__wrapped__ for function in (layer_norm, exact_gelu, attention)
    )

    def apply_transformer(pixels):
        batch_size = pixels.shape[0]
        patch_grid = (pixels / 255).reshape(batch_size, 3, 2, 3, 2, 3).transpose(0, 1, 3, 2, 4, 5)
        patches = patch_grid.reshape(batch_size, 9, 12)
        class_token = jnp.broadcast_to(sample_normal(8), (batch_size, 1, 8))
        x = jnp.concatenate([class_token, patches @ sample_normal(12, 8)], axis=1)
        normalized = apply_layer_norm(x, sample_normal(8, seed=1), sample_normal(8, seed=2), 0.01)
        qkv = (normalized @ sample_normal(8, 24) / 4).reshape(batch_size, 10, 2, 12)
        queries, keys, values = jnp.split(qkv.transpose(0, 2, 1, 3), 3, axis=-1)
        heads = apply_attention(queries, keys.mT, values)
        x += sample_normal(8, seed=3) * jnp.einsum("nhtd,hde->nte", heads, sample_normal(2, 4, 8))
        x += apply_gelu(x @ sample_normal(8, 16) / 4 + sample_normal(16)) @ sample_normal(16, 8) / 4
        return {"token": x[:, 0], "patches": x[:, 1:].mean(axis=1)}

    operator_counts = count_optimized_operators(export_and_compare_with_jax(apply_transformer, 6), tmp_path)
    if is_jitted:
        assert operator_counts["LayerNormalization"] == 1
        assert operator_counts["Softmax"] == 1
        assert operator_counts["Erf"] == 0


def test_every_detector_matches_jax():
    train_features = sample_normal(700, 12)
    train_labels = np.arange(700) % 3
    weights = sample_normal(12, 3)
    bias = sample_normal(3) + 5  # nnguide needs positive energies
    train_logits = train_features @ weights + bias
    detectors = {
        name: fit_detector(name, train_features, train_labels, logits=train_logits, head=(weights, bias))
        for name in DETECTORS
    }
    detectors["knn_by_groups"] = fit_detector("knn", train_features, k=3)

    def compute_scores(pixels):
        features = compute_pixel_features(pixels)
        return {name: detector.score(features, features @ weights + bias) for name, detector in detectors.items()}

    export_and_compare_with_jax(compute_scores, 2)


def test_msp_and_gen_match_jax_at_large_margins():
    def compute_scores(pixels):
        logits = 5000 * compute_pixel_features(pixels)
        return {name: fit_detector(name).score(logits=logits) for name in ("msp", "gen")}

    export_and_compare_with_jax(compute_scores, 2)


def test_remaining_primitives_match_jax():
    def apply_primitives(pixels):
        x = pixels / 255 - 0.5
        row_indices = jnp.arange(x.shape[0])[:, None]
        flattened = x.reshape(x.shape[0], -1)
        return {
            "pooled": nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (0, 1)]),
            "strided": x[:, ::2, -3:, -1],
            "scattered": flattened.at[row_indices, jax.lax.top_k(flattened, 4)[1]].set(9),
            "logic": jnp.where(x > 0, x < 0.2, (x != 0) & ~(x < -0.3)).any(axis=1).all(axis=1),
            "transcendental": jnp.tanh(x) + jax.nn.sigmoid(x) * jax.lax.erf(x) + jnp.abs(x) ** 0.3,
            "stacked": jnp.stack([flattened.var(axis=1), flattened.min(axis=1)], axis=1),
            "unstacked": jnp.unstack(x, axis=3)[1] + jnp.tile(sample_normal(1, 1, 5), (x.shape[0], 5, 1)),
            "outer": jnp.einsum("nab,ncb->nca", x[:, 0], x[:, 1, :2]),
        }

    export_and_compare_with_jax(apply_primitives, 5)


def test_large_constant_is_stored_once():
    detector = fit_detector("knn", sample_normal(9000, 12))  # it uses its bank both transposed and indexed

    def compute_scores(pixels):
        return {"score": detector.score(compute_pixel_features(pixels))}

    content = build_onnx_model(compute_scores, Preprocessing(2), {})
    assert 1 < len(content) / detector.arrays["bank"].nbytes < 1.1


def test_unsupported_primitive_raises_error_with_its_name():
    with pytest.raises(InputError, match="cumsum"):
        build_onnx_model(lambda pixels: {"sums": jnp.cumsum(pixels, axis=1)}, Preprocessing(2), {})
