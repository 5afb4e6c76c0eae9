"""Detect segmentation masks among a source's photos, so that they are not trained on."""

import collections
import math
import re
from pathlib import Path

import numpy as np
from PIL import Image

from maha_jax.base.errors import InputError
from maha_jax.data.notes import format_items
from maha_jax.data.pixels import Preprocessing, load_image
from maha_jax.data.records import Records

_MASK_WORDS = r"masks?|seg|segs|segmentations?\w*|gt|ground[ _-]?truths?|labels?|annotations?|anno?|trimaps?|mattes?"
_MASK_AFFIX = re.compile(rf"[ ._-]?({_MASK_WORDS})([ ._-]?\d)?$|^({_MASK_WORDS})[ ._-]?")
_PHOTO_AFFIX = re.compile(r"[ ._-](image|img|rgb|sat|raw)$|^(image|img|rgb)[ ._-]?")
_MASK_DIRECTORY = re.compile(rf"(?<![a-z])({_MASK_WORDS})(?![a-z])")
_MAX_CHECKED_PAIRS = 24  # per list of candidates: equal stems are common, and each check decodes two images
_SAMPLE_SIZE = 64

type _IndexPair = tuple[int, int]


def check_no_masks(records: Records, source_name: object) -> None:
    """Raise `InputError` if an image file has another's stem and size but, unlike that one, only a few flat colours."""
    descriptions: list[str] = []
    for pairs in _find_same_stem_pairs(records):
        step = max(math.ceil(len(pairs) / _MAX_CHECKED_PAIRS), 1)
        descriptions += filter(None, (_describe_mask_pair(records, *pair) for pair in pairs[::step]))
    if descriptions:
        raise InputError(
            f"{source_name} has masks among its photos, such as: {format_items(sorted(descriptions))}. "
            "They would be trained "
            "on as photos. Move them out of the directory, or into directories whose names start with a dot; or list "
            "only the photos in a .csv file, and give that."
        )


def _find_same_stem_pairs(records: Records) -> tuple[list[_IndexPair], list[_IndexPair]]:
    """Return (the pairs in which one path has a mask word, the pairs within one class)."""
    assert records.paths is not None
    photos_by_stem = collections.defaultdict(list)
    suspected_masks = []
    for index, path in enumerate(records.paths.tolist()):
        directory, _, filename = path.lower().rpartition("/")
        stem = filename.rpartition(".")[0] or filename
        stem_without_mask_word = _MASK_AFFIX.sub("", stem)
        base_stem = _PHOTO_AFFIX.sub("", stem_without_mask_word)
        if stem_without_mask_word != stem or _MASK_DIRECTORY.search(directory):
            suspected_masks.append((base_stem, index))
        else:
            photos_by_stem[base_stem].append(index)
    named_pairs = [(photo, mask) for stem, mask in suspected_masks for photo in photos_by_stem.get(stem, [])[:2]]

    # The suspects take part too: they include all the photos of a class that is called `seg` or `label`.
    photos = [(stem, index) for stem, indices in photos_by_stem.items() for index in indices]
    class_pairs = []
    previous_indices: dict[tuple, int] = {}
    for stem, index in suspected_masks + photos:
        key = (stem, None if records.labels is None else int(records.labels[index]))
        if key in previous_indices:
            class_pairs.append((previous_indices[key], index))
        previous_indices[key] = index
    return named_pairs, class_pairs


def _describe_mask_pair(records: Records, first: int, second: int) -> str | None:
    try:
        first_sides, is_first_flat = _inspect_image(records, first)
        second_sides, is_second_flat = _inspect_image(records, second)
    except InputError:  # the scan reports it
        return None
    if first_sides != second_sides or is_first_flat == is_second_flat:
        return None
    mask, photo = (first, second) if is_first_flat else (second, first)
    return f"{records.get_display_name(mask)} for {records.get_display_name(photo)}"


def _inspect_image(records: Records, index: int) -> tuple[list[int], bool]:
    """Return (the sorted side lengths, whether a few values cover nearly all of the image)."""
    file = records.read_example(index).image
    assert isinstance(file, Path | bytes)
    with load_image(file, Preprocessing(_SAMPLE_SIZE)) as image:
        if isinstance(image, np.ndarray):  # high bit depth: the first channel suffices
            image = Image.fromarray(np.atleast_3d(image)[..., 0].astype(np.float32))
        values = np.asarray(image.resize((_SAMPLE_SIZE, _SAMPLE_SIZE), Image.Resampling.NEAREST).convert("F"))
        if image.format == "JPEG":  # compression blurs a mask's edges
            return sorted(image.size), bool(np.mean((values < 16) | (values > 239)) > 0.95)
        value_counts = np.sort(np.unique(values, return_counts=True)[1])
        is_piecewise_constant = np.mean(values[1:] == values[:-1]) > 0.8
        return sorted(image.size), bool(is_piecewise_constant and value_counts[-16:].sum() > 0.95 * values.size)
