"""The outliers that train or tune, which must be disjoint from the images that test."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.data.assignment.groups import assign_group_ids
from maha_jax.data.image_set import ImageSet, concatenate_image_sets
from maha_jax.data.loading import load_source
from maha_jax.data.notes import format_items
from maha_jax.data.records import ReadOptions, Source

# {field of `DataSettings` and of `Splits`: the split to use, of a source that has several}
KNOWN_OUTLIER_SPLITS = {"train_outliers": "train", "val_outliers": "calibration"}


def load_known_outliers(
    key: str,
    sources: Sequence[Source],
    options: ReadOptions,
    other_sets: Mapping[str, ImageSet],
    include_near_duplicates: bool,
) -> ImageSet | None:
    """Load `sources` as one unlabelled set; None if there are none.

    Args:
      key: of `KNOWN_OUTLIER_SPLITS`.
      sources: those of the config key `data.KEY`.
      options: how to read them.
      other_sets: the in-distribution sets and the test outliers, by name.
      include_near_duplicates: whether an image file also matches its re-encoded or resized copies.

    Raises:
      InputError: if a source cannot be loaded, or shares an image with one of `other_sets`.
    """
    options = options._replace(requires_labels=False)
    image_sets = [load_source(source, options, KNOWN_OUTLIER_SPLITS[key], is_outlier_set=True) for source in sources]
    for source, image_set in zip(sources, image_sets, strict=True):
        _check_disjoint(f"data.{key}: {source}", image_set, other_sets, include_near_duplicates)
    if len(image_sets) <= 1:
        return next(iter(image_sets), None)
    return replace(
        concatenate_image_sets(assign_group_ids(image_sets, include_near_duplicates=False)),
        unreadable=sum((image_set.unreadable for image_set in image_sets), ()),
        notes=sum((image_set.notes for image_set in image_sets), ()),
    )


def _check_disjoint(
    source_name: str, outliers: ImageSet, other_sets: Mapping[str, ImageSet], include_near_duplicates: bool
) -> None:
    # The user's groups mean nothing across sources.
    ungrouped_sets = [replace(image_set, group_names=None) for image_set in (outliers, *other_sets.values())]
    outliers, *grouped_sets = assign_group_ids(ungrouped_sets, include_near_duplicates and outliers.paths is not None)
    for set_name, image_set in zip(other_sets, grouped_sets, strict=True):
        _, rows, other_rows = np.intersect1d(outliers.group_ids, image_set.group_ids, return_indices=True)
        if len(rows):
            pairs = zip(outliers.get_display_names()[rows], image_set.get_display_names()[other_rows], strict=True)
            raise InputError(
                f"{source_name} shares {len(rows):,} images with the set '{set_name}': "
                f"{format_items([f'{name} = {other_name}' for name, other_name in pairs])}. "
                "Remove them from one of the two, since no image may have both roles."
            )
