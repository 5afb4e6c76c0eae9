"""Indexing a lazy array gives the same rows as indexing the NumPy array."""

import os

import numpy as np
import pytest
from helpers import make_lazy_array, make_pattern_images
from hypothesis import given
from hypothesis import strategies as st

from maha_jax import InputError, LazyArray
from maha_jax.base.array_files import read_arrays, write_arrays
from maha_jax.base.lazy import concatenate_rows, take_rows

IMAGES, LABELS = make_pattern_images(50, 0)


@pytest.mark.parametrize("save_npz", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_read_arrays_lazy_rows_match_saved_rows(tmp_path, save_npz, order):
    expected = np.asarray(np.arange(600, dtype=">f4").reshape(50, 3, 4), order=order)
    save_npz(tmp_path / "a.npz", first=LABELS, image=expected)
    loaded = read_arrays(tmp_path / "a.npz", lazy_names=["image"])["image"]
    assert isinstance(loaded, LazyArray) == (order == "C")
    for key in (slice(None), slice(45, 99), slice(0), 7, [9, 3, 4, 5, 5, 49]):
        np.testing.assert_array_equal(loaded[key], expected[key])
    write_arrays(tmp_path / "b.npz", {"image": take_rows(loaded, np.array([8, 1]))})
    np.testing.assert_array_equal(np.load(tmp_path / "b.npz")["image"], expected[[8, 1]])


def test_lazy_array_names_file_truncated_after_opening(tmp_path):
    np.savez(tmp_path / "a.npz", image=IMAGES)
    loaded = read_arrays(tmp_path / "a.npz", lazy_names=["image"])["image"]
    os.truncate(tmp_path / "a.npz", 1000)
    with pytest.raises(InputError, match=r"a\.npz was truncated"):
        loaded[:]


@pytest.mark.parametrize("mask", [LABELS == 2, (LABELS == 1).tolist(), LABELS < 0])
def test_lazy_array_boolean_mask_matches_numpy(mask):
    np.testing.assert_array_equal(make_lazy_array(IMAGES)[mask], IMAGES[mask])
    np.testing.assert_array_equal(take_rows(make_lazy_array(IMAGES), mask)[:], IMAGES[mask])


@pytest.mark.parametrize("key", [(0, 1), (slice(None), 0), [True, False], True, [0.5], [[0, 1]], None, -1])
def test_lazy_array_raises_on_unsupported_index(key):
    with pytest.raises(IndexError):
        make_lazy_array(IMAGES)[key]


@given(st.lists(st.integers(0, 49)), st.lists(st.integers(0, 50), max_size=3))
def test_concatenate_rows_matches_numpy(row_indices, split_indices):
    lazy_images = concatenate_rows(np.split(IMAGES, sorted(split_indices)))
    np.testing.assert_array_equal(lazy_images[row_indices], IMAGES[row_indices])
