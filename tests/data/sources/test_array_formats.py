"""Researchers' array formats, each against the images that it was written from."""

import io
import json
import tarfile

import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
import scipy.io
from PIL import Image

from maha_jax import InputError
from maha_jax.base.array_files import read_arrays
from maha_jax.data.loading import load_source
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.sources import parse_source
from maha_jax.data.splits import DataSettings, load_image_set, load_splits

IMAGES = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3
PLANES = IMAGES.transpose(0, 3, 1, 2)
PREPROCESSING = Preprocessing(32)


def save_npz(directory, name="data", **arrays):
    np.savez(directory / f"{name}.npz", **arrays)
    return directory / f"{name}.npz"


def write_npy(directory):
    for name, array in {"x_train": IMAGES, "y_train": LABELS, "y_test": LABELS[::-1], "labels": LABELS[::-1]}.items():
        np.save(directory / f"{name}.npy", array)
    return directory / "x_train.npy"


def write_svhn(directory, **options):
    arrays = {"y": np.where(LABELS, LABELS, 10)[:, None], "X": np.moveaxis(IMAGES, 0, 3)}
    scipy.io.savemat(directory / "train.mat", arrays, **options)
    return directory / "train.mat"


def write_cifar(directory, label_columns, rows_by_name):
    records = np.column_stack([*label_columns, PLANES.reshape(12, -1)]).astype(np.uint8)
    for name, rows in rows_by_name.items():
        (directory / name).write_bytes(records[rows].tobytes())
    return directory


def write_cifar10_archive(directory):
    rows_by_name = {"data_batch_2.bin": slice(5, 12), "test_batch.bin": slice(3), "data_batch_1.bin": slice(5)}
    write_cifar(directory, [LABELS], rows_by_name)
    with tarfile.open(directory / "cifar.tar.gz", "w:gz") as archive:
        for name in rows_by_name:
            archive.add(directory / name, f"batches/{name}")
    return directory / "cifar.tar.gz"


def write_parquet(directory):
    metadata = {"info": {"features": {"species": {"names": ["z", "y", "x"], "_type": "ClassLabel"}}}}
    (directory / "data").mkdir()
    shards = {"train-00000-of-00002": range(5), "train-00001-of-00002": range(5, 12), "test-00000-of-00001": range(3)}
    for name, rows in shards.items():
        buffers = [io.BytesIO() for _ in rows]
        for buffer, image in zip(buffers, IMAGES[rows], strict=True):
            Image.fromarray(image).save(buffer, "PNG")
        columns = {
            "img": [{"path": "a.png", "bytes": buffer.getvalue()} for buffer in buffers],
            "species": LABELS[rows],
        }
        table = pyarrow.table(columns, metadata={"huggingface": json.dumps(metadata)})
        pyarrow.parquet.write_table(table, directory / "data" / f"{name}.parquet", row_group_size=4)
    return directory


WRITERS = {
    "keras": lambda path: save_npz(path, x_test=IMAGES[:3], y_test=LABELS[:3], x_train=IMAGES, y_train=LABELS),
    "medmnist": lambda path: save_npz(path, val_images=IMAGES[:3], train_images=IMAGES, train_labels=LABELS[:, None]),
    "one_hot": lambda path: save_npz(path, images=IMAGES.astype(int), labels=np.eye(3)[LABELS]),
    "channels_first": lambda path: save_npz(path, image=PLANES, label=LABELS),
    "floats_to_1": lambda path: save_npz(path, image=np.float16(PLANES / 255), label=LABELS),
    "floats_to_255": lambda path: save_npz(path, X=np.float32(IMAGES), y=LABELS),
    "npy": write_npy,
    "svhn": write_svhn,
    "compressed_svhn": lambda path: write_svhn(path, do_compression=True),
    "cifar10_archive": write_cifar10_archive,
    "cifar100": lambda path: write_cifar(path, [2 - LABELS, LABELS], {"train.bin": slice(12), "test.bin": slice(3)}),
    "parquet": write_parquet,
}


@pytest.mark.parametrize("memory_limit", [0, 2**20])
@pytest.mark.parametrize("format_name", WRITERS)
def test_format_gives_original_images_and_labels(tmp_path, format_name, memory_limit):
    source = parse_source(str(WRITERS[format_name](tmp_path)))
    image_set = load_source(source, ReadOptions(PREPROCESSING, memory_limit))
    np.testing.assert_array_equal(image_set.images[:], IMAGES)
    np.testing.assert_array_equal(image_set.labels, LABELS)


