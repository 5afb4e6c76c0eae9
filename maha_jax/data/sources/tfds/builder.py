"""The tfds builder for every data set in `catalogue`. It does not need TensorFlow."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from maha_jax.base.paths import AnyPath
from maha_jax.base.progress import create_progress_bar
from maha_jax.data.sources.tfds.catalogue import DatasetSpec
from maha_jax.data.sources.tfds.downloads import fetch_file
from maha_jax.data.sources.tfds.layouts import Example

type _EncodedExamples = Iterator[tuple[int | str, dict[str, bytes | int]]]


class MahaJaxImages(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Downloads one data set, and writes it as ArrayRecord files.

    tfds derives the output directory, maha_jax_images/, from the class name. That separates it from the data sets of
    the tfds catalogue in the same `data_dir`.

    Args:
        spec: The data set.
        data_dir: The local tfds data directory.
        download_directory: The local or remote directory for downloaded archives.
        mirror: The base URL of a mirror, or "" for the public URLs.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, spec: DatasetSpec, data_dir: Path, download_directory: AnyPath, mirror: str) -> None:
        self._spec = spec
        self._download_directory = download_directory
        self._mirror = mirror
        config = tfds.core.BuilderConfig(name="_".join([spec.name, *spec.splits]), version=self.VERSION)
        super().__init__(data_dir=data_dir, config=config, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {"image": tfds.features.Image(shape=(None, None, None)), "label": tfds.features.ClassLabel()}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=self._spec.is_ordered
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, _EncodedExamples]:
        paths = [fetch_file(download, self._download_directory, self._mirror) for download in self._spec.downloads]
        generators = {}
        for split_name in self._spec.splits:
            class_names, examples = self._spec.read_split(paths, split_name)
            self.info.features["label"].names = class_names or ["unlabelled"]
            generators[split_name] = self._generate_examples(examples)
        return generators

    def _generate_examples(self, examples: Iterable[Example]) -> _EncodedExamples:
        for key, image, label in create_progress_bar(f"preparing {self._spec.name}", examples):
            if isinstance(image, np.ndarray):  # tfds would need TensorFlow to encode an array
                buffer = io.BytesIO()
                Image.fromarray(image).save(buffer, "PNG", compress_level=0)
                image = buffer.getvalue()
            yield key, {"image": image, "label": -1 if label is None else label}
