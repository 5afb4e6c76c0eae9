"""Evaluation of a run's checkpoint, which produces its model, results and report."""

from typing import NamedTuple

import numpy as np

from maha_jax.base import hosts
from maha_jax.base.errors import InputError
from maha_jax.base.progress import log
from maha_jax.base.types import Options, Record
from maha_jax.classifier.abstention import compute_model_scores, measure_abstention
from maha_jax.classifier.audit import audit_training_set
from maha_jax.classifier.model import Model
from maha_jax.data.splits import Splits
from maha_jax.evaluation.cross_validation import (
    UNRELATED_FOLD_ID,
    cross_validate,
    exclude_unrelated_images,
    make_fold_trainer,
    plan_folds,
)
from maha_jax.evaluation.outputs import OutputsBySet, extract_sets
from maha_jax.evaluation.scoring import evaluate, score_sets
from maha_jax.models.network import Network
from maha_jax.ood.folds import NEVER_HELD_OUT
from maha_jax.report.page import ReportContext
from maha_jax.runs.cache import RunCache, cache_networks
from maha_jax.runs.checkpoints import Checkpoint
from maha_jax.runs.migrations.snapshot import extract_snapshot_outputs, load_snapshot
from maha_jax.runs.model import check_final_model, deploy_model, read_final_model
from maha_jax.runs.results import write_evaluation
from maha_jax.runs.run_directory import MODEL_DIRNAME, Run
from maha_jax.training.state import build_inference_network


class _Extraction(NamedTuple):
    outputs: OutputsBySet
    filtered_splits: Splits  # without the training images that are unrelated to their class
    unrelated_mask: np.ndarray  # [n], over the unfiltered training set


def load_fold_ids(run: Run, splits: Splits, cache: RunCache) -> np.ndarray:
    """Return the cached fold ids [n] of `plan_folds`; all `NEVER_HELD_OUT` if `splits` has a calibration set."""
    if not splits.needs_cross_validation:
        return np.full(len(splits.train), NEVER_HELD_OUT)

    def compute_fold_ids() -> dict[str, np.ndarray]:
        log.info("Clustering the training images into folds.")
        return {"fold_ids": plan_folds(run.settings.train, splits.train, cache.passes)}

    group_indices = np.unique(splits.train.group_ids, return_inverse=True)[1]
    return cache.load_or_compute(f"folds of {group_indices.tobytes()!r}", splits.train, compute_fold_ids)["fold_ids"]


def evaluate_checkpoint(
    run: Run, checkpoint: Checkpoint, splits: Splits, cache: RunCache, request: Options
) -> str | None:
    """Write the model, results and report of `checkpoint`. Every host must call this, to share the forward passes.

    Args:
      run: its settings select the detectors and the report.
      checkpoint: its state must be on every host.
      splits: the run's image sets.
      cache: from `open_cache`.
      request: from `get_model_request`.

    Returns:
      The summary to print, on the leader; None on the other hosts.

    Raises:
      InputError: if the model cannot satisfy `request` or `predict.accuracy`.
      RunError: if the stored final model and the final checkpoint have different weights.
    """
    network = build_inference_network(run.settings.train, checkpoint.state, len(run.class_names))
    step = int(checkpoint.state.step)
    final_model = hosts.run_on_leader(lambda: read_final_model(run))
    if final_model:
        check_final_model(run, final_model, network, step, request)
    extraction = _extract_outputs(run, checkpoint, network, splits, cache)

    def write_outputs() -> str:
        cache.remove_unused_entries()
        model, model_status = deploy_model(
            run, final_model, network, step, extraction.filtered_splits, extraction.outputs, request
        )
        summary = _evaluate_model(run, model, step, splits, extraction)
        return f"{summary}\nModel: {run.directory / MODEL_DIRNAME}{model_status}"

    return hosts.run_on_leader(write_outputs)


def _extract_outputs(
    run: Run, checkpoint: Checkpoint, network: Network, splits: Splits, cache: RunCache
) -> _Extraction:
    """Compute the outputs of every set, and the out-of-fold outputs if `splits` has no calibration set."""
    empty_mask = np.zeros(len(splits.train), bool)
    if snapshot := load_snapshot(run, checkpoint):
        outputs = extract_snapshot_outputs(run, snapshot, checkpoint.state, network, splits, cache.passes)
        return _Extraction(outputs, splits, empty_mask)
    if not splits.needs_cross_validation:
        return _Extraction(extract_sets(network, splits, (), cache.passes), splits, empty_mask)

    fold_ids = load_fold_ids(run, splits, cache)
    log.info("Calibrating by cross-validation.")
    train_fn = cache_networks(cache, make_fold_trainer(run.settings.train, splits, cache.passes), network)
    folds = cross_validate(splits, fold_ids, train_fn, cache.passes)
    filtered_splits = exclude_unrelated_images(splits, fold_ids)
    outputs = extract_sets(network, filtered_splits, folds, cache.passes)
    return _Extraction(outputs, filtered_splits, fold_ids == UNRELATED_FOLD_ID)


def _evaluate_model(run: Run, model: Model, step: int, splits: Splits, extraction: _Extraction) -> str:
    """Score `model` and the configured detectors, write the results, and return their summary."""
    outputs, filtered_splits, unrelated_mask = extraction
    detector_name = model.detector.name
    detector_scores = score_sets(outputs, model.detector)
    model_scores = compute_model_scores(model, outputs, detector_scores)
    findings = audit_training_set(model, outputs, splits.train.take_without_notes(unrelated_mask))
    abstention = measure_abstention(model, model_scores, outputs, filtered_splits)
    metadata: Record = {
        "default_detector": detector_name,
        "abstention": abstention,
        "audit": [finding.convert_to_record() for finding in findings] if outputs.folds else None,
        "notes": list(filtered_splits.notes),
        "step": step,
        "total_steps": run.total_steps,
        "config": run.settings.config_values,
        "data": splits.describe_sets(),
        "trained_with": run.trained_with,
    }
    has_same_options = run.settings.eval.detectors.get(detector_name) == dict(model.detector.options)
    reusable_scores = {detector_name: detector_scores} if has_same_options else {}
    evaluation = evaluate(run.settings.eval, outputs, reusable_scores)
    report_context = ReportContext(model.class_names, {name: model_scores[name] for name in outputs.sets}, findings)
    summary = write_evaluation(run.directory, run.settings.eval, evaluation, metadata, report_context)
    if model.accuracy and abstention.get("problem"):
        raise InputError(
            f"{abstention['problem']} The checkpoint is saved: evaluate it with another --config.predict.accuracy."
        )
    return summary
