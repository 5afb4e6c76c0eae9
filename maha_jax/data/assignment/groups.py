"""Group ids: equal for images that are not independent, because they are near-duplicates or the user grouped them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from maha_jax.base.lazy import RowArray, concatenate_rows
from maha_jax.data.assignment import find_representative_indices
from maha_jax.data.assignment.near_duplicates import find_near_duplicates, get_component_ids
from maha_jax.data.image_set import ImageSet
from maha_jax.data.notes import make_notes
from maha_jax.ood.folds import FOLD_COUNT, assign_folds, find_clusters


def assign_group_ids(image_sets: Sequence[ImageSet], include_near_duplicates: bool = True) -> list[ImageSet]:
    """Return `image_sets` with their group ids and label conflicts set. A group has one id across all the sets."""
    content_hashes = np.concatenate([image_set.content_hashes for image_set in image_sets])
    if include_near_duplicates:
        descriptors = np.concatenate([image_set.descriptors for image_set in image_sets])
        images = concatenate_rows([image_set.images for image_set in image_sets])
        duplicate_ids = find_near_duplicates(content_hashes, descriptors, images)
    else:
        duplicate_ids = np.unique(content_hashes, return_inverse=True)[1]
    group_ids = _merge_user_groups(duplicate_ids, np.concatenate(list(map(_get_group_names, image_sets))))
    boundaries = np.cumsum(list(map(len, image_sets)))[:-1]
    return list(map(_set_group_ids, image_sets, np.split(duplicate_ids, boundaries), np.split(group_ids, boundaries)))


def select_group_representatives(image_set: ImageSet) -> np.ndarray:
    """Return the index of one image per group, in the order of the group ids."""
    return find_representative_indices(image_set.group_ids, image_set.content_hashes)


def assign_image_folds(image_set: ImageSet, features: RowArray, fold_count: int = FOLD_COUNT) -> np.ndarray:
    """Return fold ids [n] for a labelled set. Images without a user's group are clustered by `features` [n, d]."""
    cluster_ids = find_clusters(features, image_set.labels, image_set.group_ids, _get_group_names(image_set) == "")
    return assign_folds(image_set.labels, cluster_ids, fold_count)


def _get_group_names(image_set: ImageSet) -> np.ndarray:
    return np.full(len(image_set), "") if image_set.group_names is None else image_set.group_names


def _merge_user_groups(duplicate_ids: np.ndarray, group_names: np.ndarray) -> np.ndarray:
    named_mask = group_names != ""
    if not named_mask.any():  # avoids importing scipy.cluster
        return duplicate_ids
    named_ids = duplicate_ids[named_mask].tolist()
    components = scipy.cluster.hierarchy.DisjointSet(named_ids)
    first_ids: dict[str, int] = {}
    for name, duplicate_id in zip(group_names[named_mask], named_ids, strict=True):
        components.merge(duplicate_id, first_ids.setdefault(name, duplicate_id))
    return get_component_ids(components, len(duplicate_ids))[duplicate_ids]


def _set_group_ids(image_set: ImageSet, duplicate_ids: np.ndarray, group_ids: np.ndarray) -> ImageSet:
    labels = np.zeros(len(image_set), int) if image_set.labels is None else image_set.labels
    _, first_rows, duplicate_ids, sizes = np.unique(
        duplicate_ids, return_index=True, return_inverse=True, return_counts=True
    )
    conflict_mask = np.isin(duplicate_ids, duplicate_ids[labels != labels[first_rows][duplicate_ids]])
    duplicate_mask = (sizes[duplicate_ids] > 1) & ~conflict_mask
    display_names = image_set.get_display_names()

    def describe_duplicates(mask: np.ndarray) -> list[str]:
        names_by_id: dict[int, list[str]] = {}
        for duplicate_id, name in zip(duplicate_ids[mask].tolist(), display_names[mask].tolist(), strict=True):
            names_by_id.setdefault(duplicate_id, []).append(name)
        return [" = ".join(names) for names in names_by_id.values()]

    return replace(image_set, group_ids=group_ids, conflict_mask=conflict_mask).add_notes(
        *make_notes(
            "Images with more than one label, which neither calibrate nor test", describe_duplicates(conflict_mask)
        ),
        # Released results.json files contain this wording, and evaluating such a run again reproduces it.
        *make_notes("Sets of near-copies, each of which counts as one image", describe_duplicates(duplicate_mask)),
    )
