"""The training step with its objectives and optimisers, checked against NumPy references."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from helpers import make_pattern_images
from jax.sharding import Mesh

from maha_jax.config import settings_of
from maha_jax.data.augment import sample_rotation_counts
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import load_image_set
from maha_jax.models import resnet
from maha_jax.models.backbones import ForwardMode
from maha_jax.models.network import Head
from maha_jax.ood.gaussians import Gaussians
from maha_jax.training.loop import initialize_head_at_means
from maha_jax.training.mesh import BATCH_AXIS, make_mesh
from maha_jax.training.objectives import (
    OBJECTIVES,
    OUTLIER_OPTIONS,
    LossInputs,
    build_gaussian_head,
    get_objective_weights,
)
from maha_jax.training.optimizer import apply_muon_step, make_learning_rate_schedule, make_optimizer
from maha_jax.training.state import build_inference_network, create_initial_state, get_state_shapes
from maha_jax.training.step import make_train_steps

pytestmark = pytest.mark.device
IMAGES, LABELS = make_pattern_images(64, 0)
BATCHES = np.arange(64).reshape(2, 32)
NO_FLIP_OR_CROP = {"data.flip": False, "data.crop_padding": 0}


def make_settings(overrides=None):
    defaults = {
        "model.architecture": "resnet4",
        "model.width": 6,
        "batch_size": 32,
        "data.flip": True,
        "model.precision": "float32",
    }
    return settings_of("digits", defaults | (overrides or {})).train


@pytest.fixture(scope="module")
def initial_state():
    return create_initial_state(make_settings(), 3)


def apply_reference_backbone(settings, state, images):
    """Return the features in training mode, computed with XLA's convolution."""
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return resnet.apply_backbone(settings.backbone, variables, images, ForwardMode("gpu", train=True))[0]


def compute_reference_features(settings, state, images):
    return np.asarray(jax.jit(functools.partial(apply_reference_backbone, settings))(state, images))


def compute_reference_cross_entropy(logits, labels):
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


def compute_first_step_loss(settings, state, devices):
    run_steps = make_train_steps(settings, 2, Mesh(np.array(devices), (BATCH_AXIS,)))
    _, metrics = run_steps(state, IMAGES, LABELS, BATCHES[:1])
    return metrics["loss"][0]


def run_two_steps(settings, state, devices, dispatch_count=2):
    """Return the final state, and the metrics of the second step."""
    run_steps = make_train_steps(settings, 40, Mesh(np.array(devices), (BATCH_AXIS,)))
    for batches in np.split(BATCHES, dispatch_count):
        state, metrics = run_steps(state, IMAGES, LABELS, batches)
    return jax.device_get((state, {name: values[-1] for name, values in metrics.items()}))


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-4), actual, expected)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_step_is_independent_of_device_and_dispatch_count(initial_state):
    """The momentum holds the gradient, so this detects a gradient that is scaled by the device count."""
    settings = make_settings({"loss.statistics_gradient": True})
    cpu_devices = jax.devices("cpu")
    assert_trees_close(
        run_two_steps(settings, initial_state, cpu_devices, dispatch_count=1),
        run_two_steps(settings, initial_state, cpu_devices[:1]),
    )


