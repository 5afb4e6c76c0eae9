import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from maha_jax import InputError, ood_intervals, ood_metrics, risk_coverage
from maha_jax.ood.metrics import compute_resampled_metrics, draw_resamples

TIED_SCORES = st.lists(st.integers(-4, 4), min_size=1, max_size=60)


def compute_sklearn_metrics(id_scores, ood_scores):
    scores = np.concatenate([id_scores, ood_scores]).astype(float)
    id_mask = np.arange(len(scores)) < len(id_scores)

    def compute_fpr95(positive_mask, positive_class_scores):
        fpr, tpr, _ = metrics.roc_curve(positive_mask, positive_class_scores, drop_intermediate=False)
        return fpr[np.argmax(tpr >= 0.95)]

    return {
        "auroc": metrics.roc_auc_score(id_mask, scores),
        "fpr95_id_positive": compute_fpr95(id_mask, scores),
        "fpr95_ood_positive": compute_fpr95(~id_mask, -scores),
        "aupr_in": metrics.average_precision_score(id_mask, scores),
        "aupr_out": metrics.average_precision_score(~id_mask, -scores),
    }


@given(TIED_SCORES, TIED_SCORES)
def test_ood_metrics_match_sklearn_with_ties(id_scores, ood_scores):
    assert ood_metrics(id_scores, ood_scores) == pytest.approx(compute_sklearn_metrics(id_scores, ood_scores))


def test_ood_metrics_fpr_conventions_match_worked_example():
    # Accepting 19 of the ID scores 1..20 sets the threshold at 2, which accepts 3 outliers.
    # Rejecting all 4 outliers rejects the ID scores 1..10.
    result = ood_metrics(np.arange(1, 21), [0, 2, 5, 10.5])
    assert (result["fpr95_id_positive"], result["fpr95_ood_positive"]) == (0.75, 0.5)


@given(TIED_SCORES, TIED_SCORES)
def test_resampled_metrics_match_sklearn_on_the_expanded_resample(id_scores, ood_scores):
    rng = np.random.default_rng(0)
    id_scores = np.sort(id_scores)
    ood_scores = np.sort(ood_scores)
    id_resamples = draw_resamples(rng, len(id_scores), 1)
    ood_resamples = draw_resamples(rng, len(ood_scores), 1)
    expected = compute_sklearn_metrics(
        np.repeat(id_scores, np.diff(id_resamples[0])), np.repeat(ood_scores, np.diff(ood_resamples[0]))
    )
    actual = compute_resampled_metrics(id_scores, ood_scores, id_resamples, ood_resamples)[:, 0]
    assert actual == pytest.approx(list(expected.values()))


def test_ood_intervals_have_about_95_percent_coverage():
    rng = np.random.default_rng(0)
    true_auroc = 0.7602  # Φ(1/√2)
    intervals = [ood_intervals(rng.normal(1, 1, 150), rng.normal(0, 1, 100), 150)["auroc"] for _ in range(120)]
    assert 0.88 <= np.mean([lower <= true_auroc <= upper for lower, upper in intervals]) <= 0.99


def test_ood_intervals_memory_does_not_grow_with_resamples(monkeypatch):
    rng = np.random.default_rng(0)
    id_scores, ood_scores = rng.normal(1, 1, 2000), rng.normal(0, 1, 2000)
    expected = ood_intervals(id_scores, ood_scores, 300)["auroc"]
    monkeypatch.setattr("maha_jax.ood.metrics._MAX_RESAMPLE_BATCH_SIZE", 2**15)
    tracemalloc.start()
    actual = ood_intervals(id_scores, ood_scores, 300)["auroc"]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 300 * 4000  # a quarter of the int32 counts of all resamples
    assert actual == pytest.approx(expected, abs=0.005)


def test_risk_coverage_matches_worked_example():
    coverage, risk, aurc = risk_coverage([3, 2, 2, 1], [False, True, False, True])
    assert coverage == pytest.approx([0.25, 0.75, 1])
    assert risk == pytest.approx([0, 1 / 3, 0.5])
    assert aurc == pytest.approx((0 + 2 / 3 + 0.5) / 4)


@pytest.mark.parametrize("scores", [[], [np.nan], [[1.0]], ["a"]])
def test_ood_metrics_raises_on_invalid_scores(scores):
    with pytest.raises(InputError, match="ood_scores"):
        ood_metrics([1.0], scores)
