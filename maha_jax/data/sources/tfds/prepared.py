"""Prepare tfds data sets, and list the records of a prepared directory. Importing this module takes seconds."""

import contextlib
import importlib.util
import io
import logging
from collections.abc import Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core import DatasetBuilder

from maha_jax.base.errors import InputError, make_unknown_name_error
from maha_jax.base.files import copy_directory
from maha_jax.base.paths import AnyPath, get_local_directory, is_remote, parse_path, remove_directory
from maha_jax.base.progress import log
from maha_jax.data.records import NO_LABEL, RawExample, Records
from maha_jax.data.sources.tfds import INFO_FILENAME
from maha_jax.data.sources.tfds.builder import MahaJaxImages
from maha_jax.data.sources.tfds.catalogue import DATASET_SPECS, find_dataset_spec
from maha_jax.data.sources.tfds.tfrecords import TFRecordReader


def prepare_dataset(name: str, split: str, data_directory: AnyPath, mirror: str) -> AnyPath:
    """Download and prepare a data set, unless it is already prepared.

    Args:
      name: that of a data set in our catalogue or in tfds's.
      split: a tfds split expression, which selects the files to download.
      data_directory: the root of the prepared data sets and the downloads.
      mirror: a server that replaces our catalogue's URLs; may be empty.

    Returns:
      The prepared directory.

    Raises:
      InputError: if the name or the split is unknown, or if downloading or preparing fails.
    """
    local_directory = get_local_directory(data_directory)
    with _translate_errors(f"{name}:{split}"):
        spec = find_dataset_spec(name, _parse_split_names(split))
        # tfds's builders can take hours, and only tfds's progress bars can track them.
        with _suppress_output(show_progress=not spec and log.isEnabledFor(logging.INFO)):
            if spec:
                builder = MahaJaxImages(spec, local_directory, _get_archive_directory(data_directory), mirror)
                return _run_builder(builder, data_directory)
            builder = _find_catalogue_builder(name, split, data_directory)
            if builder.is_prepared():
                return parse_path(builder.data_dir)
            _get_image_key(builder, name)  # raises before the download if there is none
            _hide_gpus_from_tensorflow(name)
            # tfds's default, TFRecord, has no index. In a bucket, building one costs a request per record.
            file_format = "array_record" if importlib.util.find_spec("array_record") else "tfrecord"
            builder = tfds.builder(name, data_dir=local_directory, try_gcs=False, file_format=file_format)
            return _run_builder(builder, data_directory)


def list_prepared_records(directory: AnyPath, split: str, data_directory: AnyPath) -> Records:
    """List the split expression `split` of a prepared `directory` of ArrayRecord or TFRecord files.

    The decoded pixels are cached under `data_directory`.

    Raises:
      InputError: if the split is unknown, there is no image feature, or the files are corrupt.
    """
    source_name = f"{directory}:{split}"
    with _translate_errors(source_name):
        builder = tfds.builder_from_directory(directory)
        features = builder.info.features
        image_key = _get_image_key(builder, source_name)
        split_info = builder.info.splits[split]
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            # According to array_record's data source, a reader in a bucket holds about three file descriptors.
            _raise_open_file_limit(len(split_info.file_instructions) * (3 if is_remote(directory) else 1))
            examples = builder.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        else:
            examples = TFRecordReader(split_info.file_instructions)
        parser = tfds.core.example_parser.ExampleParserNp(features.get_serialized_info())
    has_labels = "label" in features and isinstance(features["label"], tfds.features.ClassLabel)

    def read_example(index: int) -> RawExample:
        with _translate_errors(source_name):
            example = parser.parse_example(examples[index])
            return RawExample(bytes(example[image_key]), int(example["label"]) if has_labels else NO_LABEL)

    return Records(
        source_name,
        split_info.num_examples,
        read_example,
        class_names=tuple(features["label"].names) if has_labels else (),
        files=sorted(directory.iterdir()),
        cache_directory=get_local_directory(data_directory) / "maha_jax_decoded",
    )


