"""The real builder against a loopback server, with small archives in the real layouts."""

import dataclasses
import gzip
import io
import json
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image

from maha_jax import InputError, LazyArray
from maha_jax.base.files import atomic_write
from maha_jax.base.paths import get_local_directory, is_remote, parse_path
from maha_jax.config import settings_of
from maha_jax.data.loading import load_source
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.sources import parse_source
from maha_jax.data.sources.tfds import catalogue, downloads, tfrecords
from maha_jax.data.sources.tfds.downloads import Download, compute_checksum, fetch_file
from maha_jax.data.splits import load_splits

IMAGES = np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(10, dtype=np.uint8)[::-1]
CLASS_NAMES_FILE = "\n".join(f"class_{index}" for index in range(10)).encode() + b"\n\n"


def encode_png(image):
    content = io.BytesIO()
    Image.fromarray(image).save(content, "PNG")
    return content.getvalue()


def build_tar(members, mode="w:gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def encode_cifar_rows(rows, *labels):
    return np.column_stack([*labels, IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)])[rows].tobytes()


def build_cifar10_members():
    batches = {f"data_batch_{n + 1}.bin": encode_cifar_rows(slice(2 * n, 2 * n + 2), LABELS) for n in (3, 0, 4, 1, 2)}
    members = batches | {"test_batch.bin": encode_cifar_rows(slice(3), LABELS), "batches.meta.txt": CLASS_NAMES_FILE}
    return {f"cifar-10-batches-bin/{name}": data for name, data in members.items()}


def build_archives():
    def build_image_members(directory, suffix):
        ignored_members = {
            f"{directory}/._0.{suffix}": b"x",
            f"{directory}/readme.txt": b"x",
            f"other/0.{suffix}": encode_png(IMAGES[0]),
        }
        return {f"{directory}/{n}.{suffix}": encode_png(image) for n, image in enumerate(IMAGES)} | ignored_members

    svhn = io.BytesIO()
    tiny_imagenet = io.BytesIO()
    scipy.io.savemat(svhn, {"X": IMAGES.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]})
    with zipfile.ZipFile(tiny_imagenet, "w") as archive:
        for name, data in build_image_members("tiny-imagenet-200/val/images", "JPEG").items():
            archive.writestr(name, data)
    textures = [f"{'ab'[n % 2]}/{n}.jpg" for n in range(10)]
    split_lists = {"train": textures[:4], "val": textures[4:7], "test": textures[7:]}
    mnist = {"images-idx3": bytes(16) + IMAGES[:, :28, :28, 0].tobytes(), "labels-idx1": bytes(8) + LABELS.tobytes()}
    cifar100 = {f"{split}.bin": encode_cifar_rows(slice(None), LABELS * 0, LABELS) for split in ("train", "test")}
    return {
        "cifar-10-binary.tar.gz": build_tar(build_cifar10_members()),
        "cifar-100-binary.tar.gz": build_tar(
            {
                f"cifar-100-binary/{name}": data
                for name, data in (cifar100 | {"fine_label_names.txt": CLASS_NAMES_FILE}).items()
            }
        ),
        "test_32x32.mat": svhn.getvalue(),
        "train_32x32.mat": svhn.getvalue(),
        "dtd-r1.0.1.tar.gz": build_tar(
            {f"dtd/images/{name}": encode_png(image) for name, image in zip(textures, IMAGES, strict=True)}
            | {f"dtd/labels/{split}1.txt": "\n".join(names).encode() for split, names in split_lists.items()}
        ),
        "val_256.tar": build_tar(build_image_members("val_256", "jpg"), "w"),
        "iSUN.tar.gz": build_tar(build_image_members("iSUN/iSUN_patches", "jpeg")),
        "LSUN.tar.gz": build_tar(build_image_members("LSUN/test", "png")),
        "LSUN_resize.tar.gz": build_tar(build_image_members("LSUN_resize/LSUN_resize", "jpg")),
        "tiny-imagenet-200.zip": tiny_imagenet.getvalue(),
    } | {f"{s}-{name}-ubyte.gz": gzip.compress(data) for s in ("train", "t10k") for name, data in mnist.items()}


