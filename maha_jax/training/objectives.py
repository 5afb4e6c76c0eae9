"""The table of objectives. The training loss is their weighted sum."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.plugins import PluginOrigin
from maha_jax.base.types import Options, Tree
from maha_jax.models.network import Head
from maha_jax.ood.background_loss import compute_background_loss
from maha_jax.ood.gaussians import Gaussians, init_gaussians
from maha_jax.ood.linalg import matmul, normalize_rows
from maha_jax.ood.loss import DEFAULT_DECAY, DEFAULT_TEMPERATURE, compute_discriminants, compute_loss_with_diagnostics
from maha_jax.training.mesh import BATCH_AXIS

Metrics = dict[str, jax.Array]  # the keys are stored in logs
LossOutput = tuple[jax.Array, Tree, Metrics]  # the mean loss over all devices, the objective's new state, and metrics
MAHALANOBIS_OPTIONS: Options = {
    "decay": DEFAULT_DECAY,
    "temperature": DEFAULT_TEMPERATURE,
    "fit_temperature": True,
    "shrinkage": True,
    "statistics_gradient": False,
}
OUTLIER_OPTIONS: Options = {"outlier_ratio": 0.5, "exposure_weight": 0.5, "background_weight": 0.0}
# {objective: the option that enables it}, in order of precedence.
_CROSS_ENTROPY_VARIANTS = {"cosine": "cosine_scale", "logitnorm": "logit_length", "t2fnorm": "feature_length"}


class LossInputs(NamedTuple):
    """The network's outputs for one device's shard of a batch: n labelled images, and m training outliers."""

    features: jax.Array  # [n, d]
    logits: jax.Array  # [n, k]
    labels: jax.Array  # [n]
    head: Head
    outlier_features: jax.Array | None = None  # [m, d]; None without `data.train_outliers`


class Objective(NamedTuple):
    """A row of `OBJECTIVES`. Each `options` argument holds the values of all keys under `config.loss`."""

    compute_loss: Callable[[Tree, LossInputs, Options], LossOutput]  # (state, inputs, options)
    # None disables the objective; at 0 it is computed only for the log. A plugin's default is its option NAME_weight.
    get_weight: Callable[[Options], float | None] = lambda options: None
    options: Options = {}  # the keys that it adds under `config.loss`, with their defaults  # noqa: RUF012
    init_state: Callable[[int, int], Tree] = lambda class_count, feature_dim: ()
    build_inference_head: Callable[[Tree, Head, Options], Head] = lambda state, head, options: head
    needs_class_mean_init: bool = False  # whether the head starts at the class means of the initial features
    origin: PluginOrigin | None = None  # set by `adapt_objective`, for a user's objective


def _compute_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.lax.pmean(jnp.mean(logits.argmax(axis=1) == labels), BATCH_AXIS)


def _compute_training_logits(features: jax.Array, head: Head, options: Options) -> jax.Array:
    """Return the logits [n, k] that the cross-entropy sees for `features` [n, d]."""
    if options["cosine_scale"]:  # fine-tuning then cannot lower the loss by increasing norms
        return matmul(normalize_rows(features), _build_cosine_head((), head, options).weights)
    if options["feature_length"]:  # T2FNorm (Regmi et al., 2023). Only in training, so the norm still detects outliers
        features = options["feature_length"] * normalize_rows(features)
    logits = head(features)
    if options["logit_length"]:  # LogitNorm (Wei et al., 2022)
        logits = options["logit_length"] * normalize_rows(logits)
    return logits


def _compute_cross_entropy_loss(state: Tree, inputs: LossInputs, options: Options) -> LossOutput:
    logits = _compute_training_logits(inputs.features, inputs.head, options)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), inputs.labels[:, None], axis=1)
    loss = jax.lax.pmean(losses.mean(), BATCH_AXIS)
    metrics = {"base_loss": loss}
    if options["alpha"] < 1:  # at 1 the head is untrained, and the Gaussians replace it
        metrics["accuracy"] = _compute_accuracy(logits, inputs.labels)
    return loss, state, metrics


def _build_cosine_head(state: Tree, head: Head, options: Options) -> Head:
    """Return `head` with each class's weights scaled to the L2 norm `cosine_scale`, and zero bias."""
    return Head(options["cosine_scale"] * normalize_rows(head.weights.T).T, 0 * head.bias)


def _compute_mahalanobis_loss(gaussians: Gaussians, inputs: LossInputs, options: Options) -> LossOutput:
    """The Mahalanobis loss (Mclaughlin, Matterer and Yee, 2023)."""
    loss_options = {key: options[key] for key in MAHALANOBIS_OPTIONS}
    loss, updated_gaussians, metrics = compute_loss_with_diagnostics(
        gaussians, inputs.features, inputs.labels, axis_name=BATCH_AXIS, **loss_options
    )
    if options["alpha"] == 1:
        # The classifier of `build_gaussian_head`, before the update, whose class means would include this batch.
        center, weights, bias = compute_discriminants(gaussians, gaussians.means)
        logits = jnp.where(gaussians.mean_weights > 0, matmul(inputs.features - center, weights) + bias, -jnp.inf)
        metrics["accuracy"] = _compute_accuracy(logits, inputs.labels)
    return loss, updated_gaussians, {"maha_loss": loss, **metrics}


