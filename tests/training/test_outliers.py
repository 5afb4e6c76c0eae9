"""Training on known outliers: the two losses, the batches, and a run's identity."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy
import sklearn.preprocessing
from helpers import make_coloured_images, make_lazy_array, make_pattern_images, make_tiny_run_flags

from maha_jax import InputError, fit_detector, fit_predictor
from maha_jax.base import hosts
from maha_jax.config import settings_of
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import load_image_set
from maha_jax.main import main
from maha_jax.models import resnet
from maha_jax.models.backbones import ForwardMode
from maha_jax.models.network import Head
from maha_jax.ood.background_loss import compute_background_loss, compute_background_losses
from maha_jax.ood.gaussians import Gaussians, init_gaussians
from maha_jax.runs.cache import open_cache
from maha_jax.runs.run_directory import read_run
from maha_jax.training.input_pipeline import append_outliers, make_input_pipeline, stream_batches
from maha_jax.training.loop import make_training_loop
from maha_jax.training.mesh import BATCH_AXIS, make_mesh
from maha_jax.training.objectives import OBJECTIVES, LossInputs
from maha_jax.training.state import TrainState, create_initial_state
from maha_jax.training.step import _augment_shard

IMAGES, LABELS = make_pattern_images(16, 0)
OUTLIER_IMAGES = np.random.default_rng(1).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)


def make_settings(overrides):
    defaults = {"model.architecture": "resnet4", "model.width": 6, "batch_size": 16, "data.train_outliers": "."}
    return settings_of("digits", defaults | {"model.precision": "float32"} | overrides).train


@pytest.fixture(scope="module")
def train_set():
    return load_image_set(IMAGES, LABELS, Preprocessing(8), requires_labels=True)


@pytest.fixture(scope="module")
def outliers():
    return load_image_set(OUTLIER_IMAGES, None, Preprocessing(8), requires_labels=False)


@pytest.fixture
def use_devices(monkeypatch):
    return lambda device_count: monkeypatch.setattr(
        hosts, "get_ordered_devices", lambda: jax.devices("cpu")[:device_count]
    )


@jax.jit
@functools.partial(jax.grad, argnums=(0, 1))
def compute_background_gradients(features, outlier_features, labels):
    """Return the gradients of the first step's loss, for arguments whose axis 0 is the device axis."""
    compute_loss = functools.partial(compute_background_loss, init_gaussians(5, 96), axis_name=BATCH_AXIS)
    return jax.vmap(compute_loss, axis_name=BATCH_AXIS)(features, labels, outlier_features)[0][0]


@pytest.mark.parametrize("mean_scale", [0.5, 6])
def test_background_losses_match_scipy_densities(mean_scale):
    """The temperature is 1 at the smaller scale. Class 3 is unseen."""
    rng = np.random.default_rng(0)
    means = mean_scale * rng.standard_normal((4, 6)) + 2
    features = means[np.arange(20) % 3] * rng.random((20, 1)) + rng.standard_normal((20, 6))
    factor = rng.random((6, 6))
    covariance = factor @ factor.T + np.eye(6)
    gaussians = Gaussians(*map(np.float32, (means, covariance, [1, 1, 1, 0], 1)))
    losses = jax.jit(compute_background_losses)(gaussians, np.float32(features))

    means = means[:3]
    covariance += 0.01 * means.var(axis=0).mean() * np.eye(6)
    centre = means.mean(axis=0)
    components = [(centre, covariance + np.cov(means.T, bias=True)), *((mean, covariance) for mean in means)]
    log_densities = np.array([scipy.stats.multivariate_normal(*moments).logpdf(features) for moments in components])
    distances = scipy.spatial.distance.cdist(means, [centre], "mahalanobis", VI=np.linalg.inv(covariance))
    temperature = max(np.mean(distances**2) / 8, 1)
    assert (temperature > 1) == (mean_scale > 1)
    np.testing.assert_allclose(losses, -scipy.special.log_softmax(log_densities / temperature, axis=0)[0], atol=5e-3)


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [0, 0, 0, 0], [0, 0, 1, 1]])
def test_background_loss_gradient_is_finite_and_does_not_translate_features(labels):
    """The first batch has residuals of 0, or one class, or neither. Class 4 is unseen."""
    features, outlier_features = np.random.default_rng(0).random((2, 1, 4, 96), np.float32)
    gradients = compute_background_gradients(features, outlier_features, np.array([labels]))
    assert np.isfinite(gradients).all()
    assert np.abs(np.sum(gradients, axis=(0, 1, 2))).max() <= 0.01 * np.abs(gradients).max()


