"""The array keys of checkpoints in run format 2."""

import re

from maha_jax.base.types import Array

# {pattern: replacement}, applied in order. No pattern matches a key of the current format.
_FORMAT_2_RENAMES = {
    "^params/head/kernel": "head/weights",
    "^params/head/": "head/",
    "^velocity/head/kernel": "velocity/head/weights",
    "^velocity/(?!head/)": "velocity/backbone/",
    "^velocity/": "optimizer/momentum/trace/",
    "^gaussians/": "objectives/mahalanobis/",
}


def migrate_checkpoint_keys(arrays: dict[str, Array]) -> dict[str, Array]:
    """Return `arrays`, with any key of format 2 replaced by its current key."""
    for pattern, replacement in _FORMAT_2_RENAMES.items():
        arrays = {re.sub(pattern, replacement, key): array for key, array in arrays.items()}
    return arrays
