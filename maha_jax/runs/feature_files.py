"""Evaluate detectors on `.npz` files of features saved from any framework."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator

import numpy as np

from maha_jax.base.array_files import read_arrays
from maha_jax.base.errors import InputError
from maha_jax.base.lazy import concatenate_optional_rows, iterate_row_chunks, take_rows
from maha_jax.base.paths import AnyPath, parse_path
from maha_jax.base.progress import log
from maha_jax.base.types import Array, Options, Record
from maha_jax.config import Settings, split_comma_list
from maha_jax.data.outliers import OUTLIER_GROUPS, SOURCE_LIST_KEYS, list_set_names_by_group, name_outlier_sets
from maha_jax.data.records import Source
from maha_jax.data.shifted import name_shifted_sets
from maha_jax.data.splits import VAL_OUTLIERS_SET_NAME
from maha_jax.evaluation.outputs import ID_SET_NAME, Outputs, OutputsBySet, compute_head_logits
from maha_jax.evaluation.scoring import evaluate
from maha_jax.models.network import Head
from maha_jax.ood.checks import check_integer_labels, convert_to_labels
from maha_jax.ood.detectors import check_examples, validate_training_set
from maha_jax.ood.detectors.inputs import TrainingSet, UnsuitableLogitsError
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.runs.lock import lock_directory
from maha_jax.runs.results import write_evaluation
from maha_jax.runs.run_directory import check_results_directory

_UNKNOWN_CLASS_SOURCE = Source("npz", "unknown")  # reserves the set name of the test rows of unknown classes


def evaluate_feature_files(output_directory: AnyPath, settings: Settings) -> str:
    """Fit detectors on a feature file, evaluate them on others, and write the results.

    Args:
        output_directory: The directory for the results and the report.
        settings: The sources in `settings.data` are the paths of the files. Of the other settings, only
            `data.memory_mb` and `eval` apply.

    Returns:
        The text summary of the results.

    Raises:
        InputError: If `output_directory` contains a run, a file is invalid or inconsistent with the others, or a
            requested detector lacks an input.
    """
    check_results_directory(output_directory)
    train_path, test_path = settings.data.train, settings.data.test
    source_lists = {
        key: [Source("npz", path) for path in split_comma_list(getattr(settings.data, key))] for key in SOURCE_LIST_KEYS
    }
    paths = [train_path, test_path, *(source.location for sources in source_lists.values() for source in sources)]
    files = {path: _read_feature_file(path, settings.data.memory_mb * 2**20) for path in paths}
    _check_same_dimensions(files)
    train = files[train_path]
    with _prefix_errors(train_path):
        train = validate_training_set(train.features, train.labels, train.logits, _get_head(train))
    with _prefix_errors(test_path):
        test, unknown = _split_test_set(files[test_path], train)

    sources_by_group = {group: source_lists[group] for group in OUTLIER_GROUPS}
    if unknown:
        log.info(
            f"{_count_rows(unknown)} test rows have labels that training lacks, and are evaluated as near outliers."
        )
        sources_by_group["near"].insert(0, _UNKNOWN_CLASS_SOURCE)
    outlier_sources = name_outlier_sets(sources_by_group)
    sets = {"train": (train_path, train), ID_SET_NAME: (test_path, test)}
    for name, (_, source) in outlier_sources.items():
        if unknown and source is _UNKNOWN_CLASS_SOURCE:
            sets[name] = (test_path, unknown)
        else:
            sets[name] = (source.location, _select_outliers(files[source.location], source.location))
    if val_paths := [source.location for source in source_lists["val_outliers"]]:
        val_outliers = _concatenate_files([_select_outliers(files[path], path) for path in val_paths])
        _check_disjoint(val_outliers, [(path, examples) for name, (path, examples) in sets.items() if name != "train"])
        sets[VAL_OUTLIERS_SET_NAME] = (settings.data.val_outliers, val_outliers)
    shifted_sources = name_shifted_sets(source_lists["shifted"])
    for name, (_, path, _) in shifted_sources.items():
        with _prefix_errors(path):
            sets[name] = (path, _select_shifted_rows(files[path], train))

    head = _get_head(train)
    set_outputs = {name: _convert_to_outputs(examples, head) for name, (_, examples) in sets.items()}
    outputs = OutputsBySet(
        train=set_outputs["train"],
        sets={name: set_outputs[name] for name in (ID_SET_NAME, *outlier_sources)},
        groups=list_set_names_by_group(outlier_sources),
        head=head,
        val_outliers=set_outputs.get(VAL_OUTLIERS_SET_NAME),
        shifted={name: set_outputs[name] for name in shifted_sources},
    )
    eval_settings = settings.eval._replace(detectors=_select_supported_detectors(settings, outputs, files))
    metadata = {
        "config": {key: value for key, value in settings.config_values.items() if key in ("eval", "plugins")},
        "data": {name: _describe_file(examples, path) for name, (path, examples) in sets.items()},
    }
    with lock_directory(output_directory):
        return write_evaluation(output_directory, eval_settings, evaluate(eval_settings, outputs), metadata)


@contextlib.contextmanager
def _prefix_errors(path: str) -> Iterator[None]:
    try:
        yield
    except UnsuitableLogitsError:
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_feature_file(path: str, max_resident_bytes: int) -> TrainingSet:
    """Read a file, and validate all but its labels, whose valid values depend on the set."""
    arrays = read_arrays(parse_path(path), ("features", "logits"), max_resident_bytes)
    if "features" not in arrays and "logits" not in arrays:
        raise InputError(f"{path} has no 'features' array, only: {', '.join(arrays)}. Save it under that name.")
    if ("weights" in arrays) != ("bias" in arrays):
        raise InputError(f"{path} has only half of the last layer. Save both 'weights' and 'bias'.")
    head = (arrays["weights"], arrays["bias"]) if "weights" in arrays else None
    labels = arrays.get("labels", arrays.get("label"))
    with _prefix_errors(path):
        file = validate_training_set(arrays.get("features"), None, arrays.get("logits"), head)
    return file._replace(labels=None if labels is None else convert_to_labels(labels))


def _get_head(file: TrainingSet) -> Head | None:
    return None if file.weights is None else Head(file.weights, file.bias)


def _count_rows(file: TrainingSet) -> int:
    return len(file.logits if file.features is None else file.features)


def _select_rows(file: TrainingSet, row_mask: np.ndarray) -> TrainingSet:
    def select(array: Array) -> Array:
        return None if array is None else take_rows(array, np.flatnonzero(row_mask))

    return file._replace(features=select(file.features), labels=select(file.labels), logits=select(file.logits))


def _split_test_set(test: TrainingSet, train: TrainingSet) -> tuple[TrainingSet, TrainingSet | None]:
    """Return the test rows of the training classes, and the other rows if there are any.

    Raises:
        InputError: If the labels are invalid, are offset by one from the training classes, or include none of them.
    """
    if test.labels is None:
        return test, None
    check_integer_labels(test.labels, _count_rows(test))
    test_classes = np.unique(test.labels[test.labels >= 0])
    class_count = train.get_axis_sizes()[1] or test.get_axis_sizes()[1]
    if train.labels is not None:
        train_classes = np.unique(train.labels)
    else:
        train_classes = np.arange(class_count) if class_count else test_classes
    unknown_mask = ~np.isin(test.labels, train_classes)
    if unknown_mask.all():
        raise InputError("no label is a training class. Number the classes as in the training file.")
    if not unknown_mask.any():
        return test, None
    if not np.isin(test_classes, train_classes).all():
        for offset in (1, -1):
            if np.isin(test_classes - offset, train_classes).all() and len(test_classes) > 1:
                raise InputError(
                    f"labels range from {test_classes[0]} to {test_classes[-1]}, and the training classes from "
                    f"{train_classes[0]} to {train_classes[-1]}. Remove the offset of {offset}, or label outliers -1."
                )
    return _select_rows(test, ~unknown_mask), _select_rows(test, unknown_mask)._replace(labels=None)


def _select_outliers(file: TrainingSet, path: str) -> TrainingSet:
    """Return the rows with a negative label, or all rows if there are none: the labels are then the outliers' own."""
    labels = file.labels
    if labels is not None and labels.dtype.kind in "if" and np.any(labels < 0) and np.any(labels >= 0):
        with _prefix_errors(path):
            check_integer_labels(labels, _count_rows(file))
        log.info(f"{path}: only the {np.sum(labels < 0)} of {len(labels)} rows with a negative label are outliers.")
        file = _select_rows(file, labels < 0)
    return file._replace(labels=None)


