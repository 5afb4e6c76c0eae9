"""Write the sets on which design choices are made, so that no test image or test outlier takes part in them.

  python experiments/validation_sets.py cifar10_train.npz OUT

OUT gets train.npz (the first 45,000 images), validation.npz (the last 5,000) and four sets of synthetic outliers.
"""

import argparse
import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from maha_jax.base.array_files import read_arrays, write_arrays

VALIDATION_IMAGE_COUNT = 5000
OUTLIERS_PER_SET = 1000


def make_zoomed_image(rng, photos):
    """Enlarge a small patch of a random one of `photos` [n, 32, 32, 3]."""
    patch_size = int(rng.integers(6, 13))
    top, left = rng.integers(0, 33 - patch_size, 2)
    patch = photos[rng.integers(len(photos))][top : top + patch_size, left : left + patch_size]
    return Image.fromarray(patch).resize((32, 32), Image.Resampling.BICUBIC)


def make_shuffled_image(rng, photos):
    """Permute the sixteen tiles of a random one of `photos` [n, 32, 32, 3]."""
    tiles = photos[rng.integers(len(photos))].reshape(4, 8, 4, 8, 3).swapaxes(1, 2).reshape(16, 8, 8, 3)
    return rng.permutation(tiles).reshape(4, 4, 8, 8, 3).swapaxes(1, 2).reshape(32, 32, 3)


def make_letters_image(rng, photos):
    """Draw one to three rotated, blurred letters on a uniform background."""

    def sample_colour():
        return tuple(rng.integers(0, 256, 3).tolist())

    image = Image.new("RGB", (64, 64), sample_colour())
    position = tuple(rng.integers(24, 40, 2).tolist())
    text = "".join(rng.choice(list(string.ascii_letters), rng.integers(1, 4)))
    text_colour = sample_colour()
    font = ImageFont.load_default(int(rng.integers(28, 60)))
    ImageDraw.Draw(image).text(position, text, text_colour, font, "mm", stroke_width=int(rng.integers(0, 3)))
    image = image.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR, fillcolor=image.getpixel((0, 0)))
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2.5))).resize((32, 32), Image.Resampling.BILINEAR)


def make_pattern_image(rng, photos):
    """Colour two noise fields that have a random spectrum and pass through a tanh."""
    frequencies = np.hypot(*np.meshgrid(np.fft.fftfreq(32), np.fft.fftfreq(32))) + 1 / 32
    spectrum = frequencies ** -rng.uniform(0.5, 2.5) * rng.exponential(size=(32, 32)) ** rng.uniform(0, 3)
    fields = np.fft.ifft2(spectrum * np.exp(2j * np.pi * rng.random((2, 32, 32)))).real
    fields = np.tanh((fields - fields.mean((1, 2), keepdims=True)) / fields.std() * rng.uniform(0.3, 3))
    background = rng.uniform(60, 190) + rng.normal(0, 25, 3)
    colours = rng.normal(0, 35, (2, 1)) + rng.normal(0, 15, (2, 3))
    return np.clip(background + fields.transpose(1, 2, 0) @ colours, 0, 255).astype(np.uint8)


OUTLIER_GENERATORS = {
    "zoomed": make_zoomed_image,
    "shuffled": make_shuffled_image,
    "letters": make_letters_image,
    "patterns": make_pattern_image,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    flags = parser.parse_args()
    arrays = read_arrays(flags.source)
    split_rows = {"train": slice(-VALIDATION_IMAGE_COUNT), "validation": slice(-VALIDATION_IMAGE_COUNT, None)}
    for name, rows in split_rows.items():
        write_arrays(flags.output / f"{name}.npz", arrays | {key: arrays[key][rows] for key in ("image", "label")})
    rng = np.random.default_rng(0)
    validation_images = arrays["image"][split_rows["validation"]]
    for name, make_image in OUTLIER_GENERATORS.items():
        images = [np.asarray(make_image(rng, validation_images)) for _ in range(OUTLIERS_PER_SET)]
        write_arrays(flags.output / f"{name}.npz", {"image": np.stack(images)})


if __name__ == "__main__":
    main()
