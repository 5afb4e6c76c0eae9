"""The evaluation stage: scores every set with every detector, and computes the metrics and their intervals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.lazy import concatenate_optional_rows
from maha_jax.base.progress import create_progress_bar, log
from maha_jax.base.stored_keys import encode_record
from maha_jax.base.types import Options, Record
from maha_jax.evaluation.outputs import ID_SET_NAME, Fold, Outputs, OutputsBySet
from maha_jax.evaluation.shift import measure_shift
from maha_jax.evaluation.tuning import select_validation_set, tune_detector
from maha_jax.ood.detectors import DETECTORS, Detector, fit_detector
from maha_jax.ood.detectors.inputs import Grid, UnsuitableLogitsError
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.ood.gaussianity import Gaussianity, measure_gaussianity
from maha_jax.ood.metrics import (
    METRIC_NAMES,
    compute_percentile_intervals,
    compute_resampled_metrics,
    iterate_resample_batches,
    ood_metrics,
    risk_coverage,
)

Scores = dict[str, dict[str, np.ndarray]]  # indexed by detector name, then by set name
GAUSSIANITY_KEYS = {
    "distances": "distances",
    "log_likelihood": "log_likelihood",
    "scale_free_log_likelihood": "scale_free_log_likelihood",
}


class EvalSettings(NamedTuple):
    """The config keys under `eval.`."""

    detectors: dict[str, Options]  # each detector's options, by name
    resamples: int = 200
    report: bool = True
    photos: bool = True
    grids: Mapping[str, Grid] = {}  # by detector name: the values to try, if there are validation outliers
    specs: Mapping[str, DetectorSpec] = DETECTORS  # the built-in detectors, and those of plugins


class Evaluation(NamedTuple):
    """The result of `evaluate`."""

    results: Record  # as in `results.json`
    scores: Scores
    gaussianity: Gaussianity | None
    outputs: OutputsBySet


def fit_detector_on_outputs(outputs: OutputsBySet | Fold, spec: str | DetectorSpec, options: Options) -> Detector:
    """Fits the detector `spec` with `options` on `outputs.train`, `outputs.head` and any training outliers."""
    train = outputs.train
    return fit_detector(
        spec,
        train.features,
        train.labels,
        logits=train.logits,
        head=outputs.head,
        outlier_features=outputs.train_outlier_features,
        **options,
    )


def compute_calibration_scores(outputs: OutputsBySet, detector: Detector) -> np.ndarray:
    """Returns the scores [n] of `outputs.calibration`.

    With cross-validation, `detector` was fitted on those images. Each fold is then scored by a detector with the same
    name and options that is fitted without that fold.
    """
    if not outputs.folds or not detector.spec.fit_inputs:
        return detector.score(outputs.calibration.features, outputs.calibration.logits)
    fold_scores = []
    for fold in outputs.folds:
        fold_detector = fit_detector_on_outputs(fold, detector.spec, dict(detector.options))
        fold_scores.append(fold_detector.score(fold.held_out.features, fold.held_out.logits))
    return np.concatenate(fold_scores)


def score_sets(outputs: OutputsBySet, detector: Detector) -> dict[str, np.ndarray]:
    """Returns the scores [n] of the test set and of each outlier and shifted set, by set name.

    Raises:
      InputError: if a score is not finite.
    """
    scores_by_set = _score_outputs(outputs.merge_shifted_sets().sets, detector)
    if outputs.is_tested_on_calibration_set:
        scores_by_set[ID_SET_NAME] = compute_calibration_scores(outputs, detector)
    return scores_by_set


def evaluate(settings: EvalSettings, outputs: OutputsBySet, precomputed_scores: Scores | None = None) -> Evaluation:
    """Tunes, fits and evaluates each detector in `settings`, one at a time.

    A detector that cannot use the network's logits is omitted with a note, unless no other remains.

    Args:
      settings: the detectors and the number of bootstrap resamples.
      outputs: from `extract_sets`, or from feature files.
      precomputed_scores: the results of `score_sets` for detectors that need not be fitted again, unless tuning
        changes their options.

    Returns:
      The metrics, the scores, and the Gaussianity statistics if the test set allows them.

    Raises:
      InputError: if a detector requires an array that `outputs` lacks, or a score is not finite.
    """
    precomputed_scores = precomputed_scores or {}
    is_tested_on_folds = bool(outputs.folds) and outputs.is_tested_on_calibration_set

    def compute_detector_scores(name: str, options: Options) -> dict[str, np.ndarray]:
        if is_tested_on_folds:
            return _score_folds(outputs, settings.specs[name], options)
        # A detector that needs no fit is scored again, since an older model's msp or gen saturates.
        if name in precomputed_scores and options == settings.detectors[name] and settings.specs[name].fit_inputs:
            return precomputed_scores[name]
        return score_sets(outputs, fit_detector_on_outputs(outputs, settings.specs[name], options))

    scores = {}
    validation_set = select_validation_set(outputs)
    tunings = {}
    errors = []
    for name, options in create_progress_bar("scoring", settings.detectors.items(), unit="detector"):
        try:
            tunings[name] = tune_detector(validation_set, settings.specs[name], options, settings.grids.get(name))
            scores[name] = compute_detector_scores(name, tunings[name].options)
        except UnsuitableLogitsError as error:
            log.info(f"Not evaluated: {name} (needs {error.requirement}).")
            errors.append(error)
    if not scores:
        raise errors[0]
    shift_results = measure_shift(scores, outputs)
    scores = {name: {key: by_set[key] for key in outputs.sets} for name, by_set in scores.items()}
    results = _compute_results(scores, outputs, settings.resamples) | shift_results
    results["options"] = {name: tunings[name].options for name in scores}
    if validation_set:
        results["tuning"] = {name: tunings[name].candidates for name in scores if tunings[name].candidates}

    gaussianity = None
    test = outputs.sets[ID_SET_NAME]
    gaussianity_inputs = (outputs.train.features, outputs.train.labels, test.features, test.labels)
    if not is_tested_on_folds and all(array is not None for array in gaussianity_inputs):
        gaussianity = measure_gaussianity(*gaussianity_inputs)
        statistics = encode_record(gaussianity, GAUSSIANITY_KEYS)
        results["gaussianity"] = {key: float(values.mean()) for key, values in statistics.items()}
    return Evaluation(results, scores, gaussianity, outputs)


def _score_folds(outputs: OutputsBySet, spec: DetectorSpec, options: Options) -> dict[str, np.ndarray]:
    """Scores each set fold by fold: outlier and held-out scores are comparable only under one network and detector."""
    scores_by_fold = [
        _score_outputs({ID_SET_NAME: fold.held_out, **fold.outliers}, fit_detector_on_outputs(fold, spec, options))
        for fold in outputs.folds
    ]
    return {name: np.concatenate([fold_scores[name] for fold_scores in scores_by_fold]) for name in scores_by_fold[0]}


def _score_outputs(outputs_by_name: dict[str, Outputs], detector: Detector) -> dict[str, np.ndarray]:
    # Scoring all sets as one array compiles each detector for only one shape.
    set_outputs = outputs_by_name.values()
    features = concatenate_optional_rows([outputs.features for outputs in set_outputs])
    logits = concatenate_optional_rows([outputs.logits for outputs in set_outputs])
    scores = detector.score(features, logits)
    if not np.isfinite(scores).all():
        raise InputError(
            f"{detector.name}'s scores overflow on these features. Remove it from eval.detectors and predict.detector."
        )
    set_sizes = [outputs.count_rows() for outputs in set_outputs]
    return dict(zip(outputs_by_name, np.split(scores, np.cumsum(set_sizes)[:-1]), strict=True))


def _compute_results(scores: Scores, outputs: OutputsBySet, resample_count: int) -> Record:
    """Computes the accuracy, set sizes, metrics and intervals of `results.json`."""
    first_detector_scores = next(iter(scores.values()))
    set_sizes = {name: len(set_scores) for name, set_scores in first_detector_scores.items()}
    group_sizes = {group: sum(set_sizes[name] for name in names) for group, names in outputs.groups.items()}
    resampled_metrics = _resample_metrics(scores, set_sizes, resample_count)
    metrics = {}
    intervals = {}
    for name, scores_by_set in scores.items():
        metrics[name], intervals[name] = _compute_detector_metrics(
            scores_by_set, outputs.groups, resampled_metrics[name]
        )

    accuracy = None
    aurc = {}
    error_mask = outputs.compute_error_mask()
    if error_mask is not None:
        accuracy = float(np.mean(~error_mask))
        aurc = {
            name: risk_coverage(scores_by_set[ID_SET_NAME], error_mask).aurc for name, scores_by_set in scores.items()
        }
    return {
        "accuracy": accuracy,
        "counts": set_sizes | group_sizes,
        "groups": outputs.groups,
        "detectors": metrics,
        "intervals": intervals,
        "aurc": aurc,
    }


def _resample_metrics(scores: Scores, set_sizes: dict[str, int], resample_count: int) -> Scores:
    """Returns the bootstrap metrics [5, `resample_count`] of each detector on each outlier set."""
    sorted_scores = {name: {key: np.sort(values) for key, values in by_set.items()} for name, by_set in scores.items()}
    batches: Record = {name: {key: [] for key in set_sizes if key != ID_SET_NAME} for name in scores}
    for resample_batch in iterate_resample_batches(list(set_sizes.values()), resample_count, seed=0):
        resamples = dict(zip(set_sizes, resample_batch, strict=True))
        for name, by_set in sorted_scores.items():
            # All outlier sets are compared with the same ID scores, so they use the same ID resamples.
            for key, set_batches in batches[name].items():
                set_batches.append(
                    compute_resampled_metrics(by_set[ID_SET_NAME], by_set[key], resamples[ID_SET_NAME], resamples[key])
                )
    return {name: {key: np.hstack(values) for key, values in by_set.items()} for name, by_set in batches.items()}


def _compute_detector_metrics(
    scores_by_set: dict[str, np.ndarray], groups: dict[str, list[str]], resampled_metrics: dict[str, np.ndarray]
) -> tuple[Record, Record]:
    """Returns one detector's metrics and intervals for each outlier set, and for each group's unweighted mean."""
    metrics = {}
    intervals = {}
    for group, set_names in groups.items():
        for name in set_names:
            metrics[name] = ood_metrics(scores_by_set[ID_SET_NAME], scores_by_set[name])
            intervals[name] = compute_percentile_intervals(resampled_metrics[name])
        metrics[group] = {
            metric: float(np.mean([metrics[name][metric] for name in set_names])) for metric in METRIC_NAMES
        }
        intervals[group] = compute_percentile_intervals(
            np.mean([resampled_metrics[name] for name in set_names], axis=0)
        )
    return metrics, intervals