def test_step_at_alpha_0_matches_cross_entropy_with_pytorch_sgd(initial_state):
    settings = make_settings({"loss.alpha": 0, "optimizer.weight_decay": 0.1, **NO_FLIP_OR_CROP})

    @jax.jit
    @jax.grad
    def compute_gradients(params, batch):
        state = initial_state._replace(params=params["backbone"])
        logits = params["head"](apply_reference_backbone(settings, state, jnp.asarray(IMAGES)[batch]))
        return optax.softmax_cross_entropy(logits, jnp.eye(3)[LABELS][batch]).mean()

    params = {"backbone": initial_state.params, "head": initial_state.head}
    velocity = jax.tree.map(np.zeros_like, params)
    for step, batch in enumerate(BATCHES):
        learning_rate = 1e-6 + (0.05 - 1e-6) * (1 + np.cos(np.pi * step / 40)) / 2
        gradients = jax.tree.map(lambda g, p: np.asarray(g) + 0.1 * p, compute_gradients(params, batch), params)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
        params = jax.tree.map(lambda p, g, v, rate=learning_rate: p - rate * (g + 0.9 * v), params, gradients, velocity)
    state, metrics = run_two_steps(settings, initial_state, jax.devices()[:1])
    assert_trees_close({"backbone": state.params, "head": state.head}, params)
    assert_trees_close(state.optimizer["momentum"].trace, velocity)
    assert metrics["loss"] == metrics["base_loss"]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators_with_mixed_precision_and_donation(platform):
    settings = make_settings({"model.precision": "auto", "model.architecture": "resnet10"})
    run_steps = make_train_steps(settings, 2, make_mesh(32), platform)
    abstract_state = get_state_shapes(settings, 3)
    hlo = run_steps.trace(abstract_state, IMAGES, LABELS, BATCHES).lower(lowering_platforms=(platform,)).as_text()
    convolutions = re.findall(r"stablehlo\.convolution\b.*", hlo)
    matmuls = re.findall(r"stablehlo\.dot_general\b.*", hlo)
    assert len(convolutions) == 3 * 12 - 1  # the stem needs no input gradient
    assert all("xbf16>" in line and "xf32>" not in line for line in convolutions)
    assert matmuls
    assert all("[HIGHEST, HIGHEST]" in line and "bf16" not in line for line in matmuls)
    assert not re.search("callback|infeed|outfeed|stablehlo.send", hlo)
    assert "stablehlo.while" in hlo
    assert len(re.findall("jax.buffer_donor|tf.aliasing_output", hlo)) == len(jax.tree.leaves(abstract_state))


def test_every_loss_option_changes_traced_step():
    def trace_step(overrides=None):
        settings = make_settings(overrides)
        run_steps = make_train_steps(settings, 2, make_mesh(32), "gpu")
        return str(run_steps.trace(get_state_shapes(settings, 3), IMAGES, LABELS, BATCHES).jaxpr)

    non_default_options = {
        "alpha": 0.3,
        "decay": 0,
        "temperature": 2,
        "shrinkage": False,
        "statistics_gradient": True,
        "feature_length": 10,
        "logit_length": 25,
        "cosine_scale": 15,
        "fit_temperature": False,
    }
    assert non_default_options.keys() == make_settings().loss.keys() - OUTLIER_OPTIONS.keys()  # see test_outliers.py
    jaxprs = [trace_step({f"loss.{key}": value}) for key, value in non_default_options.items()]
    default_jaxpr = trace_step()
    assert trace_step() == default_jaxpr
    assert len({default_jaxpr, *jaxprs}) == 10


def test_t2fnorm_loss_with_rotated_classes_matches_numpy():
    """The step runs on four devices, and the reference on the global batch."""
    settings = make_settings({"loss.alpha": 0, "loss.feature_length": 10, "data.rotated": 0.5, **NO_FLIP_OR_CROP})
    state = create_initial_state(settings, 3)
    loss = compute_first_step_loss(settings, state, jax.devices("cpu"))

    rotation_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 2**31)
    rotation_counts = np.asarray(sample_rotation_counts(rotation_key, 32, 0.5))
    images = np.stack(list(map(np.rot90, IMAGES[:32], rotation_counts)))
    features = compute_reference_features(settings, state, images)
    logits = 10 * features / np.linalg.norm(features, axis=1, keepdims=True) @ state.head.weights + state.head.bias
    assert set(rotation_counts) == {0, 1, 2, 3}
    assert loss == pytest.approx(compute_reference_cross_entropy(logits, 3 * rotation_counts + LABELS[:32]), rel=1e-3)


