"""Augmentation of uint8 images.

Flips, padded crops and rotations run inside the compiled step. Random resized crops run on the host before it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.data.pixels import Box

_MAX_ASPECT_RATIO = 4 / 3
CROP_SAMPLES_SHAPE = (10, 4)  # 10 attempts, each with an area, an aspect ratio and two offsets


def sample_flips_and_shifts(key: jax.Array, image_count: int, flip: bool, padding: int) -> jax.Array:
    """Sample the parameters of `flip_and_shift_images`.

    Args:
        key: A PRNG key.
        image_count: The number of images.
        flip: Whether images may be flipped horizontally.
        padding: The maximum shift in either direction, in pixels.

    Returns:
        Integers [image_count, 3]: 1 to flip or 0 not to, then the crop's row shift and column shift.
    """
    min_values = jnp.array([0, -padding, -padding])
    max_values = jnp.array([flip, padding, padding])
    return jax.random.randint(key, (image_count, 3), min_values, max_values + 1)


def flip_and_shift_images(images: jax.Array, flips_and_shifts: jax.Array) -> jax.Array:
    """Flip, zero-pad and crop images, in one gather.

    Args:
        images: [n, h, w, c].
        flips_and_shifts: [n, 3], from `sample_flips_and_shifts`.

    Returns:
        The augmented images [n, h, w, c].
    """
    image_count, height, width, _ = images.shape
    flips, row_shifts, column_shifts = flips_and_shifts.T[..., None]
    row_indices = jnp.arange(height) + row_shifts
    column_indices = jnp.arange(width) + column_shifts
    column_indices = jnp.where(flips, width - 1 - column_indices, column_indices)
    pixels = images.at[jnp.arange(image_count)[:, None, None], row_indices[:, :, None], column_indices[:, None, :]]
    return pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def sample_rotation_counts(key: jax.Array, image_count: int, rotation_probability: float) -> jax.Array:
    """Return [image_count] numbers of 90° rotations: uniform in 1 to 3 with `rotation_probability`, otherwise 0."""
    probabilities = jnp.array([1 - rotation_probability, *[rotation_probability / 3] * 3])
    return jax.random.choice(key, 4, (image_count,), p=probabilities)


def rotate_images(images: jax.Array, rotation_counts: jax.Array) -> jax.Array:
    """Rotate the square `images` [n, h, h, c] anticlockwise by `rotation_counts` [n] times 90°."""
    case_indices = jnp.broadcast_to(rotation_counts[:, None, None, None], images.shape)
    cases = [jnp.rot90(images, rotation_count, axes=(1, 2)) for rotation_count in range(4)]
    return jax.lax.select_n(case_indices, *cases)


def choose_random_crop_box(
    uniform_samples: np.ndarray, min_area_fraction: float, width: int, height: int, size: int
) -> Box:
    """Choose the box of Inception's random resized crop (Szegedy et al., 2015).

    The aspect ratio is log-uniform from 3/4 to 4/3. The result is the first attempt that fits in the image, or a
    centre crop if none does.

    Args:
        uniform_samples: Samples from [0, 1), of shape `CROP_SAMPLES_SHAPE`.
        min_area_fraction: The minimum fraction of the image's area that the box covers. The maximum is 1.
        width: The image's width, in pixels.
        height: The image's height, in pixels.
        size: The output size, which is unused but part of the `ChooseBox` signature.

    Returns:
        (left, top, right, bottom), in pixels.
    """
    areas = width * height * (min_area_fraction + (1 - min_area_fraction) * uniform_samples[:, 0])
    aspect_ratios = _MAX_ASPECT_RATIO ** (2 * uniform_samples[:, 1] - 1)
    box_widths = np.sqrt(areas * aspect_ratios)
    box_heights = np.sqrt(areas / aspect_ratios)
    attempts = np.column_stack([box_widths, box_heights, uniform_samples[:, 2:]])
    valid_attempts = attempts[(box_widths <= width) & (box_heights <= height)].tolist()
    center_crop = [min(width, height * _MAX_ASPECT_RATIO), min(height, width * _MAX_ASPECT_RATIO), 0.5, 0.5]
    box_width, box_height, left_fraction, top_fraction = valid_attempts[0] if valid_attempts else center_crop
    left = left_fraction * (width - box_width)
    top = top_fraction * (height - box_height)
    return left, top, min(left + box_width, width), min(top + box_height, height)
