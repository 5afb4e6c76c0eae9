"""Fit the linear mapping from high-bit-depth pixels (16-bit, 32-bit or floating-point) to 8 bits."""

import numpy as np

from maha_jax.data.decoding import MIN_16_BIT_MAXIMUM

type IntensityRange = tuple[float, float]  # the values that map to 0 and 255
# In widths of the typical range. An image further outside it is faulty, and would compress the contrast of all others.
_OUTLIER_MARGIN = 4


def fit_intensity_range(image_ranges: np.ndarray, has_8_bit_images: bool) -> IntensityRange:
    """Return the range that covers all `image_ranges` [n, 2] but outliers, or 16 bits for a mix of ordinary photos."""
    lows, highs = image_ranges.T
    typical_low = np.quantile(lows, 0.1, method="higher")
    typical_high = np.quantile(highs, 0.9, method="lower")
    margin = _OUTLIER_MARGIN * (typical_high - typical_low) if typical_high > typical_low else np.inf
    low = float(lows[lows >= typical_low - margin].min())
    high = float(highs[highs <= typical_high + margin].max())
    if has_8_bit_images and low >= 0 and MIN_16_BIT_MAXIMUM <= high < 2**16:  # 16-bit photos must match the 8-bit ones
        return 0.0, 65535.0
    return low, high if high > low else low + 1
