"""Detectors that use only the logits l. `DetectorSpec` documents the signature of a score function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from maha_jax.base.types import Options
from maha_jax.ood.detectors.inputs import DetectorArrays, GridScorer, TrainingSet


def score_msp(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    """Returns log(p / (1 − p)) for the maximum softmax probability p. It ranks as p does, but never saturates."""
    if logits.shape[1] == 1:  # p is always 1
        return jnp.zeros_like(logits[:, 0])
    argmax_mask = jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1], dtype=bool)
    return -jax.nn.logsumexp(logits - logits.max(axis=1, keepdims=True), axis=1, where=~argmax_mask)


def score_maxlogit(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    """Returns the maximum logit."""
    return logits.max(axis=1)


def score_energy(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    """Returns T·logsumexp(l / T), where T is the `temperature` option."""
    return options["temperature"] * jax.nn.logsumexp(logits / options["temperature"], axis=1)


def score_gen(arrays: DetectorArrays, features: None, logits: jax.Array, options: Options) -> jax.Array:
    """Returns −log Σ p^γ (1 − p)^γ. It ranks as the paper's negated sum does, but never underflows."""
    if logits.shape[1] == 1:  # p is always 1
        return jnp.zeros_like(logits[:, 0])
    return -jax.nn.logsumexp(compute_log_entropy_terms(logits, options), axis=1)


def fit_gen_grid(train_set: TrainingSet, candidates: list[Options]) -> GridScorer:
    """Returns `score_gen` for every candidate, from one sort of the logits."""
    max_top = max(options["top"] for options in candidates)

    def score_candidates(features: None, logits: np.ndarray) -> np.ndarray:
        if logits.shape[1] == 1:
            return np.zeros((len(logits), len(candidates)))
        log_terms = np.asarray(_compute_unscaled_terms(logits, max_top))
        selected_terms = (options["gamma"] * log_terms[:, : options["top"]] for options in candidates)
        return -np.stack([scipy.special.logsumexp(terms, axis=1) for terms in selected_terms], axis=1)

    return score_candidates


@functools.partial(jax.jit, static_argnames="top")
def _compute_unscaled_terms(logits: jax.Array, top: int) -> jax.Array:
    return compute_log_entropy_terms(logits, {"gamma": 1, "top": top})


def compute_log_entropy_terms(logits: jax.Array, options: Options) -> jax.Array:
    """Returns γ·log(p (1 − p)) for each row's `top` largest softmax probabilities p, where γ is the `gamma` option."""
    num_classes = logits.shape[1]
    log_probabilities = jax.nn.log_softmax(logits)
    # The largest p can round to 1, so its complement 1 − p is computed as the sum of the other probabilities.
    argmax_mask = jax.nn.one_hot(logits.argmax(axis=1), num_classes, dtype=bool)
    log_argmax_complement = jax.nn.logsumexp(log_probabilities, axis=1, where=~argmax_mask, keepdims=True)
    log_complements = jnp.where(argmax_mask, log_argmax_complement, jnp.log1p(-jnp.exp(log_probabilities)))
    log_terms = options["gamma"] * (log_probabilities + log_complements)
    _, top_indices = jax.lax.top_k(logits, min(options["top"], num_classes))
    return jnp.take_along_axis(log_terms, top_indices, axis=1)
