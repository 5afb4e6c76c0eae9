import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_clustered_features
from hypothesis import given
from hypothesis import strategies as st
from references import compute_squared_distances
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf

from maha_jax import InputError, init_gaussians, mahalanobis_loss
from maha_jax.ood.gaussianity import measure_gaussianity
from maha_jax.ood.gaussians import update_gaussians
from maha_jax.ood.loss import fit_batch_temperature

pytestmark = pytest.mark.device
update_gaussians_jit = jax.jit(update_gaussians, static_argnames=("decay", "shrinkage"))
RNG = np.random.default_rng(0)
LABELS = np.arange(32) % 3
FEATURES = (RNG.normal(size=(32, 6)) + 0.5 * LABELS[:, None]).astype(np.float32)


@given(st.sampled_from([(12, 40), (100, 8)]), st.integers(0, 2**16), st.sampled_from([1e-4, 1, 1e4]))
def test_update_gaussians_shrinkage_matches_sklearn(shape, seed, scale):
    rng = np.random.default_rng(seed)
    example_count, dim = shape
    features = scale * rng.normal(size=shape) * rng.uniform(0.1, 3, dim)
    labels = np.arange(example_count) % 3
    means = np.array([features[labels == label].mean(axis=0) for label in range(3)])
    expected_covariance, expected_shrinkage = ledoit_wolf(features - means[labels], assume_centered=True)
    gaussians, _, diagnostics = update_gaussians_jit(init_gaussians(3, dim), features, labels, decay=0.0)
    np.testing.assert_allclose(gaussians.covariance, expected_covariance, atol=1e-4 * scale**2)
    assert diagnostics.shrinkage == pytest.approx(expected_shrinkage, abs=1e-4)


def test_update_gaussians_matches_worked_example():
    features = np.array([[1.0], [3], [10], [10]])
    gaussians, _, _ = update_gaussians_jit(init_gaussians(3, 1), features, np.array([0, 0, 1, 1]), decay=0.5)
    np.testing.assert_allclose(gaussians.means[:, 0], [2, 10, 0])
    np.testing.assert_allclose(gaussians.covariance, [[0.5]])
    # Class 0: (0.25·2 + 0.5·5) / 0.75 = 4. The residuals from it are 0 and 2, so the batch's variance is 2.
    gaussians, example_weights, _ = update_gaussians_jit(gaussians, np.array([[4.0], [6]]), np.array([0, 0]), decay=0.5)
    np.testing.assert_allclose(gaussians.means[:, 0], [4, 10, 0], rtol=1e-6)
    np.testing.assert_allclose(gaussians.covariance, [[(0.25 * 0.5 + 0.5 * 2) / 0.75]], rtol=1e-6)
    np.testing.assert_allclose(gaussians.mean_weights, [0.75, 0.5, 0])
    np.testing.assert_allclose(example_weights, [1 / 3, 1 / 3], rtol=1e-6)


def compute_leave_one_out_means(excluded_index, previous_features):
    """Returns the class means [3, d] at decay 0.5 of `previous_features`, then `FEATURES` without `excluded_index`."""
    batch_weights = 1 / np.bincount(LABELS)[LABELS]
    weights = np.concatenate([0.5 * batch_weights, batch_weights])
    weights[len(previous_features) + excluded_index] = 0
    features = np.concatenate([previous_features, FEATURES]).astype(np.float64)
    class_masks = [np.tile(LABELS, 2) == label for label in range(3)]
    return np.array([np.average(features[mask], axis=0, weights=weights[mask]) for mask in class_masks])


@pytest.mark.parametrize("temperature", [1, 4])
def test_loss_and_gradient_match_leave_one_out_reference(temperature):
    # The fourth class never occurs, and must get a probability of 0.
    previous_features = FEATURES + np.random.default_rng(3).normal(size=FEATURES.shape).astype(np.float32)
    _, previous_gaussians = jax.jit(mahalanobis_loss)(init_gaussians(4, 6), previous_features, LABELS, 0.5)
    compute_loss = functools.partial(mahalanobis_loss, fit_temperature=False)
    (loss, gaussians), gradient = jax.jit(jax.value_and_grad(compute_loss, 1, has_aux=True))(
        previous_gaussians, FEATURES, LABELS, 0.5, temperature=temperature
    )
    covariance = np.asarray(gaussians.covariance, np.float64)
    expected_losses = []
    for index, label in enumerate(LABELS):
        means = compute_leave_one_out_means(index, previous_features)
        log_probabilities = log_softmax(
            -compute_squared_distances(means, FEATURES[index], covariance) / 2 / temperature
        )
        expected_losses.append(-log_probabilities[label])
        logit_gradient = np.exp(log_probabilities) - np.eye(3)[label]
        expected_gradient = np.linalg.solve(covariance, means.T) @ logit_gradient / temperature / len(LABELS)
        np.testing.assert_allclose(gradient[index], expected_gradient, atol=2e-5)
    assert loss == pytest.approx(np.mean(expected_losses), rel=2e-4)
    expected_mean = (previous_features / 3 + 2 * FEATURES / 3)[LABELS == 1].mean(axis=0)
    np.testing.assert_allclose(gaussians.means[1], expected_mean, atol=1e-6)


