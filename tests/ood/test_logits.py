"""What users pass as `logits`: large margins, probabilities, shifted logits and a single column."""

import decimal

import jax
import numpy as np
import pytest
from helpers import make_clustered_features
from references import compute_reference_scores
from scipy.special import expit, log_softmax, softmax

from maha_jax import DETECTORS, InputError, fit_detector

FEATURES, LABELS, LOGITS, HEAD = make_clustered_features(400)
NORMALIZED_LOGITS = {
    "probabilities": softmax(LOGITS, axis=1),
    "float16 probabilities": softmax(LOGITS, axis=1).astype(np.float16),
    "log-probabilities": log_softmax(LOGITS, axis=1),
    "maximum subtracted": LOGITS - LOGITS.max(axis=1, keepdims=True),
}


def test_msp_and_gen_match_high_precision_arithmetic_at_large_margins():
    logits = np.float32([[margin, 0, -1] for margin in (0, 5, 20, 40, 110, 1100)])
    expected = {"msp": [], "gen": []}
    with decimal.localcontext(prec=500):
        for row in logits.tolist():
            exponentials = [decimal.Decimal(value).exp() for value in row]
            probabilities = [value / sum(exponentials) for value in exponentials]
            odds = probabilities[0] / (1 - probabilities[0])
            variances = [p * (1 - p) for p in probabilities]
            with decimal.localcontext(prec=20):
                expected["msp"].append(float(odds.ln()))
                expected["gen"].append(-float(sum((+value) ** decimal.Decimal("0.1") for value in variances).ln()))
    for name, expected_scores in expected.items():
        np.testing.assert_allclose(fit_detector(name).score(logits=logits), expected_scores, rtol=1e-5)


@pytest.mark.parametrize("logits", NORMALIZED_LOGITS.values(), ids=NORMALIZED_LOGITS)
def test_normalized_logits_give_the_same_scores_or_raise(logits):
    for name in ("msp", "gen", "ash"):
        actual = fit_detector(name, FEATURES, logits=logits, head=HEAD).score(FEATURES[:64], logits[:64])
        expected = compute_reference_scores(name, FEATURES, LABELS, HEAD, FEATURES[:64])
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    for name in ("energy", "maxlogit", "vim", "nnguide"):
        with pytest.raises(InputError, match="not probabilities"):
            fit_detector(name, FEATURES, logits=logits, head=HEAD)
        with pytest.raises(InputError, match="not probabilities"):
            fit_detector(name, FEATURES, logits=LOGITS, head=HEAD).score(FEATURES, logits)


@pytest.mark.parametrize("name", ["vim", "nnguide"])
def test_shifted_logits_raise_for_detectors_that_depend_on_the_offset(name):
    with pytest.raises(InputError, match="positive"):
        fit_detector(name, FEATURES, logits=LOGITS - 10, head=(HEAD[0], HEAD[1] - 10))
    with pytest.raises(InputError, match="not shifted"):
        fit_detector(name, FEATURES, logits=LOGITS + 3, head=HEAD)


@pytest.mark.parametrize("name", [name for name, spec in DETECTORS.items() if "head" in spec.fit_inputs])
def test_head_must_map_features_to_logits_within_bfloat16_rounding(name):
    with pytest.raises(InputError, match="differs from logits"):
        fit_detector(name, FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True), logits=LOGITS, head=HEAD)
    features, logits, *head = (array.astype(jax.numpy.bfloat16) for array in (FEATURES, LOGITS, *HEAD))
    fit_detector(name, features, logits=logits, head=head)


@pytest.mark.parametrize("name", ["msp", "energy", "nnguide", "fdbd"])
def test_single_logit_is_scored_as_two_symmetric_classes(name):
    labels = LABELS % 2
    weights, bias = (array[..., :1] - array[..., 1:2] for array in HEAD)
    logits = FEATURES @ weights + bias
    two_class_head = (np.hstack([-weights, weights]) / 2, np.hstack([-bias, bias]) / 2)
    detector = fit_detector(name, FEATURES, labels, logits=logits, head=(weights, bias))
    expected = compute_reference_scores(name, FEATURES, labels, two_class_head, FEATURES[:64])
    np.testing.assert_allclose(detector.score(FEATURES[:64], logits[:64]), expected, atol=1e-4)


def test_single_column_of_probabilities_or_traced_logits_gives_the_log_odds():
    logits = np.linspace(-30, 30, 16)[:, None]
    detector = fit_detector("msp")
    np.testing.assert_allclose(detector.score(logits=expit(logits)), np.abs(logits[:, 0]), rtol=1e-4)
    np.testing.assert_allclose(jax.jit(detector.score)(logits=logits), np.abs(logits[:, 0]), rtol=1e-6)


@pytest.mark.parametrize("name", ["msp", "gen"])
def test_one_class_network_has_a_constant_confidence_score(name):
    logits = LOGITS[:8, :1]
    assert not fit_detector(name, labels=np.zeros(8, int), logits=logits).score(logits=logits).any()