@pytest.mark.parametrize("head_option", ["", "cosine_scale", "feature_length", "logit_length"])
def test_exposure_loss_is_uniform_cross_entropy_of_training_logits(head_option):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((8, 5), np.float32)
    head = Head(rng.standard_normal((5, 3), np.float32), rng.standard_normal(3, np.float32))
    options = make_settings({f"loss.{head_option}": 7} if head_option else {}).loss

    def compute_loss(shard):
        return OBJECTIVES["exposure"].compute_loss((), LossInputs(None, None, None, head, shard), options)[0]

    losses = jax.jit(jax.vmap(compute_loss, axis_name=BATCH_AXIS))(features.reshape(2, 4, 5))

    plain_logits = features @ head.weights + head.bias
    logits = {
        "": plain_logits,
        "cosine_scale": 7 * (1 - scipy.spatial.distance.cdist(features, head.weights.T, "cosine")),
        "feature_length": 7 * features / np.linalg.norm(features, axis=1)[:, None] @ head.weights + head.bias,
        "logit_length": 7 * plain_logits / np.linalg.norm(plain_logits, axis=1)[:, None],
    }[head_option]
    divergences = scipy.stats.entropy(np.ones(3), scipy.special.softmax(logits, axis=1), axis=1)
    np.testing.assert_allclose(losses, divergences.mean() + np.log(3), rtol=1e-4)


def test_outlier_margin_matches_mahalanobis_distances():
    """Class 1 has no examples."""
    rng = np.random.default_rng(0)
    labels = np.array([0, 2, 3]).repeat(20)
    features, test_features = rng.standard_normal((4, 5))[labels] + rng.standard_normal((2, 60, 5))
    fit = functools.partial(
        fit_detector, "rmd++", features[:40], labels[:40], ridge=0.5, background=0.9, outlier_weight=3
    )
    detector = fit()
    scores = fit(outlier_features=features[40:]).score(test_features)

    groups = sklearn.preprocessing.normalize(features).reshape(3, 20, 5)
    covariance = np.mean([np.cov(group.T, bias=True) for group in groups], axis=0)
    precision = np.linalg.inv(covariance + 0.5 * np.trace(covariance) / 5 * np.eye(5))
    test_rows = sklearn.preprocessing.normalize(test_features)
    distances = scipy.spatial.distance.cdist(test_rows, groups.mean(axis=1), "mahalanobis", VI=precision) ** 2
    penalties = 3 * np.minimum(distances[:, 2] - distances[:, :2].min(axis=1), 0)
    assert 0 < np.count_nonzero(penalties) < 60
    np.testing.assert_allclose(scores, detector.score(test_features) + penalties, atol=1e-3)


@pytest.mark.device
def test_outliers_share_batch_norm_and_stay_out_of_class_statistics(train_set, outliers, use_devices):
    """The step runs on four devices. Its batch has every labelled image once, and every outlier twice."""
    use_devices(4)
    weights = {"loss.alpha": 0, "loss.exposure_weight": 0.3, "loss.background_weight": 0.7}
    settings = make_settings(weights | {"data.crop_padding": 0})
    initial_state = create_initial_state(settings, 3)
    metrics = {}
    train = make_training_loop(settings, 1, outliers=outliers)
    state = train(initial_state, train_set, 1, lambda step, state, step_metrics: metrics.update(step_metrics))

    variables = {"params": initial_state.params, "batch_stats": initial_state.batch_stats}
    batch = np.concatenate([IMAGES, OUTLIER_IMAGES, OUTLIER_IMAGES])
    apply_backbone = jax.jit(resnet.apply_backbone, static_argnums=(0, 3))
    features, batch_stats = jax.device_get(
        apply_backbone(settings.backbone, variables, batch, ForwardMode("gpu", True))
    )
    np.testing.assert_allclose(jax.tree.leaves(state.batch_stats), jax.tree.leaves(batch_stats), atol=1e-4)
    class_means = [features[:16][label == LABELS].mean(axis=0) for label in range(3)]
    for name in ("mahalanobis", "background"):
        np.testing.assert_allclose(state.objectives[name].means, class_means, atol=1e-4)
    logits = features @ initial_state.head.weights + initial_state.head.bias
    log_probabilities = scipy.special.log_softmax(logits, axis=1)
    background_losses = jax.jit(compute_background_losses)(state.objectives["background"], features[16:])
    expected_loss = (
        -log_probabilities[np.arange(16), LABELS].mean()
        - 0.3 * log_probabilities[16:].mean()
        + 0.7 * background_losses.mean()
    )
    assert metrics["loss"][0] == pytest.approx(float(expected_loss), rel=1e-3)
    assert metrics["accuracy"][0] == np.mean(logits[:16].argmax(axis=1) == LABELS)


