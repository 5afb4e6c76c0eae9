"""Verify a candidate pair of near-duplicates by aligning their thumbnails and comparing the pixels."""

import numpy as np
from PIL import Image

from maha_jax.data.scan.descriptors import (
    SHIFTS,
    THUMBNAIL_SIDE,
    compute_diagonal_gradients,
    correlate_spectra,
    get_spectra,
)

_MAX_ITERATIONS = 6
_MAX_DISPLACEMENT = 0.14 * THUMBNAIL_SIDE  # of a corner by zoom and rotation, in addition to the shift
_MAX_GRADIENT_ERROR = 0.5  # over the whole image, relative to its gradients
_MAX_LOCAL_ERROR = 2.6  # at any position, relative to the typical error of compression and resampling there

_Y, _X = (np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.float32) + 0.5)[:, 1:-1, 1:-1]
_CORNERS = np.array([[0, 0, THUMBNAIL_SIDE, THUMBNAIL_SIDE], [0, THUMBNAIL_SIDE, 0, THUMBNAIL_SIDE], [1, 1, 1, 1]])


def is_near_duplicate(first: Image.Image, second: Image.Image, descriptors: np.ndarray) -> bool:
    """Return whether two thumbnails, with `descriptors` [2, length], match where they overlap, up to exposure.

    Correlation alone is insufficient: it stays near 1 between a good part and one with a small defect.
    """
    # The darker image has fewer clipped highlights, so it can predict the other.
    if np.asarray(first).sum() > np.asarray(second).sum():
        first, second = second, first
        descriptors = descriptors[::-1]
    shift = SHIFTS[correlate_spectra(*get_spectra(descriptors)).argmax()] * THUMBNAIL_SIDE
    warp = _estimate_warp(first.convert("F"), np.asarray(second.convert("F")), shift)
    if warp is None:
        return False
    warped_x, warped_y = (x_weight * _X + y_weight * _Y + offset for x_weight, y_weight, offset in warp)
    centre = THUMBNAIL_SIDE / 2
    overlap_mask = np.maximum(abs(warped_x - centre), abs(warped_y - centre)) < centre - 1
    source = np.asarray(_warp_image(first, warp, Image.Resampling.BICUBIC), np.float32)[1:-1, 1:-1] / 255
    target = np.asarray(second, np.float32)[1:-1, 1:-1]
    residual = target - _match_exposure(source, target, overlap_mask)

    block_mask = _average_blocks(overlap_mask * 1.0) == 1
    gradients = compute_diagonal_gradients(target)
    residual_norm = np.linalg.norm(compute_diagonal_gradients(residual[..., 1]) * block_mask)
    gradient_error = residual_norm / (np.linalg.norm(gradients[..., 1] * block_mask) + 1)
    typical_error = 3 + 0.08 * target[..., 1].std() + 0.25 * np.abs(gradients).sum(axis=0)
    local_error = (np.abs(_average_blocks(residual)) / typical_error)[block_mask].max(initial=0)
    return float(gradient_error) <= _MAX_GRADIENT_ERROR and float(local_error) <= _MAX_LOCAL_ERROR


def _match_exposure(source: np.ndarray, target: np.ndarray, overlap_mask: np.ndarray) -> np.ndarray:
    """Predict `target` by one tone curve and a gain per channel: exposure and white balance, but not another colour."""
    channel_terms = (source * channel for channel in np.eye(3, dtype="f"))
    terms = np.stack([source**0, source**2, source**3, *channel_terms]).reshape(6, -1)
    fit_mask = (overlap_mask[..., None] & (target < 250)).ravel()  # clipped highlights do not constrain the curve
    return (_solve_least_squares(terms * fit_mask, target.ravel()) @ terms).reshape(target.shape).clip(0, 255)


def _estimate_warp(moving: Image.Image, fixed: np.ndarray, shift: np.ndarray) -> np.ndarray | None:
    """Return the affine map [2, 3] near `shift` that aligns `moving` to `fixed`, if any (Lucas and Kanade, 1981)."""
    target = fixed[1:-1, 1:-1]
    x_gradient = (fixed[1:-1, 2:] - fixed[1:-1, :-2]) / 2
    y_gradient = (fixed[2:, 1:-1] - fixed[:-2, 1:-1]) / 2
    motion_terms = [gradient * coordinate for gradient in (x_gradient, y_gradient) for coordinate in (_X, _Y, 1)]
    terms = np.stack([*motion_terms, target, np.ones_like(target)]).reshape(8, -1)
    warp = initial_warp = np.column_stack([np.eye(2), shift[::-1]])
    for _ in range(_MAX_ITERATIONS):
        warped = np.asarray(_warp_image(moving, warp, Image.Resampling.BILINEAR, fill=-1))[1:-1, 1:-1].ravel()
        coefficients = _solve_least_squares(terms * (warped >= 0), warped)
        gain = coefficients[6]
        if gain < 0.1:
            return None
        update = coefficients[:6].reshape(2, 3) / gain
        warp = warp - update
        if _compute_corner_displacement(warp - initial_warp) > _MAX_DISPLACEMENT:
            return None
        if _compute_corner_displacement(update) < 0.15:
            break
    return warp


def _warp_image(image: Image.Image, warp: np.ndarray, resample: Image.Resampling, fill: int = 0) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, warp.ravel().tolist(), resample, fillcolor=fill)


def _compute_corner_displacement(motion: np.ndarray) -> float:
    return float(np.abs(motion @ _CORNERS).max())


def _solve_least_squares(terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the coefficients [k] of `terms` [k, n] that best fit `values` [n]."""
    terms = terms.astype(np.float64)
    return np.linalg.solve(terms @ terms.T + 1e-6 * np.eye(len(terms)), terms @ values)


def _average_blocks(values: np.ndarray) -> np.ndarray:
    return (values[1:, 1:] + values[1:, :-1] + values[:-1, 1:] + values[:-1, :-1]) / 4
