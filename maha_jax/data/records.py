"""The interface between listing a source and scanning it."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.lazy import RowArray
from maha_jax.base.paths import AnyPath
from maha_jax.base.sharding import SINGLE_PROCESS, Shard
from maha_jax.data.notes import Note
from maha_jax.data.pixels import Preprocessing, RawImage

NO_LABEL = -1
OUTLIER_LABEL = 2**31 - 1  # replaces a user's label -1, which marks an image of no class


class LayoutError(InputError):
    """A source's labels cannot be determined. Its images can still be loaded without them."""


class Source(NamedTuple):
    """A parsed source text."""

    source_type: str  # a key of `SOURCE_READERS`
    location: str  # an absolute path, or a data set's name
    split: str = ""  # a tfds split expression, or an image list's root directory

    def __str__(self) -> str:
        return f"{self.location}:{self.split}" if self.split else self.location


class ReadOptions(NamedTuple):
    """How a source is listed and scanned."""

    preprocessing: Preprocessing
    memory_limit: float  # bytes of preprocessed pixels, above which a set streams from disk
    data_directory: str = ""  # where tfds data sets are prepared
    mirror: str = ""
    shard: Shard = SINGLE_PROCESS
    requires_labels: bool = True  # if not, labels are neither validated nor returned
    class_names: Collection[str] = ()  # a directory with such a name is a class, never a split or a wrapper
    fits_intensity_range: bool = False  # whether the scan fits the preprocessing to high-bit-depth images
    checks_for_masks: bool = True
    uses_released_listing: bool = False  # see `migrations.list_released_records`
    requires_readable_classes: bool = True  # whether a class with only unreadable images is an error

    @property
    def array_memory_limit(self) -> float:
        """The bytes above which a source's array stays on disk: 0 for one of several processes, which reads a shard."""
        return self.memory_limit if self.shard.shard_count == 1 else 0


class RawExample(NamedTuple):
    """One record, before decoding."""

    image: RawImage
    label: int = NO_LABEL  # for formats that store it beside the image; the others fill `Records.labels`


class Records(NamedTuple):
    """Random access to the n records of one split of a source."""

    name: str  # for messages
    record_count: int
    read_example: Callable[[int], RawExample]
    labels: np.ndarray | None = None  # int32 [n]
    class_names: tuple[str, ...] = ()  # empty if the source has only integer labels
    group_names: np.ndarray | None = None  # str [n], the user's groups; "" for none
    paths: np.ndarray | None = None  # str [n], relative to the source
    image_array: RowArray | None = None  # [n, height, width, ...], if the source is one array
    files: Sequence[AnyPath] = ()  # a cached scan is valid while these are unchanged; with none, nothing is cached
    cache_directory: AnyPath | None = None  # if given, the decoded pixels are cached there too
    notes: tuple[Note, ...] = ()
    outlier_mask: np.ndarray | None = None  # bool [n], the records labelled -1, if labels are not required

    def get_display_name(self, index: int) -> str:
        """Return the name of record `index` in messages: its path, or else "#index"."""
        return f"#{index}" if self.paths is None else self.paths[index]

    def has_same_rows(self, other: "Records") -> bool:
        """Return whether `other` has the same paths, labels and class names, in the same order."""
        pairs = ((self.paths, other.paths), (self.labels, other.labels), (self.class_names, other.class_names))
        return all(np.array_equal(np.asarray(first), np.asarray(second)) for first, second in pairs)


class Listing(NamedTuple):
    """The result of a source's `list_records`."""

    splits: dict[str, Records]  # of "train", "calibration" and "test"; a source without splits has only "train"
    notes: tuple[Note, ...] = ()