def _select_shifted_rows(file: TrainingSet, train: TrainingSet) -> TrainingSet:
    """Return the rows of the training classes."""
    if file.labels is None:
        raise InputError("a shifted set needs 'labels'. Save them, or give the file as outliers.")
    known, unknown = _split_test_set(file, train)
    if unknown:
        log.info(f"{_count_rows(unknown)} shifted rows have labels that training lacks, and are excluded.")
    return known


def _concatenate_files(files: list[TrainingSet]) -> TrainingSet:
    """Return the features and the logits of all `files`; either is None if a file lacks it."""
    features = concatenate_optional_rows([file.features for file in files])
    logits = concatenate_optional_rows([file.logits for file in files])
    return files[0]._replace(features=features, logits=logits)


def _check_disjoint(val_outliers: TrainingSet, test_files: list[tuple[str, TrainingSet]]) -> None:
    """Raise `InputError` if a validation row equals a row of one of `test_files`, which are (path, rows)."""
    field = "logits" if val_outliers.features is None else "features"

    def hash_rows(file: TrainingSet) -> set[int]:
        array = getattr(file, field)
        chunks = () if array is None else iterate_row_chunks(array)
        return {hash(row.tobytes()) for chunk in chunks for row in chunk if row.any()}

    val_hashes = hash_rows(val_outliers)
    for path, file in test_files:
        if shared_count := len(val_hashes & hash_rows(file)):
            raise InputError(f"--val_outliers shares {shared_count:,} rows with {path}. Tune on rows that do not test.")


