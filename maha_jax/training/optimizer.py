"""The learning rate schedule and the optimiser."""

import jax
import jax.numpy as jnp
import optax

from maha_jax.base.types import Tree
from maha_jax.ood.linalg import divide_or_zero
from maha_jax.training.settings import TrainSettings

_NEWTON_SCHULZ_STEPS = 3
_ADAM_BETA2 = 0.99


def make_learning_rate_schedule(settings: TrainSettings, step_count: int) -> optax.Schedule:
    """Return a linear warm-up from 0, then a cosine decay that reaches the final learning rate at `step_count`."""
    steps_per_epoch = step_count / settings.epochs
    return optax.warmup_cosine_decay_schedule(
        init_value=0.0,
        peak_value=settings.optimizer.learning_rate,
        warmup_steps=int(settings.optimizer.warmup_epochs * steps_per_epoch),
        decay_steps=step_count,
        end_value=settings.optimizer.final_learning_rate,
    )


def make_optimizer(settings: TrainSettings, learning_rate: jax.Array | float) -> optax.GradientTransformation:
    """Build the optimiser for one learning rate.

    It matches `torch.optim.SGD` or `torch.optim.Adam`, with coupled weight decay on every parameter. If `muon_rate` is
    positive, Muon updates the backbone's hidden kernels instead, on the same schedule and without weight decay.

    Args:
        settings: The training settings.
        learning_rate: The schedule's value at the current step.

    Returns:
        A transformation of `{"backbone": ..., "head": ...}` parameters. Its state does not depend on `learning_rate`.
    """
    optimizer_settings = settings.optimizer
    uses_muon = optimizer_settings.muon_rate > 0
    muon_step_size = optimizer_settings.muon_rate * learning_rate / optimizer_settings.learning_rate

    def get_muon_mask(params: Tree) -> Tree:
        hidden_mask = {
            "backbone": settings.backbone.implementation.get_hidden_kernel_mask(params["backbone"]),
            "head": False,
        }
        return jax.tree.map(lambda is_hidden: is_hidden and uses_muon, hidden_mask)

    def get_non_muon_mask(params: Tree) -> Tree:
        return jax.tree.map(lambda is_muon: not is_muon, get_muon_mask(params))

    def compute_muon_update(direction: jax.Array, kernel: jax.Array) -> jax.Array:
        return apply_muon_step(kernel, direction, muon_step_size) - kernel

    if optimizer_settings.kind == "sgd":
        momentum = optax.trace(optimizer_settings.momentum, optimizer_settings.nesterov)
    else:
        momentum = optax.scale_by_adam(optimizer_settings.momentum, _ADAM_BETA2)
    # These names are stored in checkpoints, as the keys of the optimiser's state.
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(optimizer_settings.weight_decay, get_non_muon_mask)),
        ("momentum", momentum),
        ("head", optax.masked(optax.scale(optimizer_settings.head_rate), {"backbone": False, "head": True})),
        ("sgd", optax.masked(optax.scale_by_learning_rate(learning_rate), get_non_muon_mask)),
        ("muon", optax.masked(optax.stateless_with_tree_map(compute_muon_update), get_muon_mask)),
    )


def apply_muon_step(kernel: jax.Array, direction: jax.Array, step_size: jax.Array | float) -> jax.Array:
    """Apply one Muon step (Jordan et al., 2024), then restore the kernel's norm.

    `optax.contrib.muon` cannot restore the norm. BatchNorm makes the output independent of it, and keeping it constant
    replaces weight decay.

    Args:
        kernel: [..., out].
        direction: The gradient after momentum, with the shape of `kernel`. The step is opposite to its
            orthogonalisation.
        step_size: The approximate norm of the step, as a fraction of the norm of `kernel`.

    Returns:
        The updated kernel, with the shape and the Frobenius norm of `kernel`.
    """
    direction_matrix = direction.reshape(-1, kernel.shape[-1])
    # With beta=0 this transformation has no momentum, so it only orthogonalises.
    orthogonalizer = optax.contrib.scale_by_muon(ns_steps=_NEWTON_SCHULZ_STEPS, beta=0.0, nesterov=False)
    orthogonal_matrix, _ = orthogonalizer.update(direction_matrix, orthogonalizer.init(direction_matrix))
    kernel_norm = jnp.linalg.norm(kernel.ravel())
    orthogonal_norm = min(direction_matrix.shape) ** 0.5
    updated_kernel = kernel - step_size * kernel_norm / orthogonal_norm * jnp.reshape(orthogonal_matrix, kernel.shape)
    return updated_kernel * divide_or_zero(kernel_norm, jnp.linalg.norm(updated_kernel.ravel()))
