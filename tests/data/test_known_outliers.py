import numpy as np
import pytest
from helpers import make_frame
from PIL import Image

from maha_jax import InputError
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import DataSettings, load_splits


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads splits from files of frames, where each file has its own seeds."""
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(["train", "test", "near", "known", "extra"]):
        frames = [make_frame(6 * index + offset) for offset in range(6)]
        np.savez(name, image=frames, label=np.arange(6) % 2, class_names=["a", "b"])
    return lambda **keys: load_splits(
        DataSettings("train.npz", Preprocessing(48, "whole"), "test.npz", near="near.npz", **keys)
    )


def test_known_outliers_concatenate_sources_without_labels(load):
    splits = load(train_outliers="known.npz,extra.npz", val_outliers="extra.npz")
    assert (len(splits.train_outliers), splits.train_outliers.labels, splits.val_outliers.labels) == (12, None, None)
    np.testing.assert_array_equal(splits.train_outliers.images[np.arange(6, 12)], splits.val_outliers.images)
    assert list(splits.outliers) == ["near"]


@pytest.mark.parametrize("key", ["train_outliers", "val_outliers"])
@pytest.mark.parametrize(("seed", "set_name"), [(1, "train"), (7, "id"), (13, "near")])
def test_known_outlier_in_another_set_raises(load, tmp_path, key, seed, set_name):
    np.savez("exact", image=[make_frame(50), make_frame(seed)])
    with pytest.raises(InputError, match=rf"data.{key}: .* shares 1 images with the set '{set_name}': #1 = #1"):
        load(**{key: "exact.npz"})
    (tmp_path / "other").mkdir()
    Image.fromarray(make_frame(seed)).save("other/resaved.jpg", quality=80)
    with pytest.raises(InputError, match=rf"'{set_name}': resaved.jpg = #1"):
        load(**{key: "other"})


def test_shifted_set_matches_classes_by_name_and_excludes_other_images(load):
    frames = [make_frame(seed) for seed in (60, 61, 62, 0)]
    np.savez("id", image=frames, label=[0, 1, 2, 1], class_names=["b", "a", "c"])
    splits = load(shifted="id.npz,extra.npz")
    assert list(splits.shifted) == ["shifted/id_2", "shifted/extra"]
    assert splits.shifted["shifted/id_2"].labels.tolist() == [1, 0]
    np.savez("unlabelled", image=frames)
    with pytest.raises(InputError, match="has no labels"):
        load(shifted="unlabelled.npz")
