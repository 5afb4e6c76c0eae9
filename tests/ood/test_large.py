"""Large inputs: lazy arrays give the same results as in-memory ones in bounded memory, and many classes work."""

import tracemalloc

import jax
import numpy as np
import pytest
from helpers import make_clustered_features, make_lazy_array, make_outlier_features
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import maha_jax
from maha_jax import DETECTORS, LazyArray, fit_detector
from maha_jax.ood.detectors.neighbours import score_knn_by_pruning


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_gives_equal_scores_for_lazy_and_in_memory_inputs(name):
    features, labels, logits, head = make_clustered_features(2500)
    query_features = make_outlier_features(20)
    query_logits = query_features @ head[0] + head[1]
    expected = fit_detector(name, features, labels, logits=logits, head=head).score(query_features, query_logits)
    detector = fit_detector(
        name, make_lazy_array(features.astype(np.float64)), labels, logits=make_lazy_array(logits), head=head
    )
    np.testing.assert_array_equal(
        detector.score(make_lazy_array(query_features), make_lazy_array(query_logits)), expected
    )


@pytest.mark.parametrize("name", ["rmd", "md++", "vim", "knn", "nnguide", "react", "fdbd"])
def test_fit_detector_peak_memory_is_under_a_quarter_of_the_features(name, monkeypatch):
    monkeypatch.setattr("maha_jax.ood.detectors.shaping._MAX_ACTIVATIONS", 2**16)
    rng = np.random.default_rng(0)
    row_count = 100_000
    unique_features = rng.random((1000, 256), np.float32)
    head = (rng.random((256, 5)), np.zeros(5))
    unique_logits = np.float32(unique_features @ head[0])
    features = LazyArray((row_count, 256), np.float32, lambda row_indices: unique_features[row_indices % 1000])
    logits = LazyArray((row_count, 5), np.float32, lambda row_indices: unique_logits[row_indices % 1000])
    has_bank = "bank_size" in DETECTORS[name].options
    options = {"bank_size": 500} if has_bank else {}
    tracemalloc.start()
    try:
        detector = fit_detector(name, features, np.arange(row_count) % 5, logits=logits, head=head, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < features.size * features.dtype.itemsize / 4
    if has_bank:  # a bank is a sample, so only its size is predictable
        assert len(detector.arrays["bank"]) == 500
    else:  # the rows repeat, so the first 1,000 have the same moments as all of them
        small_detector = fit_detector(name, unique_features, np.arange(1000) % 5, logits=unique_logits, head=head)
        expected = small_detector.score(unique_features, unique_logits)
        np.testing.assert_allclose(detector.score(unique_features, unique_logits), expected, atol=0.02 * expected.std())


def test_knn_bank_samples_the_training_set_uniformly():
    features = np.eye(4, dtype=np.float32).repeat(500, axis=0)
    bank = fit_detector("knn", features, bank_size=400).arrays["bank"]
    np.testing.assert_allclose(bank[:, :4].sum(axis=0), 100, atol=30)


def test_gaussians_converge_when_most_classes_are_absent_from_each_batch():
    """With 1,000 classes and batches of 64, nearly every class in a batch occurs once."""
    rng = np.random.default_rng(0)
    standard_deviations = np.linspace(0.5, 2, 8)
    means = 10 * rng.normal(size=(1000, 8))
    labels = rng.integers(999, size=(1500, 64))
    features = (means[labels] + standard_deviations * rng.normal(size=(1500, 64, 8))).astype(np.float32)

    def run_step(gaussians, batch):
        loss, gaussians = maha_jax.mahalanobis_loss(gaussians, *batch, decay=0.95, shrinkage=False)
        return gaussians, loss

    with maha_jax.runtime.quiet_blas():
        gaussians, losses = jax.block_until_ready(
            jax.lax.scan(run_step, maha_jax.init_gaussians(1000, 8), (features, labels))
        )
    assert np.isfinite(losses).all()
    assert gaussians.mean_weights[999] == 0
    # A moving average with decay β of single samples has (1 − β) / (1 + β) times their variance, and a sample's
    # residual from an average that includes it has 2β² / (1 + β) times.
    mean_errors = (gaussians.means - means)[:999] / standard_deviations
    assert np.mean(mean_errors**2) == pytest.approx(0.05 / 1.95, rel=0.1)
    standardized_covariance = gaussians.covariance / np.outer(standard_deviations, standard_deviations)
    np.testing.assert_allclose(standardized_covariance, np.eye(8) * 2 * 0.95**2 / 1.95, atol=0.08)


@pytest.mark.parametrize(("noise", "is_pruned"), [(0.02, True), (3.0, False)])
def test_knn_with_many_queries_matches_brute_force(noise, is_pruned):
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(12_500, 3)) + 8 * np.eye(3)[np.arange(12_500) % 3]
    features = np.float32(latents @ rng.normal(size=(3, 64)) / 8 + noise * rng.normal(size=(12_500, 64)))
    bank, queries = np.split(features, [8400])
    bank[:40] = queries[2:4] = bank[0]
    bank[40:43] = queries[0] = 0
    queries[-100:] = rng.normal(size=(100, 64))
    expected, _ = NearestNeighbors(n_neighbors=7).fit(normalize(np.float64(bank))).kneighbors(normalize(queries))
    queries[1, 0] = expected[1] = np.nan
    detector = fit_detector("knn", bank, k=7)
    pruned_scores = score_knn_by_pruning(detector.arrays, queries, {"k": 7})
    assert (np.isfinite(pruned_scores).mean() > 0.8) == is_pruned
    np.testing.assert_allclose(detector.score(make_lazy_array(queries)), -(expected[:, -1] ** 2), atol=1e-6)


def test_rmd_scores_many_rows_as_it_scores_few():
    features, labels, _, _ = make_clustered_features(4200)
    detector = fit_detector("rmd", features, labels)
    features[[3, 4, 4199], 0] = np.inf, 1e20, np.nan
    expected = np.concatenate([detector.score(rows) for rows in np.split(features, 2)])
    assert np.isnan(expected).sum() == 3
    np.testing.assert_allclose(detector.score(features), expected, atol=1e-4)
