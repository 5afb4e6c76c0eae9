from dataclasses import replace

import numpy as np
import pytest
from helpers import make_frame, make_pattern_images, write_pattern_images
from PIL import Image

from maha_jax import InputError
from maha_jax.data.assignment import get_split_columns, select_held_out_mask
from maha_jax.data.assignment.groups import assign_group_ids
from maha_jax.data.assignment.restore import TrainingSetMetadata
from maha_jax.data.migrations import group_exact_duplicates
from maha_jax.data.outliers import parse_outlier_sources
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import DataSettings, build_absolute_source_overrides, load_image_set, load_splits, splits_of

PREPROCESSING = Preprocessing(48, "whole")


def load_source_splits(source, metadata=None, holdout=0, **settings):
    return load_splits(DataSettings(str(source), PREPROCESSING, holdout=holdout, **settings), metadata)


def write_frames(root, seeds, frame_indices):
    for seed in seeds:
        class_directory = root / "ab"[seed % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in frame_indices:
            Image.fromarray(make_frame(seed, index)).save(class_directory / f"{seed}_{index}.jpg", quality=90)


@pytest.mark.parametrize("leaf_size", [2048, 12])
def test_near_duplicates_share_a_split_in_any_order_and_label_conflicts_train(monkeypatch, leaf_size):
    monkeypatch.setattr("maha_jax.data.assignment.near_duplicates._LEAF_SIZE", leaf_size)
    images = [make_frame(index // 3, index % 3) for index in range(27)]
    labels = [index // 3 % 2 for index in range(26)] + [1]
    settings = DataSettings("", PREPROCESSING, holdout=0.5)
    splits = splits_of(images, labels, None, settings)
    test_mask = np.isin(np.arange(27), splits.test.record_indices)
    assert (test_mask.reshape(9, 3) == test_mask[::3, None]).all()
    assert (test_mask.sum(), test_mask[-1]) == (12, False)
    assert len(np.unique(splits.calibration.images.record_indices // 3)) == len(splits.calibration.images)
    assert "#24 = #25 = #26" in splits.notes[0]
    reversed_splits = splits_of(images[::-1], labels[::-1], None, settings)
    assert sorted(26 - reversed_splits.test.record_indices) == splits.test.record_indices.tolist()
    with pytest.raises(InputError, match=r"at least 19 distinct held-out images.*there are 4"):
        splits_of(images, labels, None, settings._replace(min_calibration_count=19))


def test_image_with_small_defect_has_separate_group():
    defective_image = make_frame(0)
    defective_image[40:46, 40:46] = 0
    image_set = load_image_set([make_frame(0), defective_image], None, PREPROCESSING, requires_labels=False)
    assert sorted(assign_group_ids([image_set])[0].group_ids) == [0, 1]


def test_predefined_splits_exclude_near_duplicates_and_unknown_classes(tmp_path):
    write_frames(tmp_path / "train", range(6), [0])
    write_frames(tmp_path / "val", range(5, 10), [1])
    (tmp_path / "val/new").mkdir()
    Image.fromarray(make_frame(99)).save(tmp_path / "val/new/0.png")
    splits = load_source_splits(tmp_path, min_calibration_count=3)
    set_sizes = {name: len(image_set) for name, image_set in splits.get_image_sets().items()}
    assert set_sizes == {"train": 6, "id": 4, "calibration": 0, "unknown": 1}
    assert "val/b/5_1.jpg = train/b/5_0.jpg" in "".join(splits.notes)


def test_load_splits_derives_released_holdout(tmp_path):
    write_frames(tmp_path / "photos", range(8), range(3))
    write_frames(tmp_path / "later", range(8, 12), [0])
    image_set = group_exact_duplicates(load_source_splits(tmp_path / "photos").train)
    held_out_mask = select_held_out_mask(get_split_columns(image_set), 0.3, image_set.class_names)
    metadata = TrainingSetMetadata(("a", "b"), image_set.take(~held_out_mask).fingerprint, None)
    splits = load_source_splits(tmp_path / "photos", metadata, holdout=0.3, test=str(tmp_path / "later"))
    assert splits.train.fingerprint == metadata.fingerprint
    with pytest.raises(InputError, match=r"different data.*4 training images, not 16"):
        load_source_splits(tmp_path / "later", metadata)


@pytest.mark.parametrize(
    ("train_path", "test_path"),
    [
        ("training_set", "test_set"),
        ("x/Training", "x/valid"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets_train", "pets_test"),
    ],
)
def test_directory_recognises_alternative_split_names(tmp_path, train_path, test_path):
    write_pattern_images(tmp_path / train_path, 9, 0)
    write_pattern_images(tmp_path / test_path, 6, 1)
    splits = load_source_splits(tmp_path)
    assert (splits.class_names, len(splits.train), len(splits.test)) == (("a", "b", "c"), 9, 6)


def test_directory_excludes_and_reports_runs_other_files_and_empty_directories(tmp_path):
    write_pattern_images(tmp_path, 9, 0)
    write_pattern_images(tmp_path / "runs/first", 3, 1)
    (tmp_path / "runs/first/config.json").write_text('{"format_version": 2}')
    (tmp_path / "empty").mkdir()
    (tmp_path / "a/clip.mp4").write_bytes(b"x")
    splits = load_source_splits(tmp_path)
    assert splits.class_names == ("a", "b", "c")
    assert [note.split(": ")[-1] for note in splits.notes] == ["runs/first.", "a/clip.mp4.", "empty."]


@pytest.mark.parametrize("mask_path", ["a/0_0.png", "a/0_0_mask.png", "masks/0_0.png"])
def test_directory_with_segmentation_mask_raises(tmp_path, mask_path):
    write_frames(tmp_path, range(4), [0])
    (tmp_path / mask_path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.tri(96, dtype=np.uint8) * 255).save(tmp_path / mask_path)
    with pytest.raises(InputError, match=f"{mask_path} for a/0_0.jpg"):
        load_source_splits(tmp_path)


@pytest.mark.parametrize(
    ("header", "delimiter", "encoding"),
    [("path,label", ",", "utf-8"), ("Our photos\r\nFile Name;Class", ";", "cp1252"), ("", "\t", "utf-16")],
)
def test_table_matches_equivalent_directory(tmp_path, header, delimiter, encoding):
    write_pattern_images(tmp_path, 9, 0, class_names="abé")
    rows = [f"{class_name}\\{index}.png{delimiter}{class_name}" for index, class_name in enumerate("abé" * 3)]
    (tmp_path / "labels.csv").write_bytes("\r\n".join([header, *rows, delimiter]).encode(encoding))
    splits = load_source_splits(tmp_path / "labels.csv")
    assert splits.class_names == ("a", "b", "é")
    assert splits.train.fingerprint == load_source_splits(tmp_path).train.fingerprint


def test_table_group_does_not_cross_splits(tmp_path):
    write_pattern_images(tmp_path, 9, 0, class_names="aaa")
    rows = [f"a/{index}.png,{index % 2},{index // 2},{'test' if index > 4 else 'train'}" for index in range(9)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group,split", *rows]))
    assert load_source_splits(tmp_path / "labels.csv").test.paths.tolist() == ["a/6.png", "a/7.png", "a/8.png"]


def test_intensity_range_is_fitted_to_training_images():
    images, labels = make_pattern_images(6, 0)
    images = images.astype(np.uint16) + 7000
    images[:, :2, :2] = 7000
    images[:, -2:, -2:] = 7255
    splits = splits_of(images, labels, None, DataSettings("", Preprocessing(8), holdout=0))
    assert splits.preprocessing.intensity_range == (7000, 7255)
    np.testing.assert_array_equal(splits.train.images, images - 7000)


def test_absolute_sources_survive_comma_in_working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "a, b"
    directory.mkdir()
    monkeypatch.chdir(directory)
    text = build_absolute_source_overrides(DataSettings("x.npz", PREPROCESSING, far="y.npz, z.npz"))["data.far"]
    locations = [source.location for source in parse_outlier_sources(text, "far")]
    assert locations == [str(directory / "y.npz"), str(directory / "z.npz")]


def test_load_splits_decodes_first_page_for_released_run(tmp_path):
    write_pattern_images(tmp_path, 9, 0)
    metadata = TrainingSetMetadata(("a", "b", "c"), load_source_splits(tmp_path).train.fingerprint, None)
    page = Image.open(tmp_path / "a/0.png").copy()
    page.save(tmp_path / "a/0.png", "TIFF", save_all=True, append_images=[page])
    assert len(load_source_splits(tmp_path).train) == 8
    assert len(load_source_splits(tmp_path, metadata).train) == 9


def test_load_splits_keeps_labels_of_run_with_empty_class(tmp_path):
    images, labels = make_pattern_images(6, 0)
    np.savez(tmp_path / "x.npz", image=images, label=labels + 1)
    fingerprint = replace(load_source_splits(tmp_path / "x.npz").train, labels=labels + 1).fingerprint
    splits = load_source_splits(tmp_path / "x.npz", TrainingSetMetadata(tuple("0123"), fingerprint, None))
    assert splits.train.labels.tolist() == [1, 2, 3] * 2


def test_val_split_given_as_calibration_source_does_not_test(tmp_path):
    write_pattern_images(tmp_path / "train", 9, 0)
    write_pattern_images(tmp_path / "val", 6, 1)
    splits = load_source_splits(tmp_path, calibration=str(tmp_path / "val"))
    assert (len(splits.test), np.bincount(splits.calibration.images.labels).tolist()) == (0, [2, 2, 2])


def test_directory_loads_single_class_with_non_utf8_name(tmp_path):
    write_pattern_images(tmp_path, 3, 0, class_names=["k\udce9"] * 3)
    image_set = load_image_set(tmp_path, None, PREPROCESSING, requires_labels=True)
    assert (image_set.class_names, image_set.labels.tolist()) == (("k\\xe9",), [0, 0, 0])
