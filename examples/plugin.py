"""A detector and a training objective of your own. docs/plugins.md describes the records.

python -m maha_jax.main --config=configs/digits.py --plugin=examples/plugin.py --config.loss.center_weight=0.01
"""

import jax.numpy as jnp

from maha_jax import DetectorSpec, Objective


def score_feature_norm(arrays, features, logits, options):
    """Return the Lp norm [n] of `features` [n, d]. A higher score means in-distribution."""
    return jnp.linalg.norm(features, ord=options["order"], axis=1)


def compute_center_loss(centers, inputs, options):
    """The centre loss (Wen et al., 2016): half the squared distance from each feature to its class's centre."""
    residuals = inputs.features - centers[inputs.labels]
    loss = 0.5 * jnp.mean(jnp.sum(residuals**2, axis=1))
    class_sizes = jnp.bincount(inputs.labels, length=len(centers))
    steps = options["center_rate"] * residuals / (1 + class_sizes[inputs.labels, None])
    return loss, centers.at[inputs.labels].add(steps), {}


DETECTORS = {
    "feature_norm": DetectorSpec(score=score_feature_norm, options={"order": 2.0}, title="Feature norm"),
}
OBJECTIVES = {
    "center": Objective(
        compute_loss=compute_center_loss,
        init_state=lambda class_count, feature_dim: jnp.zeros((class_count, feature_dim)),
        options={"center_weight": 0.0, "center_rate": 0.5},
    ),
}
