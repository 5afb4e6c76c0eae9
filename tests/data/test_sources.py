import io
import zipfile

import numpy as np
import pytest
from helpers import make_pattern_images
from PIL import Image

from maha_jax import InputError
from maha_jax.base import array_files, files
from maha_jax.data.outliers import name_outlier_sets, parse_outlier_sources
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.records import Source
from maha_jax.data.sources import get_reader, parse_source
from maha_jax.data.splits import DataSettings, load_splits

IMAGES, LABELS = make_pattern_images(12, 0)


def load_npz_splits(tmp_path, train_arrays=None, test_arrays=None):
    for name, images, arrays in (("train", IMAGES, train_arrays), ("test", 255 - IMAGES, test_arrays)):
        np.savez(tmp_path / f"{name}.npz", **{"image": images, "label": LABELS} | (arrays or {}))
    return load_splits(DataSettings(str(tmp_path / "train.npz"), Preprocessing(8), str(tmp_path / "test.npz")))


@pytest.mark.parametrize(
    ("train_arrays", "test_arrays", "message"),
    [
        ({"image": IMAGES[:0], "label": LABELS[:0]}, None, "holds no images"),
        ({"image": IMAGES / 127.5 - 1}, None, "float64 pixels from -"),
        ({"image": IMAGES.reshape(12, -1)}, None, "channels last"),
        ({"label": LABELS[1:]}, None, "12 images but labels"),
        ({"label": LABELS - 1}, None, "label -1"),
        ({"label": LABELS + 0.5}, None, "whole numbers"),
        ({"label": np.ones((12, 3))}, None, "not one-hot"),
        (None, {"image": IMAGES}, "also a training image"),
        ({"class_names": ["a", "b"]}, None, "label 2, outside"),
        ({"class_names": np.array(["a", None, 3], object)}, None, "not a readable"),
        (None, {"label": LABELS + 3}, "lacks: 3; 4; 5"),
        ({"class_names": list("abc")}, {"class_names": list("xyz")}, "lacks: x; y; z"),
    ],
)
def test_npz_raises_for_malformed_arrays(tmp_path, train_arrays, test_arrays, message):
    with pytest.raises(InputError, match=message):
        load_npz_splits(tmp_path, train_arrays, test_arrays)


def test_npz_matches_classes_by_name_and_accepts_other_label_dtypes(tmp_path):
    splits = load_npz_splits(
        tmp_path,
        {"class_names": list("abc"), "label": LABELS[:, None].astype(float)},
        {"class_names": [b"c", b"b", b"a"], "label": (2 - LABELS).astype(np.uint8)},
    )
    assert splits.test.labels.tolist() == splits.train.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("values", "expected_names"), [([1, 2, 3], "1 2 3"), ([2, 10, 200], "2 10 200"), (list("xyz"), "x y z")]
)
def test_npz_classes_are_distinct_label_values(tmp_path, values, expected_names):
    splits = load_npz_splits(tmp_path, *[{"label": np.array(values)[LABELS]}] * 2)
    assert (splits.class_names, splits.test.labels.tolist()) == (tuple(expected_names.split()), LABELS.tolist())


@pytest.mark.parametrize("truncation_index", [0, 10, -30])
def test_read_arrays_raises_for_truncated_file(tmp_path, truncation_index):
    np.savez(tmp_path / "truncated.npz", image=IMAGES)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "truncated.npz").read_bytes()[:truncation_index])
    with pytest.raises(InputError, match=r"truncated\.npz is not a readable"):
        array_files.read_arrays(tmp_path / "truncated.npz")


def test_read_arrays_raises_above_expansion_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "MAX_EXPANDED_BYTES", 2**20)
    np.savez_compressed(tmp_path / "big.npz", image=np.zeros(2**21, np.uint8))
    with pytest.raises(InputError, match="past the limit"):
        array_files.read_arrays(tmp_path / "big.npz")


def test_read_arrays_raises_for_oversized_header_shape(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (2**50,)})
    with zipfile.ZipFile(tmp_path / "oversized.npz", "w") as archive:
        archive.writestr("image.npy", header.getvalue())
    with pytest.raises(InputError, match="not a readable"):
        array_files.read_arrays(tmp_path / "oversized.npz")


def test_atomic_write_keeps_old_file_on_failure(tmp_path):
    files.write_json(tmp_path / "a.json", 1)
    with pytest.raises(OSError, match="disk"), files.atomic_write(tmp_path / "a.json") as file:
        file.write(b"half")
        raise OSError("disk")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.json", "1\n")]


@pytest.mark.parametrize(("width", "height"), [(100, 64), (47, 131), (20, 20)])
def test_decode_resizes_short_side_then_crops_centre(width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    resized = image.resize([32 * side // min(width, height) for side in image.size], Image.Resampling.BILINEAR)
    left, top = (round((side - 32) / 2) for side in resized.size)
    expected = np.asarray(resized.crop((left, top, left + 32, top + 32)), int)
    assert np.abs(decode_image(image, Preprocessing(32)) - expected).max() <= 1


def test_parse_source_and_outlier_set_names():
    assert parse_source("cifar100:test[:10%]+train[5:9]") == Source("tfds", "cifar100", "test[:10%]+train[5:9]")
    set_names = [get_reader(source).get_set_name(source.location) for source in parse_outlier_sources("paper", "far")]
    assert set_names == ["svhn_cropped", "places365_small", "isun", "lsun_crop", "dtd"]
    sources_by_group = {
        "near": parse_outlier_sources("near.npz", "near"),
        "far": parse_outlier_sources("a/x.npz, b/x.npz,far.npz", "far"),
    }
    assert list(name_outlier_sets(sources_by_group)) == ["near", "x", "x_2", "far_2"]
    with pytest.raises(InputError, match="name with a split"):
        parse_source("cifar100")


def test_digit_sets_are_disjoint():
    splits = load_splits(DataSettings("digits:train", Preprocessing(8), "digits:test", near="digits_held_out"))
    image_sets = [splits.train, splits.test, splits.outliers["digits_held_out"].images]
    assert (
        len({image.tobytes() for image_set in image_sets for image in image_set.images})
        == sum(map(len, image_sets))
        == 1797
    )
    assert splits.class_names == tuple("012345")
