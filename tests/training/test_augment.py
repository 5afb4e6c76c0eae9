"""The augmentations that run inside the training step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_pattern_images

from maha_jax.data.augment import flip_and_shift_images, rotate_images, sample_flips_and_shifts, sample_rotation_counts

pytestmark = pytest.mark.device
IMAGES = make_pattern_images(64, 0)[0]


def test_rotation_counts_follow_probability():
    rotation_counts = sample_rotation_counts(jax.random.key(0), 30_000, 0.3)
    np.testing.assert_allclose(np.bincount(rotation_counts) / 30_000, [0.7, 0.1, 0.1, 0.1], atol=0.01)


def test_rotate_images_matches_numpy():
    np.testing.assert_array_equal(rotate_images(IMAGES[:2], np.array([0, 3])), [IMAGES[0], np.rot90(IMAGES[1], 3)])


def test_flip_and_shift_images_flips_then_pads_then_crops():
    flips_and_shifts = np.asarray(sample_flips_and_shifts(jax.random.key(0), 64, True, 2))
    flips, row_shifts, column_shifts = flips_and_shifts.T
    assert set(flips) == {0, 1}
    assert set(row_shifts) == set(column_shifts) == set(range(-2, 3))
    augmented_images = flip_and_shift_images(jnp.asarray(IMAGES), flips_and_shifts)
    for image, actual, (flip, row_shift, column_shift) in zip(IMAGES, augmented_images, flips_and_shifts, strict=True):
        padded = np.pad(image[:, ::-1] if flip else image, [(2, 2), (2, 2), (0, 0)])
        expected = padded[2 + row_shift : 10 + row_shift, 2 + column_shift : 10 + column_shift]
        np.testing.assert_array_equal(actual, expected)
