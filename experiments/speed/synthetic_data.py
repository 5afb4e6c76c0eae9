"""Deterministic generated inputs for the benchmark workloads."""

import numpy as np
from PIL import Image


def generate_images(image_count, image_size, class_count):
    """Returns uniform noise, uint8 [image_count, image_size, image_size, 3], and random labels [image_count]."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(image_count, image_size, image_size, 3), dtype=np.uint8)
    return images, rng.integers(class_count, size=image_count)


def generate_features(row_count, feature_dim, class_count, seed):
    """Returns non-negative features [row_count, feature_dim] with one cluster per class, and their labels."""
    means = np.random.default_rng(0).standard_normal((class_count, feature_dim), np.float32) / 2
    features = np.random.default_rng(seed).standard_normal((row_count, feature_dim), np.float32)
    # The updates are in place, so that temporaries do not add to the measured peak memory.
    for label in range(class_count):
        features[label::class_count] += means[label]
    return np.maximum(features, 0, out=features), np.arange(row_count) % class_count


def write_identical_photos(directory, image_count, width, height):
    """Creates `directory` with `image_count` hard links to one JPEG, and returns it."""
    directory.mkdir()
    _generate_photo(0, width, height).save(directory / "0.jpg", quality=90)
    for index in range(1, image_count):
        (directory / f"{index}.jpg").hardlink_to(directory / "0.jpg")
    return directory


def write_labelled_photos(directory, image_count, class_count):
    """Writes distinct 500×375 JPEGs into one subdirectory per class, and returns `directory`."""
    for index in range(image_count):
        class_directory = directory / str(index % class_count)
        class_directory.mkdir(parents=True, exist_ok=True)
        _generate_photo(index, 500, 375).save(class_directory / f"{index}.jpg", quality=90)
    return directory


def _generate_photo(seed, width, height):
    """Returns low-frequency noise plus pixel noise. At 12 megapixels its JPEG is about 3 MB, like a phone photo's."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(rng.integers(20, 230, size=(24, 32, 3), dtype=np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(background) + rng.integers(12, size=(height, width, 1), dtype=np.uint8))
