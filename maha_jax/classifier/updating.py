"""Add classes to a model or recalibrate its thresholds, from its network's features. The network does not change.

Updates compose, because each replaces the calibration scores only of the classes that it has images of.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable

import jax
import numpy as np
import scipy

from maha_jax.base.chunks import choose_chunk_size, iterate_chunk_slices, map_padded_chunks
from maha_jax.base.errors import InputError
from maha_jax.base.types import Array, ArrayLike
from maha_jax.classifier.fitting import sample_example_indices, truncate_content_hashes
from maha_jax.classifier.migrations import require_training_examples
from maha_jax.classifier.model import (
    AddedClasses,
    AddedDetector,
    CalibrationConfidences,
    Model,
    TrainingExamples,
    build_decision_rule,
    build_scorer,
    classify_features,
)
from maha_jax.data.assignment.groups import assign_image_folds, select_group_representatives
from maha_jax.data.image_set import ImageSet, format_set_notes
from maha_jax.data.notes import format_items, make_notes
from maha_jax.data.splits import load_image_set
from maha_jax.models.inference import make_extractor
from maha_jax.models.network import Head
from maha_jax.ood.calibration import check_calibration_size, compute_min_calibration_size
from maha_jax.ood.decision import compute_confidences, compute_fraction_interval, fit_temperature
from maha_jax.ood.detectors import Detector, fit_detector
from maha_jax.ood.detectors.mahalanobis import fit_discriminant_head
from maha_jax.ood.folds import list_folds
from maha_jax.ood.guard import fit_guard
from maha_jax.ood.thresholds import (
    CalibrationScores,
    compute_min_group_size,
    count_scores_by_detector,
    group_by_label,
    merge_small_groups,
    pool_out_of_fold_scores,
    replace_classes,
)

_FOLD_COUNT = 5  # no network is trained, so folds are cheap; more of them approximate the deployed detector better
# The options of the detector for added classes, as in configs/folder.py.
_RIDGE = 1.0
_BACKGROUND_WEIGHT = 0.9
# An image is a re-encoded training image if its distance to the nearest training example is below this fraction of
# its distance to the second nearest (the ratio test of Lowe, 2004).
_MAX_DUPLICATE_RATIO = 0.4
_DISTANCE_CHUNK_SIZE = 256
_REJECT_RATE_STEP_COUNT = 1000  # `calibrate_on_outliers` searches in steps of 0.1%


def add_classes(model: Model, images: ArrayLike, labels: ArrayLike | None, groups: ArrayLike | None) -> Model:
    """Return `model` with the classes of `images` added. `Predictor.add_classes` documents arguments and errors.

    The network was not trained on `images`, so cross-validation on their features alone calibrates the new classes.
    """
    old_examples = require_training_examples(model.examples, model.reject_rate)
    image_set, notes = _load_new_classes(model, images, labels, groups)
    old_class_count = len(model.class_names)
    new_class_count = len(image_set.class_names)
    class_count = old_class_count + new_class_count
    features, frozen_features = _extract_features(model, image_set)
    new_examples = TrainingExamples(features, old_class_count + image_set.labels)
    fold_ids = assign_image_folds(image_set, features if frozen_features is None else frozen_features, _FOLD_COUNT)

    guard = None
    keep_mask = np.ones(len(image_set), bool)
    if frozen_features is not None:
        guard, unrelated_mask = fit_guard(frozen_features, new_examples.labels, fold_ids, class_count)
        notes += _format_notes("Excluded as unrelated to their class", image_set.get_display_names()[unrelated_mask])
        keep_mask = ~unrelated_mask
    held_out_mask = keep_mask & (fold_ids >= 0)
    held_out_labels = image_set.labels[held_out_mask]  # indices into the new classes
    _check_new_class_sizes(image_set.class_names, held_out_labels, model.reject_rate)

    scores, logits = _cross_validate_examples(old_examples, new_examples, fold_ids, keep_mask, class_count)
    scores, logits = scores[held_out_mask], logits[held_out_mask]
    correct_mask = logits.argmax(axis=1) == old_class_count + held_out_labels
    for label, class_name in enumerate(image_set.class_names):
        notes.append(_describe_added_class(class_name, correct_mask[held_out_labels == label]))

    examples = _append_examples(old_examples, new_examples, keep_mask)
    head, detector = _fit_head_and_detector(examples)
    temperature = fit_temperature(logits, correct_mask)
    scaled_head = Head(head.weights / np.float32(temperature), head.bias / np.float32(temperature))
    trained_threshold = np.median(_compute_score_thresholds(model)[: len(model.network.head.bias)])
    score_offset = np.asarray(trained_threshold - np.quantile(scores, model.reject_rate), np.float32)
    added_detector = AddedDetector(detector, guard, score_offset, new_class_count)
    new_calibration = pool_out_of_fold_scores(scores + score_offset, held_out_labels, new_class_count)
    return model._replace(
        class_names=model.class_names + image_set.class_names,
        held_out=_append_calibration_classes(model.held_out, new_calibration),
        calibration_confidences=CalibrationConfidences(
            np.concatenate([model.calibration_confidences.values, compute_confidences(logits, temperature)]),
            np.concatenate([model.calibration_confidences.correct_mask, correct_mask]),
        ),
        examples=examples,
        added_classes=AddedClasses(scaled_head, (*model.get_added_detectors(), added_detector)),
        training_hashes=np.concatenate([model.training_hashes, truncate_content_hashes(image_set)]),
        notes=(*model.notes, *notes),
    )


def _load_new_classes(
    model: Model, images: ArrayLike, labels: ArrayLike | None, groups: ArrayLike | None
) -> tuple[ImageSet, list[str]]:
    """Return one image per group, up to the number of examples that a model stores per class; and the loading notes."""
    image_set = load_image_set(images, labels, model.preprocessing, requires_labels=True, groups=groups)
    _check_new_class_names(image_set.class_names, model.class_names)
    notes = list(format_set_notes(image_set))
    image_set = image_set.take(~image_set.conflict_mask)
    distinct_indices = select_group_representatives(image_set)
    distinct_labels = image_set.labels[distinct_indices]
    _check_new_class_sizes(image_set.class_names, distinct_labels, model.reject_rate)
    return image_set.take(distinct_indices[sample_example_indices(distinct_labels)]), notes


def _normalize_class_name(name: str) -> str:
    """Return a key that ignores case, Unicode form, outer spaces and the choice of a separator between words."""
    return re.sub(r"(?<=.)[\s_-]+(?=.)", " ", unicodedata.normalize("NFKC", name).casefold().strip())


def _check_new_class_names(new_names: tuple[str, ...], existing_names: tuple[str, ...]) -> None:
    """Raise `InputError` if one of `new_names` equals one of `existing_names`, or is another spelling of it."""
    existing_names_by_key = {_normalize_class_name(name): name for name in existing_names}
    conflicts = [
        name if name in existing_names else f"{existing_name} (given as {name!r})"
        for name in new_names
        if (existing_name := existing_names_by_key.get(_normalize_class_name(name))) is not None
    ]
    if conflicts:
        raise InputError(
            f"The model already has the classes {format_items(conflicts)}. Pass only new classes, with names that "
            "differ in more than case or separators, or train again."
        )


def _check_new_class_sizes(class_names: tuple[str, ...], labels: np.ndarray, reject_rate: float) -> None:
    class_sizes = np.bincount(labels, minlength=len(class_names))
    min_image_count = compute_min_calibration_size(reject_rate)
    if class_sizes.min() < 2 or class_sizes.sum() < min_image_count:
        size_summary = format_items([f"{name} has {size}" for name, size in zip(class_names, class_sizes, strict=True)])
        raise InputError(
            f"New classes need at least {min_image_count} distinct images in total for reject_rate={reject_rate:g}, "
            f"and 2 per class: {size_summary}. Exact duplicates, and the images of one group, count once. "
            "Add images, or raise reject_rate."
        )


def _append_examples(old: TrainingExamples, new: TrainingExamples, new_mask: np.ndarray) -> TrainingExamples:
    return TrainingExamples(
        np.concatenate([old.features, new.features[new_mask]]), np.concatenate([old.labels, new.labels[new_mask]])
    )


def _fit_head_and_detector(examples: TrainingExamples) -> tuple[Head, Detector]:
    head = Head(*fit_discriminant_head(*examples, examples.labels.max() + 1, _RIDGE))
    return head, fit_detector("rmd++", *examples, ridge=_RIDGE, background=_BACKGROUND_WEIGHT)


def _cross_validate_examples(
    old: TrainingExamples, new: TrainingExamples, fold_ids: np.ndarray, keep_mask: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold scores [n] and logits [n, k] of `new`. Rows that are in no fold are uninitialised."""
    scores = np.empty(len(fold_ids), np.float32)
    logits = np.empty((len(fold_ids), class_count))
    for fold_mask in list_folds(fold_ids):
        head, detector = _fit_head_and_detector(_append_examples(old, new, keep_mask & ~fold_mask))
        scores[fold_mask] = detector.score(new.features[fold_mask])
        logits[fold_mask] = new.features[fold_mask] @ head.weights + head.bias
    return scores, logits


