"""The data sets that this project prepares itself, and the benchmarks that use them.

The tfds catalogue lacks some of them, and prepares the others only with TensorFlow and larger downloads.
SHA-256 checksums are those of tfds 4.9.10. docs/data.md gives the origin of every fallback URL.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from maha_jax.data.sources.tfds import layouts


class Download(NamedTuple):
    """One file to download.

    Attributes:
        url: The primary URL.
        checksum: "sha256:…" or "md5:…" of the file, or "members:…" of a tar archive's contents.
        fallback_urls: The URLs to try, in order, if `url` fails.
    """

    url: str
    checksum: str
    fallback_urls: tuple[str, ...] = ()

    @property
    def filename(self) -> str:
        """The last component of `url`'s path."""
        return urlsplit(self.url).path.rsplit("/", 1)[-1]


class DatasetSpec(NamedTuple):
    """How to download and read a data set, or those of its splits that use the same files.

    Attributes:
        name: The data set's name in a source such as "cifar10:train".
        splits: The split names.
        downloads: The files that contain those splits.
        read_split: Maps (downloaded paths, split name) to (class names, examples).
        is_ordered: Whether examples keep their official order, as they do for data sets of arrays. Otherwise they are
            shuffled by a hash of their filename, so that a slice such as [:10000] is a fixed, unbiased sample.
    """

    name: str
    splits: tuple[str, ...]
    downloads: tuple[Download, ...]
    read_split: Callable[..., layouts.Split]
    is_ordered: bool = False


def _make_unlabelled_spec(
    name: str, split_name: str, url: str, checksum: str, image_directory: str, fallback_urls: tuple[str, ...] = ()
) -> DatasetSpec:
    download = Download(url, checksum, fallback_urls)
    return DatasetSpec(name, (split_name,), (download,), partial(layouts.read_unlabelled, directory=image_directory))


def _make_svhn_spec(split_name: str, sha256: str) -> DatasetSpec:
    download = Download(f"http://ufldl.stanford.edu/housenumbers/{split_name}_32x32.mat", f"sha256:{sha256}")
    return DatasetSpec("svhn_cropped", (split_name,), (download,), layouts.read_svhn, is_ordered=True)


def _make_cifar_spec(
    class_count: int, checksum: str, class_names: str | list[str], label_bytes: int, fallback_base_url: str
) -> DatasetSpec:
    """`class_names` is a list of names, or the filename of the archive member that lists them."""
    filename = f"cifar-{class_count}-binary.tar.gz"
    download = Download(f"https://www.cs.toronto.edu/~kriz/{filename}", checksum, (f"{fallback_base_url}/{filename}",))
    read_split = partial(layouts.read_cifar, names=class_names, label_bytes=label_bytes)
    return DatasetSpec(f"cifar{class_count}", ("train", "test"), (download,), read_split, is_ordered=True)