@pytest.fixture
def loader(server, tmp_path, monkeypatch):
    """A function that loads a source from small served archives, whose checksums replace the catalogue's."""
    directory, url = server
    contents = build_archives()
    for name, content in contents.items():
        (directory / name).write_bytes(content)

    def replace_checksum(download):
        checksum = compute_checksum(io.BytesIO(contents[download.filename]), download.checksum.split(":")[0])
        return download._replace(checksum=checksum)

    specs = [spec._replace(downloads=tuple(map(replace_checksum, spec.downloads))) for spec in catalogue.DATASET_SPECS]
    monkeypatch.setattr(catalogue, "DATASET_SPECS", specs)
    monkeypatch.setattr(downloads, "_SHORT_RETRY_POLICY", downloads._SHORT_RETRY_POLICY.new(backoff_factor=0))

    def load_images(text, size=32, root="tfds", memory_limit=2**20):
        data_directory = root if "://" in root else str(tmp_path / root)
        return load_source(parse_source(text), ReadOptions(Preprocessing(size), memory_limit, data_directory, url))

    return load_images


@pytest.mark.parametrize(
    ("source", "last_class"), [("cifar10:train", "truck"), ("cifar100:test", "class_9"), ("svhn_cropped:test", "9")]
)
def test_labelled_dataset_preserves_pixels_labels_and_order(loader, source, last_class):
    image_set = loader(source)
    np.testing.assert_array_equal(image_set.images, IMAGES)
    np.testing.assert_array_equal(image_set.labels, LABELS)
    assert image_set.class_names[9] == last_class


@pytest.mark.parametrize(
    "source",
    [
        "dtd:all",
        "places365_small:validation",
        "isun:test",
        "lsun_crop:test",
        "lsun_resize:test",
        "tiny_imagenet:validation",
    ],
)
def test_file_archive_yields_exactly_its_images(loader, source):
    assert sorted(map(bytes, loader(source).images)) == sorted(map(bytes, IMAGES))


def test_mnist_is_converted_to_rgb(loader):
    np.testing.assert_array_equal(loader("mnist:test", 28).images, IMAGES[:, :28, :28, [0, 0, 0]])


def test_split_slice_is_deterministic(loader):
    first, second = (loader("isun:test[:4]", root=root).images for root in ("one", "two"))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, loader("isun:test").images[:4])


def test_prepared_dataset_loads_offline_and_as_directory(loader, server, tmp_path):
    expected = loader("cifar10:test").fingerprint
    shutil.rmtree(server[0])
    shutil.rmtree(tmp_path / "tfds" / "downloads")
    (directory,) = (tmp_path / "tfds").glob("maha_jax_images/*/1.0.0")
    assert loader("cifar10:test").fingerprint == loader(f"{directory}:test").fingerprint == expected

    next(directory.glob("*test.array_record*")).write_bytes(b"corrupt")
    with pytest.raises(InputError, match="cannot load"):  # a changed source invalidates the decoded cache
        loader("cifar10:test")


