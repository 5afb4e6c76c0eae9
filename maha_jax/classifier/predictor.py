"""The public prediction API: from images to labels, scores and accept/reject decisions.

The modules that need JAX are imported on first use, so that a predictor of an ONNX export starts without it.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.paths import parse_path
from maha_jax.base.types import ArrayLike, Record
from maha_jax.classifier.inputs import DecodedImage, decode_image_batches
from maha_jax.classifier.onnx_file import OnnxModel, is_onnx_path, read_onnx_model
from maha_jax.classifier.summary import ModelSummary

if TYPE_CHECKING:
    from maha_jax.classifier.model import Model
    from maha_jax.ood.detectors.table import DetectorSpec

type PathLike = str | os.PathLike[str]

_MIN_BATCH_SIZE = 8


class Predictions(NamedTuple):
    """Results for n images and k classes. An unreadable image has an `error`, no label, a NaN score and p-value 0."""

    path: np.ndarray  # [n]; "" for an image that is not a file
    label: np.ndarray  # [n], the name of the most probable class, even if the image is rejected
    score: np.ndarray  # [n]; higher is more in-distribution
    p_value: np.ndarray  # [n]
    accepted: np.ndarray  # [n], bool
    error: np.ndarray  # [n], why the image is unreadable, or ""
    probabilities: np.ndarray  # [n, k], conditional on the image being of a known class; NaN if it is unreadable


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """An image classifier that abstains. It is immutable: each method that updates it returns a new predictor."""

    _source: "Model | OnnxModel" = dataclasses.field(repr=False)
    summary: ModelSummary = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self._source, OnnxModel):
            summary = self._source.summary
        else:
            from maha_jax.classifier.model import summarize_model

            summary = summarize_model(self._source)  # raises if the calibration set cannot support the targets
        object.__setattr__(self, "summary", summary)

    @property
    def model(self) -> "Model":
        """The network, the detector and the calibration data. A predictor of an ONNX export raises `InputError`."""
        if isinstance(self._source, OnnxModel):
            raise InputError(
                "An ONNX export can only predict, at the reject_rate and accuracy that it was exported with. "
                "To change, save or export a model, load its model/ directory."
            )
        return self._source

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes, in the order of the columns of `Predictions.probabilities`."""
        return self.summary.class_names

    @property
    def reject_rate(self) -> float:
        """The target fraction of in-distribution images to reject."""
        return self.summary.reject_rate

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages on the images excluded and the decisions made while building the model."""
        return self.summary.notes

    @property
    def classes_with_too_few_images(self) -> list[str]:
        """The classes for which the target reject rate holds only jointly, not per class."""
        return list(self.summary.pooled_classes)

    def predict(self, images: ArrayLike) -> Predictions:
        """Classify each image, and accept or reject it.

        Args:
          images: the path of a file or a directory, encoded bytes, a PIL image, a uint8 or uint16 array
            [height, width, channels] or [n, height, width, channels], or an iterable of these.

        Returns:
          One entry per image, in input order. An unreadable image has an `error`, and does not raise.

        Raises:
          InputError: if `images` has an unsupported type, dtype or shape, or if this process was forked.
        """
        batches = list(self.stream(images))
        if not batches:
            return self._predict_batch([])
        return Predictions(*map(np.concatenate, zip(*batches, strict=True)))

    __call__ = predict

    def stream(self, images: ArrayLike) -> Iterator[Predictions]:
        """Like `predict`, but yield the results one batch at a time, in bounded memory."""
        if isinstance(self._source, OnnxModel):
            batch_size = self._source.batch_size
        else:
            from maha_jax.models.inference import check_not_forked, get_inference_batch_size

            check_not_forked()
            batch_size = get_inference_batch_size(self.model.network.backbone)
        batches = decode_image_batches(images, self.summary.preprocessing, max(batch_size, _MIN_BATCH_SIZE))
        return map(self._predict_batch, batches)

    def with_promise(self, reject_rate: float | None = None, accuracy: float | None = None) -> "Predictor":
        """Return a predictor with other targets. None keeps the current value.

        Args:
          reject_rate: the target fraction of in-distribution images to reject.
          accuracy: the target accuracy among accepted images; 0 disables it.

        Raises:
          InputError: if a target is out of range, or there are too few calibration images to support it.
        """
        return Predictor(self.model.replace_targets(reject_rate, accuracy))

    def add_classes(
        self, images: ArrayLike, labels: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> "Predictor":
        """Return a predictor with additional classes. The network and the other classes' thresholds do not change.

        Args:
          images: a labelled source (a directory, a .csv or an .npz); or, with `labels`, n images.
          labels: [n], the class name of each image.
          groups: [n], equal for images that are not independent, such as those of one patient.

        Raises:
          InputError: if a class already exists, there are too few distinct images for `reject_rate`, or the model is
            from version 0.2.
        """
        from maha_jax.classifier import updating

        return Predictor(updating.add_classes(self.model, images, labels, groups))

    def recalibrate(self, images: ArrayLike, groups: ArrayLike | None = None) -> "Predictor":
        """Return a predictor with thresholds from new in-distribution images, such as those of the deployment site.

        A class keeps its threshold unless enough of `images` are assigned to it, alone or pooled with other classes.

        Args:
          images: a source, or n images. They need no labels. Training images among them are excluded.
          groups: [n], equal for images that are not independent, such as those of one patient.

        Raises:
          InputError: if there are too few distinct new images for `reject_rate`, or one has a non-finite score.
        """
        from maha_jax.classifier import updating

        return Predictor(updating.recalibrate_thresholds(self.model, images, groups))

    def calibrate_on_outliers(self, outlier_images: ArrayLike, outlier_accept_rate: float) -> "Predictor":
        """Return a predictor with the lowest reject rate that meets `outlier_accept_rate`. Its last note states it.

        Args:
          outlier_images: a source, or images, like the outliers that should be rejected.
          outlier_accept_rate: the maximum fraction of such outliers to accept, above 0 and below 1.

        Raises:
          InputError: if `outlier_accept_rate` is out of range, there are too few distinct outliers for it, or no
            threshold meets it.
        """
        from maha_jax.classifier import updating

        return Predictor(updating.calibrate_on_outliers(self.model, outlier_images, outlier_accept_rate))

    def save(self, model_dir: PathLike) -> None:
        """Write the model to the directory `model_dir`, atomically replacing any model that is already there.

        Raises:
          InputError: if `model_dir` is a file, or writing would overwrite files that are not a model's.
        """
        from maha_jax.classifier.serialization import write_model

        write_model(parse_path(model_dir), self.model)

    def export(
        self, path: PathLike, precision: str = "float32", calibration_images: ArrayLike | None = None
    ) -> Record | None:
        """Write the complete prediction function to one file.

        Args:
          path: the file, whose suffix is `.onnx` or `.jaxexport`.
          precision: "float32"; or "int8", for a smaller and faster ONNX file with thresholds for its own scores.
          calibration_images: for int8, a source or images that cover every class. They need no labels, and may be the
            training images.

        Returns:
          For int8, the file's size and its comparison with float32, which docs/deploying.md describes.

        Raises:
          InputError: if an argument is invalid, or `path` exists and is not an earlier export.
          RunError: if the outputs of the exported function differ from this predictor's. No file is written.
        """
        from maha_jax.classifier.export import export_model

        return export_model(self.model, parse_path(path), precision, calibration_images)

    @functools.cached_property
    def _decision_function(self) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """The compiled function from preprocessed pixels [n, size, size, 3] to the outputs of the decision rule."""
        if isinstance(self._source, OnnxModel):
            return self._source.decision_function
        from maha_jax.classifier.model import apply_decision_rule, build_decision_rule
        from maha_jax.models.inference import make_extractor

        return make_extractor(self.model.network, apply_decision_rule, build_decision_rule(self.model))

    def _predict_batch(self, batch: list[DecodedImage]) -> Predictions:
        image_count = len(batch)
        # Unreadable images keep these values.
        columns = {
            "label": np.full(image_count, -1),
            "score": np.full(image_count, np.nan, np.float32),
            "p_value": np.zeros(image_count),
            "accepted": np.zeros(image_count, bool),
            "probabilities": np.full((image_count, len(self.class_names)), np.nan, np.float32),
        }
        pixels_by_index = {index: image.pixels for index, image in enumerate(batch) if image.pixels is not None}
        if pixels_by_index:
            readable_indices = list(pixels_by_index)
            for name, values in self._decision_function(np.stack(list(pixels_by_index.values()))).items():
                columns[name][readable_indices] = values

        # A p-value is rank / (n + 1). Restore that in float64, since float32 may round it across the reject rate.
        denominators = 1 + np.array(self.summary.calibration_sizes)[columns["label"]]
        columns["p_value"] = np.round(columns["p_value"] * denominators) / denominators
        columns["label"] = np.array([*self.class_names, ""])[columns["label"]]  # label -1 selects ""
        paths = np.array([image.path for image in batch], str)
        errors = np.array([image.error for image in batch], str)
        return Predictions(path=paths, error=errors, **columns)


def load_predictor(
    model_dir: PathLike,
    reject_rate: float | None = None,
    accuracy: float | None = None,
    *,
    detectors: "Mapping[str, DetectorSpec] | None" = None,
) -> Predictor:
    """Load a saved model.

    Args:
      model_dir: a run's `model/` directory, or one that `Predictor.save` wrote; or an `.onnx` export, which can only
        predict, and runs without JAX.
      reject_rate: the target fraction of in-distribution images to reject. By default, the saved value.
      accuracy: the target accuracy among accepted images; 0 disables it. By default, the saved value.
      detectors: your own detectors by name. A model that was fitted with one cannot score images without it.

    Raises:
      InputError: if the model is missing, corrupt or of a newer format, or cannot support the targets.
    """
    path = parse_path(model_dir)
    if is_onnx_path(path):
        predictor = Predictor(read_onnx_model(path))
        has_same_targets = reject_rate in (None, predictor.reject_rate) and accuracy is None
        return predictor if has_same_targets else predictor.with_promise(reject_rate, accuracy)

    from maha_jax.classifier.serialization import read_model

    return Predictor(read_model(path, detectors).replace_targets(reject_rate, accuracy))
