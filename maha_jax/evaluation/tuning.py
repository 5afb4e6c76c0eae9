"""Choose a detector's options by AUROC on validation outliers. The test set and the test outliers are never scored."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maha_jax.base.chunks import map_padded_chunks
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import concatenate_rows, take_rows
from maha_jax.base.progress import log
from maha_jax.base.types import Array, Options, Record
from maha_jax.evaluation.outputs import Outputs, OutputsBySet
from maha_jax.models.network import Head
from maha_jax.ood.detectors import fit_detector, prepare_training_set
from maha_jax.ood.detectors.inputs import Grid, TrainingSet, UnsuitableLogitsError, sample_rows
from maha_jax.ood.detectors.table import DetectorSpec, resolve_detector, resolve_detector_options
from maha_jax.ood.detectors.threads import divide_blas_threads
from maha_jax.ood.metrics import ood_metrics

_BANK_KEYS = {"k", "bank_size"}  # the options of a nearest-neighbour detector
_CHUNK_SIZE = 512
_HOLDOUT_FRACTION = 0.2
_MAX_HOLDOUT_SIZE = 1000  # the size of OpenOOD's validation split


class ValidationSet(NamedTuple):
    """The outputs that candidates are fitted on, and the two sets that they are compared on."""

    train: Outputs
    head: Head | None
    id_outputs: Outputs
    outliers: Outputs
    train_outlier_features: Array
    total_row_count: int  # of the whole training set, which the chosen candidate is fitted on


class Tuning(NamedTuple):
    """The result of `tune_detector`."""

    options: Options  # all of the detector's options, with the chosen values
    candidates: list[Record]  # the `options` and the validation `auroc` of each candidate; empty if nothing was tuned


def tune_detector(
    validation_set: ValidationSet | None, detector: str | DetectorSpec, options: Options, grid: Grid | None = None
) -> Tuning:
    """Chooses the combination of values in `grid` with the highest validation AUROC, or the first of equal ones.

    Candidates that do not fit the data, such as a `k` above the bank's size, are dropped.

    Args:
      validation_set: from `select_validation_set`.
      detector: a key of `DETECTORS`, or a spec.
      options: the values of the options that `grid` lacks. They are the result if there is nothing to choose from.
      grid: the values to try for each option.

    Raises:
      InputError: as `fit_detector` does.
    """
    if validation_set is None or not grid:
        return Tuning(options, [])
    name, spec = resolve_detector(detector)
    train, head, id_outputs, outliers, train_outlier_features, total_row_count = validation_set
    inputs = {}
    for input_name in spec.score_inputs.split():
        arrays = [getattr(id_outputs, input_name), getattr(outliers, input_name)]
        if any(array is None for array in arrays):
            raise InputError(
                f"Tuning {name} needs the {input_name} of both the training set and the validation outliers. "
                f"Add them, or remove {name} from eval.detectors."
            )
        inputs[input_name] = concatenate_rows(arrays)
    id_count = id_outputs.count_rows()

    train_set = prepare_training_set(spec, train.features, train.labels, train.logits, head)
    train_set = train_set._replace(outlier_features=train_outlier_features)
    candidates = [
        resolve_detector_options(spec, options | dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
    candidates = [
        candidate for candidate in candidates if _fits_training_set(spec, train_set, candidate, total_row_count)
    ]
    scaled_candidates = [
        _scale_neighbour_count(candidate, train.count_rows(), total_row_count) for candidate in candidates
    ]
    aurocs = {
        index: ood_metrics(scores[:id_count], scores[id_count:])["auroc"]
        for index, scores in _score_candidates(spec, train_set, scaled_candidates, inputs)
        if np.isfinite(scores).all()
    }
    if not aurocs:
        log.info(f"Not tuned: {name} (no candidate value of {', '.join(grid)} fits these features).")
        return Tuning(options, [])
    records = [{"options": candidates[index], "auroc": aurocs[index]} for index in sorted(aurocs)]
    return Tuning(candidates[max(sorted(aurocs), key=aurocs.__getitem__)], records)


def select_validation_set(outputs: OutputsBySet) -> ValidationSet | None:
    """Pairs `outputs.val_outliers` with held-out training rows. Returns None if there are no validation outliers.

    The rows are one from each of a fixed random fifth of the training set's groups, at most 1,000, and the candidates
    are fitted on the other groups. Options chosen on the calibration images would exceed the target reject rate.

    Raises:
      InputError: if the training set is a single group.
    """
    if outputs.val_outliers is None:
        return None
    train = outputs.train
    group_ids = train.images.group_ids if train.images else np.arange(train.count_rows())
    # Groups are ordered by their first row, because the values of the ids depend on the test images too.
    first_rows = np.sort(np.unique(group_ids, return_index=True)[1])
    if len(first_rows) < 2:
        raise InputError("Tuning needs at least two independent training images. Add more, or remove val_outliers.")
    holdout_size = int(np.clip(_HOLDOUT_FRACTION * len(first_rows), 1, _MAX_HOLDOUT_SIZE))
    held_out_rows = first_rows[sample_rows(len(first_rows), holdout_size)]
    fit_rows = np.flatnonzero(~np.isin(group_ids, group_ids[held_out_rows]))
    return ValidationSet(
        _take_outputs(train, fit_rows),
        outputs.head,
        _take_outputs(train, held_out_rows),
        outputs.val_outliers,
        outputs.train_outlier_features,
        train.count_rows(),
    )


def _take_outputs(outputs: Outputs, row_indices: np.ndarray) -> Outputs:
    features, logits, labels = (None if array is None else take_rows(array, row_indices) for array in outputs[:3])
    return Outputs(features, logits, labels)


def _fits_training_set(spec: DetectorSpec, train_set: TrainingSet, options: Options, total_row_count: int) -> bool:
    try:
        if spec.check:
            spec.check(train_set, options)
    except UnsuitableLogitsError:
        raise
    except InputError:
        return False
    return not options.keys() >= _BANK_KEYS or options["k"] <= min(options["bank_size"], total_row_count)


def _scale_neighbour_count(options: Options, row_count: int, total_row_count: int) -> Options:
    """Returns `options` with `k` as the same fraction of a bank from `row_count` rows as of one from `total_row_count`.

    A k near a multiple of the class size would otherwise reach another class in validation than in the final fit.
    """
    if not options.keys() >= _BANK_KEYS:
        return options
    bank_fraction = min(row_count, options["bank_size"]) / min(total_row_count, options["bank_size"])
    return options | {"k": max(round(options["k"] * bank_fraction), 1)}


def _score_candidates(
    spec: DetectorSpec, train_set: TrainingSet, candidates: list[Options], inputs: dict[str, Array]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index of each candidate, and its scores [m] of `inputs`."""
    features, logits = inputs.get("features"), inputs.get("logits")
    has_margin = train_set.outlier_features is not None and any(options.get("outlier_weight") for options in candidates)
    if not spec.fit_grid or has_margin:  # `fit_grid` has no outlier margin
        head = None if train_set.weights is None else (train_set.weights, train_set.bias)
        for index, options in enumerate(candidates):
            detector = fit_detector(
                spec,
                *train_set[:2],
                logits=train_set.logits,
                head=head,
                outlier_features=train_set.outlier_features,
                **options,
            )
            yield index, detector.score(features, logits)
        return
    indices_by_unshared_values: dict[tuple, list[int]] = {}
    for index, options in enumerate(candidates):
        unshared_values = tuple(value for key, value in options.items() if key not in (spec.grid or {}))
        indices_by_unshared_values.setdefault(unshared_values, []).append(index)
    chunk_size = min(Outputs(features, logits).count_rows(), _CHUNK_SIZE)
    for indices in indices_by_unshared_values.values():
        score_grid = spec.fit_grid(train_set, [candidates[index] for index in indices])
        with divide_blas_threads(2):  # `map_padded_chunks` processes two chunks at a time
            scores = map_padded_chunks(score_grid, features, logits, chunk_size=chunk_size)
        yield from zip(indices, scores.T, strict=True)