def _parse_split_names(expression: str) -> set[str]:
    """Return the split names in an expression such as "train[:4shard]+test". tfds raises if it is malformed."""
    instructions = [tfds.core.ReadInstruction.from_spec(term.strip()) for term in expression.split("+")]
    return {getattr(instruction, "split_name", "all") for instruction in instructions}


def _run_builder(builder: DatasetBuilder, data_directory: AnyPath) -> AnyPath:
    """ArrayRecord files can be read in a bucket but not written there, so they are built locally and copied."""
    local_directory = get_local_directory(data_directory)
    build_directory = Path(builder.data_dir)
    output_directory = data_directory / str(build_directory.relative_to(local_directory))
    if (output_directory / INFO_FILENAME).exists():
        return output_directory
    local_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(local_directory / "maha_jax.lock"):
        if (output_directory / INFO_FILENAME).exists():  # another process prepared it while holding the lock
            return output_directory
        if isinstance(builder, MahaJaxImages):  # other programs write to tfds's directories without the lock
            for incomplete_directory in build_directory.parent.glob("*incomplete*"):
                remove_directory(incomplete_directory)
        config = tfds.download.DownloadConfig(manual_dir=_get_archive_directory(data_directory), try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
        if is_remote(output_directory):
            copy_directory(build_directory, output_directory, last_filename=INFO_FILENAME)
            remove_directory(build_directory)
    return output_directory


def _get_archive_directory(data_directory: AnyPath) -> AnyPath:
    return data_directory / "downloads" / "manual"


def _find_catalogue_builder(name: str, split: str, data_directory: AnyPath) -> DatasetBuilder:
    # Community data sets would be looked up on the network, and include code.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    if name.startswith(("svhn", "places")) or all(spec.name != name for spec in DATASET_SPECS):
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return tfds.builder(name, data_dir=data_directory, try_gcs=False)
    known_sources = [f"{spec.name}:{split_name}" for spec in DATASET_SPECS for split_name in spec.splits]
    raise make_unknown_name_error("data set or split", f"{name}:{split}", known_sources)


def _raise_open_file_limit(file_count: int) -> None:
    """ArrayRecord keeps every shard open. ImageNet has 1,024, which is a common limit for a whole process."""
    import resource  # Unix only, like ArrayRecord

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_limit = soft_limit + file_count if hard_limit == resource.RLIM_INFINITY else hard_limit
    if file_count >= max_limit:
        raise InputError(
            f"The data set needs {file_count} open files, and the limit is {hard_limit}. Raise it: see ulimit -Hn."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft_limit + file_count, max_limit), hard_limit))


def _get_image_key(builder: DatasetBuilder, source_name: str) -> str:
    keys = [key for key, feature in builder.info.features.items() if isinstance(feature, tfds.features.Image)]
    if not keys:
        raise InputError(f"{source_name} has no image feature. Choose an image data set.")
    return "image" if "image" in keys else keys[0]


def _hide_gpus_from_tensorflow(dataset_name: str) -> None:
    """TensorFlow would otherwise allocate the memory that JAX needs."""
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"Preparing {dataset_name} from the tfds catalogue needs TensorFlow. Run: pip install tensorflow"
        )
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")


@contextlib.contextmanager
def _suppress_output(*, show_progress: bool) -> Iterator[None]:
    """tfds prints, draws progress bars, and warns about normal states, such as a data set that is not prepared yet."""
    logger = logging.getLogger("absl")
    original_level = logger.level
    logger.setLevel(max(original_level, logging.ERROR))
    tfds.display_progress_bar(show_progress)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        tfds.enable_progress_bar()
        logger.setLevel(original_level)


@contextlib.contextmanager
def _translate_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tfds has no common exception type, and runs each builder's code
        reason = " ".join(str(error).split())[:600]
        raise InputError(
            f"tensorflow-datasets cannot load {source_name}: {reason}\n"
            "Check the split and the free disk space; if the prepared files are corrupt, delete their directory."
        ) from error
