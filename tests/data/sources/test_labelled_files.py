"""Sources whose labels are in a text file: tables, Hugging Face's metadata, and OpenOOD's image lists."""

import json

import numpy as np
import pytest
from helpers import make_pattern_images, write_pattern_images
from PIL import Image

from maha_jax import InputError
from maha_jax.data.assignment.restore import SplitAssignment, TrainingSetMetadata
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.sources import get_reader, parse_source
from maha_jax.data.splits import DataSettings, load_image_set, load_splits

PREPROCESSING = Preprocessing(8)
IMAGES = make_pattern_images(12, 0)[0]
LABELS = np.arange(12)[::-1]  # as text, 10 and 11 would sort before 2


def list_source(path, requires_labels=True):
    source = parse_source(str(path))
    return get_reader(source).list_records(source, ReadOptions(PREPROCESSING, 0, requires_labels=requires_labels))


def get_label_names(records):
    return [records.class_names[label] for label in records.labels]


def write_table(directory, header, labels, encoding="utf-8"):
    lines = [header, *(f"{index}.png,{label}" for index, label in enumerate(labels))]
    (directory / "table.csv").write_text("\n".join(lines) + "\n", encoding)
    return directory / "table.csv"


def write_images(directory, paths):
    for path, image in zip(paths, IMAGES, strict=False):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / path)


def write_metadata(path, paths, labels, label_key="label"):
    rows = list(zip(paths, labels, strict=True))
    if path.suffix == ".jsonl":
        lines = [json.dumps({"file_name": name, "boxes": [1], label_key: label}) for name, label in rows]
    else:
        lines = [f"file_name,{label_key}", *(f"{name},{label}" for name, label in rows)]
    path.write_text("\n".join(lines))


def assert_matches_npz(source, directory):
    np.savez(directory / "control.npz", image=IMAGES, label=LABELS)
    image_set, expected_set = (
        load_image_set(path, None, PREPROCESSING, requires_labels=True) for path in (source, directory / "control.npz")
    )
    assert (image_set.fingerprint, image_set.class_names) == (expected_set.fingerprint, expected_set.class_names)


@pytest.mark.parametrize(
    ("header", "labels", "message"),
    [
        ("path,label", ["Juice", "Milk, whole", "Milk, skimmed"], "line 3: the row has 3 cells"),
        ("path,label,", ["Juice,", "Milk, whole"], "line 3: the row has 3 cells"),
        ("path,label,group", ["Juice,", "Milk, whole,"], "line 3: the row has 4 cells"),
        ("path,label", ["nut", '"5 inch', "bolt"], "line 3: a quote"),
        ("path,label,remark", ['nut,"bent', 'bolt,"bent', "nut,"], "line 2: a quote"),
        ("path,label", ['"5 inch', *["bolt"] * 20_000], "line 2: a quote"),
        ("path,patient_id", ["p1", "p2"], "which column .* holds the labels"),
        ("file_name,text", ["A cat", "A dog"], "which column .* holds the labels"),
    ],
)
def test_ambiguous_table_raises(tmp_path, header, labels, message):
    with pytest.raises(InputError, match=message):
        list_source(write_table(tmp_path, header, labels))


@pytest.mark.parametrize(
    ("header", "cells", "expected_labels"),
    [
        ("path,label", ["10", "10.000", "010", "1e1"], ["10", "10.000", "010", "1e1"]),
        ("path,label", ["nut", "#N/A", "#DIV/0!", "NA", "nan", "", "None", "#8"], ["nut", "None", "#8"]),
        ("path,label", ['"Milk, whole"', '"5"" bolt"', '6" bolt'], ["Milk, whole", '5" bolt', '6" bolt']),
        ("path,label,remark", ['nut,"two\nlines",', "bolt,,"], ["nut", "bolt"]),
        ("path,label", ["1", "2\nTotal,3"], ["1", "2"]),
        ("Datei,Klasse", ["nut", "bolt"], ["nut", "bolt"]),
        ("image,species", ["cat", "dog"], ["cat", "dog"]),
    ],
)
def test_table_labels_are_text(tmp_path, header, cells, expected_labels):
    assert get_label_names(list_source(write_table(tmp_path, header, cells)).splits["train"]) == expected_labels


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "crème Größe maçã ações blåbær 5µm"), ("utf-8", "猫 狗 鸟"), ("utf-16", "да нет")]
)
def test_table_decodes_supported_encoding(tmp_path, encoding, text):
    listing = list_source(write_table(tmp_path, "path,label", text.split(), encoding))
    assert get_label_names(listing.splits["train"]) == text.split()


@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1251", "болт"), ("cp1251", "да"), ("cp1250", "podkładka"), ("cp1254", "kuş"), ("gbk", "合格")],
)
def test_table_in_other_code_page_raises(tmp_path, encoding, label):
    with pytest.raises(InputError, match="as UTF-8"):
        list_source(write_table(tmp_path, "path,label", [label, "nut"], encoding))


@pytest.mark.parametrize("directory", ["/home/alice/photos/", "C:\\Users\\alice\\photos\\", "\\\\nas\\alice\\photos\\"])
def test_table_listing_has_no_absolute_path(tmp_path, directory):
    write_images(tmp_path, ["0.png"])
    (tmp_path / "table.csv").write_text(f"path,label\n0.png,nut\n{directory}1.png,\n{directory}2.png,nut\n")
    image_set = load_image_set(tmp_path / "table.csv", None, PREPROCESSING, requires_labels=True)
    assert "alice" not in repr((image_set.notes, image_set.unreadable))
    assert [note.items for note in image_set.notes] == [("line 3 (1.png)",)]


