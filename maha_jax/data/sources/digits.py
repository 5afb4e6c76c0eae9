"""A benchmark that needs no download: scikit-learn's 8×8 digits (Alpaydin and Kaynak, 1998)."""

import numpy as np

from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.arrays import build_array_records

_LABELLED_SOURCES = ("digits:train", "digits:test")
_OUTLIER_SOURCES = ("digits_held_out", "digits_scrambled")
_CLASS_NAMES = tuple("012345")


def matches_source(text: str) -> bool:
    """Return whether `text` names one of the four digit sets."""
    return text in _LABELLED_SOURCES + _OUTLIER_SOURCES


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List digits 0 to 5 (a quarter for testing), digits 6 to 9, or the test digits with their pixels shuffled."""
    from sklearn import datasets  # takes a second to import, and only this source needs it

    digits = datasets.load_digits()
    rng = np.random.RandomState(0)
    known_mask = digits.target < len(_CLASS_NAMES)
    known_indices = rng.permutation(np.flatnonzero(known_mask))
    test_indices, train_indices = np.split(known_indices, [len(known_indices) // 4])
    selection = {"digits:train": train_indices, "digits_held_out": ~known_mask}.get(source.location, test_indices)
    pixels = np.round(digits.data[selection] * 255 / 16).astype(np.uint8)
    if source.location == "digits_scrambled":
        pixels = np.stack([rng.permutation(row) for row in pixels])
    records = build_array_records(source.location, pixels.reshape(-1, 8, 8))
    if source.location in _LABELLED_SOURCES:
        records = records._replace(labels=digits.target[selection].astype(np.int32), class_names=_CLASS_NAMES)
    return Listing({"train": records})
