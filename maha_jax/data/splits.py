"""Load and validate all the image sets of an experiment, before any training starts."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.sharding import SINGLE_PROCESS, Shard
from maha_jax.base.types import ArrayLike, Record
from maha_jax.data.assignment import AssignmentOptions, SplitIndices, assign_splits, get_split_columns
from maha_jax.data.assignment.classes import define_classes
from maha_jax.data.assignment.groups import assign_group_ids
from maha_jax.data.assignment.restore import (
    DataMismatchError,
    SplitAssignment,
    TrainingSetMetadata,
    restore_classes,
    restore_held_out_mask,
)
from maha_jax.data.image_set import ImageSet, concatenate_image_sets, format_set_notes
from maha_jax.data.known_outliers import KNOWN_OUTLIER_SPLITS, load_known_outliers
from maha_jax.data.loading import list_splits, load_source, scan_splits
from maha_jax.data.migrations import iterate_released_decodings
from maha_jax.data.notes import Note, make_notes
from maha_jax.data.outliers import (
    OUTLIER_GROUPS,
    SOURCE_LIST_KEYS,
    OutlierSet,
    join_sources,
    load_outlier_sets,
    name_outlier_sets,
    parse_outlier_sources,
)
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.predefined_splits import load_predefined_splits
from maha_jax.data.records import ReadOptions, Records, Source
from maha_jax.data.scan import UnreadableImagesError, scan_records
from maha_jax.data.shifted import load_shifted_sets
from maha_jax.data.sources import get_reader, parse_source
from maha_jax.data.sources.memory import MEMORY_SOURCE_NAME, list_memory_records

TRAIN_OUTLIERS_SET_NAME = "outliers/train"  # no test outlier set's name has a slash
VAL_OUTLIERS_SET_NAME = "outliers/val"
_UNKNOWN_CLASS_SOURCE = Source("directory", "unknown")  # reserves the set name of held-out images of unknown classes
_SET_TITLES = {"train": "Training", "id": "Test", "calibration": "Calibration"}


class DataSettings(NamedTuple):
    """The sources, as text, and how to split them. docs/config.md describes each field."""

    train: str
    preprocessing: Preprocessing
    test: str = ""
    calibration: str = ""
    near: str = ""
    far: str = ""
    holdout: float = 0.3  # with 0 and no predefined held-out set, cross-validation calibrates
    dir: str = ""
    mirror: str = ""
    memory_mb: int = 512
    min_calibration_count: int = 1  # the minimum number of images that can set the threshold
    near_copies: bool = True  # if false, only exact duplicates and the user's groups stay together
    train_outliers: str = ""
    val_outliers: str = ""
    shifted: str = ""


class CalibrationSet(NamedTuple):
    """The held-out images that set the thresholds."""

    images: ImageSet
    unseen_mask: np.ndarray  # bool [len(test)]: the test images whose group neither trains nor calibrates


class Splits(NamedTuple):
    """All the image sets of an experiment."""

    class_names: tuple[str, ...]
    train: ImageSet
    test: ImageSet
    calibration: CalibrationSet
    outliers: dict[str, OutlierSet]
    preprocessing: Preprocessing  # as applied
    notes: tuple[str, ...] = ()  # what was excluded or decided, with abbreviated lists
    assignment: SplitAssignment = SplitAssignment((), ())
    train_outliers: ImageSet | None = None
    val_outliers: ImageSet | None = None
    shifted: Mapping[str, ImageSet] = MappingProxyType({})  # from `load_shifted_sets`

    @property
    def needs_cross_validation(self) -> bool:
        """Whether there are no calibration images."""
        return not len(self.calibration.images)

    def get_image_sets(self) -> dict[str, ImageSet]:
        """Return "train", "id" (the test set), "calibration", and each outlier and shifted set, by name."""
        image_sets = {
            "train": self.train,
            "id": self.test,
            "calibration": self.calibration.images,
            **{name: outliers.images for name, outliers in self.outliers.items()},
            TRAIN_OUTLIERS_SET_NAME: self.train_outliers,
            VAL_OUTLIERS_SET_NAME: self.val_outliers,
            **self.shifted,
        }
        return {name: image_set for name, image_set in image_sets.items() if image_set is not None}

    def describe_sets(self) -> dict[str, Record]:
        """Return each set's size, fingerprint, unreadable files and complete notes, as stored in results.json."""
        return {
            name: {
                "count": len(image_set),
                "fingerprint": image_set.fingerprint,
                "unreadable": list(image_set.unreadable),
                "notes": [{"text": note.text, "items": list(note.items)} for note in image_set.notes],
            }
            for name, image_set in self.get_image_sets().items()
        }


