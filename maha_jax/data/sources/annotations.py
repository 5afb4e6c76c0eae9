"""Recognise a directory whose labels are in annotation files, so that `images/` is not read as a class."""

import re
from collections.abc import Collection, Sequence

from maha_jax.base.paths import AnyPath
from maha_jax.data.notes import format_items
from maha_jax.data.records import LayoutError
from maha_jax.data.sources.walk import DirectoryEntry

# The image directories of YOLO, Pascal VOC, KITTI, DOTA, Supervisely and CVAT.
_IMAGE_DIRECTORY = re.compile(r"(jpeg|png)?(images?|imgs?)(_\d)?|data|obj(_\w+_data)?", re.IGNORECASE)
_COCO_PATH = re.compile(r"(annotation|instances|coco(?![a-z])).*\.(json|xml)$", re.IGNORECASE)


def check_no_annotations(
    root: AnyPath, entries: Sequence[DirectoryEntry], class_names: Collection[str], class_parent: Sequence[str]
) -> None:
    """Raise `LayoutError` if the directories do not look like classes, and other files appear to label the images.

    Args:
      root: the source, for the message.
      entries: everything under `root`.
      class_names: the training split's directories; empty if it has none.
      class_parent: the components of their parent's path, relative to `root`.
    """
    files = [entry for entry in entries if entry.entry_type == "other_file"]
    images = [entry for entry in entries if entry.entry_type == "image"]
    image_directories = {_get_stem(image): image.parts[:-1] for image in images} if files else {}
    sidecars = [
        file
        for file in files
        if file.parts[-1].lower().endswith((".txt", ".xml", ".json")) and _get_stem(file) in image_directories
    ]
    has_no_classes = not class_names or any(map(_IMAGE_DIRECTORY.fullmatch, class_names))
    annotations = []
    if has_no_classes or len(class_names) == 1:
        annotations = [file for file in files if _COCO_PATH.search(file.relative_path)]
        # A file beside each image of a single class may be a caption or a camera's metadata.
        annotations += (
            file for file in sidecars if has_no_classes or file.parts[:-1] != image_directories[_get_stem(file)]
        )
    elif "images" in class_parent:  # YOLO's labels/ mirrors any subdirectories of images/
        annotations = [file for file in sidecars if "labels" in file.parts]
    if annotations:
        raise LayoutError(
            f"{root} is an object detection set: its labels are in files such as "
            f"{format_items([annotations[0].relative_path])}, not in class directories. Crop the objects into one "
            "directory per class, or list one label per image in a .csv table."
        )
    tables = [file.relative_path for file in files if file.parts[-1].lower().endswith((".csv", ".tsv", ".jsonl"))]
    if tables and len(class_names) < 2 and has_no_classes:
        raise LayoutError(
            f"{root} has no class directories. If its labels are in a table ({format_items(tables)}), give that file; "
            "otherwise put each class in a directory of its name."
        )


def _get_stem(entry: DirectoryEntry) -> str:
    return entry.parts[-1].partition(".")[0]
