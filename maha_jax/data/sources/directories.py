"""Image directories: which subdirectories are splits, which are classes, and which only wrap the others."""

import contextlib
import re
from collections.abc import Collection, Sequence

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, get_absolute_path, parse_path
from maha_jax.data.notes import Note, format_items, make_notes
from maha_jax.data.records import LayoutError, Listing, ReadOptions, Source
from maha_jax.data.sources import metadata
from maha_jax.data.sources.annotations import check_no_annotations
from maha_jax.data.sources.files import ImageFile, build_file_records
from maha_jax.data.sources.split_names import guess_split_name, parse_split_name
from maha_jax.data.sources.tfds import is_prepared_directory
from maha_jax.data.sources.walk import DirectoryEntry, walk_directory

_SHARD_NUMBER = re.compile(r"^[0-9a-f]{1,2}$|\d+")  # all that differs between part_0 and part_1, or 0a and ff

type _Entries = Sequence[DirectoryEntry]


def matches_source(text: str) -> bool:
    """Return whether `text` is a directory, other than a prepared tfds data set."""
    return get_absolute_path(parse_path(text)).is_dir() and not is_prepared_directory(text)


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the images by split and class, or as one split if no labels are required.

    Raises:
      InputError: if a metadata file is malformed. It is a `LayoutError` if the splits or the labels are ambiguous, some
        images are outside the class directories, or the directory is an object detection set.
    """
    root = parse_path(source.location)
    entries = list(walk_directory(root))
    if not options.requires_labels:
        with contextlib.suppress(InputError):  # metadata only gives the order
            listing = metadata.list_directory(root, entries, requires_labels=False)
            if listing and listing.splits["train"].record_count == sum(
                entry.entry_type == "image" for entry in entries
            ):
                return listing
        return list_class_directories(root, entries, options)[0]

    column_error = None
    try:
        if listing := metadata.list_directory(root, entries, requires_labels=True):
            return listing
    except LayoutError as error:  # the metadata may be captions, beside class directories
        column_error = error
    listing, class_parent = list_class_directories(root, entries, options)
    class_names = listing.splits["train"].class_names
    if column_error and len({_SHARD_NUMBER.sub("", name) for name in class_names}) < 2:
        raise column_error
    if listing.splits["train"].record_count and set(class_names).isdisjoint(options.class_names):
        check_no_annotations(root, entries, class_names, class_parent)
    return listing


def list_class_directories(root: AnyPath, entries: _Entries, options: ReadOptions) -> tuple[Listing, tuple[str, ...]]:
    """Label the images among `entries` by directory. Return (the listing, the path of the training classes' parent)."""
    images = [entry for entry in entries if entry.entry_type == "image"]
    output_paths = (entry.relative_path for entry in entries if entry.entry_type == "output_directory")
    other_paths = (entry.relative_path for entry in entries if entry.entry_type == "other_file")
    notes = make_notes("Run and model directories, excluded", output_paths)
    notes += make_notes("Files that are not images in a known format, excluded", other_paths)
    if not options.requires_labels or not images:
        image_files = [ImageFile(image.location, image.relative_path) for image in images]
        return Listing({"train": build_file_records(str(root), image_files)}, notes), ()

    depth = _skip_wrappers(images, 0, options.class_names)
    images_by_split = _find_splits(root, images, depth, options.class_names)
    if images_by_split:
        class_depths = _find_class_depths(images_by_split, depth + 1, options.class_names)
    else:
        images_by_split = {"train": images}
        class_depths = {"train": depth}
    splits, class_parents = {}, {}
    for split_name, split_images in images_by_split.items():
        image_files = _label_images(root, split_images, class_depths[split_name])
        splits[split_name] = build_file_records(str(root), image_files)
        class_parents[split_name] = split_images[0].parts[: class_depths[split_name]]

    if any(class_parents.values()):
        layout = ", ".join(f"{split_name} in {'/'.join(parts)}/" for split_name, parts in class_parents.items())
        notes += (Note(f"The directory is read as: {format_items([layout])}"),)
    used_paths = {image.parts for split_images in images_by_split.values() for image in split_images}
    unused_paths = ("/".join(image.parts[: depth + 1]) for image in images if image.parts not in used_paths)
    notes += make_notes("Outside the splits, and not used", dict.fromkeys(unused_paths))
    empty_paths = _find_empty_directories(entries, class_parents.values())
    notes += make_notes("Directories with no images, which are not classes", empty_paths)
    return Listing(splits, notes), class_parents["train"]


def _group_by_directory(images: _Entries, depth: int) -> dict[str, list[DirectoryEntry]]:
    """Group `images` by their path component at `depth`. Files at that depth have the key ""."""
    images_by_directory: dict[str, list[DirectoryEntry]] = {}
    for image in images:
        name = image.parts[depth] if len(image.parts) > depth + 1 else ""
        images_by_directory.setdefault(name, []).append(image)
    return images_by_directory


def _skip_wrappers(images: _Entries, depth: int, class_names: Collection[str] = ()) -> int:
    """Return the depth below any single directories that contain only directories, as extracted archives have."""
    while True:
        name, *sibling_names = _group_by_directory(images, depth)
        if sibling_names or not name or name in class_names:
            return depth
        child_names = _group_by_directory(images, depth + 1)
        if "" in child_names and "train" not in map(parse_split_name, child_names):
            return depth
        depth += 1


def _find_class_depths(images_by_split: dict[str, list], depth: int, class_names: Collection[str]) -> dict[str, int]:
    train_depth = _skip_wrappers(images_by_split["train"], depth, class_names)
    # Without the training classes, a split with only one class would look like a wrapper.
    class_names = class_names or _group_by_directory(images_by_split["train"], train_depth).keys()
    return {
        split_name: train_depth if split_name == "train" else _skip_wrappers(images, depth, class_names)
        for split_name, images in images_by_split.items()
    }


def _find_splits(root: AnyPath, images: _Entries, depth: int, class_names: Collection[str]) -> dict[str, list]:
    """Return the images by split name, "train" first; or nothing if the directories at `depth` are classes."""
    directories = _group_by_directory(images, depth)
    directories.pop("", None)
    subdirectories = {
        name: set(_group_by_directory(members, _skip_wrappers(members, depth + 1))) - {""}
        for name, members in directories.items()
    }

    def has_shared_subdirectory(name: str) -> bool:
        return any(subdirectories[name] & subdirectories[other] for other in directories if other != name)

    candidates: dict[str, list[str]] = {}  # directory names by split name
    for name in directories:
        split_name = None if name in class_names else guess_split_name(name)
        if split_name and (parse_split_name(name) or has_shared_subdirectory(name)):
            candidates.setdefault(split_name, []).append(name)
    # Unambiguous names take precedence.
    candidates = {
        split_name: list(filter(parse_split_name, names)) or names for split_name, names in candidates.items()
    }
    if "train" in candidates and len(candidates) > 1:
        for names in candidates.values():
            if len(names) > 1:
                raise LayoutError(
                    f"{root} has more than one directory for one split: {format_items(names)}. "
                    "Merge them, or name the ones to use in --config.data.train and --config.data.test."
                )
        return {
            name: directories[candidates[name][0]] for name in ("train", "calibration", "test") if name in candidates
        }
    # A class may be called `train` or `valid`, but then it has no subdirectories that look like classes.
    for split_name, (name, *_) in candidates.items():
        may_contain_classes = len(subdirectories[name]) > 1 and (split_name == "train" or has_shared_subdirectory(name))
        if may_contain_classes and len(directories) > 1:
            raise LayoutError(
                f"{root}: {name} could be a split or a class. If it is a split, give the training split's directory as "
                "--config.data.train, and any other as --config.data.test; if it is a class, rename it."
            )
    if len(directories) == 1 and "train" in candidates and subdirectories[candidates["train"][0]]:
        return {"train": directories[candidates["train"][0]]}
    return {}


def _label_images(root: AnyPath, images: _Entries, depth: int) -> list[ImageFile]:
    """Label `images` by their directory at `depth`. They are unlabelled if all are files at that depth."""
    unlabelled_paths = [image.relative_path for image in _group_by_directory(images, depth).get("", [])]
    if 0 < len(unlabelled_paths) < len(images):
        raise LayoutError(
            f"{root} has {len(unlabelled_paths)} images outside its class directories: "
            f"{format_items(unlabelled_paths)}. "
            "Move them into a class directory, or remove them."
        )
    return [
        ImageFile(image.location, image.relative_path, "" if unlabelled_paths else image.parts[depth])
        for image in images
    ]


def _find_empty_directories(entries: _Entries, class_parents: Collection[tuple[str, ...]]) -> list[str]:
    """Return the siblings of the class and split directories that contain neither an image nor a run."""
    parents = {parts[:depth] for parts in class_parents for depth in range(len(parts) + 1)}
    entry_types: dict[tuple[str, ...], set[str]] = {}
    for entry in entries:
        is_file = entry.entry_type in ("image", "other_file")
        directory_parts = entry.parts[:-1] if is_file else entry.parts
        for parent in parents:
            if len(directory_parts) > len(parent) and directory_parts[: len(parent)] == parent:
                entry_types.setdefault(directory_parts[: len(parent) + 1], set()).add(entry.entry_type)
    return sorted("/".join(parts) for parts, types in entry_types.items() if not types & {"image", "output_directory"})
