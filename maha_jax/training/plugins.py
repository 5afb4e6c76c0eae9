"""Adapts a user's `Objective` to the data-parallel training step."""

import functools
import operator

import jax
import jax.numpy as jnp

from maha_jax.base.plugins import PluginOrigin, check_options, translate_errors
from maha_jax.base.types import Options, Tree
from maha_jax.models.network import Head
from maha_jax.training.mesh import BATCH_AXIS
from maha_jax.training.objectives import LossInputs, LossOutput, Objective

DEFAULT_INFERENCE_HEAD = Objective._field_defaults["build_inference_head"]


def adapt_objective(objective: Objective, origin: PluginOrigin) -> Objective:
    """Validate `objective`, and return one that passes it the global batch and checks its results.

    Every device then computes the same loss and state, so the user's code needs no collective operation. A weight of 0
    disables the objective, so that a baseline run does not depend on the plugin.

    Raises:
        InputError: If `objective` is malformed.
    """
    if not isinstance(objective, Objective):
        raise origin.make_error(f"it must be a maha_jax.Objective, not a {type(objective).__name__}.")
    check_options(origin, objective.options)
    weight_key = f"{origin.name}_weight"
    has_weight_function = objective.get_weight is not Objective._field_defaults["get_weight"]
    if not has_weight_function and type(objective.options.get(weight_key)) is not float:
        raise origin.make_error(f'it has no weight. Add "{weight_key}": 0.0 to its options, or set get_weight.')
    user_loss = translate_errors(origin, "compute_loss", objective.compute_loss)
    user_init = translate_errors(origin, "init_state", objective.init_state)
    get_weight = objective.get_weight if has_weight_function else operator.itemgetter(weight_key)
    user_weight = translate_errors(origin, "get_weight", get_weight)

    def compute_loss(state: Tree, inputs: LossInputs, options: Options) -> LossOutput:
        gather_rows = functools.partial(jax.lax.all_gather, axis_name=BATCH_AXIS, tiled=True, to="invarying")
        head = jax.lax.pmean(inputs.head, BATCH_AXIS)  # equal on every device, but typed as varying
        global_inputs = jax.tree.map(gather_rows, inputs._replace(head=Head(None, None)))._replace(head=head)
        output = user_loss(state, global_inputs, dict(options))
        if problem := _find_output_problem(output, state):
            raise origin.make_error(f"compute_loss must return {problem}.", objective.compute_loss)
        loss, new_state, metrics = output
        return loss, new_state, {f"{origin.name}/{key}": value for key, value in (metrics | {"loss": loss}).items()}

    if objective.build_inference_head is not DEFAULT_INFERENCE_HEAD:
        build_head = translate_errors(origin, "build_inference_head", objective.build_inference_head)
        objective = objective._replace(build_inference_head=build_head)
    return objective._replace(
        compute_loss=compute_loss,
        get_weight=lambda options: user_weight(options) or None,
        options=dict(objective.options),
        init_state=lambda *sizes: jax.tree.map(jnp.asarray, user_init(*sizes)),
        origin=origin,
    )


def make_objective_stub(origin: PluginOrigin, options: Options, changes_head: bool) -> Objective:
    """Return an enabled objective that stands for one whose code is unavailable.

    It has no state, so that a checkpoint opens without it. Training raises, as does inference if `changes_head`.
    """
    build_head = origin.raise_unavailable if changes_head else DEFAULT_INFERENCE_HEAD
    return Objective(origin.raise_unavailable, lambda _: 1.0, options, build_inference_head=build_head, origin=origin)


def _find_output_problem(output: object, state: Tree) -> str | None:
    """Return the part of `LossOutput` that `output` violates, if any."""
    if not (isinstance(output, tuple) and len(output) == 3 and isinstance(output[2], dict)):
        return "(loss, state, metrics), where metrics is a dict"
    loss, new_state, metrics = output
    for key, value in (metrics | {"loss": loss}).items():
        if not isinstance(value, jax.Array | int | float) or jnp.ndim(value):
            return f"a scalar {key}, not {getattr(value, 'shape', type(value).__name__)}"
    expected_types, types = (
        jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
        for tree in (state, new_state)
    )
    return None if types == expected_types else f"a state like that of init_state, {expected_types}, not {types}"