# CIFAR-10's checksum covers only the batch files, so the class names are not read from the archive.
_CIFAR10_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_MNIST_FILES = tuple(
    Download(
        f"https://storage.googleapis.com/cvdf-datasets/mnist/{name}-ubyte.gz",
        f"sha256:{sha256}",
        (f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}-ubyte.gz",),
    )
    for name, sha256 in [
        ("train-images-idx3", "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        ("train-labels-idx1", "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        ("t10k-images-idx3", "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        ("t10k-labels-idx1", "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ]
)
_DTD_FILE = Download(
    "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
    "sha256:e42855a52a4950a3b59612834602aa253914755c95b0cff9ead6d07395f8e205",
    ("https://thor.robots.ox.ac.uk/dtd/dtd-r1.0.1.tar.gz",),
)

# The fallback addresses are from torchvision's datasets/mnist.py, MXNet's gluon/data/vision/datasets.py (a repack of
# the original batches), mindcv's examples/clip/README.md, and public download scripts (DTD and Tiny ImageNet).
# fmt: off
DATASET_SPECS = (
    _make_cifar_spec(
        10, "members:23b4513d61077a051aafc92bf4b718a0768c3aa719dd6753bd4fe127acbfc443",
        class_names=_CIFAR10_CLASSES, label_bytes=1,
        fallback_base_url="https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/gluon/dataset/cifar10"),
    _make_cifar_spec(
        100, "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        class_names="fine_label_names.txt", label_bytes=2,
        fallback_base_url="https://mindspore-website.obs.cn-north-4.myhuaweicloud.com/notebook/datasets"),
    _make_svhn_spec("test", "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b"),
    _make_svhn_spec("train", "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8"),
    DatasetSpec("mnist", ("train", "test"), _MNIST_FILES, layouts.read_mnist, is_ordered=True),
    DatasetSpec("dtd", ("train", "validation", "test"), (_DTD_FILE,), layouts.read_dtd),
    _make_unlabelled_spec(
        "places365_small", "validation", "http://data.csail.mit.edu/places/places365/val_256.tar",
        "sha256:24b4e639ef12a0012af525bc4cb443e4ab4aaea8369a1fb009b70e4a4aad5d48", image_directory="val_256"),
    _make_unlabelled_spec(
        "isun", "test", "https://www.dropbox.com/s/ssz7qxfqae0cca5/iSUN.tar.gz?dl=1",
        "md5:be77b0f2c26fda898afac5f99645ee70", image_directory="iSUN/iSUN_patches"),
    _make_unlabelled_spec(
        "lsun_crop", "test", "https://www.dropbox.com/s/fhtsw1m3qxlwj6h/LSUN.tar.gz?dl=1",
        "md5:458a0a0ab8e5f1cb4516d7400568e460", image_directory="LSUN/test"),
    _make_unlabelled_spec(
        "lsun_resize", "test", "https://www.dropbox.com/s/moqh2wh8696c3yl/LSUN_resize.tar.gz?dl=1",
        "md5:278b7b31c8cb7e804a1465a8ce03a2dc", image_directory="LSUN_resize/LSUN_resize"),
    _make_unlabelled_spec(
        "tiny_imagenet", "validation", "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "md5:90528d7ca1a48142e341f4ef8d21d0de", image_directory="tiny-imagenet-200/val/images",
        fallback_urls=("https://image-net.org/data/tiny-imagenet-200.zip",)),
)
# fmt: on

BENCHMARKS = {
    "paper": {
        "near": "cifar100:test",
        "far": "svhn_cropped:test,places365_small:validation[:10000],isun:test,lsun_crop:test,dtd:all",
    },
    "openood": {
        "near": "cifar100:test,tiny_imagenet:validation",
        "far": "mnist:all,svhn_cropped:test,dtd:all,places365_small:validation",
    },
}


def get_benchmark_sources(benchmark_name: str, ood_group: str, train_source: str) -> str:
    """List a benchmark's out-of-distribution sources, excluding the training data set.

    Args:
        benchmark_name: A key of `BENCHMARKS`.
        ood_group: "near" or "far".
        train_source: The run's training source. If it is CIFAR-100, CIFAR-10 replaces CIFAR-100, as in OpenOOD.

    Returns:
        The sources, separated by commas.
    """
    sources = BENCHMARKS[benchmark_name][ood_group].split(",")
    # This also matches paths, such as cifar100/3.0.2:train or cifar-100.npz. The last match is the most specific.
    cifar_variants = re.findall(r"cifar[-_]?(\d+)", train_source.lower())
    if cifar_variants and cifar_variants[-1] == "100":
        sources = [source.replace("cifar100:", "cifar10:") for source in sources]
    train_dataset_name = train_source.split(":")[0]
    return ",".join(source for source in sources if source.split(":")[0] != train_dataset_name)


def find_dataset_spec(dataset_name: str, split_names: set[str]) -> DatasetSpec | None:
    """Return the spec of `dataset_name` that has all `split_names`, or None. {"all"} matches a data set's only spec."""
    specs = [spec for spec in DATASET_SPECS if spec.name == dataset_name]
    if split_names == {"all"} and len(specs) == 1:
        return specs[0]
    return next((spec for spec in specs if split_names <= set(spec.splits)), None)
