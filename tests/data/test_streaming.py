"""Streaming from disk: the scan cache, and random resized crops."""

import numpy as np
import pytest
from helpers import write_pattern_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from maha_jax import InputError
from maha_jax.data import scan
from maha_jax.data.augment import CROP_SAMPLES_SHAPE, choose_random_crop_box
from maha_jax.data.loading import load_source
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.sources import parse_source


def load_directory(directory, memory_limit):
    return load_source(parse_source(str(directory)), ReadOptions(Preprocessing(8), memory_limit))


def test_scan_cache_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    write_pattern_images(tmp_path, 30, 0)
    (tmp_path / "a" / "1.png").write_bytes(b"x")
    expected = load_directory(tmp_path, memory_limit=2**20)
    monkeypatch.setattr(scan, "MAX_TEMPORARY_FILE_BYTES", 0)
    scanned_set = load_directory(tmp_path, memory_limit=0)
    with monkeypatch.context() as patch:
        patch.setattr(scan, "load_image", lambda *_: pytest.fail("the cached scan was not used"))
        cached_set = load_directory(tmp_path, memory_limit=0)
    for image_set in (scanned_set, cached_set):
        assert (image_set.fingerprint, image_set.unreadable) == (expected.fingerprint, expected.unreadable)
        np.testing.assert_array_equal(image_set.take([5, 2]).images[:], expected.images[[5, 2]])

    Image.new("RGB", (8, 8)).save(tmp_path / "a" / "0.png")
    assert load_directory(tmp_path, memory_limit=0).fingerprint != expected.fingerprint
    (tmp_path / "a" / "0.png").unlink()
    with pytest.raises(InputError, match=r"a/0\.png in .* can no longer be read"):
        cached_set.images[0]


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 2**31))
def test_random_box_is_inside_image_with_bounded_aspect_ratio(width, height, seed):
    left, top, right, bottom = choose_random_crop_box(
        np.random.default_rng(seed).random(CROP_SAMPLES_SHAPE), 0.08, width, height, 8
    )
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert 0.7499 < (right - left) / (bottom - top) < 1.3334


def test_random_box_area_and_position_are_uniform():
    all_draws = np.random.default_rng(0).random((4000, *CROP_SAMPLES_SHAPE))
    boxes = np.array([choose_random_crop_box(draws, 0.08, 1, 1, 8) for draws in all_draws])
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    assert 0.08 <= areas.min() < 0.085
    assert areas.max() > 0.97
    # Areas up to 3/4 fit at every aspect ratio, so there they stay uniform.
    assert np.mean(areas[areas < 0.75]) == pytest.approx((0.08 + 0.75) / 2, abs=0.01)
    np.testing.assert_allclose((boxes[:, :2] + boxes[:, 2:]).mean(axis=0) / 2, 0.5, atol=0.01)
