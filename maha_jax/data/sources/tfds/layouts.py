"""Readers of the benchmark archives. Members are read in place; nothing is extracted to disk.

Each reader takes the downloaded files and a split name, and returns (class names, examples). An example is
(key, image, label): the image is encoded bytes or a uint8 array, and the label is None in an unlabelled set.
"""

import gzip
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

import numpy as np
import scipy

from maha_jax.base.paths import AnyPath
from maha_jax.data.sources.tfds.archives import iterate_archive_members

type Example = tuple[int | str, bytes | np.ndarray, int | None]
type Split = tuple[list[str], Iterable[Example]]
DIGIT_NAMES = list("0123456789")
CIFAR_IMAGE_BYTES = 3072


def _read_members(path: AnyPath, predicate: Callable[[PurePosixPath], bool]) -> Iterator[tuple[PurePosixPath, bytes]]:
    with path.open("rb") as file:
        for member, content in iterate_archive_members(file, path.name):
            if not member.name.startswith(".") and predicate(member):
                yield member, content.read()


def _enumerate_examples(images: np.ndarray, labels: np.ndarray) -> Iterable[Example]:
    return zip(range(len(images)), images, labels.tolist(), strict=True)


def unpack_cifar_images(rows: np.ndarray) -> np.ndarray:
    """Return the images [n, 32, 32, 3] of binary CIFAR records: label bytes, then three colour planes."""
    return rows[:, -CIFAR_IMAGE_BYTES:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def unpack_cifar_labels(rows: np.ndarray) -> np.ndarray:
    """Return the labels [n] of binary CIFAR records. CIFAR-100's fine label follows its coarse one."""
    return rows[:, -CIFAR_IMAGE_BYTES - 1].copy()


def convert_svhn_labels(labels: np.ndarray) -> np.ndarray:
    """Return the digits [n] of SVHN's `labels` [n, 1], in which the digit 0 has the label 10."""
    return np.where(labels == 10, 0, labels).ravel()


def read_cifar(files: list[AnyPath], split: str, *, names: str | list[str], label_bytes: int) -> Split:
    """Read CIFAR's binary layout. `names` is the list of classes, or the archive member that contains it."""

    def is_required(member: PurePosixPath) -> bool:
        is_in_split = ("test" in member.name) == (split == "test")
        return member.name == names or (member.suffix == ".bin" and is_in_split)

    contents = {member.name: content for member, content in _read_members(files[0], is_required)}
    class_names = contents.pop(names).decode().split() if isinstance(names, str) else names
    batches = b"".join(contents[name] for name in sorted(contents))
    rows = np.frombuffer(batches, np.uint8).reshape(-1, label_bytes + CIFAR_IMAGE_BYTES)
    return class_names, _enumerate_examples(unpack_cifar_images(rows), unpack_cifar_labels(rows))


def read_svhn(files: list[AnyPath], split: str) -> Split:
    """Read an SVHN .mat file."""
    arrays = scipy.io.loadmat(io.BytesIO(files[0].read_bytes()))
    return DIGIT_NAMES, _enumerate_examples(np.moveaxis(arrays["X"], 3, 0), convert_svhn_labels(arrays["y"]))


def read_mnist(files: list[AnyPath], split: str) -> Split:
    """Read MNIST's IDX `files`: the training images and labels, then the test images and labels."""
    image_file, label_file = files[:2] if split == "train" else files[2:]
    images = np.frombuffer(gzip.decompress(image_file.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress(label_file.read_bytes()), np.uint8, offset=8)
    return DIGIT_NAMES, _enumerate_examples(images, labels)


def read_dtd(files: list[AnyPath], split: str) -> Split:
    """Read the first of DTD's ten partitions, as the tfds catalogue does."""
    list_filename = {"validation": "val"}.get(split, split) + "1.txt"
    ((_, list_content),) = _read_members(files[0], lambda member: member.name == list_filename)
    split_paths = set(list_content.decode().split())
    class_names = sorted({path.split("/")[0] for path in split_paths})
    members = _read_members(files[0], lambda member: "/".join(member.parts[-2:]) in split_paths)
    return class_names, ((str(member), content, class_names.index(member.parent.name)) for member, content in members)


def read_unlabelled(files: list[AnyPath], split: str, *, directory: str) -> Split:
    """Read every JPEG and PNG file under the archive's `directory`."""

    def is_image(member: PurePosixPath) -> bool:
        return member.is_relative_to(directory) and member.suffix.lower() in (".jpg", ".jpeg", ".png")

    return [], ((str(member), content, None) for member, content in _read_members(files[0], is_image))