@pytest.mark.parametrize("filename", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("path_format", ["{0}.png", "part_{1}/{0}.png"])
def test_metadata_matches_npz(tmp_path, filename, path_format):
    paths = [path_format.format(index, index % 2) for index in range(12)]
    write_images(tmp_path / "data", paths)
    write_metadata(tmp_path / "data" / filename, paths, LABELS.astype(float if "part" in path_format else int).tolist())
    assert_matches_npz(tmp_path / "data", tmp_path)
    assert list_source(tmp_path / "data", requires_labels=False).splits["train"].paths.tolist() == paths


@pytest.mark.parametrize("has_file_per_split", [True, False])
def test_metadata_splits_follow_directories(tmp_path, has_file_per_split):
    paths = [f"{split_name}/00/{index}.png" for split_name in ("train", "validation", "test") for index in range(2)]
    write_images(tmp_path, [*paths, "train/00/unlisted.png"])
    if has_file_per_split:
        for split_name in ("train", "validation", "test"):
            write_metadata(tmp_path / split_name / "metadata.jsonl", ["00/0.png", "00/1.png"], "ba")
    else:
        write_metadata(tmp_path / "metadata.csv", paths, "bababa")
    listing = list_source(tmp_path)
    assert listing.splits["calibration"].paths.tolist() == paths[2:4]
    assert [get_label_names(records) for records in listing.splits.values()] == [["b", "a"]] * 3
    assert listing.notes[1].items == ("train/00/unlisted.png",)


def test_metadata_without_labels_never_makes_shards_classes(tmp_path):
    for name, paths in {"classes": ["cat/0.png", "dog/1.png"], "shards": ["part_0/0.png", "part_1/1.png"]}.items():
        write_images(tmp_path / name, paths)
        write_metadata(tmp_path / name / "metadata.csv", paths, ["A cat", "A dog"], label_key="text")
    assert list_source(tmp_path / "classes").splits["train"].class_names == ("cat", "dog")
    with pytest.raises(InputError, match="holds the labels"):
        list_source(tmp_path / "shards")


def test_training_directory_without_metadata_raises(tmp_path):
    write_images(tmp_path, ["part_0/0.png", "part_1/0.png"])
    write_metadata(tmp_path / "part_0/metadata.csv", ["0.png"], ["cat"])
    with pytest.raises(InputError, match="part_1/ has no such file"):
        list_source(tmp_path)


@pytest.mark.parametrize(
    ("root", "is_root_given"),
    [("images_classic", False), ("images_largescale", False), ("benchmark_imglist/set", False), ("other", True)],
)
def test_image_list_matches_npz(tmp_path, root, is_root_given):
    paths = [f"set/photo {index} of 12.png" for index in range(12)]
    write_images(tmp_path / root, paths)
    list_path = tmp_path / "benchmark_imglist/set/train.txt"
    list_path.parent.mkdir(parents=True, exist_ok=True)
    list_path.write_text("".join(f"{path} {label}\r\n" for path, label in zip(paths, LABELS, strict=True)), "utf-8-sig")
    if is_root_given:
        with pytest.raises(InputError, match=r"train\.txt:ROOT"):
            list_source(list_path)
    assert_matches_npz(str(parse_source(f"{list_path}:{tmp_path / root}")) if is_root_given else list_path, tmp_path)


def test_image_list_of_outliers_needs_no_labels(tmp_path):
    write_images(tmp_path, ["b.png", "a.png"])
    (tmp_path / "near.txt").write_text("b.png -1\na.png\n")
    assert list_source(tmp_path / "near.txt", requires_labels=False).splits["train"].paths.tolist() == [
        "b.png",
        "a.png",
    ]
    with pytest.raises(InputError, match="line 2: expected a path and an integer label"):
        list_source(tmp_path / "near.txt")


def test_image_list_with_two_roots_raises(tmp_path):
    write_images(tmp_path, ["images_classic/0.png", "images_largescale/0.png"])
    (tmp_path / "test.txt").write_text("0.png 0\n")
    with pytest.raises(InputError, match="more than one directory"):
        list_source(tmp_path / "test.txt")


@pytest.mark.parametrize(
    ("header", "cells", "released_names"),
    [
        ("path,label", ["1.0", "2.0", "3"], ["1", "2", "3"]),
        ("path,label", ["#N/A", "bolt", "nut"], ["#N/A", "bolt", "nut"]),
        ("path,label", ["Juice", "Milk, whole", "Tea"], ["Juice", "Milk", "Tea"]),
        ("path,patient_id", ["p1", "p2", "p3"], ["p1", "p2", "p3"]),
        ("file_name,label", ["x", "y", "z"], None),  # as metadata.csv, which was ignored
    ],
)
def test_released_run_keeps_its_labels(tmp_path, header, cells, released_names):
    write_pattern_images(tmp_path / "data", 9, 0)
    rows = [f"{'abc'[index % 3]}/{index}.png,{cells[index % 3]}" for index in range(9)]
    table_path = tmp_path / "data" / ("table.csv" if released_names else "metadata.csv")
    expected_set = load_image_set(tmp_path / "data", None, PREPROCESSING, requires_labels=True)
    table_path.write_text("\n".join([header, *rows]))
    class_names = tuple(released_names or "abc")
    metadata = TrainingSetMetadata(class_names, expected_set.fingerprint, None, SplitAssignment((), ()))
    settings = DataSettings(str(table_path if released_names else table_path.parent), PREPROCESSING, holdout=0)
    splits = load_splits(settings, metadata)
    assert (splits.class_names, splits.train.fingerprint) == (class_names, expected_set.fingerprint)
