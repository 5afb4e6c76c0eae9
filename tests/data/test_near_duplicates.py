import numpy as np
import pytest
from PIL import Image

from maha_jax.data.assignment.near_duplicates import find_near_duplicates
from maha_jax.data.image_set import compute_content_hashes
from maha_jax.data.scan.descriptors import compute_descriptors


def make_texture(seed):
    rng = np.random.default_rng(seed)
    coarse, fine = (Image.fromarray(rng.integers(20, 250, (side, side, 3), np.uint8)) for side in (8, 24))
    return Image.blend(*(noise.resize((144, 144), Image.Resampling.BICUBIC) for noise in (coarse, fine)), 0.3)


def make_frame(texture, x=0.0, y=0.0, zoom=1.0, angle=0.0, gain=1.0):
    box = 72 + 96 * np.array([x, y, x, y]) + np.array([-48, -48, 48, 48]) / zoom
    crop = texture.rotate(angle, Image.Resampling.BICUBIC).resize((96, 96), box=tuple(box))
    return (np.asarray(crop) * gain).clip(0, 255).astype(np.uint8)


def compute_component_ids(images):
    images = np.stack(images)
    return find_near_duplicates(compute_content_hashes(images), compute_descriptors(images), images)


@pytest.mark.parametrize(
    "transform",
    [
        {"x": 0.1, "y": -0.1},
        {"zoom": 1.1},
        {"angle": 3},
        {"gain": 1.5},
        {"x": -0.1, "y": 0.05, "zoom": 1.1, "angle": -3, "gain": 1.3},
    ],
    ids=str,
)
def test_transformed_frame_matches_only_its_original(transform):
    images = [make_frame(make_texture(seed), **options) for options in ({}, transform) for seed in range(8)]
    original_ids, transformed_ids = compute_component_ids(images).reshape(2, 8)
    assert original_ids.tolist() == transformed_ids.tolist()
    assert len(set(original_ids)) == 8


@pytest.mark.parametrize("leaf_size", [2048, 40])
def test_each_burst_is_one_component_in_any_order(monkeypatch, leaf_size):
    monkeypatch.setattr("maha_jax.data.assignment.near_duplicates._LEAF_SIZE", leaf_size)
    rng = np.random.default_rng(0)
    bursts = rng.uniform((-0.08, -0.08, 0.95, -2, 0.8), (0.08, 0.08, 1.05, 2, 1.3), (12, 6, 5))
    images = np.stack(
        [make_frame(make_texture(seed), *transform) for seed, burst in enumerate(bursts) for transform in burst]
    )
    component_ids = compute_component_ids(images)
    assert (component_ids.reshape(12, 6) == component_ids[::6, None]).all()
    assert len(set(component_ids)) == 12
    order = rng.permutation(len(images))
    assert compute_component_ids(images[order]).tolist() == component_ids[order].tolist()


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("offset", [16, 46, 80])
def test_shifted_frame_with_small_defect_is_not_near_duplicate(value, offset):
    defective_image = make_frame(make_texture(0), x=0.08, y=-0.08)
    defective_image[offset : offset + 5, offset : offset + 5] = value
    assert len(set(compute_component_ids([make_frame(make_texture(0)), defective_image]))) == 2


def test_flat_images_match_only_exact_duplicates():
    images = [np.full((64, 64, 3), value, np.uint8) for value in (0, 1, 128, 255, 255)]
    assert len(set(compute_component_ids(images))) == 4
