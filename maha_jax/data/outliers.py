"""Outlier sets: parse their lists of sources, name them, and load them."""

import csv
import io
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from maha_jax.base.errors import InputError
from maha_jax.data.image_set import ImageSet
from maha_jax.data.loading import load_source
from maha_jax.data.records import ReadOptions, Source
from maha_jax.data.sources import get_reader, parse_source
from maha_jax.data.sources.tfds.catalogue import BENCHMARKS, get_benchmark_sources

OUTLIER_GROUPS = ("near", "far")
SOURCE_LIST_KEYS = (*OUTLIER_GROUPS, "train_outliers", "val_outliers", "shifted")  # under `data.`; comma-separated


class OutlierSet(NamedTuple):
    """A loaded outlier source."""

    group: str  # "near" or "far"
    source: str
    images: ImageSet


def join_sources(sources: Iterable[object]) -> str:
    """Join `sources` with commas, with double quotes around any that contains one."""
    text = io.StringIO()
    csv.writer(text).writerow(sources)
    return text.getvalue().removesuffix("\r\n")


def _split_sources(text: str) -> Iterator[str]:
    """Invert `join_sources`. An unquoted comma is part of a path if that path exists."""
    fields = [field for row in csv.reader(io.StringIO(text, newline="")) for field in row]
    while fields:
        field_count = len(fields)
        while field_count > 1 and not os.path.exists(",".join(fields[:field_count]).strip()):  # noqa: PTH110
            field_count -= 1
        yield ",".join(fields[:field_count]).strip()
        fields = fields[field_count:]


def parse_outlier_sources(text: str, group: str, train_source: str = "") -> list[Source]:
    """Return the distinct sources in `text`. A benchmark's name expands to its `group` sets for `train_source`."""
    source_texts = []
    for item in _split_sources(text):
        is_benchmark = item in BENCHMARKS and group in OUTLIER_GROUPS
        source_texts += get_benchmark_sources(item, group, train_source).split(",") if is_benchmark else [item]
    return list(dict.fromkeys(map(parse_source, filter(None, source_texts))))


def name_outlier_sets(sources_by_group: Mapping[str, list[Source]]) -> dict[str, tuple[str, Source]]:
    """Return {set name: (group, source)}. A name in use by another set or a group's average gets a numeric suffix."""
    named_sources: dict[str, tuple[str, Source]] = {}
    for group, sources in sources_by_group.items():
        reserved_names = {"id", "train", "calibration", *OUTLIER_GROUPS}
        if len(sources) == 1:  # a group's only set equals the group's average, so it may have the group's name
            reserved_names.discard(group)
        for source in sources:
            name = base_name = get_reader(source).get_set_name(source.location)
            suffixes = itertools.count(2)
            while name in reserved_names or name in named_sources:
                name = f"{base_name}_{next(suffixes)}"
            named_sources[name] = (group, source)
    return named_sources


def list_set_names_by_group(outlier_sets: Mapping[str, tuple]) -> dict[str, list[str]]:
    """Convert {set name: (group, ...)} to {group: set names}, without empty groups."""
    names_by_group = {
        group: [name for name, entry in outlier_sets.items() if entry[0] == group] for group in OUTLIER_GROUPS
    }
    return {group: names for group, names in names_by_group.items() if names}


def load_outlier_sets(named_sources: Mapping[str, tuple[str, Source]], options: ReadOptions) -> dict[str, OutlierSet]:
    """Load the result of `name_outlier_sets`, without labels. One `InputError` names every set that fails."""
    outlier_sets = {}
    failures = []
    for name, (group, source) in named_sources.items():
        try:
            image_set = load_source(source, options._replace(requires_labels=False), "test", is_outlier_set=True)
        except (InputError, OSError) as error:
            failures.append(f"  {name} ({group}): {error}\n")
        else:
            outlier_sets[name] = OutlierSet(group, str(source), image_set)
    if failures:
        flags = []
        for group in OUTLIER_GROUPS:
            loaded_sources = (outliers.source for outliers in outlier_sets.values() if outliers.group == group)
            flags.append(f"--config.data.{group}={shlex.quote(join_sources(loaded_sources))}")
        raise InputError(
            f"These outlier sets cannot be loaded:\n{''.join(failures)}"
            f"Supply them, or continue without them by adding: {' '.join(flags)}"
        )
    return outlier_sets
