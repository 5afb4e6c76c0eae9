"""A scanned set of images, in memory or read on demand."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from maha_jax.base.lazy import RowArray, concatenate_rows, take_rows
from maha_jax.base.types import Array
from maha_jax.data.notes import Note, make_notes
from maha_jax.data.pixels import BoxFunction, Preprocessing


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSet:
    """n images and their metadata. Every array field has one row per image."""

    images: RowArray  # uint8 [n, size, size, 3]
    content_hashes: np.ndarray  # bytes [n], see `compute_content_hashes`
    descriptors: np.ndarray  # int8 [n, DESCRIPTOR_LENGTH]; zero for images too small to compare
    record_indices: np.ndarray  # int [n], the images' indices among the source's records
    decode_crop: Callable[[int, BoxFunction], np.ndarray]  # decodes another crop of the record with that index
    preprocessing: Preprocessing  # as applied
    group_ids: np.ndarray  # int [n], equal for images that are not independent; ordered by content hash
    conflict_mask: np.ndarray  # bool [n]: the image, or a near-duplicate, also has another label
    labels: Array = None  # int32 [n]; None if the source has none
    class_names: tuple[str, ...] = ()  # empty if the source has only integer labels
    paths: np.ndarray | None = None  # str [n], relative to the source
    group_names: np.ndarray | None = None  # str [n], the user's groups; "" for none
    unreadable: tuple[str, ...] = ()  # "path: reason" for each excluded file
    notes: tuple[Note, ...] = ()  # what else was excluded or decided
    frozen_activations: RowArray | None = None  # [n, ...], the outputs of a network's frozen layers, once computed

    @property
    def inputs(self) -> RowArray:
        """The network's inputs: the outputs of its frozen layers if they are computed, or else the images."""
        return self.images if self.frozen_activations is None else self.frozen_activations

    def __len__(self) -> int:
        return len(self.images)

    @functools.cached_property
    def fingerprint(self) -> str:
        """COUNT-PIXELS-LABELS, the last two as hashes. It is independent of file names, formats and the host count."""
        label_bytes = b"" if self.labels is None else self.labels.astype("<i4").tobytes()
        digests = (hashlib.sha256(content).hexdigest()[:12] for content in (self.content_hashes.tobytes(), label_bytes))
        return "-".join([str(len(self)), *digests])

    def take(self, selection: np.ndarray) -> "ImageSet":
        """Return the subset that `selection`, a mask [n] or an array of indices, selects."""
        indices = np.arange(len(self))[selection]
        if np.array_equal(indices, np.arange(len(self))):  # avoids copying the pixels
            return self
        columns: dict = {
            name: take_rows(value, indices) for name, value in vars(self).items() if hasattr(value, "shape")
        }
        return dataclasses.replace(self, **columns)

    def take_without_notes(self, selection: np.ndarray) -> "ImageSet":
        """Return `take(selection)` as a new set, without this set's notes and unreadable files."""
        return dataclasses.replace(self.take(selection), unreadable=(), notes=())

    def make_empty_set(self) -> "ImageSet":
        """Return a set with the same classes and preprocessing, and no images."""
        return self.take_without_notes(np.empty(0, int))

    def add_notes(self, *notes: Note) -> "ImageSet":
        """Return a copy with `notes` appended."""
        return dataclasses.replace(self, notes=self.notes + notes)

    def get_display_names(self) -> np.ndarray:
        """Return each image's name in messages, str [n]: its path, or else "#index"."""
        return np.char.add("#", self.record_indices.astype(str)) if self.paths is None else self.paths


def compute_content_hashes(images: np.ndarray) -> np.ndarray:
    """Return hashes [n] of the pixels of `images` [n, size, size, 3]."""
    return np.array([hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24] for image in images], "S24")


def format_set_notes(image_set: ImageSet) -> tuple[str, ...]:
    """Return the set's unreadable files and notes as sentences."""
    return tuple(map(str, make_notes("Unreadable images, excluded", image_set.unreadable) + image_set.notes))


def concatenate_image_sets(image_sets: Sequence[ImageSet]) -> ImageSet:
    """Return one unlabelled set of all the images of `image_sets`, whose group ids must have been assigned together."""
    origins = [(image_set, index) for image_set in image_sets for index in image_set.record_indices.tolist()]

    def decode_crop(index: int, box_fn: BoxFunction) -> np.ndarray:
        image_set, record_index = origins[index]
        return image_set.decode_crop(record_index, box_fn)

    return ImageSet(
        images=concatenate_rows([image_set.images for image_set in image_sets]),
        content_hashes=np.concatenate([image_set.content_hashes for image_set in image_sets]),
        descriptors=np.concatenate([image_set.descriptors for image_set in image_sets]),
        record_indices=np.arange(len(origins)),
        decode_crop=decode_crop,
        preprocessing=image_sets[0].preprocessing,
        group_ids=np.concatenate([image_set.group_ids for image_set in image_sets]),
        conflict_mask=np.zeros(len(origins), bool),
        paths=np.concatenate([image_set.get_display_names() for image_set in image_sets]),
    )