def _describe_added_class(class_name: str, correct_mask: np.ndarray) -> str:
    lower_bound, upper_bound = compute_fraction_interval(correct_mask)
    return (
        f"Added {class_name}: {correct_mask.mean():.0%} of its {len(correct_mask)} held-out images are classified "
        f"correctly (95% interval: {lower_bound:.0%} to {upper_bound:.0%})."
    )


def _append_calibration_classes(old: CalibrationScores, new: CalibrationScores) -> CalibrationScores:
    """Return the calibration scores of the classes of `old`, followed by those of the classes of `new`."""
    old_class_count = len(old.class_groups)
    class_groups = np.pad(new.class_groups, (old_class_count, 0))
    is_new_class = np.arange(len(class_groups)) >= old_class_count
    return replace_classes(old, new._replace(class_groups=class_groups), is_new_class)


def recalibrate_thresholds(model: Model, images: ArrayLike, groups: ArrayLike | None) -> Model:
    """Return `model` with thresholds from `images`. `Predictor.recalibrate` documents arguments and errors."""
    image_set, notes = _load_distinct_images(model, images, groups)
    features, frozen_features = _extract_features(model, image_set)
    training_mask = np.isin(truncate_content_hashes(image_set), model.training_hashes)
    if model.examples:
        training_mask |= _find_near_duplicates(features, model.examples.features)
    notes += _format_notes("Training images, excluded from calibration", image_set.get_display_names()[training_mask])
    usable_count = np.sum(~training_mask)
    min_image_count = compute_min_calibration_size(model.reject_rate)
    if usable_count < min_image_count and training_mask.any():
        raise InputError(
            f"reject_rate={model.reject_rate:g} needs at least {min_image_count} new images, and there are "
            f"{usable_count}: {training_mask.sum()} are training images, or re-encoded duplicates of them. "
            "Pass images that the model was not trained on."
        )
    labels, scores = _compute_labels_and_scores(model, features, frozen_features)
    labels, scores = labels[~training_mask], scores[~training_mask]
    if not np.isfinite(scores).all():
        raise InputError("Some calibration images have a non-finite score. Pass only in-distribution images.")

    class_count = len(model.class_names)
    detector_ids = model.get_detector_ids()
    class_mask = _select_calibrated_classes(np.bincount(labels, minlength=class_count), detector_ids, model.reject_rate)
    old_calibration = merge_small_groups(model.held_out, detector_ids, compute_min_group_size(model.reject_rate))
    new_calibration = group_by_label(scores, labels, class_count)
    new_model = model._replace(held_out=replace_classes(old_calibration, new_calibration, class_mask))

    old_thresholds = _compute_score_thresholds(model)
    old_reject_rate = 1 - np.mean(scores >= old_thresholds[labels])
    old_median = np.median(old_thresholds[class_mask])
    new_median = np.median(_compute_score_thresholds(new_model)[class_mask])
    caveat = "; a lower threshold also accepts more outliers" if new_median < old_median else ""
    notes.append(
        f"Recalibrated on {len(scores):,} images, of which the previous thresholds rejected {old_reject_rate:.0%}. "
        f"The median threshold moved from {old_median:.4g} to {new_median:.4g}{caveat}."
    )
    skipped_classes = np.array(model.class_names)[~class_mask]
    notes += _format_notes("Classes with too few calibration images, whose thresholds are unchanged", skipped_classes)
    return new_model._replace(notes=(*model.notes, *notes))


