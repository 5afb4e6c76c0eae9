"""The training state: its initialisation, and its conversion to a network."""

from typing import NamedTuple

import jax
import numpy as np

from maha_jax.base.types import Array, Tree
from maha_jax.models.initializers import init_head
from maha_jax.models.network import Head, Network
from maha_jax.models.pretrained import read_weights
from maha_jax.training.objectives import get_objective_weights
from maha_jax.training.optimizer import make_optimizer
from maha_jax.training.settings import TrainSettings


class TrainState(NamedTuple):
    """The arrays that a training step reads and updates."""

    step: Array  # the number of completed steps
    params: Tree  # the backbone's parameters, including frozen ones
    batch_stats: Tree
    head: Head
    optimizer: Tree  # the Optax state
    objectives: dict[str, Tree]  # the state of each enabled objective, by name


def get_trainable_params(settings: TrainSettings, state: TrainState) -> Tree:
    """Return the parameters that the optimiser updates, as `{"backbone": ..., "head": ...}`."""
    return {
        "backbone": settings.backbone.implementation.select_trainable_params(settings.backbone, state.params),
        "head": state.head,
    }


def _build_state(settings: TrainSettings, class_count: int, variables: Tree, rng: np.random.Generator) -> TrainState:
    feature_dim = settings.backbone.dim
    # With rotations, class c rotated r times is trained as the separate class r · class_count + c.
    logit_count = 4 * class_count if settings.augmentation.rotated else class_count
    objective_names = get_objective_weights(settings.loss, settings.objectives).keys()
    state = TrainState(
        step=np.zeros((), np.int32),
        params=variables["params"],
        batch_stats=variables["batch_stats"],
        head=init_head(rng, feature_dim, logit_count),
        optimizer=(),
        objectives={name: settings.objectives[name].init_state(logit_count, feature_dim) for name in objective_names},
    )
    # Every array of the optimiser's state starts at 0.
    optimizer = make_optimizer(settings, learning_rate=0.0)
    optimizer_shapes = jax.eval_shape(optimizer.init, get_trainable_params(settings, state))
    return state._replace(optimizer=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), optimizer_shapes))


def create_initial_state(settings: TrainSettings, class_count: int) -> TrainState:
    """Create the state at step 0.

    Args:
        settings: The training settings. The backbone is loaded from `settings.pretrained` if that is set.
        class_count: The number of classes, excluding rotated ones.

    Returns:
        The state, as host arrays.

    Raises:
        InputError: If the pretrained weights cannot be read, or do not match the backbone.
    """
    backbone = settings.backbone
    rng = np.random.default_rng(settings.seed)
    if settings.pretrained:
        variables = backbone.implementation.load_variables(backbone, read_weights(settings.pretrained))
    else:
        variables = backbone.implementation.init_variables(backbone, rng)
    return jax.device_get(_build_state(settings, class_count, variables, rng))


def get_state_shapes(settings: TrainSettings, class_count: int) -> TrainState:
    """Return the initial state as `jax.ShapeDtypeStruct`s, without computing or reading any weights."""
    variable_shapes = settings.backbone.implementation.get_variable_shapes(settings.backbone)
    rng = np.random.default_rng(settings.seed)
    return jax.eval_shape(lambda variables: _build_state(settings, class_count, variables, rng), variable_shapes)


def build_inference_network(settings: TrainSettings, state: TrainState, class_count: int) -> Network:
    """Build the network that is evaluated and deployed.

    Args:
        settings: The training settings.
        state: The state at any step.
        class_count: The number of classes, excluding rotated ones.

    Returns:
        The network. Its head has `class_count` outputs, and each enabled objective may transform it.
    """
    head = Head(state.head.weights[:, :class_count], state.head.bias[:class_count])
    for name in get_objective_weights(settings.loss, settings.objectives):
        head = settings.objectives[name].build_inference_head(state.objectives[name], head, settings.loss)
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return Network(settings.backbone, variables, head, settings.refit_ridge)