@given(st.integers(0, 2**16), st.floats(0, 4), st.sampled_from([0.1, 3, 30, 300]), st.sampled_from([0.5, 2]))
def test_fit_batch_temperature_matches_scipy_minimum(seed, separation, scale, min_temperature):
    logits = scale * (np.random.default_rng(seed).normal(size=(64, 10)) + separation * np.eye(10)[0])
    margins = logits - logits[:, :1]
    margins[:, -1] = -np.inf

    def compute_loss(inverse_temperature):
        return logsumexp(margins * inverse_temperature, axis=1).mean()

    bounds = (2**-11.5 / min_temperature, 1 / min_temperature)
    expected_loss = minimize_scalar(compute_loss, bounds=bounds, options={"xatol": 1e-9}).fun
    temperature = jax.jit(fit_batch_temperature, static_argnums=2)(margins, min_temperature, None)
    assert temperature >= min_temperature
    assert compute_loss(1 / float(temperature)) <= expected_loss + 2e-3


def test_fitted_temperature_removes_gradient_toward_smaller_features_on_confident_errors():
    rng = np.random.default_rng(0)
    means = 6 * rng.standard_normal((20, 8), np.float32)
    labels = np.arange(200) % 20
    _, gaussians = mahalanobis_loss(init_gaussians(20, 8), means[labels] + rng.normal(size=(200, 8)), labels)
    gaussians = gaussians._replace(mean_weights=jnp.ones(20), covariance_weight=jnp.ones(()))
    features = means[np.where(np.arange(200) < 100, labels, rng.permutation(labels))]

    def compute_loss_and_derivative(fit_temperature):
        def compute_loss(scale):
            return mahalanobis_loss(gaussians, scale * features, labels, fit_temperature=fit_temperature)[0]

        return jax.jit(jax.value_and_grad(compute_loss))(1.0)

    fixed_loss, fixed_derivative = compute_loss_and_derivative(fit_temperature=False)
    fitted_loss, fitted_derivative = compute_loss_and_derivative(fit_temperature=True)
    assert fitted_loss < np.log(20) < fixed_loss / 3
    assert abs(fitted_derivative) < fixed_derivative / 20