def _find_near_duplicates(features: np.ndarray, training_features: np.ndarray) -> np.ndarray:
    """Return the mask [n] of the rows of `features` [n, d] that are near-duplicates of one of `training_features`."""
    duplicate_mask = np.zeros(len(features), bool)
    training_features = np.unique(training_features, axis=0)
    if len(training_features) < 2:
        return duplicate_mask
    for chunk in iterate_chunk_slices(len(features), _DISTANCE_CHUNK_SIZE):
        distances = np.partition(scipy.spatial.distance.cdist(features[chunk], training_features), 1)
        duplicate_mask[chunk] = distances[:, 0] < _MAX_DUPLICATE_RATIO * distances[:, 1]
    return duplicate_mask


def _select_calibrated_classes(class_sizes: np.ndarray, detector_ids: np.ndarray, reject_rate: float) -> np.ndarray:
    """Return the mask [k] of the classes with enough images alone, or pooled with their detector's other small ones."""
    class_mask = class_sizes >= compute_min_group_size(reject_rate)
    for detector_id in np.unique(detector_ids):
        pool_mask = (detector_ids == detector_id) & (class_sizes > 0) & ~class_mask
        if class_sizes[pool_mask].sum() >= compute_min_calibration_size(reject_rate):
            class_mask |= pool_mask
    if not class_mask.any():
        check_calibration_size(int(np.bincount(detector_ids, class_sizes).max()), reject_rate)
    return class_mask