def load_splits(
    settings: DataSettings,
    metadata: TrainingSetMetadata | None = None,
    *,
    download_outliers: bool = True,
    shard: Shard = SINGLE_PROCESS,
) -> Splits:
    """List, scan and split the sources of `config.data`.

    Args:
      settings: the sources and how to split them.
      metadata: a stored run's, to reproduce its training set.
      download_outliers: if false, test outlier sets that may need a download are omitted.
      shard: this process's part of the scan. Every process must make the same call, and gets the same result.

    Raises:
      InputError: if a source cannot be loaded or split, or no longer contains the stored run's training set.
    """
    source = parse_source(settings.train)
    options = _make_read_options(settings, shard)
    if metadata:
        preprocessing = settings.preprocessing._replace(intensity_range=metadata.intensity_range)
        options = options._replace(preprocessing=preprocessing, fits_intensity_range=False, checks_for_masks=False)
        options = options._replace(requires_readable_classes=False)  # released runs excluded such classes
    split_names = ["train"]
    if not settings.test:
        split_names.append("test")
    if not (settings.test and settings.calibration):  # a validation split can serve as either
        split_names.append("calibration")
    records_by_split = None
    try:
        records_by_split = list_splits(source, options, split_names)
        return _load_listed_splits(source, records_by_split, settings, options, metadata, download_outliers)
    except InputError as error:
        if metadata and (records_by_split is None or isinstance(error, DataMismatchError)):
            options = options._replace(uses_released_listing=True)  # an older release may have read other labels
            with contextlib.suppress(InputError):
                released_splits = list_splits(source, options, split_names)
                if not (records_by_split and records_by_split["train"].has_same_rows(released_splits["train"])):
                    return _load_listed_splits(source, released_splits, settings, options, metadata, download_outliers)
        raise


def _load_listed_splits(
    source: Source,
    records_by_split: dict[str, Records],
    settings: DataSettings,
    options: ReadOptions,
    metadata: TrainingSetMetadata | None,
    download_outliers: bool,
) -> Splits:
    """Scan and split the training source's records, and load the other sources."""

    def scan_and_split(records_by_split: dict[str, Records]) -> Splits:
        image_sets = scan_splits(source, records_by_split, options)
        train_set = image_sets.pop("train")
        source_class_names = train_set.class_names
        train_set = define_classes(train_set, source, keep_empty_classes=get_reader(source).is_published)
        if metadata:
            train_set = restore_classes(train_set, metadata, source)
        return _split_images(train_set, image_sets, source_class_names, settings, options, metadata, download_outliers)

    try:
        return scan_and_split(records_by_split)
    except (DataMismatchError, UnreadableImagesError):
        if metadata and records_by_split["train"].paths is not None:  # image files, which older releases decoded
            for released_records in iterate_released_decodings(records_by_split, metadata.intensity_range):
                with contextlib.suppress(DataMismatchError, UnreadableImagesError):
                    return scan_and_split(released_records)
        raise


def splits_of(
    images: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None,
    settings: DataSettings,
    *,
    shard: Shard = SINGLE_PROCESS,
) -> Splits:
    """Scan and split training images that are in memory, and load the other sources as `load_splits` does.

    Args:
      images: n paths, bytes, PIL images or arrays, or one array [n, height, width, ...].
      labels: [n], integers or strings.
      groups: [n], equal for images that must stay in one split; or None.
      settings: `settings.train` is not loaded.
      shard: see `load_splits`.

    Raises:
      InputError: if the arguments are malformed, or the images cannot be split.
    """
    if labels is None:
        raise InputError("Images in memory need labels. Give one for each image.")
    options = _make_read_options(settings, shard)
    image_set = scan_records(list_memory_records(images, labels, groups), options)
    return _split_images(define_classes(image_set, MEMORY_SOURCE_NAME), {}, image_set.class_names, settings, options)


