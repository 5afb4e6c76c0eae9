import functools

import jax
import numpy as np
import pytest
from helpers import make_clustered_features, make_outlier_features
from hypothesis import given
from hypothesis import strategies as st
from references import compute_reference_scores, compute_squared_distances
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.covariance import ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from maha_jax import DETECTORS, InputError, fit_detector, ood_metrics
from maha_jax.ood.detectors.mahalanobis import fit_discriminant_head

pytestmark = pytest.mark.device
parametrize_detectors = pytest.mark.parametrize("name", DETECTORS)
FEATURES, LABELS, LOGITS, HEAD = make_clustered_features(400)
ID_QUERIES = make_clustered_features(32, seed=1)[0]
OOD_QUERIES = make_outlier_features(32)
QUERIES = np.concatenate([ID_QUERIES, OOD_QUERIES])
# For the options whose default cannot be halved to change the scores.
ALTERNATIVE_OPTIONS = {
    "outlier_weight": 3.0,
    "ridge": 0.1,
    "dim": 3,
    "top": 2,
    "bank_fraction": 0.9,
    "bank_size": 60,
    "shrinkage_batch": 16,
}


def compute_scores(name, queries=QUERIES, features=FEATURES, labels=LABELS, head=HEAD, **options):
    """Fits detector `name` on `features`, `labels` and `head`, and returns its scores of `queries`."""
    weights, bias = head
    detector = fit_detector(name, features, labels, logits=features @ weights + bias, head=head, **options)
    return detector.score(queries, queries @ weights + bias)


def test_detector_table_has_sixteen_entries_with_citations():
    expected_names = "msp maxlogit energy gen md rmd md++ rmd++ knn vim react ash scale nnguide fdbd nci"
    assert sorted(DETECTORS) == sorted(expected_names.split())
    assert all("20" in spec.citation for spec in DETECTORS.values())


@parametrize_detectors
def test_detector_matches_float64_reference(name):
    expected = compute_reference_scores(name, FEATURES, LABELS, HEAD, QUERIES)
    np.testing.assert_allclose(compute_scores(name), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["rmd", "md", "knn", "vim", "nnguide"])
def test_detector_matches_float64_reference_on_large_imbalanced_set(name):
    """Covers several chunks, float32 products, the grouped top-k with remaining columns, and an absent class."""
    features, labels, _, head = make_clustered_features(14_003)
    keep_mask = (labels != 2) & ((labels != 0) | (np.arange(len(labels)) % 7 == 0))
    features = features[keep_mask]
    labels = labels[keep_mask]
    expected = compute_reference_scores(name, features, labels, head, QUERIES)
    np.testing.assert_allclose(compute_scores(name, QUERIES, features, labels), expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("batch_size", [16, 96, 1000])
def test_shrinkage_batch_averages_sklearn_ledoit_wolf_estimates(batch_size):
    features = FEATURES.astype(np.float64)
    row_count = min(batch_size, len(features))
    permutation = np.random.RandomState(0).permutation(len(features))
    batches = [permutation[start : start + row_count] for start in range(0, len(features) - row_count + 1, row_count)]

    def estimate_covariance(residuals):
        return np.mean([ledoit_wolf(residuals[batch], assume_centered=True)[0] for batch in batches], axis=0)

    means = np.array([features[label == LABELS].mean(axis=0) for label in range(5)])
    tied_covariance = estimate_covariance(features - means[LABELS])
    min_distances = np.min([compute_squared_distances(QUERIES, mean, tied_covariance) for mean in means], axis=0)
    background_mean = features.mean(axis=0)
    background_distances = compute_squared_distances(
        QUERIES, background_mean, estimate_covariance(features - background_mean)
    )
    for name, expected in {"md": -min_distances, "rmd": background_distances - min_distances}.items():
        np.testing.assert_allclose(compute_scores(name, shrinkage_batch=batch_size), expected, rtol=1e-4, atol=1e-3)


@parametrize_detectors
def test_detector_scores_id_examples_above_outliers(name):
    id_scores, ood_scores = np.split(compute_scores(name), 2)
    assert ood_metrics(id_scores, ood_scores)["auroc"] > 0.8


@parametrize_detectors
def test_detector_score_is_independent_of_other_rows(name):
    expected = compute_scores(name)
    np.testing.assert_allclose(compute_scores(name, QUERIES[5:6]), expected[5:6], rtol=1e-4, atol=1e-5)
    scores_with_extreme_rows = compute_scores(name, np.concatenate([ID_QUERIES, 1e3 * OOD_QUERIES]))
    np.testing.assert_allclose(scores_with_extreme_rows[:32], expected[:32], rtol=1e-6)


@parametrize_detectors
def test_detector_scores_are_finite_for_zero_rows_zero_columns_and_few_examples(name):
    queries = np.concatenate([QUERIES[:63], np.zeros_like(QUERIES[:1])])
    degenerate_features = FEATURES * (np.arange(24) < 8)
    degenerate_features[0] = 0
    assert np.isfinite(compute_scores(name, queries)).all()
    assert np.isfinite(compute_scores(name, queries, degenerate_features)).all()
    assert np.isfinite(compute_scores(name, queries, FEATURES[:12], LABELS[:12])).all()


@parametrize_detectors
def test_detector_scores_depend_on_every_option(name):
    compute_option_scores = functools.partial(compute_scores, name, outlier_features=QUERIES[:20])
    default_scores = compute_option_scores()
    for option, default in DETECTORS[name].options.items():
        value = ALTERNATIVE_OPTIONS.get(option, type(default)(default / 2))
        assert not np.allclose(compute_option_scores(**{option: value}), default_scores, rtol=1e-5), option


@parametrize_detectors
def test_detector_scores_nan_only_for_non_finite_row(name):
    queries = QUERIES.copy()
    queries[3, 0] = np.inf
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(compute_scores(name, queries))), [3])


