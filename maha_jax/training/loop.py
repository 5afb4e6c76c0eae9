"""The training stage, from labelled images to a network."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np

from maha_jax.base.errors import InputError, RunError
from maha_jax.base.lazy import take_rows
from maha_jax.base.progress import create_progress_bar
from maha_jax.data.batches import count_steps_per_epoch
from maha_jax.data.image_set import ImageSet
from maha_jax.data.splits import Splits
from maha_jax.models.inference import FrozenActivationsFn, extract_image_features, precompute_frozen_activations
from maha_jax.models.network import Network
from maha_jax.ood.linalg import normalize_rows
from maha_jax.runtime import quiet_blas
from maha_jax.training.input_pipeline import append_outliers, make_input_pipeline
from maha_jax.training.mesh import make_mesh, put_on_mesh
from maha_jax.training.objectives import Metrics
from maha_jax.training.settings import TrainSettings
from maha_jax.training.state import TrainState, build_inference_network, create_initial_state
from maha_jax.training.step import make_train_steps

_IMAGES_PER_CLASS_MEAN = 6
# Called after each dispatch with the number of completed steps, the state, and that dispatch's metrics. The devices may
# still be computing those arrays, and the state's buffers are donated after it returns. It may raise to stop training.
StepCallback = Callable[[int, TrainState, Metrics], None]
TrainingLoop = Callable[[TrainState, ImageSet, int, StepCallback], TrainState]


def count_training_steps(settings: TrainSettings, splits: Splits) -> int:
    """Return the number of training steps: `settings.epochs` over `splits.train`, and at least `settings.min_steps`.

    With one class there is nothing to learn, so the result is 0 and a pretrained network stays unchanged.

    Raises:
        InputError: If there is only one class and there are no pretrained weights.
    """
    if len(splits.class_names) > 1:
        steps_per_epoch = count_steps_per_epoch(len(splits.train), settings.batch_size)
        return max(settings.epochs * steps_per_epoch, settings.min_steps)
    if not settings.pretrained:
        raise InputError(
            "The training set has only one class. Add another class, or use a pretrained config such as folder.py."
        )
    return 0


def train(settings: TrainSettings, splits: Splits) -> Network:
    """Train a new network.

    Args:
        settings: The training settings.
        splits: The data, of which only `splits.train` and `splits.train_outliers` are used.

    Returns:
        The trained network, as host arrays.

    Raises:
        InputError: If the pretrained weights cannot be loaded, there is one class and no pretrained weights, or the
            device count does not divide the batch size.
        RunError: If training diverges.
    """
    train_network = make_trainer(settings, count_training_steps(settings, splits), outliers=splits.train_outliers)
    return train_network(splits.train)


def make_trainer(
    settings: TrainSettings,
    step_count: int,
    add_frozen_activations: FrozenActivationsFn = precompute_frozen_activations,
    outliers: ImageSet | None = None,
) -> Callable[[ImageSet], Network]:
    """Build a function that trains a new network on an image set. Its calls share one compiled step.

    Args:
        settings: The training settings.
        step_count: The number of steps of each call.
        add_frozen_activations: Computes an image set's frozen activations, or reads them from a cache.
        outliers: `Splits.train_outliers`, which every call trains on.

    Returns:
        A function from labelled images to a trained network, which raises RunError if training diverges.

    Raises:
        InputError: If the device count does not divide the batch size.
    """
    get_initial_state = functools.cache(functools.partial(create_initial_state, settings))
    continue_training = make_training_loop(settings, step_count, add_frozen_activations, outliers)

    def train_network(train_set: ImageSet) -> Network:
        class_count = len(train_set.class_names)
        with create_progress_bar("training", total=step_count, unit="step") as progress_bar:

            def show_progress(step: int, *_: object) -> None:
                progress_bar.update(step - progress_bar.n)

            state = continue_training(get_initial_state(class_count), train_set, step_count, show_progress)
        return build_inference_network(settings, state, class_count)

    return train_network


def make_training_loop(
    settings: TrainSettings,
    step_count: int,
    add_frozen_activations: FrozenActivationsFn = precompute_frozen_activations,
    outliers: ImageSet | None = None,
) -> TrainingLoop:
    """Build a resumable training loop.

    Args:
        settings: The training settings.
        step_count: The length of the learning rate schedule.
        add_frozen_activations: Computes an image set's frozen activations, or reads them from a cache.
        outliers: `Splits.train_outliers`, which are mixed into every batch.

    Returns:
        `continue_training(state, train_set, stop_step, callback)`, which trains from `state.step` to `stop_step` and
        returns the state as host arrays. It raises RunError if training diverges.

    Raises:
        InputError: If the device count does not divide the batch size, or `outliers` contradicts `settings`.
    """
    if bool(outliers) != bool(settings.outlier_batch_size):
        raise InputError("Training outliers must be given if, and only if, the settings have data.train_outliers.")
    if outliers:  # those that no step reaches need no frozen activations, and no memory on the devices
        permutation = np.random.RandomState(settings.seed).permutation(len(outliers))
        outliers = outliers.take(np.sort(permutation[: step_count * settings.outlier_batch_size]))
    mesh = make_mesh(settings.batch_size, settings.outlier_batch_size)
    get_train_steps = functools.cache(lambda: make_train_steps(settings, step_count, mesh))

    def prepare_inputs(network: Network, image_set: ImageSet) -> ImageSet:
        if settings.augmentation.is_enabled:  # cached activations would be those of the unaugmented images
            return dataclasses.replace(image_set, frozen_activations=None)
        return add_frozen_activations(network, image_set)

    def continue_training(state: TrainState, train_set: ImageSet, stop_step: int, callback: StepCallback) -> TrainState:
        steps = range(int(state.step), stop_step)
        if not steps:
            return state
        network = build_inference_network(settings, state, len(train_set.class_names))
        train_set = prepare_inputs(network, train_set)
        if steps.start == 0 and any(settings.objectives[name].needs_class_mean_init for name in state.objectives):
            state = initialize_head_at_means(state, network, train_set)
        if outliers:
            train_set = append_outliers(train_set, prepare_inputs(network, outliers))
        state = put_on_mesh(state, mesh)
        images, labels, dispatches, dispatch_step_count = make_input_pipeline(settings, train_set, mesh, steps)
        first_batches = next(dispatches)
        run_steps = get_train_steps().lower(state, images, labels, first_batches).compile()
        dispatches = itertools.chain([first_batches], dispatches)
        with quiet_blas():
            for start_step, batches in zip(steps[::dispatch_step_count], dispatches, strict=True):
                state, metrics = run_steps(state, images, labels, batches)
                callback(start_step + dispatch_step_count, state, metrics)
        return fetch_finite_state(stop_step, state)

    return continue_training


def initialize_head_at_means(state: TrainState, network: Network, train_set: ImageSet) -> TrainState:
    """Set each class's head weights to its mean feature, centred on the mean of all class means and L2-normalised.

    Args:
        state: The state before the first step.
        network: The network that computes the features.
        train_set: Labelled images. The first six of each class estimate its mean.

    Returns:
        `state` with the new weights. The bias, and the weights of any rotated classes, are unchanged.
    """
    class_count = len(train_set.class_names)
    indices_by_class = [
        np.flatnonzero(train_set.labels == label)[:_IMAGES_PER_CLASS_MEAN] for label in range(class_count)
    ]
    features = extract_image_features(network, take_rows(train_set.inputs, np.concatenate(indices_by_class)))[:]
    class_ends = np.cumsum([len(indices) for indices in indices_by_class])
    features_by_class = np.split(features, class_ends[:-1])
    means = np.array([class_features.sum(axis=0) / max(len(class_features), 1) for class_features in features_by_class])
    directions = normalize_rows(means - means.mean(axis=0))
    weights = np.hstack([directions.T, state.head.weights[:, class_count:]])
    return state._replace(head=state.head._replace(weights=weights.astype(np.float32)))


def fetch_finite_state(step: int, state: TrainState) -> TrainState:
    """Copy `state` to the host, and raise RunError for `step` if any of its values is not finite."""
    # np.array copies. On the CPU, a view would prevent the training step from reusing the donated buffers.
    state = jax.tree.map(np.array, state)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise make_divergence_error(step)
    return state


def make_divergence_error(step: int) -> RunError:
    """Return the error for a loss or state that is not finite at `step`."""
    return RunError(
        f"The loss or the weights are not finite at step {step}. Earlier checkpoints are intact. "
        "Start a new run with a lower optimizer.learning_rate or a higher loss.temperature."
    )
