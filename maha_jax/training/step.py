"""The pure training step, and its compiled, data-parallel form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from maha_jax.base.types import Array, Tree
from maha_jax.data.augment import (
    flip_and_shift_images,
    rotate_images,
    sample_flips_and_shifts,
    sample_rotation_counts,
)
from maha_jax.data.batches import partition_batch_rows
from maha_jax.models.backbones import ForwardMode
from maha_jax.training.mesh import BATCH_AXIS, BATCH_SHARDED, REPLICATED, get_mesh_platform
from maha_jax.training.objectives import LossInputs, Metrics, get_objective_weights
from maha_jax.training.optimizer import make_learning_rate_schedule, make_optimizer
from maha_jax.training.settings import TrainSettings
from maha_jax.training.state import TrainState, get_trainable_params

# Folded into a step's PRNG key to derive independent streams. Flips and shifts use the step's key itself.
_BACKBONE_STREAM = 1
_ROTATION_STREAM = 2**31


class _BatchShard(NamedTuple):
    """One device's shard of an augmented batch: n labelled images, and then m outliers."""

    inputs: jax.Array  # uint8 pixels [n + m, h, w, 3], or their frozen activations
    labels: jax.Array  # [n]
    keys: jax.Array  # [n + m], PRNG keys for the backbone


def _compute_loss(
    trainable_params: Tree, state: TrainState, shard: _BatchShard, settings: TrainSettings, mode: ForwardMode
) -> tuple[jax.Array, tuple[TrainState, Metrics]]:
    """Return the weighted sum of the objectives over the global batch, the state with new statistics, and metrics."""
    params = state.params | trainable_params["backbone"]
    # Cast each parameter explicitly, once: the cast's transpose is then the only all-reduce of its gradient.
    params, head = jax.lax.pcast((params, trainable_params["head"]), BATCH_AXIS, to="varying")
    variables = {"params": params, "batch_stats": state.batch_stats}
    backbone = settings.backbone
    features, batch_stats = backbone.implementation.apply_backbone(backbone, variables, shard.inputs, mode, shard.keys)
    outlier_features = None
    if settings.outlier_batch_size:
        features, outlier_features = jnp.split(features, [len(shard.labels)])
    loss_inputs = LossInputs(features, head(features), shard.labels, head, outlier_features)

    objective_states = {}
    metrics = Metrics()
    weighted_losses = []
    for name, weight in get_objective_weights(settings.loss, settings.objectives).items():
        objective_loss, objective_states[name], objective_metrics = settings.objectives[name].compute_loss(
            state.objectives[name], loss_inputs, settings.loss
        )
        metrics |= objective_metrics
        if weight:  # an objective that is only logged must not affect the loss, and 0 × NaN is NaN
            weighted_losses.append(weight * objective_loss)
    loss = sum(weighted_losses[1:], weighted_losses[0])
    state = state._replace(batch_stats=batch_stats, objectives=objective_states)
    return loss, (state, metrics | {"loss": loss})


def _augment_shard(settings: TrainSettings, state: TrainState, inputs: jax.Array, labels: jax.Array) -> _BatchShard:
    """Augment one device's shard of a batch.

    Every device samples for the global batch and slices its shard, so the result is independent of the device count.
    """
    augmentation = settings.augmentation
    device_count = jax.lax.axis_size(BATCH_AXIS)
    rows_by_device = partition_batch_rows(settings.batch_size, settings.outlier_batch_size, device_count)
    row_count = rows_by_device.size

    def slice_shard(samples: jax.Array) -> jax.Array:
        return samples[jnp.asarray(rows_by_device)[jax.lax.axis_index(BATCH_AXIS)]]

    step_key = jax.random.fold_in(jax.random.key(settings.seed), state.step)
    backbone_keys = slice_shard(jax.random.split(jax.random.fold_in(step_key, _BACKBONE_STREAM), row_count))
    if augmentation.flip or augmentation.crop_padding:
        flips_and_shifts = sample_flips_and_shifts(step_key, row_count, augmentation.flip, augmentation.crop_padding)
        inputs = flip_and_shift_images(inputs, slice_shard(flips_and_shifts))
    if augmentation.rotated:
        rotation_key = jax.random.fold_in(step_key, _ROTATION_STREAM)
        rotation_counts = slice_shard(sample_rotation_counts(rotation_key, row_count, augmentation.rotated))
        inputs = rotate_images(inputs, rotation_counts)
        class_count = len(state.head.bias) // 4
        labels = rotation_counts * class_count + labels
    return _BatchShard(inputs, labels[: settings.batch_size // device_count], backbone_keys)


def make_train_steps(
    settings: TrainSettings, step_count: int, mesh: Mesh, platform: str | None = None
) -> jax.stages.Wrapped:
    """Build the jitted, data-parallel function that runs one training step per batch.

    Args:
        settings: The training settings.
        step_count: The length of the learning rate schedule.
        mesh: The data-parallel mesh.
        platform: The platform to lower the step for. The default is that of `mesh`.

    Returns:
        `run_steps(state, images, labels, batches) -> (state, metrics)`, which donates `state`. Each metric is [steps].
        `images` and `labels` are the training set, replicated on every device, and `batches` [steps, batch_size]
        indexes them. For a streamed set they are None, and `batches` is (inputs, labels), each
        [steps, batch_size, ...]. With training outliers a batch has `outlier_batch_size` more rows, whose labels are
        ignored, in the order of `partition_batch_rows`.
    """
    platform = platform or get_mesh_platform(mesh)
    precision = settings.precision
    if precision == "auto":
        precision = "float32" if platform == "cpu" else "bfloat16"
    mode = ForwardMode(platform, train=True, precision=precision, axis_name=BATCH_AXIS)
    schedule = make_learning_rate_schedule(settings, step_count)
    compute_gradients = jax.grad(_compute_loss, has_aux=True)

    def run_steps(state: TrainState, images: Array, labels: Array, batches: Tree) -> tuple[TrainState, Metrics]:
        def run_step(state: TrainState, batch: Tree) -> tuple[TrainState, Metrics]:
            batch_inputs, batch_labels = batch if images is None else (images[batch], labels[batch])
            shard = _augment_shard(settings, state, batch_inputs, batch_labels)
            trainable_params = get_trainable_params(settings, state)
            learning_rate = schedule(state.step)
            gradients, (state, metrics) = compute_gradients(trainable_params, state, shard, settings, mode)
            optimizer = make_optimizer(settings, learning_rate)
            updates, optimizer_state = optimizer.update(gradients, state.optimizer, trainable_params)
            trainable_params = optax.apply_updates(trainable_params, updates)
            state = state._replace(
                step=state.step + 1,
                params=state.params | trainable_params["backbone"],
                head=trainable_params["head"],
                optimizer=optimizer_state,
            )
            return state, metrics | {"learning_rate": learning_rate}

        batch_count = len(jax.tree.leaves(batches)[0])
        if batch_count > 1:
            return jax.lax.scan(run_step, state, batches)
        # XLA's CPU backend selects far slower kernels inside a loop, even one with a single iteration.
        state, metrics = run_step(state, jax.tree.map(lambda array: array[0], batches))
        return state, {name: value[None] for name, value in metrics.items()}

    in_specs = (REPLICATED, REPLICATED, REPLICATED, BATCH_SHARDED)
    return jax.jit(jax.shard_map(run_steps, mesh=mesh, in_specs=in_specs, out_specs=REPLICATED), donate_argnums=0)