def test_augmented_batch_is_independent_of_devices_streaming_and_start_step(train_set, outliers, use_devices):
    settings = make_settings({"data.flip": True, "data.rotated": 0.5})
    state = TrainState(2, None, None, Head(None, np.zeros(12)), None, None)

    def get_batch_at_step_2(outliers, device_count, start_step):
        use_devices(device_count)
        pipeline = make_input_pipeline(
            settings, append_outliers(train_set, outliers), make_mesh(16), range(start_step, 3)
        )
        batch = jax.tree.map(lambda array: np.asarray(array)[0], list(pipeline.dispatches)[-1])
        if pipeline.images is not None:
            batch = np.asarray(pipeline.images)[batch], np.asarray(pipeline.labels)[batch]
        shards = [array.reshape(device_count, -1, *array.shape[1:]) for array in batch]
        augment = jax.vmap(lambda *shard: _augment_shard(settings, state, *shard)[:2], axis_name=BATCH_AXIS)
        images, labels = jax.device_get(jax.jit(augment)(*shards))
        return [np.concatenate(array) for array in (*np.split(images, [labels.shape[1]], axis=1), labels)]

    expected = get_batch_at_step_2(outliers, 4, 0)
    lazy_outliers = dataclasses.replace(outliers, images=make_lazy_array(OUTLIER_IMAGES))
    np.testing.assert_equal(get_batch_at_step_2(lazy_outliers, 1, 2), expected)
    assert len({image.tobytes() for image in expected[1]}) > len(OUTLIER_IMAGES)


def test_second_host_streams_second_half_of_labelled_images_and_of_outliers(train_set, outliers, monkeypatch):
    settings = make_settings({"data.crop_area": 0.3})
    combined_set = append_outliers(train_set, outliers)
    images, labels = next(stream_batches(settings, combined_set, range(5, 7), 2))
    assert (labels[:, :16] >= 0).all()
    assert (labels[:, 16:] == -1).all()
    assert len({image.tobytes() for image in images[0, 16:]}) == 8  # each copy of an outlier has its own crop

    monkeypatch.setattr(hosts, "get_shard_range", lambda total: range(total // 2, total))
    host_images, _ = next(stream_batches(settings, combined_set, range(5, 7), 2, device_count=4))
    np.testing.assert_array_equal(host_images, images[:, np.r_[8:12, 20:22, 12:16, 22:24]])


def test_make_mesh_rejects_indivisible_outlier_batch(use_devices):
    use_devices(4)
    with pytest.raises(InputError, match=r"6 outliers per batch.*outlier_ratio=1"):
        make_mesh(12, 6)


def test_fit_predictor_with_one_class_fits_margin_in_every_fold(tiny_vit_overrides, tmp_path, monkeypatch):
    outlier_counts = []

    def record_outlier_count(*arguments, outlier_features, **keywords):
        outlier_counts.append(len(outlier_features))
        return fit_detector(*arguments, outlier_features=outlier_features, **keywords)

    monkeypatch.setattr("maha_jax.evaluation.scoring.fit_detector", record_outlier_count)
    np.savez(tmp_path / "other.npz", image=make_coloured_images("yellow", 3, 0)[0])
    config = tiny_vit_overrides | {"data.train_outliers": str(tmp_path / "other.npz"), "data.near_copies": False}
    predictor = fit_predictor(*make_coloured_images("red", 30, 0), config=config)
    assert len(outlier_counts) > 2
    assert set(outlier_counts) == {3}
    assert not predictor(make_coloured_images("yellow", 5, 1)[0]).accepted.any()


def test_run_identifies_outliers_by_content(data, tmp_path, train_set, monkeypatch):
    monkeypatch.setattr("maha_jax.runs.run.train_network", lambda run, checkpoint, *_: checkpoint)
    for name, images in (("first", OUTLIER_IMAGES), ("moved", OUTLIER_IMAGES), ("other", OUTLIER_IMAGES[1:])):
        np.savez(tmp_path / f"{name}.npz", image=images)
    flags = [*make_tiny_run_flags(data, tmp_path / "run"), "--noevaluate"]

    def read_cached_value(run, value):
        return open_cache(run).load_or_compute("network", train_set, lambda: {"value": np.array([value])})["value"]

    main([*flags, f"--config.data.train_outliers={tmp_path / 'first.npz'}"])
    read_cached_value(read_run(tmp_path / "run"), 1)
    main([*flags, f"--config.data.train_outliers={tmp_path / 'moved.npz'}"])
    run = read_run(tmp_path / "run")
    assert read_cached_value(run, 2) == 1
    assert read_cached_value(run._replace(outlier_fingerprint="other"), 2) == 2
    with pytest.raises(InputError, match="does not have the images that the run"):
        main([*flags, f"--config.data.train_outliers={tmp_path / 'other.npz'}"])
    with pytest.raises(InputError, match=r"different run.*data\.train_outliers"):
        main(flags)
