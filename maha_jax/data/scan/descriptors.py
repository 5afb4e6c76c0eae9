"""Perceptual descriptors for the near-duplicate search: a gradient and colour histogram, then Fourier coefficients."""

import numpy as np
from PIL import Image

MIN_IMAGE_SIDE = 32  # at this size and below, distinct images of one class look like duplicates
THUMBNAIL_SIDE = 48

_POSITIONS = (np.arange(THUMBNAIL_SIDE, dtype="f") + 0.5) / THUMBNAIL_SIDE
_WINDOW = np.outer(*[np.sin(np.pi * _POSITIONS)] * 2)  # down-weights the borders, which differ between frames
_CELL_WEIGHTS = np.exp(-((_POSITIONS[1:] - np.array([[0.25], [0.51], [0.77]], "f")) ** 2) / 0.04)
_CELL_WEIGHTS /= _CELL_WEIGHTS.sum(axis=1, keepdims=True)
# Cycles per image, (y, x). Higher frequencies are not stable under a zoom.
_FREQUENCIES = np.array([(y, x) for y in range(-5, 6) for x in range(6) if (x, y) > (0, 0) and x**2 + y**2 < 30])
SHIFTS = (np.indices((11, 11)).reshape(2, -1).T - 5) / 30  # (y, x), up to a sixth of the side
_SHIFT_PHASES = np.exp(-2j * np.pi * SHIFTS @ _FREQUENCIES.T).astype(np.complex64).view(np.float32).T

HISTOGRAM_LENGTH = 11 * len(_CELL_WEIGHTS) ** 2
DESCRIPTOR_LENGTH = HISTOGRAM_LENGTH + 2 * len(_FREQUENCIES)


def compute_descriptors(images: np.ndarray) -> np.ndarray:
    """Return descriptors, int8 [n, DESCRIPTOR_LENGTH], of uint8 `images` [n, size, size, 3]; zero for a flat image."""
    descriptors = np.zeros((len(images), DESCRIPTOR_LENGTH), np.int8)
    for descriptor, image in zip(descriptors, images, strict=True):
        channels = np.asarray(make_thumbnail(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        luminance = channels[1]  # approximated by green
        windowed = (luminance - np.vdot(luminance, _WINDOW) / _WINDOW.sum()) * _WINDOW
        # The lowest frequencies are down-weighted, or lighting alone would make images similar.
        coefficients = np.fft.rfft2(windowed)[*_FREQUENCIES.T] * np.hypot(*_FREQUENCIES.T)
        peak = np.abs(coefficients).max()
        if peak > 0.01 * THUMBNAIL_SIDE**2:
            values = np.append(_compute_histogram(channels), coefficients.view(float) / peak * 127)
            descriptor[:] = values.round().clip(-127, 127)
    return descriptors


def _compute_histogram(channels: np.ndarray) -> np.ndarray:
    """Gradients in eight directions, and colours, in 3×3 wide cells: insensitive to framing and exposure."""
    falling, rising = compute_diagonal_gradients(channels[1])
    gradients = np.stack([falling, rising, (falling + rising) * 0.7, (falling - rising) * 0.7])
    edges = _CELL_WEIGHTS @ np.maximum(np.concatenate([gradients, -gradients]), 0) @ _CELL_WEIGHTS.T + 1e-3
    red, green, blue = np.log(_CELL_WEIGHTS @ channels[:, 1:, 1:] @ _CELL_WEIGHTS.T + 8)
    return 100 * np.append(np.sqrt(edges / edges.mean()) - 1, [2 * (red - green), blue - green, green - green.mean()])


def get_spectra(descriptors: np.ndarray) -> np.ndarray:
    """Return the Fourier coefficients of `descriptors` as complex unit vectors. A shift changes only their phases."""
    values = descriptors[..., HISTOGRAM_LENGTH:].astype(np.float32)
    return (values / np.linalg.norm(values, axis=-1, keepdims=True)).view(np.complex64)


def correlate_spectra(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cross-correlations [pairs, len(SHIFTS)] of two arrays of spectra [pairs, frequencies]."""
    return (first * second.conj()).view(np.float32).reshape(-1, len(_SHIFT_PHASES)) @ _SHIFT_PHASES


def make_thumbnail(image: np.ndarray) -> Image.Image:
    """Resize uint8 `image` [size, size, 3] to `THUMBNAIL_SIDE`."""
    return Image.fromarray(image).resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)


def compute_diagonal_gradients(values: np.ndarray) -> np.ndarray:
    """Return the differences [2, h - 1, w - 1, ...] along both diagonals of each 2×2 block of `values` [h, w, ...]."""
    return np.stack([values[1:, 1:] - values[:-1, :-1], values[1:, :-1] - values[:-1, 1:]]) / 2