@pytest.mark.parametrize("name", ["md", "rmd", "md++", "rmd++", "knn", "vim", "fdbd"])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("example_count", [400, 12])
def test_distance_detector_ranking_is_scale_invariant(name, scale, example_count):
    features = FEATURES[:example_count]
    labels = LABELS[:example_count]
    scale = np.float32(scale)
    scaled_scores = compute_scores(name, QUERIES * scale, features * scale, labels, (HEAD[0] / scale, HEAD[1]))
    assert spearmanr(scaled_scores, compute_scores(name, QUERIES, features, labels)).statistic > 0.9999


@given(st.integers(0, 2**16))
def test_rmd_is_affine_invariant(seed):
    rng = np.random.default_rng(seed)
    matrix = np.linalg.qr(rng.normal(size=(24, 24))).Q * rng.uniform(0.3, 3, 24)
    shift = rng.normal(size=24)
    transformed_scores = fit_detector("rmd", FEATURES @ matrix + shift, LABELS).score(QUERIES @ matrix + shift)
    np.testing.assert_allclose(transformed_scores, compute_scores("rmd"), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("class_count", [1, 5])
def test_background_weight_interpolates_between_rmd_and_md(class_count):
    labels = LABELS % class_count
    rmd_scores = compute_reference_scores("rmd++", FEATURES, labels, HEAD, QUERIES)
    md_scores = compute_reference_scores("md++", FEATURES, labels, HEAD, QUERIES)
    actual = compute_scores("rmd++", labels=labels, background=0.9)
    np.testing.assert_allclose(actual, 0.9 * rmd_scores + 0.1 * md_scores, rtol=1e-3, atol=1e-3)


def test_discriminant_head_matches_sklearn_and_never_predicts_absent_class():
    features = FEATURES / 4 + FEATURES[::-1]
    absent_label = 3
    weights, bias = fit_discriminant_head(features, LABELS + (absent_label <= LABELS), num_classes=6, ridge=1e-9)
    logits = QUERIES @ weights + bias
    expected = LinearDiscriminantAnalysis("lsqr").fit(features, LABELS).predict_proba(QUERIES)
    np.testing.assert_allclose(softmax(np.delete(logits, absent_label, axis=1), axis=1), expected, atol=1e-4)
    assert absent_label not in logits.argmax(axis=1)


def test_fdbd_state_size_is_linear_in_class_count():
    head = (np.random.default_rng(0).normal(size=(24, 3000)), np.zeros(3000))
    detector = fit_detector("fdbd", FEATURES, head=head)
    assert sum(array.size for array in detector.arrays.values()) < 26 * 3000
    expected = compute_reference_scores("fdbd", FEATURES, LABELS, head, QUERIES[:2])
    np.testing.assert_allclose(detector.score(QUERIES[:2]), expected, rtol=1e-4)


def test_vim_matches_reference_with_nearly_singular_head():
    """Weight decay drives the sum of a softmax layer's columns toward 0, which moves ViM's origin far away."""
    weights, bias = HEAD
    head = (weights - np.float32(0.9999) * weights.mean(axis=1, keepdims=True), bias)
    expected = compute_reference_scores("vim", FEATURES, LABELS, head, QUERIES)
    np.testing.assert_allclose(compute_scores("vim", head=head), expected, atol=1e-3)


def test_gen_is_accurate_when_float32_softmax_saturates():
    logits = np.array([[20.0, 0.0], [30.0, 0.0]])
    np.testing.assert_allclose(fit_detector("gen").score(logits=logits), -np.log(2 * np.exp([-2, -3])), rtol=1e-5)


def test_detector_is_a_valid_jit_argument():
    scores = jax.jit(lambda detector, queries: detector.score(queries))(fit_detector("knn", FEATURES), QUERIES)
    np.testing.assert_allclose(scores, compute_scores("knn"), rtol=1e-5)


def test_detector_accepts_jax_arrays_lists_and_empty_queries():
    detector = fit_detector("rmd", jax.numpy.asarray(FEATURES), LABELS.tolist())
    np.testing.assert_array_equal(detector.score(jax.numpy.asarray(QUERIES)), compute_scores("rmd"))
    assert detector.score(QUERIES[:0]).shape == (0,)


class FakeTensor:
    """Like a PyTorch tensor, it converts to NumPy only if it is detached, on the CPU, and not bfloat16."""

    def __init__(self, values, requires_grad=False, is_cuda=False):
        self.values = values
        self.requires_grad = requires_grad
        self.is_cuda = is_cuda

    def __array__(self, *args, **kwargs):
        if self.requires_grad or self.is_cuda or self.values.dtype == jax.numpy.bfloat16:
            raise TypeError(f"Cannot convert to NumPy: {self.requires_grad=}, {self.is_cuda=}, {self.values.dtype=}.")
        return self.values

    def detach(self):
        return FakeTensor(self.values, is_cuda=self.is_cuda)

    def cpu(self):
        return FakeTensor(self.values, requires_grad=self.requires_grad)

    def float(self):
        return FakeTensor(self.values.astype(np.float32), self.requires_grad, self.is_cuda)

    def is_floating_point(self):
        return self.values.dtype.kind != "i"

    def element_size(self):
        return self.values.itemsize


def test_detector_accepts_pytorch_tensors():
    features = FakeTensor(FEATURES, requires_grad=True, is_cuda=True)
    detector = fit_detector("rmd", features, FakeTensor(LABELS, is_cuda=True))
    bfloat16_queries = QUERIES.astype(jax.numpy.bfloat16)
    expected = compute_scores("rmd", bfloat16_queries.astype(np.float32))
    np.testing.assert_array_equal(detector.score(FakeTensor(bfloat16_queries)), expected)


@pytest.mark.parametrize(
    ("call_detector", "message"),
    [
        (lambda: fit_detector("rdm", FEATURES, LABELS), "Did you mean"),
        (lambda: fit_detector("rmd", FEATURES), "needs labels"),
        (lambda: fit_detector("rmd", FEATURES, LABELS[1:]), r"labels must have shape \[n=400\]"),
        (lambda: fit_detector("rmd", FEATURES, LABELS - 1), "numbered from 0"),
        (lambda: fit_detector("rmd", FEATURES, LABELS / 2), "must be integers"),
        (lambda: fit_detector("rmd", FEATURES * np.nan, LABELS), "NaN"),
        (lambda: fit_detector("rmd", FEATURES * 1e20, LABELS), "Scale them down"),
        (lambda: fit_detector("rmd", np.zeros((400, 24), "V2"), LABELS), "such as float32"),
        (lambda: fit_detector("knn", FEATURES[:0]), "empty"),
        (lambda: fit_detector("knn", FEATURES, k=0), "an integer above 0"),
        (lambda: fit_detector("knn", FEATURES, neighbours=3), "Unknown knn option"),
        (lambda: fit_detector("react", FEATURES, head=(HEAD[0].T, HEAD[1])), "transpose"),
        (lambda: fit_detector("vim", FEATURES, logits=LOGITS, head=HEAD, dim=24), "below the number of features"),
        (lambda: fit_detector("rmd", FEATURES, LABELS).score(QUERIES[:, :5]), "d=24"),
        (lambda: fit_detector("msp").score(QUERIES), "needs logits"),
    ],
)
def test_detector_raises_descriptive_error_on_invalid_input(call_detector, message):
    with pytest.raises(InputError, match=message):
        call_detector()


@pytest.mark.parametrize("labels", [LABELS[:, None], np.uint8(LABELS), np.float32(LABELS), np.eye(5)[LABELS]])
def test_detector_accepts_column_small_float_and_one_hot_labels(labels):
    np.testing.assert_array_equal(compute_scores("rmd", labels=labels), compute_scores("rmd"))