def load_image_set(
    images: ArrayLike,
    labels: ArrayLike | None,
    preprocessing: Preprocessing,
    *,
    requires_labels: bool,
    groups: ArrayLike | None = None,
    is_outlier_set: bool = False,
) -> ImageSet:
    """Load one set, grouped by exact duplicates and the user's groups, and not split.

    Args:
      images: a source's text or path, or images in memory as for `splits_of`.
      labels: [n], for images in memory; or None.
      preprocessing: applied as it is.
      requires_labels: whether the set defines its own classes. If not, labels are ignored.
      groups: [n], for images in memory; or None.
      is_outlier_set: see `load_source`.

    Raises:
      InputError: if the images cannot be loaded, or required labels are missing.
    """
    options = _make_read_options(DataSettings("", preprocessing), SINGLE_PROCESS)
    options = options._replace(requires_labels=requires_labels, fits_intensity_range=False)
    if isinstance(images, str | os.PathLike):
        if labels is not None or groups is not None:
            raise InputError(f"{images} is a source, which has its own labels. Give labels only with a list of images.")
        source_name = os.fspath(images)
        split_name = "train" if requires_labels else "calibration"
        image_set = load_source(parse_source(source_name), options, split_name, is_outlier_set=is_outlier_set)
    else:
        source_name = MEMORY_SOURCE_NAME
        image_set = scan_records(list_memory_records(images, labels if requires_labels else None, groups), options)
    if requires_labels:
        image_set = define_classes(image_set, source_name)
    return assign_group_ids([image_set], include_near_duplicates=False)[0]


def build_absolute_source_overrides(settings: DataSettings) -> dict[str, str]:
    """Return config overrides that make the sources independent of the working directory."""
    source_texts = {"train": settings.train, "test": settings.test, "calibration": settings.calibration}
    overrides = {f"data.{key}": str(parse_source(text)) for key, text in source_texts.items() if text}
    return overrides | {f"data.{key}": join_sources(sources) for key, sources in _parse_source_lists(settings).items()}


def _parse_source_lists(settings: DataSettings) -> dict[str, list[Source]]:
    return {key: parse_outlier_sources(getattr(settings, key), key, settings.train) for key in SOURCE_LIST_KEYS}


def _make_read_options(settings: DataSettings, shard: Shard) -> ReadOptions:
    return ReadOptions(
        settings.preprocessing,
        memory_limit=settings.memory_mb * 2**20,
        data_directory=settings.dir,
        mirror=settings.mirror,
        shard=shard,
        fits_intensity_range=settings.preprocessing.intensity_range is None,
    )


def _split_images(
    source_set: ImageSet,
    source_splits: dict[str, ImageSet],
    source_class_names: tuple[str, ...],
    settings: DataSettings,
    options: ReadOptions,
    metadata: TrainingSetMetadata | None = None,
    download_outliers: bool = True,
) -> Splits:
    """Add the other sources to the training source's scanned splits, then group and assign the images."""
    source_lists = _parse_source_lists(settings)
    class_names = source_set.class_names
    options = options._replace(
        preprocessing=source_set.preprocessing, fits_intensity_range=False, class_names=class_names
    )
    predefined, notes = load_predefined_splits(
        source_splits, settings.test, settings.calibration, options, source_class_names
    )

    # Near-duplicates must not cross a fixed split. Cross-validation clusters the features instead.
    is_test_published = bool(settings.test) and get_reader(parse_source(settings.test)).is_published
    has_custom_test_set = not is_test_published and bool(predefined or settings.holdout)
    include_near_duplicates = settings.near_copies and (has_custom_test_set or "calibration" in predefined)
    source_set, *grouped_sets = assign_group_ids(
        [source_set.add_notes(*notes), *predefined.values()], include_near_duplicates
    )
    predefined = dict(zip(predefined, grouped_sets, strict=True))

    assignment_options = AssignmentOptions(
        class_names,
        holdout_fraction=settings.holdout,
        min_calibration_count=settings.min_calibration_count,
        requires_calibration=bool(settings.calibration or not settings.test),
        is_test_published=is_test_published,
    )
    if metadata:
        source_name = parse_source(settings.train)
        held_out_mask = restore_held_out_mask(source_set, metadata, settings.holdout, "test" in predefined, source_name)
        assignment_options = assignment_options._replace(
            stored_held_out_mask=held_out_mask,
            stored_calibration_hashes=metadata.assignment.calibration if metadata.assignment else (),
        )
    predefined_columns = {name: get_split_columns(image_set) for name, image_set in predefined.items()}
    indices = assign_splits(get_split_columns(source_set), predefined_columns, assignment_options)
    splits = _take_splits(source_set, predefined, indices)

    outlier_sources = {group: source_lists[group] for group in OUTLIER_GROUPS}
    if splits.outliers:
        outlier_sources["near"].insert(0, _UNKNOWN_CLASS_SOURCE)
    named_sources = {
        name: (group, source)
        for name, (group, source) in name_outlier_sets(outlier_sources).items()
        if source != _UNKNOWN_CLASS_SOURCE and (download_outliers or not get_reader(source).may_download)
    }
    splits = splits._replace(outliers=splits.outliers | load_outlier_sets(named_sources, options))
    train_outliers, val_outliers = (
        load_known_outliers(key, source_lists[key], options, splits.get_image_sets(), settings.near_copies)
        for key in KNOWN_OUTLIER_SPLITS
    )
    shifted_sets = load_shifted_sets(source_lists["shifted"], options, splits.train, source_class_names)
    splits = splits._replace(train_outliers=train_outliers, val_outliers=val_outliers, shifted=shifted_sets)
    note_texts = tuple(
        f"{_SET_TITLES.get(name, name)} set: {note}"
        for name, image_set in splits.get_image_sets().items()
        for note in format_set_notes(image_set)
    )
    return splits._replace(notes=note_texts)


