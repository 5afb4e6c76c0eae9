"""Find training images that are probably unrelated to their class, or mislabelled."""

from typing import NamedTuple

import numpy as np

from maha_jax.base.types import Record
from maha_jax.classifier.model import Model
from maha_jax.data.image_set import ImageSet
from maha_jax.evaluation.outputs import OutputsBySet
from maha_jax.ood.decision import compute_confidences

UNRELATED_FINDING = "unrelated"
MISLABELLED_FINDING = "mislabelled"
AUDIT_COLUMNS = ("path", "label", "finding", "predicted", "confidence")
_MIN_MISLABELLED_CONFIDENCE = 0.9


class Finding(NamedTuple):
    """One training image that the audit flags."""

    image_set: ImageSet
    image_index: int  # the index of the image in that set
    category: str  # `UNRELATED_FINDING` or `MISLABELLED_FINDING`
    predicted_class: str = ""  # for a mislabelled image: the name of the predicted class
    confidence: float | None = None  # for a mislabelled image: the probability of that class

    def convert_to_record(self) -> Record:
        """Return this finding as a row of `audit.csv`."""
        path = str(self.image_set.take_without_notes(np.array([self.image_index])).get_display_names()[0])
        class_name = self.image_set.class_names[self.image_set.labels[self.image_index]]
        return dict(
            zip(AUDIT_COLUMNS, (path, class_name, self.category, self.predicted_class, self.confidence), strict=True)
        )


def audit_training_set(model: Model, outputs: OutputsBySet, unrelated_set: ImageSet) -> list[Finding]:
    """List the unrelated and the mislabelled training images.

    Args:
      model: the fitted model.
      outputs: the outputs that `model` was fitted on. Without folds, no image is reported as mislabelled.
      unrelated_set: the images that were excluded from training as unrelated to their class.

    Returns:
      A finding for each image of `unrelated_set`; then, in order of decreasing confidence, one for each image that
      the network of its fold confidently assigns to another class.
    """
    findings = [Finding(unrelated_set, index, UNRELATED_FINDING) for index in range(len(unrelated_set))]
    image_set = outputs.calibration.images
    if not outputs.folds or not image_set:
        return findings
    predicted_labels = outputs.calibration.predict_labels()
    confidence_values = compute_confidences(outputs.calibration.logits, model.temperature)
    error_mask = predicted_labels != image_set.labels
    indices = np.flatnonzero(error_mask & (confidence_values >= _MIN_MISLABELLED_CONFIDENCE))
    for index in indices[np.argsort(-confidence_values[indices], kind="stable")].tolist():
        predicted_class = model.class_names[predicted_labels[index]]
        confidence = round(float(confidence_values[index]), 3)
        findings.append(Finding(image_set, index, MISLABELLED_FINDING, predicted_class, confidence))
    return findings