@pytest.mark.parametrize(("class_count", "batch_size", "dim", "step_count"), [(500, 128, 256, 150), (6, 16, 384, 20)])
def test_loss_stays_near_chance_level_on_random_labels(class_count, batch_size, dim, step_count):
    """Features cannot predict random labels, so a low loss would mean that an example leaks into its class mean."""
    rng = np.random.default_rng(0)
    gaussians = init_gaussians(class_count, dim)
    losses = []
    for _ in range(step_count):
        features = rng.standard_normal((batch_size, dim), np.float32)
        labels = rng.integers(class_count, size=batch_size)
        loss, gaussians = jax.jit(mahalanobis_loss)(gaussians, features, labels)
        losses.append(loss)
    assert np.isfinite(losses).all()
    assert min(losses[step_count // 2 :]) > 0.8 * np.log(class_count)


def test_statistics_gradient_matches_finite_differences():
    @jax.jit
    def compute_loss(features):
        return mahalanobis_loss(init_gaussians(3, 6), features, LABELS, statistics_gradient=True)[0]

    direction = np.random.default_rng(1).normal(size=FEATURES.shape)
    finite_difference = (compute_loss(FEATURES + 0.01 * direction) - compute_loss(FEATURES - 0.01 * direction)) / 0.02
    np.testing.assert_allclose(np.sum(jax.grad(compute_loss)(FEATURES) * direction), finite_difference, rtol=0.01)


@pytest.mark.parametrize(("statistics_gradient", "temperature"), [(False, 2), (True, 2), (False, 0.1)])
def test_loss_under_pmap_on_four_devices_matches_single_device(statistics_gradient, temperature):
    options = {"statistics_gradient": statistics_gradient, "temperature": temperature}

    def run_step(weights, features, labels, axis_name=None):
        def compute_loss(weights):
            return mahalanobis_loss(init_gaussians(3, 6), features @ weights, labels, 0.9, axis_name, **options)

        (loss, gaussians), gradient = jax.value_and_grad(compute_loss, has_aux=True)(weights)
        if axis_name:
            gradient = jax.lax.pmean(gradient, axis_name)
        return loss, gaussians, gradient

    run_parallel_step = jax.pmap(
        lambda features, labels: run_step(jnp.eye(6), features, labels, "batch"), "batch", devices=jax.devices("cpu")
    )
    sort_order = np.argsort(LABELS)  # so that no shard has every class
    parallel_outputs = run_parallel_step(FEATURES[sort_order].reshape(4, 8, 6), LABELS[sort_order].reshape(4, 8))
    with jax.default_device(jax.devices("cpu")[0]):
        expected_outputs = jax.jit(run_step)(jnp.eye(6), FEATURES, LABELS)
    for actual, expected in zip(jax.tree.leaves(parallel_outputs), jax.tree.leaves(expected_outputs), strict=True):
        np.testing.assert_allclose(np.asarray(actual)[3], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        (np.zeros((8, 256)), np.arange(8) % 2),
        (RNG.normal(size=(8, 256)), np.arange(8)),
        (RNG.normal(size=(8, 256)), np.arange(8) % 2),
    ],
    ids=["all zero", "each class once", "n < d"],
)
@pytest.mark.parametrize("shrinkage", [True, False])
def test_loss_and_gradient_are_finite_on_degenerate_batches(features, labels, shrinkage):
    def compute_loss(features):
        return mahalanobis_loss(init_gaussians(8, 256), features, labels, decay=0, shrinkage=shrinkage)[0]

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(features)
    assert np.isfinite(loss)
    assert np.isfinite(gradient).all()


def test_update_gaussians_estimates_covariance_with_one_example_per_class_and_batch():
    rng = np.random.default_rng(0)
    gaussians = init_gaussians(40, 4)
    for _ in range(200):
        gaussians, _, _ = update_gaussians_jit(
            gaussians, rng.normal(size=(16, 4)), rng.permutation(40)[:16], decay=0.95
        )
    np.testing.assert_allclose(gaussians.covariance, np.eye(4), atol=0.2)


@pytest.mark.parametrize("invalid_label", [-1, 3])
def test_loss_raises_on_out_of_range_label_or_is_nan_under_jit(invalid_label):
    labels = np.append(LABELS[1:], invalid_label)
    with pytest.raises(InputError, match="0 to 2"):
        mahalanobis_loss(init_gaussians(3, 6), FEATURES, labels)
    assert np.isnan(jax.jit(mahalanobis_loss)(init_gaussians(3, 6), FEATURES, labels)[0])


def test_gaussianity_log_likelihood_matches_scipy_and_scale_free_variant_is_scale_invariant():
    train_features, train_labels, *_ = make_clustered_features(300)
    test_features, test_labels, *_ = make_clustered_features(20, seed=1)
    means = np.array([train_features[train_labels == label].mean(axis=0) for label in range(5)])
    distribution = multivariate_normal(cov=np.cov((train_features - means[train_labels]).T, bias=True))
    expected = distribution.logpdf(test_features - means[test_labels]) / 24
    unscaled = measure_gaussianity(train_features, train_labels, test_features, test_labels)
    scaled = measure_gaussianity(train_features * 0.01, train_labels, test_features * 0.01, test_labels)
    np.testing.assert_allclose(unscaled.log_likelihood, expected, atol=1e-5)
    np.testing.assert_allclose(scaled.scale_free_log_likelihood, unscaled.scale_free_log_likelihood, atol=1e-4)


def test_loss_accepts_uint8_labels_with_256_classes():
    features = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    labels = np.repeat(np.uint8([0, 255]), 4)
    compute_loss = jax.jit(functools.partial(mahalanobis_loss, fit_temperature=False, shrinkage=False))
    loss, gaussians = compute_loss(init_gaussians(256, 3), features, labels)
    assert np.isfinite(loss)
    np.testing.assert_allclose(np.asarray(gaussians.means)[255], features[4:].mean(axis=0), atol=1e-6)