def build_gaussian_head(gaussians: Gaussians, head: Head, options: Options) -> Head:
    """Replace a head that received no gradient, at `alpha` = 1, with the Gaussians' linear discriminant.

    Args:
        gaussians: The running class statistics. Only the first k classes are used; any others are rotated classes.
        head: The head from training, with bias [k].
        options: The loss options, of which `alpha` and `temperature` are used.

    Returns:
        A head whose softmax is the Gaussians' posterior, and which never predicts a class that training did not see.
        It is `head` itself if `alpha` is below 1 or the Gaussians have not been updated.
    """
    if options["alpha"] < 1 or not gaussians.covariance_weight:
        return head
    class_count = len(head.bias)
    gaussians = gaussians._replace(
        means=gaussians.means[:class_count], mean_weights=gaussians.mean_weights[:class_count]
    )
    center, weights, centered_bias = map(np.asarray, compute_discriminants(gaussians, gaussians.means))
    bias = centered_bias - center @ weights
    seen_mask = np.asarray(gaussians.mean_weights) > 0
    # Detectors need finite logits. The mean logit of the seen classes always equals their mean bias, so a constant
    # logit below that value is never the maximum.
    bias = np.where(seen_mask, bias, bias[seen_mask].mean() - 1)
    return Head(weights * seen_mask / options["temperature"], bias / options["temperature"])


def _compute_exposure_loss(state: Tree, inputs: LossInputs, options: Options) -> LossOutput:
    """Outlier exposure (Hendrycks et al., 2019): the outliers' cross-entropy against the uniform distribution."""
    assert inputs.outlier_features is not None
    logits = _compute_training_logits(inputs.outlier_features, inputs.head, options)
    loss = jax.lax.pmean(-jax.nn.log_softmax(logits).mean(), BATCH_AXIS)
    return loss, state, {"exposure_loss": loss}


def _compute_background_loss(gaussians: Gaussians, inputs: LossInputs, options: Options) -> LossOutput:
    """The loss of `compute_background_loss`. It has its own Gaussians, so it does not depend on `alpha`."""
    assert inputs.outlier_features is not None
    loss, gaussians = compute_background_loss(
        gaussians, inputs.features, inputs.labels, inputs.outlier_features, BATCH_AXIS
    )
    return loss, gaussians, {"background_loss": loss}


def _get_outlier_weight(option_key: str, options: Options) -> float | None:
    return options[option_key] if options["outlier_ratio"] and options[option_key] else None


def _select_base_objective(options: Options) -> str:
    """Return the name of L_base: the first enabled variant of the cross-entropy, or else the cross-entropy itself."""
    for name, option_key in _CROSS_ENTROPY_VARIANTS.items():
        if options[option_key]:
            return name
    return "cross_entropy"


def _get_base_weight(name: str, options: Options) -> float | None:
    return 1 - options["alpha"] if name == _select_base_objective(options) else None


# The names are stored in checkpoints, as the keys of `TrainState.objectives`.
OBJECTIVES = {
    "cross_entropy": Objective(
        compute_loss=_compute_cross_entropy_loss,
        get_weight=functools.partial(_get_base_weight, "cross_entropy"),
        options={},
    ),
    "cosine": Objective(
        compute_loss=_compute_cross_entropy_loss,
        get_weight=functools.partial(_get_base_weight, "cosine"),
        options={"cosine_scale": 0.0},
        build_inference_head=_build_cosine_head,
        needs_class_mean_init=True,
    ),
    "mahalanobis": Objective(
        compute_loss=_compute_mahalanobis_loss,
        get_weight=lambda options: options["alpha"],
        options={"alpha": 0.5, **MAHALANOBIS_OPTIONS},
        init_state=init_gaussians,
        build_inference_head=build_gaussian_head,
    ),
    "t2fnorm": Objective(
        compute_loss=_compute_cross_entropy_loss,
        get_weight=functools.partial(_get_base_weight, "t2fnorm"),
        options={"feature_length": 0.0},
    ),
    "logitnorm": Objective(
        compute_loss=_compute_cross_entropy_loss,
        get_weight=functools.partial(_get_base_weight, "logitnorm"),
        options={"logit_length": 0.0},
    ),
    "exposure": Objective(
        compute_loss=_compute_exposure_loss,
        get_weight=functools.partial(_get_outlier_weight, "exposure_weight"),
        options=OUTLIER_OPTIONS,
    ),
    "background": Objective(
        compute_loss=_compute_background_loss,
        get_weight=functools.partial(_get_outlier_weight, "background_weight"),
        options=OUTLIER_OPTIONS,
        init_state=init_gaussians,
    ),
}


def get_objective_weights(options: Options, objectives: Mapping[str, Objective] = OBJECTIVES) -> dict[str, float]:
    """Return {name: weight} for the objectives that the loss `options` enable, in the order of `objectives`."""
    weights = {name: objective.get_weight(options) for name, objective in objectives.items()}
    return {name: weight for name, weight in weights.items() if weight is not None}