def test_logitnorm_loss_matches_numpy():
    settings = make_settings({"loss.alpha": 0, "loss.logit_length": 25, **NO_FLIP_OR_CROP})
    state = create_initial_state(settings, 3)
    loss = compute_first_step_loss(settings, state, jax.devices("cpu"))

    logits = np.asarray(state.head(compute_reference_features(settings, state, IMAGES[:32])))
    normalized_logits = logits / np.linalg.norm(logits, axis=1, keepdims=True) / 0.04
    assert loss == pytest.approx(compute_reference_cross_entropy(normalized_logits, LABELS[:32]), rel=1e-3)


def test_cosine_loss_matches_numpy(initial_state):
    settings = make_settings({"loss.alpha": 0, "loss.cosine_scale": 15, **NO_FLIP_OR_CROP})
    state = initial_state._replace(objectives={"cosine": (), "mahalanobis": initial_state.objectives["mahalanobis"]})
    loss = compute_first_step_loss(settings, state, jax.devices()[:1])

    features = compute_reference_features(settings, initial_state, IMAGES[:32])
    logits = 15 * (1 - scipy.spatial.distance.cdist(features, initial_state.head.weights.T, "cosine"))
    assert loss == pytest.approx(compute_reference_cross_entropy(logits, LABELS[:32]), rel=1e-3)


def test_gaussian_head_matches_posterior_and_never_predicts_unseen_class():
    rng = np.random.default_rng(0)
    means = rng.standard_normal((5, 6)) + 2
    features = 3 * rng.standard_normal((200, 6))
    covariance_factor = rng.random((6, 6))
    covariance = covariance_factor @ covariance_factor.T + np.eye(6)
    mean_weights = [1, 1, 1, 0, 1]  # class 3 is unseen, and class 4 is beyond the head's outputs
    gaussians = Gaussians(*map(np.float32, (means, covariance, mean_weights, 1)))
    head = build_gaussian_head(gaussians, Head(None, np.zeros(4)), {"alpha": 1, "temperature": 2})
    logits = features @ head.weights + head.bias
    distances = scipy.spatial.distance.cdist(features, means[:3], "mahalanobis", VI=np.linalg.inv(covariance))
    expected_posterior = scipy.special.softmax(-(distances**2) / 4, axis=1)
    np.testing.assert_allclose(scipy.special.softmax(logits[:, :3], axis=1), expected_posterior, atol=1e-3)
    assert np.isfinite(logits).all()
    assert set(logits.argmax(axis=1)) == {0, 1, 2}


@pytest.mark.parametrize("overrides", [{}, {"feature_length": 10}])
def test_accuracy_at_alpha_1_is_that_of_nearest_gaussian(overrides):
    rng = np.random.default_rng(0)
    means = np.float32(rng.standard_normal((3, 4)))
    variances = np.float32([0.2, 1, 3, 9])
    features = np.float32(means[LABELS] + np.sqrt(variances) * rng.standard_normal((64, 4)))
    states = {"mahalanobis": Gaussians(means, np.diag(variances), np.ones(3, np.float32), np.float32(1))}
    head = Head(np.zeros((4, 3), np.float32), np.zeros(3, np.float32))
    options = make_settings({"loss.alpha": 1}).loss | overrides

    def compute_accuracy(features, labels):
        inputs = LossInputs(features, head(features), labels, head)
        metrics = {}
        for name in get_objective_weights(options):
            metrics |= OBJECTIVES[name].compute_loss(jax.tree.map(jnp.asarray, states.get(name)), inputs, options)[2]
        return metrics["accuracy"]

    compute_shard_accuracies = jax.jit(jax.vmap(compute_accuracy, axis_name=BATCH_AXIS))
    accuracies = compute_shard_accuracies(features.reshape(2, 32, 4), LABELS.reshape(2, 32))
    distances = scipy.spatial.distance.cdist(features, means, "seuclidean", V=variances)
    np.testing.assert_allclose(accuracies, np.mean(distances.argmin(axis=1) == LABELS))


