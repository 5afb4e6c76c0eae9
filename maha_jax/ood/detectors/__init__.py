"""Fit a detector on training features, then score new features. A higher score means in-distribution."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.base.chunks import DEFAULT_CHUNK_SIZE, choose_chunk_size, map_padded_chunks
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import concatenate_rows, take_rows
from maha_jax.base.plugins import PluginOrigin
from maha_jax.base.types import Array, ArrayLike
from maha_jax.ood.checks import (
    check_labels,
    check_shape,
    convert_to_finite_float32,
    convert_to_float32,
    convert_to_labels,
)
from maha_jax.ood.detectors.inputs import DetectorArrays, TrainingSet, UnsuitableLogitsError
from maha_jax.ood.detectors.logits import compare_with_head, convert_to_logits, expand_binary_output, is_row_normalized
from maha_jax.ood.detectors.migrations import LINEAR_SCALE_KEY, LINEAR_SCORE_FUNCTIONS
from maha_jax.ood.detectors.neighbours import MAX_SIMILARITY_COUNT
from maha_jax.ood.detectors.plugins import adapt_detector
from maha_jax.ood.detectors.table import DETECTORS, DetectorSpec, resolve_detector, resolve_detector_options

__all__ = ["DETECTORS", "Detector", "fit_detector"]

_MIN_CHUNK_SIZE = 64
_MIN_BULK_SIZE = 4096  # with fewer rows, `score_in_bulk` does not recover its set-up time


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["arrays"],
    meta_fields=["name", "options", "dim", "num_classes", "plugin_spec"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Detector:
    """A fitted detector. It is a pytree of arrays, so it can be an argument of a jitted function."""

    name: str
    options: tuple[tuple[str, float], ...]
    dim: int | None
    num_classes: int | None
    arrays: DetectorArrays = dataclasses.field(repr=False)
    plugin_spec: DetectorSpec | None = dataclasses.field(default=None, repr=False)

    @property
    def spec(self) -> DetectorSpec:
        """The definition of this detector."""
        return self.plugin_spec or DETECTORS[self.name]

    def score(self, features: ArrayLike = None, logits: ArrayLike = None) -> Array:
        """Scores examples. Only the inputs that this detector requires are read.

        Args:
          features: [n, d].
          logits: [n, k], as in `fit_detector`.

        Returns:
          Scores [n]: NumPy float32, or a JAX array under `jit`. A row with NaN, infinity or an L2 norm above 1e19
          scores NaN.

        Raises:
          InputError: if a required input is None or has the wrong shape, or if `logits` contains probabilities and
            the detector cannot use them.
        """
        required_inputs = self.spec.score_inputs
        _check_required_inputs(self.name, "score", required_inputs, features=features, logits=logits)
        row_count = None
        if "features" in required_inputs:
            features = convert_to_float32("features", features, n=None, d=self.dim)
            row_count = features.shape[0]
        else:
            features = None
        if "logits" in required_inputs:
            logits = logits if self.num_classes == 1 else convert_to_logits(logits)
            logits = convert_to_float32("logits", logits, n=row_count, k=self.num_classes)
            if not isinstance(logits, jax.core.Tracer):
                _check_unnormalized_logits(self.spec, logits)
        else:
            logits = None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((self, features, logits))):
            return _compute_scores(self, features, logits)
        score_in_bulk = self.spec.score_in_bulk
        if not score_in_bulk or len(features) < _MIN_BULK_SIZE or jax.default_backend() != "cpu":
            return self._score_in_chunks(features, logits)
        scores = score_in_bulk(self.arrays, features, dict(self.options))
        if (pending_mask := np.isnan(scores)).any():
            pending_features = take_rows(concatenate_rows([features]), pending_mask)  # lazy, to avoid a copy
            scores[pending_mask] = self._score_in_chunks(pending_features, None)
        return scores

    def _score_in_chunks(self, features: Array, logits: Array) -> np.ndarray:
        bank_size = len(self.arrays["bank"]) if "bank" in self.arrays else 1
        max_chunk_size = min(DEFAULT_CHUNK_SIZE, max(MAX_SIMILARITY_COUNT // bank_size, _MIN_CHUNK_SIZE))
        chunk_size = choose_chunk_size(len(logits if features is None else features), max_chunk_size)
        return map_padded_chunks(functools.partial(_compute_scores, self), features, logits, chunk_size=chunk_size)


@jax.jit
def _compute_scores(detector: Detector, features: jax.Array | None, logits: jax.Array | None) -> jax.Array:
    is_linear_scale = LINEAR_SCALE_KEY in detector.arrays
    score = LINEAR_SCORE_FUNCTIONS[detector.name] if is_linear_scale else detector.spec.score
    scores = score(detector.arrays, features, logits, dict(detector.options))
    # Clipping or top-k could otherwise give a non-finite row a high score.
    for array in (features, logits):
        if array is not None:
            squared_norms = (array * array).sum(axis=1)
            scores = jnp.where(jnp.isfinite(squared_norms), scores, jnp.nan)
    return scores


def fit_detector(
    name: str | DetectorSpec,
    features: ArrayLike = None,
    labels: ArrayLike = None,
    *,
    logits: ArrayLike = None,
    head: ArrayLike = None,
    outlier_features: ArrayLike = None,
    **options: float,
) -> Detector:
    """Fits a detector on unaugmented training examples.

    Arrays may be NumPy, JAX or PyTorch. Features and logits are read in chunks, so they may also be a memory map or a
    `LazyArray`. An input that the detector does not require may be None.

    Args:
      name: a key of `DETECTORS`, or your own `DetectorSpec`.
      features: [n, d], the penultimate layer.
      labels: [n], integers from 0; or a column [n, 1], or one-hot [n, k].
      logits: [n, k], before any softmax. `msp` and `gen` also accept probabilities or their logarithms. A single column
        l is a binary classifier's, and means [−l / 2, l / 2].
      head: the last layer, (weights [d, k], bias [k]).
      outlier_features: [m, d], of known outliers, for the `outlier_weight` of `rmd++`.
      **options: overrides of `DETECTORS[name].options`, such as `k=10`.

    Returns:
      The fitted detector.

    Raises:
      InputError: if `name` or an option is invalid, or an input is missing, not finite or of the wrong shape; if
        the detector cannot use these logits; or if it uses `head`, which does not map `features` to `logits`.
    """
    if isinstance(name, DetectorSpec) and name not in DETECTORS.values():
        name = adapt_detector(name, PluginOrigin("detector", name.title or "custom"))
    name, spec = resolve_detector(name)
    options = resolve_detector_options(spec, options)
    train_set = prepare_training_set(spec, features, labels, logits, head)
    if outlier_features is not None:
        feature_dim, _ = train_set.get_axis_sizes()
        outlier_features = convert_to_finite_float32("outlier_features", outlier_features, m=None, d=feature_dim)
        train_set = train_set._replace(outlier_features=outlier_features)
    if spec.check:
        spec.check(train_set, options)
    arrays = {key: jnp.asarray(array, jnp.float32) for key, array in spec.fit(train_set, options).items()}
    dim, num_classes = train_set.get_axis_sizes()
    return Detector(name, tuple(options.items()), dim, num_classes, arrays, spec if spec.origin else None)


def prepare_training_set(
    spec: DetectorSpec, features: ArrayLike, labels: ArrayLike, logits: ArrayLike, head: ArrayLike
) -> TrainingSet:
    """Returns the inputs of `fit_detector`, after the checks for `spec` that do not depend on its options."""
    inputs = {"features": features, "labels": labels, "logits": logits, "head": head}
    _check_required_inputs(resolve_detector(spec)[0], "be fitted", spec.fit_inputs, **inputs)
    train_set = validate_training_set(**inputs)
    check_examples(spec, train_set)
    return train_set


def validate_training_set(features: ArrayLike, labels: ArrayLike, logits: ArrayLike, head: ArrayLike) -> TrainingSet:
    """Validates the inputs of `fit_detector`, any of which may be None, and converts all but the labels to float32.

    A single output is expanded to two classes, unless every label is 0: the network then has only one class.

    Raises:
      InputError: if the shapes disagree, a value is not finite, or a label is out of range.
    """
    example_count = dim = num_classes = weights = bias = None
    if labels is not None:
        labels = convert_to_labels(labels)
    has_one_class = labels is not None and not labels.any()
    if features is not None:
        features = convert_to_finite_float32("features", features, n=None, d=None)
        example_count, dim = features.shape
    if logits is not None:
        logits = logits if has_one_class else convert_to_logits(logits)
        logits = convert_to_finite_float32("logits", logits, n=example_count, k=None)
        example_count, num_classes = logits.shape
    if head is not None:
        if not isinstance(head, tuple | list) or len(head) != 2:
            raise InputError("head must be a pair: (weights [d, k], bias [k]).")
        weights_name = "head weights (transpose PyTorch's)"
        weights = convert_to_finite_float32(weights_name, head[0], d=dim, k=None)
        bias = convert_to_finite_float32("head bias", head[1], k=weights.shape[1])
        if len(bias) == 1 and not has_one_class:
            weights, bias = expand_binary_output(weights), expand_binary_output(bias)
        check_shape(weights_name, weights, d=dim, k=num_classes)
        num_classes = len(bias)
    if labels is not None and example_count is not None:
        check_labels(labels, example_count, num_classes)
    return TrainingSet(features, labels, logits, weights, bias)


def check_examples(detector: str | DetectorSpec, examples: TrainingSet) -> None:
    """Checks that a detector can use the logits and the last layer of `examples`, from `validate_training_set`.

    Raises:
      UnsuitableLogitsError: if the detector depends on the offset of the logits, and that was changed.
      InputError: if the detector uses the last layer, and that does not map the features to the logits.
    """
    detector_name, spec = resolve_detector(detector)
    uses_logit_offset = "logits" in spec.score_inputs and not spec.accepts_probabilities
    if examples.logits is None or not (uses_logit_offset or "head" in spec.fit_inputs):
        return
    if uses_logit_offset:
        _check_unnormalized_logits(spec, examples.logits)
    if examples.features is None or examples.weights is None:
        return
    error, offsets = compare_with_head(examples)
    if error > 1:
        if "head" in spec.fit_inputs:
            raise InputError(
                f"{detector_name} uses the last layer, but features @ weights + bias differs from logits. Pass the "
                "features exactly as that layer receives them, not normalised, and the logits exactly as it returns "
                "them; or omit weights and bias."
            )
    elif uses_logit_offset:
        # An offset that all rows share changes the ranking only if the detector is fitted on the logits.
        offset_error = abs(offsets).mean() if "logits" in spec.fit_inputs else offsets.std()
        if offset_error > 1:
            raise UnsuitableLogitsError(detector_name, "logits equal to features @ weights + bias, not shifted")


def _check_unnormalized_logits(spec: DetectorSpec, logits: Array) -> None:
    if not spec.accepts_probabilities and is_row_normalized(logits):
        raise UnsuitableLogitsError(resolve_detector(spec)[0], "raw logits, not probabilities or log-probabilities")


def _check_required_inputs(detector_name: str, action: str, required_inputs: str, **inputs: ArrayLike) -> None:
    missing_names = [name for name in required_inputs.split() if inputs[name] is None]
    if missing_names:
        raise InputError(
            f"The {detector_name} detector needs {' and '.join(missing_names)} to {action}. Pass {missing_names[0]}=..."
        )