def test_tfrecord_directory_loads_without_tensorflow(loader, tmp_path):
    expected = loader("cifar10:train[2:7]").fingerprint
    (directory,) = (tmp_path / "tfds").glob("maha_jax_images/*/1.0.0")
    from tensorboardX.record_writer import RecordWriter
    from tensorflow_datasets import builder_from_directory, decode

    records = builder_from_directory(directory).as_data_source(
        "train", deserialize_method=decode.DeserializeMethod.RAW_BYTES
    )
    writer = RecordWriter(str(directory / "maha_jax_images-train.tfrecord-00000-of-00001"))
    for index in range(len(records)):
        writer.write(records[index])
    writer.close()
    info = json.loads((directory / "dataset_info.json").read_text())
    (directory / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    assert loader(f"{directory}:train[2:7]").fingerprint == expected
    np.testing.assert_array_equal(loader(f"{directory}:train[6:]+train[:2]").images, IMAGES[[6, 7, 8, 9, 0, 1]])

    shard = next(directory.glob("*.tfrecord-*"))
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(InputError, match="is truncated"):
        loader(f"{directory}:train[2:7]")


@pytest.mark.parametrize("max_file_bytes", [0, 2**20])
def test_large_dataset_streams_from_records_or_decoded_cache(loader, monkeypatch, max_file_bytes):
    monkeypatch.setattr("maha_jax.data.scan.MAX_TEMPORARY_FILE_BYTES", max_file_bytes)
    for _ in ("scanned", "cached"):
        image_set = loader("cifar10:train", memory_limit=0)
        assert isinstance(image_set.images, LazyArray)
        np.testing.assert_array_equal(image_set.images[[7, 2, 3]], IMAGES[[7, 2, 3]])
        np.testing.assert_array_equal(image_set.labels, LABELS)


@pytest.fixture
def records_in_bucket(bucket, monkeypatch):
    from array_record.python import array_record_data_source as module

    def open_fake_bucket_files(instructions, data_source_class=module.ArrayRecordDataSource):
        """ArrayRecord has its own bucket client, which bypasses the fake."""
        if not is_remote(instructions[0].filename):
            return data_source_class(instructions)
        return data_source_class(
            [
                dataclasses.replace(instruction, filename=str(bucket.get_backing_path(instruction.filename)))
                for instruction in instructions
            ]
        )

    monkeypatch.setattr(module, "ArrayRecordDataSource", open_fake_bucket_files)


@pytest.mark.usefixtures("records_in_bucket")
def test_dataset_is_prepared_into_and_read_from_bucket(loader, server):
    np.testing.assert_array_equal(loader("cifar10:train", root="gs://b/tfds").images, IMAGES)
    shutil.rmtree(server[0])
    shutil.rmtree(get_local_directory(parse_path("gs://b/tfds")))
    np.testing.assert_array_equal(loader("cifar10:test", root="gs://b/tfds").images, IMAGES[:3])


@pytest.mark.usefixtures("records_in_bucket")
def test_open_file_limit_allows_three_descriptors_per_remote_shard(loader, monkeypatch):
    limits = []
    monkeypatch.setattr("resource.getrlimit", lambda resource: (100, 1000))
    monkeypatch.setattr("resource.setrlimit", lambda resource, limit: limits.append(limit))
    loader("cifar10:test")
    loader("cifar10:test", root="gs://b/tfds")
    assert limits == [(101, 1000), (103, 1000)]
    monkeypatch.setattr("resource.getrlimit", lambda resource: (2, 2))
    with pytest.raises(InputError, match="ulimit"):
        loader("cifar10:test", root="gs://b/tfds")


class ManualDownload(tfds.core.GeneratorBasedBuilder):
    """Like the catalogue's ImageNet, it reads a file that the user has downloaded."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Supply one.png."

    def _info(self):
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict({"image": tfds.features.Image()})
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(dl_manager.manual_dir / "one.png")}

    def _generate_examples(self, path):
        yield 0, {"image": path.read_bytes()}


@pytest.mark.usefixtures("records_in_bucket")
@pytest.mark.parametrize("in_bucket", [False, True])
def test_catalogue_dataset_is_prepared_once_as_array_records(loader, tmp_path, monkeypatch, in_bucket):
    monkeypatch.setattr("maha_jax.data.sources.tfds.prepared._hide_gpus_from_tensorflow", lambda name: None)
    root = parse_path("gs://b/tfds" if in_bucket else tmp_path / "tfds")
    manual_file = root / "downloads" / "manual" / "one.png"
    with atomic_write(manual_file) as file:
        file.write(encode_png(IMAGES[0]))
    np.testing.assert_array_equal(loader("manual_download:train", root=str(root)).images, IMAGES[:1])
    assert len(list((root / "manual_download" / "1.0.0").glob("*.array_record-*"))) == 1
    manual_file.unlink()
    np.testing.assert_array_equal(loader("manual_download:train", root=str(root)).images, IMAGES[:1])


def test_tfrecord_reader_supports_seek_that_returns_none(monkeypatch):
    class GFile(io.BytesIO):
        def seek(self, *args):
            super().seek(*args)

    content = b"".join(len(data).to_bytes(8, "little") + bytes(4) + data + bytes(4) for data in (b"one", b"three"))
    monkeypatch.setattr(tfrecords, "parse_path", lambda name: SimpleNamespace(open=lambda mode: GFile(content)))
    records = tfrecords.TFRecordReader([SimpleNamespace(filename="shard", skip=0, take=2)])
    assert [records[1], records[0]] == [b"three", b"one"]


def test_prepare_dataset_prints_nothing(loader, capsys, caplog):
    loader("cifar10:test")
    output = capsys.readouterr()
    assert not output.out
    assert not caplog.records
    assert all(" HTTP/1.1" in line for line in output.err.splitlines())  # the test server's own log


@pytest.mark.parametrize(
    ("train_source", "expected_near"),
    [
        ("cifar10:train", "cifar100:test"),
        ("cifar100:train[:10%]", "cifar10:test"),
        ("gs://b/tfds/cifar100/3.0.2:train", "cifar10:test"),
        ("/data/CIFAR-100.npz", "cifar10:test"),
        ("/cifar100/cifar10_train.npz", "cifar100:test"),
        ("photos", "cifar100:test"),
    ],
)
def test_benchmark_near_set_is_other_cifar(train_source, expected_near):
    assert catalogue.get_benchmark_sources("paper", "near", train_source) == expected_near
    assert (
        catalogue.get_benchmark_sources("openood", "near", train_source) == f"{expected_near},tiny_imagenet:validation"
    )
    assert catalogue.get_benchmark_sources("paper", "far", train_source) == catalogue.BENCHMARKS["paper"]["far"]


def test_benchmark_excludes_training_dataset():
    far = catalogue.get_benchmark_sources("openood", "far", "svhn_cropped:train")
    assert far == "mnist:all,dtd:all,places365_small:validation"


@pytest.mark.parametrize("name", ["../evil.bin", "/tmp/evil.bin", "a/../../evil.bin", "C:\\evil.bin"])
def test_archive_with_path_traversal_raises(loader, server, name):
    (server[0] / "cifar-10-binary.tar.gz").write_bytes(build_tar(build_cifar10_members() | {name: b"x"}))
    with pytest.raises(InputError, match="outside its root directory"):
        loader("cifar10:train")


@pytest.mark.parametrize(
    ("source", "message"), [("cifar10:valid", "Did you mean"), ("cifra10:test", "Did you mean cifar10:test")]
)
def test_unknown_dataset_or_split_raises_with_suggestion(loader, source, message):
    with pytest.raises(InputError, match=message):
        loader(source)


@pytest.mark.parametrize(
    ("split", "expected_indices"),
    [("train[:4shard]", range(10)), ("test[0shard]", range(3)), ("train[-20%:] + test[:1]", [8, 9, 0])],
)
def test_split_expressions_follow_tfds(loader, split, expected_indices):
    np.testing.assert_array_equal(loader(f"cifar10:{split}").images, IMAGES[list(expected_indices)])


@pytest.mark.parametrize(
    ("split", "message"), [("train[:4rows]", "Unrecognized split format"), ("all[:5]", "does not support slice")]
)
def test_malformed_split_raises_before_download(loader, tmp_path, split, message):
    with pytest.raises(InputError, match=message):
        loader(f"cifar10:{split}")
    assert not (tmp_path / "tfds").exists()


def test_load_splits_reports_every_missing_outlier_set(loader, server, tmp_path):
    directory, url = server
    (directory / "iSUN.tar.gz").rename(tmp_path / "iSUN.tar.gz")
    (directory / "LSUN.tar.gz").rename(tmp_path / "LSUN.tar.gz")
    (directory / "LSUN.tar.gz").write_text("<html>This link has expired</html>")
    far = catalogue.BENCHMARKS["paper"]["far"].replace("[:10000]", "[:5]")
    config = settings_of("cifar10", {"data.far": far, "data.dir": tmp_path / "tfds", "data.mirror": url})
    manual_directory = tmp_path / "tfds" / "downloads" / "manual"
    with pytest.raises(InputError) as error_info:
        load_splits(config.data)
    for text in (
        "404",
        "an error page",
        str(manual_directory / "iSUN.tar.gz"),
        str(manual_directory / "LSUN.tar.gz"),
        "--config.data.far=",
    ):
        assert text in str(error_info.value)
    assert not [*manual_directory.glob("*SUN*"), *manual_directory.glob(".*")]

    for name in ("iSUN.tar.gz", "LSUN.tar.gz"):
        shutil.copy(tmp_path / name, manual_directory)
    assert len(load_splits(config.data).outliers) == 6


def test_fetch_raises_for_and_keeps_manual_file_with_wrong_checksum(tmp_path):
    (tmp_path / "a.tar").write_bytes(b"mine")
    with pytest.raises(InputError, match="wrong checksum"):
        fetch_file(Download("http://127.0.0.1:1/a.tar", "md5:0"), tmp_path)
    assert (tmp_path / "a.tar").read_bytes() == b"mine"


def test_member_checksum_ignores_repacking_and_detects_changed_byte():
    members = build_cifar10_members()
    changed = members | {
        "cifar-10-batches-bin/test_batch.bin": b"\1" + members["cifar-10-batches-bin/test_batch.bin"][1:]
    }
    original, repacked, modified = (
        compute_checksum(io.BytesIO(content), "members")
        for content in (build_tar(members), build_tar(members, "w"), build_tar(changed))
    )
    assert original == repacked != modified
    with_macos_metadata = build_tar(members | {"._test_batch.bin": b"x"})
    assert compute_checksum(io.BytesIO(with_macos_metadata), "members") == original
    with_visible_member = build_tar(members | {"a/.b/test_batch.bin": b"x"})
    assert compute_checksum(io.BytesIO(with_visible_member), "members") != original
