"""Records of image files, for the sources that list them: directories, tables and image lists."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from maha_jax.base.paths import AnyPath, is_remote, parse_path
from maha_jax.data.pixels import RawImage
from maha_jax.data.records import RawExample, Records
from maha_jax.data.sources.arrays import encode_labels


class ImageFile(NamedTuple):
    """A listed image file."""

    location: AnyPath
    relative_path: str  # to the source, with forward slashes
    class_name: str = ""
    group_name: str = ""


def locate_image(directory: AnyPath, path_text: str) -> tuple[AnyPath, str]:
    """Return (the location of a listed path, its path in reports, which is never absolute)."""
    path_text = path_text.replace("\\", "/")
    location = parse_path(path_text) if is_remote(path_text) else directory / path_text
    location_text = str(location).replace("\\", "/")
    relative_path = location_text.removeprefix(str(directory).replace("\\", "/").rstrip("/") + "/")
    if relative_path == location_text or re.match(r"\w+:/", relative_path):  # outside `directory`, or on a drive
        return location, "/".join(location_text.split("/")[-2:]).lstrip("/")
    return location, relative_path


def fetch_image(image: RawImage | AnyPath) -> RawImage:
    """Download `image` if it is a path in a bucket. A failure is raised here, so it is not reported as corruption."""
    if isinstance(image, PurePath) and not isinstance(image, Path):
        return parse_path(image).read_bytes()
    return image


def build_file_records(name: str, image_files: Sequence[ImageFile]) -> Records:
    """Return the records of `image_files`, labelled if every file has a class name."""
    records = Records(
        name,
        len(image_files),
        lambda index: RawExample(fetch_image(image_files[index].location)),
        group_names=np.array([file.group_name for file in image_files], str),
        paths=np.array([file.relative_path for file in image_files]),
    )
    # In a bucket, checking whether a file has changed takes about as long as reading it, so the scan is not cached.
    if image_files and not is_remote(image_files[0].location):
        records = records._replace(files=[file.location for file in image_files])
    if not all(file.class_name for file in image_files):
        return records
    labels, class_names = encode_labels(np.array([file.class_name for file in image_files]))
    return records._replace(labels=labels, class_names=class_names)
