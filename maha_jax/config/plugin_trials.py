"""Call a plugin's functions on generated inputs of the real shapes, so that a mistake in them fails before training."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from maha_jax.base.types import Options, Tree
from maha_jax.config.settings import Settings
from maha_jax.data.splits import Splits
from maha_jax.models.network import Head
from maha_jax.ood.detectors import fit_detector
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.training.mesh import BATCH_AXIS, REPLICATED
from maha_jax.training.objectives import LossInputs, Objective
from maha_jax.training.settings import TrainSettings

_MAX_FEATURE_VALUE_COUNT = 2**24
_SCORED_ROW_COUNT = 8


def try_plugins(settings: Settings, splits: Splits) -> None:
    """Trace each enabled objective of a plugin, and fit and apply each detector of a plugin that `settings` use.

    Raises:
        InputError: If a function raises or returns the wrong shape, or if a score depends on other rows.
    """
    class_count = len(splits.class_names)
    for objective in settings.plugins.objectives.values():
        if objective.get_weight(settings.train.loss) and objective.origin and not objective.origin.unavailable_reason:
            _trace_objective(objective, settings.train, class_count)
    options_by_name = settings.eval.detectors | {settings.predict.detector: settings.predict.options}
    for name, spec in settings.plugins.detectors.items():
        if name in options_by_name and spec.is_available:
            dim = settings.train.backbone.dim
            row_count = min(len(splits.train), max(_MAX_FEATURE_VALUE_COUNT // dim, 2 * class_count))
            _apply_detector(spec, options_by_name[name], row_count, dim, class_count)


def _trace_objective(objective: Objective, settings: TrainSettings, class_count: int) -> None:
    logit_count = 4 * class_count if settings.augmentation.rotated else class_count
    dim = settings.backbone.dim

    def compute_loss(features: jax.Array) -> Tree:
        head = jax.lax.pcast(Head(jnp.zeros((dim, logit_count)), jnp.zeros(logit_count)), BATCH_AXIS, to="varying")
        inputs = LossInputs(features, head(features), features[:, 0].astype(jnp.int32), head)
        if settings.outlier_batch_size:
            inputs = inputs._replace(outlier_features=features[np.zeros(settings.outlier_batch_size, int)])
        return objective.compute_loss(objective.init_state(logit_count, dim), inputs, settings.loss)

    mesh = AbstractMesh((1,), (BATCH_AXIS,), (jax.sharding.AxisType.Auto,))
    sharded_function = jax.shard_map(compute_loss, mesh=mesh, in_specs=PartitionSpec(BATCH_AXIS), out_specs=REPLICATED)
    jax.eval_shape(sharded_function, jax.ShapeDtypeStruct((settings.batch_size, dim), jnp.float32))


def _apply_detector(spec: DetectorSpec, options: Options, row_count: int, dim: int, class_count: int) -> None:
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    means = rng.random((class_count, dim), np.float32)
    features = means[labels] + 0.3 * rng.random((row_count, dim), np.float32)
    weights, bias = means.T, -0.5 * (means**2).sum(axis=1)  # the nearest mean
    logits = features @ weights + bias
    detector = fit_detector(spec, features, labels, logits=logits, head=(weights, bias), **options)

    rows = np.arange(_SCORED_ROW_COUNT) % row_count
    scores = detector.score(features[rows], logits[rows])
    scales = np.where(np.arange(_SCORED_ROW_COUNT) % 2, 3, 1)[:, None]
    other_scores = detector.score(scales * features[rows], scales * logits[rows])
    if spec.origin and not np.allclose(scores[::2], other_scores[::2], rtol=1e-4, equal_nan=True):
        raise spec.origin.make_error("the score of a row depends on the other rows. Compute statistics in fit.")
