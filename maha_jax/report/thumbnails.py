"""Select the images that a run's report shows: audit findings, misclassified images and extreme scores."""

import numpy as np

from maha_jax.classifier.audit import MISLABELLED_FINDING, UNRELATED_FINDING, Finding
from maha_jax.evaluation.outputs import ID_SET_NAME, OutputsBySet
from maha_jax.report.page import ReportContext, Thumbnail, make_thumbnail

_MAX_THUMBNAILS = 18  # per section
_MAX_FINDING_THUMBNAILS = 36  # per type of finding
_FINDING_HEADINGS = {
    UNRELATED_FINDING: "Training images that look unrelated to their class, and were excluded",
    MISLABELLED_FINDING: "Training images that may be mislabelled",
}


def select_thumbnails(outputs: OutputsBySet, context: ReportContext) -> dict[str, list[Thumbnail]]:
    """Return the thumbnails of each non-empty section, by heading. Every set in `outputs` must have its images."""
    sections = {}
    for finding_type, heading in _FINDING_HEADINGS.items():
        findings = [finding for finding in context.findings if finding.category == finding_type]
        sections[heading] = [_make_finding_thumbnail(finding) for finding in findings[:_MAX_FINDING_THUMBNAILS]]

    # High scores come first, because the model is most likely to accept those images.
    descending_indices = np.argsort(-context.scores[ID_SET_NAME])
    error_mask = outputs.compute_error_mask()
    error_indices = [] if error_mask is None else descending_indices[error_mask[descending_indices]]
    sections["Misclassified images with the highest scores"] = [
        _make_score_thumbnail(outputs, context, ID_SET_NAME, index) for index in error_indices[:_MAX_THUMBNAILS]
    ]
    sections["In-distribution images with the lowest scores"] = [
        _make_score_thumbnail(outputs, context, ID_SET_NAME, index)
        for index in descending_indices[::-1][:_MAX_THUMBNAILS]
    ]

    outlier_sets = [name for name in outputs.sets if name != ID_SET_NAME]
    thumbnails_per_set = max(_MAX_THUMBNAILS // max(len(outlier_sets), 1), 1)
    sections["Outliers with the highest scores in their set"] = [
        _make_score_thumbnail(outputs, context, set_name, index)
        for set_name in outlier_sets
        for index in np.argsort(-context.scores[set_name])[:thumbnails_per_set]
    ]
    return {heading: thumbnails for heading, thumbnails in sections.items() if thumbnails}


def _make_score_thumbnail(outputs: OutputsBySet, context: ReportContext, set_name: str, index: int) -> Thumbnail:
    set_outputs = outputs.sets[set_name]
    image_set = set_outputs.images
    assert image_set is not None
    has_label = set_name == ID_SET_NAME and set_outputs.labels is not None
    caption = context.class_names[set_outputs.labels[index]] if has_label else set_name
    predicted_class = context.class_names[set_outputs.logits[index].argmax()]
    display_name = image_set.get_display_names()[index]
    detail = f"predicted {predicted_class}\nscore {context.scores[set_name][index]:.3g}\n{display_name}"
    return make_thumbnail(image_set.images[index], caption, detail)


def _make_finding_thumbnail(finding: Finding) -> Thumbnail:
    audit_row = finding.convert_to_record()
    prediction = f"predicted {finding.predicted_class} ({finding.confidence:.0%})\n" if finding.predicted_class else ""
    return make_thumbnail(
        finding.image_set.images[finding.image_index], audit_row["label"], prediction + audit_row["path"]
    )