def test_parquet_gives_class_names_and_held_out_split(tmp_path):
    source = parse_source(str(write_parquet(tmp_path)))
    test_set = load_source(source, ReadOptions(PREPROCESSING, 2**20), "test")
    assert (len(test_set), test_set.class_names) == (3, ("z", "y", "x"))
    assert "test split is used" in test_set.notes[0].text


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("a.xyz", b"text", "not in a supported format"),
        ("a.npz", b"text", "truncated, or in another format"),
        ("a.npy", b"text", "not a readable .npy"),
        ("a.mat", b"text", "not a readable .mat"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.tar.gz", b"text", "not a readable tar"),
        ("test_batch.bin", b"text", "3073-byte"),
        ("batch", b"\x80\x02", "pickled.*cifar-10-binary"),
        ("batches/data_batch_1", b"\x80\x02", "pickled.*cifar-10-binary"),
    ],
)
def test_unreadable_source_raises_with_cause(tmp_path, filename, content, message):
    (tmp_path / filename).parent.mkdir(exist_ok=True)
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_image_set(tmp_path / filename.split("/")[0], None, PREPROCESSING, requires_labels=True)


def test_image_directory_with_parquet_file_remains_a_directory(tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    (tmp_path / "features.parquet").touch()
    assert parse_source(str(tmp_path)).source_type == "directory"


def test_label_minus_one_marks_outliers(tmp_path):
    train_path = save_npz(tmp_path, "train", image=255 - IMAGES, label=LABELS)
    path = str(save_npz(tmp_path, "mixed", image=IMAGES, label=np.where(np.arange(12) < 4, -1, LABELS)))
    splits = load_splits(DataSettings(str(train_path), PREPROCESSING, path, far=path))
    assert splits.test.labels.tolist() == LABELS[4:].tolist()
    for name in ("unknown", "mixed"):
        np.testing.assert_array_equal(splits.outliers[name].images.images[:], IMAGES[:4])
    np.testing.assert_array_equal(load_image_set(path, None, PREPROCESSING, requires_labels=False).images, IMAGES[4:])


@pytest.mark.parametrize(
    ("train_values", "test_values", "expected"),
    [
        (["a", "b", "c"], [1, 2, 3], "offset of 1"),
        ([0, 1, 2], [1, 2, 3], "offset of 1"),
        ([1, 2, 3], [0, 1, 2], "offset of -1"),
        ([1, 2, 3], ["a", "b", "c"], "offset of -1"),
        ([0, 1, 2], [2, 3, 4], "offset of 2"),
        (["a", "b", "c"], [0, 2, 5], "no class names"),
        ([0, 1, 2], ["b", "c", "c"], "lacks: b; c"),
        (["a", "b", "c"], [0, 1, 2], "a b c"),
        (["1", "2", "3"], [0, 1, 2], "1 2 3"),
        (["01", "02", "03"], [1, 2, 3], "01 02 03"),
        (["0", "10", "2"], [0, 2, 77], "0 2"),
    ],
)
def test_test_labels_match_training_classes_or_raise(tmp_path, train_values, test_values, expected):
    train_path = save_npz(tmp_path, "train", image=255 - IMAGES, label=np.array(train_values)[LABELS])
    test_path = save_npz(tmp_path, "test", image=IMAGES, label=np.array(test_values)[LABELS])
    settings = DataSettings(str(train_path), PREPROCESSING, str(test_path), near_copies=False)
    if expected.startswith(("offset", "no ", "lacks")):
        with pytest.raises(InputError, match=expected):
            load_splits(settings)
    else:
        splits = load_splits(settings)
        assert [splits.class_names[label] for label in splits.test.labels] == expected.split() * 4


@pytest.mark.parametrize("lazy_names", [(), ("first", "second")])
def test_read_arrays_converts_bfloat16_to_float32(tmp_path, lazy_names):
    values = np.random.default_rng(0).normal(size=(50, 7)).astype(ml_dtypes.bfloat16)
    for array in read_arrays(save_npz(tmp_path, first=values, second=values), lazy_names).values():
        np.testing.assert_array_equal(array[:], values.astype(np.float32), strict=True)