def _take_splits(source_set: ImageSet, predefined: dict[str, ImageSet], indices: SplitIndices) -> Splits:
    """Apply `indices` to the image sets, and note the excluded images. Unknown classes become an outlier set."""
    train_set = source_set.take(indices.train)
    pools = {"test": replace(source_set, notes=(), unreadable=())} | predefined
    pools = {name: _note_exclusions(pool, train_set, indices.leaked[name]) for name, pool in pools.items()}
    if "test" in predefined and len(train_set) < len(source_set):
        unused_names = np.delete(source_set.get_display_names(), indices.train)
        train_set = train_set.add_notes(
            *make_notes("Held out from training, and unused as there is a test set", unused_names)
        )

    test_set = pools["test"].take(indices.test)
    if indices.uses_cross_validation and len(test_set):
        test_set = test_set.add_notes(Note("Too small to calibrate as well, so the training images set the threshold"))
    if "calibration" in predefined:
        calibration_set = pools["calibration"].take(indices.calibration)
    else:
        calibration_set = pools["test"].take_without_notes(indices.calibration)

    outliers = {}
    unknown_sets = [pools[name].take_without_notes(rows) for name, rows in indices.unknown.items() if len(rows)]
    if unknown_sets:
        outliers["unknown"] = OutlierSet("near", "held-out classes", concatenate_image_sets(unknown_sets))
    assignment = SplitAssignment(
        held_out=_format_hashes(np.setdiff1d(source_set.content_hashes, train_set.content_hashes)),
        calibration=() if "calibration" in predefined else _format_hashes(calibration_set.content_hashes),
    )
    calibration = CalibrationSet(calibration_set, indices.unseen_mask)
    return Splits(
        train_set.class_names, train_set, test_set, calibration, outliers, train_set.preprocessing, (), assignment
    )


def _note_exclusions(pool: ImageSet, train_set: ImageSet, leaked_indices: np.ndarray) -> ImageSet:
    """Add notes on leaked images and unknown classes, and drop the names of those classes."""
    if len(leaked_indices):
        train_name_by_group = dict(
            zip(train_set.group_ids.tolist(), train_set.get_display_names().tolist(), strict=True)
        )
        leaks = zip(pool.get_display_names()[leaked_indices], pool.group_ids[leaked_indices].tolist(), strict=True)
        items = (f"{name} = {train_name_by_group[group_id]}" for name, group_id in leaks)
        pool = pool.add_notes(
            *make_notes("Near-duplicates of training images, or in a group with them, excluded", items)
        )
    class_count = len(train_set.class_names)
    notes = make_notes(
        "Classes that the training set lacks, which neither calibrate nor test, and are scored as unknown images",
        pool.class_names[class_count:],
    )
    return replace(pool, class_names=pool.class_names[:class_count]).add_notes(*notes)


def _format_hashes(content_hashes: np.ndarray) -> tuple[str, ...]:
    return tuple(np.unique(content_hashes).astype(str).tolist())
