"""Random weights. They are sampled on the host, since compiling a sampler for each shape takes seconds."""

import math

import numpy as np

from maha_jax.models.network import Head


def sample_uniform_weights(rng: np.random.Generator, shape: tuple[int, ...], fan_in: int | None = None) -> np.ndarray:
    """Return PyTorch's default for a layer's weights [..., out] or its bias: float32, uniform in ±1/√fan_in."""
    return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(fan_in or math.prod(shape[:-1]))


def init_head(rng: np.random.Generator, feature_dim: int, class_count: int) -> Head:
    """Return a random head, with weights [feature_dim, class_count] and bias [class_count]."""
    weights = sample_uniform_weights(rng, (feature_dim, class_count))
    return Head(weights, sample_uniform_weights(rng, (class_count,), feature_dim))
