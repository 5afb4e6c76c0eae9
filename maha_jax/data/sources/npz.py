"""`.npz` sources: `image`, `label` and `class_names`, or arrays for each split as Keras and MedMNIST name them."""

import zipfile

import numpy as np

from maha_jax.base.array_files import list_array_names, read_arrays
from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, get_absolute_path, parse_path
from maha_jax.data.notes import format_items, make_notes
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.array_names import find_label_array_name, get_name_qualifier, is_image_array_name
from maha_jax.data.sources.arrays import attach_labels, build_array_records, convert_image_array, decode_strings
from maha_jax.data.sources.split_names import parse_split_name


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .npz, or is a zip file of `.npy` members under another name."""
    path = get_absolute_path(parse_path(text))
    if path.suffix.lower() == ".npz":
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the file's splits. Raise `InputError` if it is corrupt or its arrays are malformed."""
    path = parse_path(source.location)
    names = list_array_names(path)
    image_names = _find_image_names(path, names)
    arrays = read_arrays(path, list(filter(is_image_array_name, names)), options.array_memory_limit)
    class_names = decode_strings(arrays.get("class_names", np.array([])))
    splits = {}
    for split_name, image_name in image_names.items():
        records = build_array_records(str(path), convert_image_array(arrays[image_name], path))._replace(files=[path])
        if label_name := find_label_array_name(image_name, names):
            records = attach_labels(records, arrays[label_name], class_names, options)
        splits[split_name] = records
    unused_names = (
        name
        for name in filter(is_image_array_name, names)
        if name not in image_names.values() and arrays[name].ndim > 2
    )
    return Listing(splits, make_notes("Unused arrays", unused_names))


def _find_image_names(path: AnyPath, names: list[str]) -> dict[str, str]:
    """Return the name of each split's image array."""
    if "image" in names:
        return {"train": "image"}
    image_names: dict[str, str] = {}
    for name in filter(is_image_array_name, names):
        qualifier = get_name_qualifier(name)
        split_name = parse_split_name(qualifier) if qualifier else "train"
        if split_name and image_names.setdefault(split_name, name) != name:
            raise InputError(f"{path} has two image arrays for one split: {image_names[split_name]}, {name}. Keep one.")
    if not image_names:
        raise InputError(
            f"{path} has no 'image' array, only: {format_items(names) or 'nothing'}. "
            "Save it with numpy.savez(path, image=..., label=...)."
        )
    return image_names if len(image_names) > 1 else {"train": image_names.popitem()[1]}