def test_head_initialization_uses_centered_class_means(initial_state):
    settings = make_settings()
    train_set = load_image_set(IMAGES[:18], LABELS[:18], Preprocessing(8), requires_labels=True)
    state = initialize_head_at_means(initial_state, build_inference_network(settings, initial_state, 3), train_set)

    variables = {"params": initial_state.params, "batch_stats": initial_state.batch_stats}
    apply_backbone = jax.jit(resnet.apply_backbone, static_argnums=(0, 3))
    features, _ = apply_backbone(settings.backbone, variables, IMAGES[:18], ForwardMode("gpu"))
    centered_means = np.asarray(features).reshape(6, 3, -1).mean(axis=0) - np.mean(features, axis=0)
    expected = centered_means / np.linalg.norm(centered_means, axis=1)[:, None]
    np.testing.assert_allclose(state.head.weights.T, expected, atol=1e-3)


@pytest.mark.parametrize("kernel_shape", [(3, 3, 4, 8), (1, 1, 4, 8)])
def test_muon_step_applies_polynomial_to_singular_values_and_preserves_norm(kernel_shape):
    kernel, direction = np.random.default_rng(0).standard_normal((2, *kernel_shape), np.float32)
    left_vectors, singular_values, right_vectors = np.linalg.svd(direction.reshape(-1, 8), full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for _ in range(3):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    orthogonal_direction = (left_vectors * singular_values @ right_vectors).reshape(kernel_shape)
    updated_kernel = kernel - 0.1 * np.linalg.norm(kernel) / len(singular_values) ** 0.5 * orthogonal_direction
    expected = updated_kernel * np.linalg.norm(kernel) / np.linalg.norm(updated_kernel)
    np.testing.assert_allclose(apply_muon_step(kernel, 7 * direction, 0.1), expected, atol=2e-3)


def test_muon_updates_only_kernels_after_stem(initial_state):
    backbone_params = {name: initial_state.params[name] for name in ("stem", "block1_0")}
    params = {"backbone": backbone_params, "head": initial_state.head}

    def update_params(muon_rate):
        optimizer = make_optimizer(make_settings({"optimizer.muon_rate": muon_rate}), 0.025)  # half the peak rate
        updates, _ = optimizer.update(jax.tree.map(np.sin, params), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    expected = update_params(muon_rate=0)
    for name in ("conv1", "conv2"):
        kernel = params["backbone"]["block1_0"][name]["kernel"]
        expected["backbone"]["block1_0"][name]["kernel"] = apply_muon_step(kernel, np.sin(kernel), 0.1)
    assert_trees_close(update_params(muon_rate=0.2), expected)


def test_adam_matches_kingma_and_ba_with_head_rate(initial_state):
    settings = make_settings({"optimizer.kind": "adam", "optimizer.head_rate": 10, "optimizer.weight_decay": 0.1})
    params = {"backbone": {"stem": initial_state.params["stem"]}, "head": initial_state.head}
    optimizer = make_optimizer(settings, 0.01)
    optimizer_state = optimizer.init(params)
    compute_updates = jax.jit(optimizer.update)

    expected = flatten_tree(params).astype(np.float64)
    backbone_mask = np.arange(len(expected)) < len(flatten_tree(params["backbone"]))
    learning_rates = np.where(backbone_mask, 0.01, 0.1)
    first_moment = second_moment = 0
    for step in (1, 2, 3):
        gradients = jax.tree.map(lambda leaf, step=step: np.cos(step * 50 * np.asarray(leaf)), params)
        decayed_gradient = flatten_tree(gradients) + 0.1 * expected
        first_moment = 0.9 * first_moment + 0.1 * decayed_gradient
        second_moment = 0.99 * second_moment + 0.01 * decayed_gradient**2
        expected -= learning_rates * first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
        updates, optimizer_state = compute_updates(gradients, optimizer_state, params)
        params = jax.tree.map(np.add, params, updates)
    np.testing.assert_allclose(flatten_tree(params), expected, atol=1e-5)


def test_learning_rate_schedule_matches_openood():
    schedule = make_learning_rate_schedule(settings_of("cifar10").train, 39_100)
    assert [schedule(step) for step in (0, 19_550, 39_100)] == pytest.approx([0.1, 0.0500005, 1e-6], rel=1e-4)
