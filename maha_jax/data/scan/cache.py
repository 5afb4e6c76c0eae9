"""The on-disk cache of scans."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Callable

from maha_jax.base.array_files import read_arrays, write_arrays
from maha_jax.base.errors import InputError
from maha_jax.base.paths import get_file_signature, get_user_cache_directory
from maha_jax.base.types import Array
from maha_jax.data.records import ReadOptions, Records
from maha_jax.data.scan.descriptors import DESCRIPTOR_LENGTH

type Columns = dict[str, Array]  # a scan's arrays, by the names in `_STORED_KEYS`

_STORED_KEYS = {
    "images": "image",
    "record_indices": "number",
    "content_hashes": "identity",
    "descriptors": "sketch",
    "labels": "label",
    "intensity_ranges": "span",
    "unreadable": "unreadable",
}
_SIGNATURE_KEY = "state"
# Its hash is an entry's file name, so changing it would orphan the existing entries.
_ENTRY_NAME = "({!r}, {}, {}, (Preprocessing(size={}, fit={!r}, interpolation={!r}, levels={!r}), {}, {}))"
_NPY_HEADER_BYTES = 2**10
_DECODER_VERSION = 2  # increment it whenever a file's pixels or readability may change
_DECODER_PACKAGES = ("pillow", "pillow-heif", "tifffile", "imagecodecs")


def load_or_scan(
    records: Records, options: ReadOptions, stores_pixels: bool, scan_fn: Callable[[], Columns]
) -> Columns:
    """Return the cached scan of this shard if `records.files` are unchanged; otherwise call `scan_fn` and cache it."""
    shard = options.shard
    first_index = shard.get_index_range(records.record_count).start
    entry_name = _ENTRY_NAME.format(
        records.name,
        first_index,
        shard.shard_count,
        *options.preprocessing,
        stores_pixels,
        options.fits_intensity_range,
    )
    directory = records.cache_directory or get_user_cache_directory() / "scans"
    path = directory / f"{hashlib.sha256(entry_name.encode()).hexdigest()[:16]}.npz"
    signature = _compute_signature(records)
    with contextlib.suppress(InputError):  # the entry is missing or corrupt
        arrays = read_arrays(path, [_STORED_KEYS["images"]], options.memory_limit + _NPY_HEADER_BYTES, verify=True)
        if arrays.get(_SIGNATURE_KEY) == signature:
            return {name: arrays[key] for name, key in _STORED_KEYS.items() if key in arrays}
    columns = scan_fn()
    with contextlib.suppress(OSError):  # a read-only or full directory only loses the cache
        write_arrays(path, {_STORED_KEYS[name]: array for name, array in columns.items()} | {_SIGNATURE_KEY: signature})
    return columns


def _compute_signature(records: Records) -> str:
    versions = [
        distribution.version
        for name in _DECODER_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)  # none if the package is not installed
    ]
    digest = hashlib.sha256(repr((_DECODER_VERSION, versions, DESCRIPTOR_LENGTH)).encode())
    for file in records.files:
        with contextlib.suppress(FileNotFoundError):  # a dangling link
            digest.update(repr(get_file_signature(file)).encode())
    return digest.hexdigest()
