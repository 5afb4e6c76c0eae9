"""OpenOOD's image lists: a `.txt` file of `PATH LABEL` lines, and optionally `:ROOT`, the images' directory."""

import io
import os
import re
from collections.abc import Sequence

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, get_absolute_path, parse_path
from maha_jax.data.notes import format_items, make_notes
from maha_jax.data.records import Listing, ReadOptions, Source
from maha_jax.data.sources.arrays import attach_labels
from maha_jax.data.sources.columns import is_image_filename
from maha_jax.data.sources.files import ImageFile, build_file_records, locate_image
from maha_jax.data.sources.text import read_text

_SOURCE_TEXT = re.compile(r"(.+?\.txt)(?::(.+))?", re.IGNORECASE)
_LABELLED_LINE = re.compile(r'(.*[^\s,;])[\s,;]+"?(-?[0-9]{1,9})(?:\.0+)?"?')  # the path may contain spaces
# Relative to the list's directory or an ancestor: OpenOOD's lists are in data/benchmark_imglist/BENCHMARK/.
_ROOT_NAMES = ("images_classic", "images_largescale", "images", "")
_SEARCHED_ANCESTOR_COUNT = 3
_SAMPLED_PATH_COUNT = 16


def matches_source(text: str) -> bool:
    """Return whether `text` is LIST.txt or LIST.txt:ROOT."""
    return bool(_SOURCE_TEXT.fullmatch(text))


def parse_text(text: str) -> tuple[str, str]:
    """Return the absolute paths of (the list, the image root or "")."""
    list_text, root_text = _SOURCE_TEXT.findall(text)[0]
    return str(get_absolute_path(parse_path(list_text))), root_text and str(get_absolute_path(parse_path(root_text)))


def list_records(source: Source, options: ReadOptions) -> Listing:
    """List the images as one split, in the list's order. The labels are integers, and -1 marks an outlier.

    Raises:
      InputError: if a line is malformed, or the image root cannot be determined.
    """
    list_path = parse_path(source.location)
    path_texts, labels, skipped_lines = [], [], []
    unlabelled_line_number = 0
    for line_number, raw_line in enumerate(io.StringIO(read_text(list_path), newline=None), 1):
        line = raw_line.strip().rstrip(",;")
        if match := _LABELLED_LINE.fullmatch(line):
            path_texts.append(match[1].strip('"'))
            labels.append(int(match[2]))
        elif is_image_filename(line.strip('"')):
            path_texts.append(line.strip('"'))
            unlabelled_line_number = unlabelled_line_number or line_number
        elif any(map(is_image_filename, re.split(r'[\s,;"]', line))):
            raise _make_line_error(list_path, line_number)
        elif line:
            skipped_lines.append(f"line {line_number}")
    if not path_texts:
        raise InputError(f"{list_path} is not an image list: expected lines of the form PATH LABEL.")
    if options.requires_labels and labels and unlabelled_line_number:
        raise _make_line_error(list_path, unlabelled_line_number)

    root = _find_image_root(list_path, source.split, path_texts)
    records = build_file_records(source.location, [ImageFile(*locate_image(root, text)) for text in path_texts])
    if labels:
        records = attach_labels(records, np.array(labels), (), options)
    return Listing({"train": records}, make_notes("Lines without an image's path, excluded", skipped_lines))


def _make_line_error(list_path: AnyPath, line_number: int) -> InputError:
    return InputError(
        f"{list_path}, line {line_number}: expected a path and an integer label. For class names, give a .csv table."
    )


def _find_image_root(list_path: AnyPath, root_text: str, path_texts: Sequence[str]) -> AnyPath:
    """Return the candidate directory that contains the most of a sample of `path_texts`."""
    ancestors = list(list_path.parents)[:_SEARCHED_ANCESTOR_COUNT]
    candidates = [parse_path(root_text)] if root_text else [path / name for path in ancestors for name in _ROOT_NAMES]
    sample = path_texts[:: max(len(path_texts) // _SAMPLED_PATH_COUNT, 1)]
    file_counts = {root: sum(locate_image(root, text)[0].is_file() for text in sample) for root in candidates}
    max_count = max(file_counts.values())
    roots = [root for root, file_count in file_counts.items() if file_count == max_count]
    if max_count and (list_path.parent in roots or len({os.path.realpath(root) for root in roots}) == 1):
        return list_path.parent if list_path.parent in roots else roots[0]
    if max_count:
        cause = f"are in more than one directory: {format_items(list(map(str, roots)))}"
    else:
        cause = f"are not in {root_text or 'its directory, images_classic/ or images_largescale/'}"
    raise InputError(
        f"The images of {list_path}, such as {format_items(sample[:1])}, {cause}. "
        f"Give the directory that its paths are relative to, as in {list_path}:ROOT"
    )
