"""Steps 1 and 2 for one source: list its records, and scan the requested splits."""

from collections.abc import Mapping, Sequence

from maha_jax.base.errors import InputError
from maha_jax.base.paths import parse_path
from maha_jax.data.image_set import ImageSet
from maha_jax.data.migrations import list_released_records
from maha_jax.data.notes import Note, make_notes
from maha_jax.data.records import ReadOptions, Records, Source
from maha_jax.data.scan import scan_records
from maha_jax.data.scan.masks import check_no_masks
from maha_jax.data.sources import get_reader
from maha_jax.data.sources.formats import check_directory_format

# The splits that can serve as each split, in order of preference.
_SPLIT_PREFERENCES = {
    "train": ("train",),
    "calibration": ("calibration", "test", "train"),
    "test": ("test", "calibration", "train"),
}


def load_source(
    source: Source, options: ReadOptions, split_name: str = "train", *, is_outlier_set: bool = False
) -> ImageSet:
    """List and scan the split of `source` that serves best as `split_name`.

    If labels are not required and only some are -1, an outlier set has those images, and any other set the rest.
    """
    splits = list_splits(source, options, [split_name])
    image_set = scan_splits(source, splits, options)[split_name]
    outlier_mask = splits[split_name].outlier_mask
    if outlier_mask is None or outlier_mask.all() or not outlier_mask.any():
        return image_set
    keep_mask = outlier_mask[image_set.record_indices] == is_outlier_set
    description = "Images with a label other than -1" if is_outlier_set else "Images with the outlier label -1"
    notes = make_notes(f"{description}, excluded", image_set.get_display_names()[~keep_mask])
    return image_set.take(keep_mask).add_notes(*notes)


def list_splits(source: Source, options: ReadOptions, split_names: Sequence[str]) -> dict[str, Records]:
    """Return the records of each of `split_names` that `source` has. Another split may substitute for the first.

    Raises:
      InputError: if the source is missing or malformed. It is a `LayoutError` if only the labels are at fault.
    """
    list_records = list_released_records if options.uses_released_listing else get_reader(source).list_records
    with options.shard.synchronize_block():
        listing = list_records(source, options)
    if not any(records.record_count for records in listing.splits.values()):
        check_directory_format(parse_path(source.location))
    first_name, *other_names = split_names
    substitute_name = next((name for name in _SPLIT_PREFERENCES[first_name] if name in listing.splits), None)
    if substitute_name is None:
        raise InputError(f"{source} has no training split, only: {', '.join(listing.splits)}. Give one that has.")
    used_names = {first_name: substitute_name} | {name: name for name in other_names if name in listing.splits}
    has_splits = len(listing.splits) > 1
    notes = listing.notes
    if has_splits and first_name != "train":
        notes += (Note(f"The source's {substitute_name} split is used"),)
    notes += make_notes("Unused splits of the source", sorted(set(listing.splits) - set(used_names.values())))
    splits: dict[str, Records] = {}
    for split_name, used_name in used_names.items():
        records = listing.splits[used_name]
        display_name = f"{records.name} ({used_name})" if has_splits else records.name
        splits[split_name] = records._replace(name=display_name, notes=records.notes + (() if splits else notes))
    return splits


def scan_splits(source: Source, splits: Mapping[str, Records], options: ReadOptions) -> dict[str, ImageSet]:
    """Scan the result of `list_splits`. The first split's intensity range applies to the others.

    Raises:
      InputError: if a split has no readable image, or has segmentation masks.
    """
    reader = get_reader(source)
    options = options._replace(fits_intensity_range=options.fits_intensity_range and reader.fits_intensity_range)
    image_sets = {}
    with options.shard.synchronize_block():
        if reader.may_contain_masks and options.requires_labels and options.checks_for_masks:
            for records in splits.values():
                check_no_masks(records, source)
        for split_name, records in splits.items():
            image_set = scan_records(records, options)
            image_sets[split_name] = image_set.add_notes(*records.notes)
            options = options._replace(preprocessing=image_set.preprocessing, fits_intensity_range=False)
    return image_sets