def calibrate_on_outliers(model: Model, images: ArrayLike, outlier_accept_rate: float) -> Model:
    """Return `model` with the lowest reject rate that accepts at most `outlier_accept_rate` of the outlier `images`.

    As in conformal prediction, one extra outlier counts as accepted, to account for the next one.
    `Predictor.calibrate_on_outliers` documents arguments and errors.
    """
    if not 0 < outlier_accept_rate < 1:
        raise InputError(f"outlier_accept_rate must be above 0 and below 1, such as 0.2, not {outlier_accept_rate}.")
    outlier_set, notes = _load_distinct_images(model, images, groups=None, is_outlier_set=True)
    outlier_count = len(outlier_set)
    min_outlier_count = compute_min_calibration_size(outlier_accept_rate)
    if outlier_count < min_outlier_count:
        raise InputError(
            f"outlier_accept_rate={outlier_accept_rate:g} needs at least {min_outlier_count} distinct outliers, and "
            f"there are {outlier_count}. Add outliers, or raise outlier_accept_rate."
        )
    labels, scores = _compute_labels_and_scores(model, *_extract_features(model, outlier_set))

    # A detector with n calibration scores supports reject rates from 1 / (n + 1).
    min_score_count = count_scores_by_detector(model.held_out, model.get_detector_ids()).min()
    first_step = math.ceil(_REJECT_RATE_STEP_COUNT / (min_score_count + 1))
    for step in range(first_step, _REJECT_RATE_STEP_COUNT):
        reject_rate = step / _REJECT_RATE_STEP_COUNT
        candidate = model._replace(reject_rate=reject_rate)
        accepted_count = np.sum(scores >= _compute_score_thresholds(candidate)[labels])
        if accepted_count + 1 <= outlier_accept_rate * (outlier_count + 1) + 1e-9:
            notes.append(
                f"To accept at most {100 * outlier_accept_rate:g}% of such outliers ({accepted_count} of these "
                f"{outlier_count}), the reject rate is now {100 * reject_rate:g}% of in-distribution images; it was "
                f"{100 * model.reject_rate:g}%."
            )
            return candidate._replace(notes=(*model.notes, *notes))
    raise InputError(
        f"No threshold meets outlier_accept_rate={outlier_accept_rate:g}: too many of these outliers score above "
        "every in-distribution image. Check that they are outliers, or raise outlier_accept_rate."
    )


def _load_distinct_images(
    model: Model, images: ArrayLike, groups: ArrayLike | None, is_outlier_set: bool = False
) -> tuple[ImageSet, list[str]]:
    """Return one unlabelled image per group, and the loading notes."""
    image_set = load_image_set(
        images, None, model.preprocessing, requires_labels=False, groups=groups, is_outlier_set=is_outlier_set
    )
    return image_set.take(select_group_representatives(image_set)), list(format_set_notes(image_set))


def _return_features(constants: None, features: jax.Array, frozen_features: jax.Array | None) -> tuple:
    """This is a module-level function because it is a static argument of `jax.jit`, which caches by identity."""
    return features, frozen_features


def _extract_features(model: Model, image_set: ImageSet) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the features [n, d], and the frozen features [n, d] if the backbone has them."""
    return make_extractor(model.network, _return_features)(image_set.images)


def _compute_labels_and_scores(model: Model, features: Array, frozen_features: Array) -> tuple[np.ndarray, np.ndarray]:
    classify_chunk = functools.partial(jax.jit(classify_features), build_scorer(model))
    labels, scores, _ = map_padded_chunks(
        classify_chunk, features, frozen_features, chunk_size=choose_chunk_size(len(features))
    )
    return labels, scores


def _compute_score_thresholds(model: Model) -> np.ndarray:
    """Return the minimum accepted score of each class [k]."""
    return build_decision_rule(model).thresholds.get_min_scores()


def _format_notes(heading: str, items: Iterable[str]) -> list[str]:
    """Return one note that lists `items`, or no note if there are none."""
    return [str(note) for note in make_notes(heading, items)]
