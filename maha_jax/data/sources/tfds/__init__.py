"""tensorflow-datasets (tfds) sources: NAME:SPLIT, or DIRECTORY:SPLIT for a data set that is already prepared.

Importing tfds takes seconds, so `prepared` is imported only to list records.
"""

import os
import re

from maha_jax.base.paths import AnyPath, get_absolute_path, parse_path
from maha_jax.data.records import Listing, ReadOptions, Source

INFO_FILENAME = "dataset_info.json"
_DATASET_NAME = re.compile(r"[a-z]\w*(/[\w.-]+)?(:[\d.*]+)?")
_SPLIT_TERM = r"[\w-]+(?:\[[^\]]*\])?"  # tfds parses the slice in the brackets
_SOURCE_TEXT = re.compile(rf"(.+):({_SPLIT_TERM}( *\+ *{_SPLIT_TERM})*)")


def parse_text(text: str) -> tuple[str, str]:
    """Return (the name or directory, the split expression) of `text`, or two empty strings if it has no split."""
    match = _SOURCE_TEXT.fullmatch(text)
    return (match[1], match[2]) if match else ("", "")


def parse_directory_text(text: str) -> tuple[str, str]:
    """Return (the absolute directory, the split expression) of DIRECTORY:SPLIT."""
    directory, split = parse_text(text)
    return str(get_absolute_path(parse_path(directory))), split


def is_prepared_directory(text: str) -> bool:
    """Return whether `text`, without a split, is the path of a prepared data set."""
    return all((parse_path(text) / filename).is_file() for filename in (INFO_FILENAME, "features.json"))


def matches_directory(text: str) -> bool:
    """Return whether `text` is DIRECTORY:SPLIT."""
    directory, split = parse_text(text)
    return bool(split) and (get_absolute_path(parse_path(directory)) / INFO_FILENAME).is_file()


def matches_name(text: str) -> bool:
    """Return whether `text` has the form NAME:SPLIT."""
    return bool(_DATASET_NAME.fullmatch(parse_text(text)[0]))


def get_dataset_name(location: str) -> str:
    """Return the NAME of NAME/CONFIG:VERSION."""
    return re.split("[:/]", location)[0]


def get_directory_name(location: str) -> str:
    """Return the last component of a prepared directory's path that is not a version."""
    path = parse_path(location)
    return path.parent.name if re.fullmatch(r"[\d.]+", path.name) else path.name


def list_directory_records(source: Source, options: ReadOptions) -> Listing:
    """List a split of a prepared directory. Raise `InputError` if tfds cannot read it."""
    from maha_jax.data.sources.tfds import prepared

    records = prepared.list_prepared_records(parse_path(source.location), source.split, _get_data_directory(options))
    return Listing({"train": records})


def list_named_records(source: Source, options: ReadOptions) -> Listing:
    """Download and prepare a data set if necessary, and list a split. Raise `InputError` if any of that fails."""
    from maha_jax.data.sources.tfds import prepared

    directory = options.shard.call_leader_first(
        lambda: str(
            prepared.prepare_dataset(source.location, source.split, _get_data_directory(options), options.mirror)
        )
    )
    return list_directory_records(source._replace(location=directory), options)


def _get_data_directory(options: ReadOptions) -> AnyPath:
    return get_absolute_path(
        parse_path(options.data_directory or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    )