def _check_same_dimensions(files_by_path: dict[str, TrainingSet]) -> None:
    for axis, axis_name in enumerate(("features", "classes")):
        sizes = {path: file.get_axis_sizes()[axis] for path, file in files_by_path.items()}
        known_sizes = {path: size for path, size in sizes.items() if size is not None}
        if len(set(known_sizes.values())) > 1:
            raise InputError(
                f"The files differ in their number of {axis_name}: {known_sizes}. Save all from one network."
            )


def _convert_to_outputs(file: TrainingSet, head: Head | None) -> Outputs:
    logits = file.logits
    if logits is None and head is not None:
        logits = compute_head_logits(file.features, head)
    return Outputs(file.features, logits, file.labels)


def _describe_file(file: TrainingSet, path: str) -> Record:
    """Return the file's entry under `data` in `results.json`."""
    arrays = [array for array in file if array is not None]
    digest = hashlib.sha256()
    with _prefix_errors(path):  # lazy arrays are validated as they are read
        for array in arrays:
            for chunk in iterate_row_chunks(array):
                digest.update(chunk.data)
    return {"count": len(arrays[0]), "fingerprint": digest.hexdigest()[:16], "unreadable": []}


def _select_supported_detectors(
    settings: Settings, outputs: OutputsBySet, files: dict[str, TrainingSet]
) -> dict[str, Options]:
    """Return the requested detectors that can use `files`, which are by path. Only with "all" may any be omitted."""
    supported_detectors = {}
    skip_reasons = []
    for name, options in settings.eval.detectors.items():
        requirement = _find_missing_input(settings.eval.specs[name], outputs) or _find_logits_requirement(
            settings.eval.specs[name], options, outputs, files
        )
        if requirement:
            skip_reasons.append(f"{name} (needs {requirement})")
        else:
            supported_detectors[name] = options
    if skip_reasons:
        reasons = ", ".join(skip_reasons)
        if settings.config_values["eval"]["detectors"] != "all" or not supported_detectors:
            raise InputError(f"The files lack inputs for these detectors: {reasons}. Add them, or change --detectors.")
        log.info(f"Not evaluated: {reasons}.")
    return supported_detectors


def _find_logits_requirement(
    detector: DetectorSpec, options: Options, outputs: OutputsBySet, files: dict[str, TrainingSet]
) -> str | None:
    """Run the checks of `fit_detector` on every file, and return the first requirement that the logits do not meet."""
    weights, bias = outputs.head or (None, None)
    try:
        for path, file in files.items():
            with _prefix_errors(path):
                check_examples(detector, file._replace(weights=weights, bias=bias))
        if check := detector.check:
            train = outputs.train
            check(TrainingSet(train.features, train.labels, train.logits, weights, bias), options)
    except UnsuitableLogitsError as error:
        return error.requirement
    return None


def _find_missing_input(detector: DetectorSpec, outputs: OutputsBySet) -> str | None:
    """Return the name, in a feature file, of the first input that `detector` needs and `outputs` lacks."""
    for input_name in detector.fit_inputs.split():
        if input_name == "head":
            if outputs.head is None:
                return "weights and bias"
        elif getattr(outputs.train, input_name) is None:
            return input_name
    scored_sets = filter(None, [*outputs.merge_shifted_sets().sets.values(), outputs.val_outliers])
    for set_outputs, input_name in itertools.product(scored_sets, detector.score_inputs.split()):
        if getattr(set_outputs, input_name) is None:
            return input_name
    return None
