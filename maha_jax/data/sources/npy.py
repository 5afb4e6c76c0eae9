"""`.npy` sources: an array of images, whose labels may be another `.npy` file in the same directory."""

from maha_jax.base.array_files import read_array
from maha_jax.base.paths import parse_path
from maha_jax.data.notes import Note
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.array_names import find_label_array_name
from maha_jax.data.sources.arrays import attach_labels, build_array_records, convert_image_array
from maha_jax.data.sources.split_names import guess_split_name


def matches_source(text: str) -> bool:
    """Return whether `text` ends in .npy."""
    return text.lower().endswith(".npy")


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the file as one split. Raise `InputError` if it or its label file is corrupt or malformed."""
    path = parse_path(source.location)
    images = convert_image_array(read_array(path, options.array_memory_limit), path)
    records = build_array_records(str(path), images)._replace(files=[path])
    sibling_paths = {sibling.stem: sibling for sibling in path.parent.iterdir() if matches_source(sibling.name)}
    label_name = find_label_array_name(path.stem, sibling_paths)
    # One labels.npy serves every corruption of CIFAR-10-C, but could belong to any split.
    if not label_name and not guess_split_name(path.stem):
        label_name = find_label_array_name("", sibling_paths)
    if not label_name:
        return Listing({"train": records})
    label_path = sibling_paths[label_name]
    notes = (Note(f"The labels are read from {label_path.name}"),) if options.requires_labels else ()
    return Listing({"train": attach_labels(records, read_array(label_path), (), options)}, notes)
