import shutil
import unicodedata

import numpy as np
import pytest
from helpers import make_pattern_images, write_pattern_images
from PIL import Image

from maha_jax import InputError
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.sources.walk import find_image_files
from maha_jax.data.splits import DataSettings, load_image_set, load_splits

COLOUR_IMAGE = Image.fromarray(np.random.default_rng(0).integers(4, size=(12, 20, 3), dtype=np.uint8) * 85)
GREY_IMAGE = COLOUR_IMAGE.convert("L")
GREY_16_BIT_IMAGE = Image.fromarray(np.asarray(GREY_IMAGE).astype(np.uint16) * 257)
PREPROCESSING = Preprocessing(8)


def make_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def load_directory_splits(directory, **settings):
    return load_splits(DataSettings(str(directory), PREPROCESSING, **settings))


def get_distinct_images(images):
    return {image.tobytes() for image in images}


@pytest.mark.parametrize(
    ("filename", "image", "save_options", "expected_image"),
    [
        ("upper.PNG", COLOUR_IMAGE, {}, COLOUR_IMAGE),
        ("wrong.jpg", COLOUR_IMAGE, {"format": "BMP"}, COLOUR_IMAGE),
        ("no_suffix", COLOUR_IMAGE, {"format": "PNG"}, COLOUR_IMAGE),
        ("猫.webp", COLOUR_IMAGE, {"lossless": True}, COLOUR_IMAGE),
        ("grey.png", GREY_IMAGE, {}, GREY_IMAGE.convert("RGB")),
        ("palette.gif", COLOUR_IMAGE.quantize(64), {}, COLOUR_IMAGE.quantize(64).convert("RGB")),
        ("opaque.png", COLOUR_IMAGE.convert("RGBA"), {}, COLOUR_IMAGE),
        ("transparent.png", Image.new("RGBA", (9, 9), (200, 0, 0, 0)), {}, Image.new("RGB", (9, 9), "white")),
        ("cmyk.tif", COLOUR_IMAGE.convert("CMYK"), {}, COLOUR_IMAGE),
        ("16_bit.png", GREY_16_BIT_IMAGE, {}, GREY_IMAGE),
        ("16_bit.pgm", GREY_16_BIT_IMAGE, {}, GREY_IMAGE),
        (
            "rotated.png",
            COLOUR_IMAGE.transpose(Image.Transpose.ROTATE_90),
            {"exif": make_rotation_exif()},
            COLOUR_IMAGE,
        ),
    ],
)
def test_scan_is_independent_of_file_format(tmp_path, filename, image, save_options, expected_image):
    image.save(tmp_path / filename, **save_options)
    image_set = load_image_set(tmp_path, None, PREPROCESSING, requires_labels=False)
    np.testing.assert_array_equal(image_set.images, [decode_image(expected_image, PREPROCESSING)])


def test_scan_ignores_system_files_and_reports_unreadable_images(tmp_path):
    write_pattern_images(tmp_path, 9, 0)
    expected_fingerprint = load_image_set(tmp_path, None, PREPROCESSING, requires_labels=True).fingerprint
    for name in (".DS_Store", "a/._0.png", "a/Thumbs.db", "notes.txt", "__MACOSX/a/0.png", "b/phone.HEIC"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "b/corrupt.jpg").write_bytes(b"\xff\xd8\xffjunk")
    (tmp_path / "c" / "nested").mkdir()
    (tmp_path / "c" / "8.png").rename(tmp_path / "c" / "nested" / "8.png")
    (tmp_path / "c" / "loop").symlink_to(tmp_path)
    image_set = load_image_set(tmp_path, None, PREPROCESSING, requires_labels=True)
    assert (image_set.fingerprint, image_set.class_names) == (expected_fingerprint, ("a", "b", "c"))
    assert [entry.split(":")[0] for entry in image_set.unreadable] == ["b/corrupt.jpg", "b/phone.HEIC"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_decode_checks_pixel_limit_from_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 13000 13000 255\n")
    with pytest.raises(InputError, match="exceeds the limit"):
        decode_image(tmp_path / "huge.ppm", PREPROCESSING)


def test_classes_match_by_name_between_splits(tmp_path):
    write_pattern_images(tmp_path / "Train", 9, 0, class_names=("a", "b", "é"))
    write_pattern_images(tmp_path / "val", 9, 1, class_names=("a", "b", unicodedata.normalize("NFD", "é")))
    shutil.rmtree(tmp_path / "val" / "a")
    assert load_directory_splits(tmp_path).test.labels.tolist() == [1, 1, 1, 2, 2, 2]


def test_val_split_calibrates_if_test_split_exists(tmp_path):
    for seed, split_name in enumerate(("train", "val", "test")):
        write_pattern_images(tmp_path / split_name, 9, seed)
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "val/a/leak.png")
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/a/trained.png")
    shutil.copy(tmp_path / "val/a/0.png", tmp_path / "test/a/leak.png")
    splits = load_directory_splits(tmp_path)
    unseen_images = splits.test.images[splits.calibration.unseen_mask]
    assert len(splits.test) == 10
    assert get_distinct_images(splits.calibration.images.images) == get_distinct_images(make_pattern_images(9, 1)[0])
    assert get_distinct_images(unseen_images) == get_distinct_images(make_pattern_images(9, 2)[0])


def test_exact_duplicates_share_a_split(tmp_path):
    write_pattern_images(tmp_path, 60, 0)
    for path in list(tmp_path.rglob("*.png")):
        Image.open(path).save(path.with_name(f"copy of {path.stem}.bmp"))
    splits = load_directory_splits(tmp_path)
    unseen_images = splits.test.images[splits.calibration.unseen_mask]
    subsets = list(map(get_distinct_images, (splits.train.images, splits.calibration.images.images, unseen_images)))
    assert list(map(len, subsets)) == [42, 9, 9]
    assert len(set.union(*subsets)) == 60
    assert np.bincount(splits.test.labels).tolist() == [12, 12, 12]


def test_unlabelled_test_split_is_ignored(tmp_path):
    write_pattern_images(tmp_path / "train", 30, 0)
    (tmp_path / "test").mkdir()
    COLOUR_IMAGE.save(tmp_path / "test" / "0.png")
    splits = load_directory_splits(tmp_path)
    assert (len(splits.train), len(splits.test)) == (21, 9)


def test_class_may_be_named_train(tmp_path):
    write_pattern_images(tmp_path, 12, 0, class_names=("car", "plane", "train"))
    assert load_directory_splits(tmp_path).class_names == ("car", "plane", "train")


def test_load_splits_raises_for_unusable_directories(tmp_path):
    write_pattern_images(tmp_path, 30, 0)
    with pytest.raises(InputError, match="needs at least 19 distinct held-out images to calibrate on, and there are 9"):
        load_directory_splits(tmp_path, min_calibration_count=19)
    COLOUR_IMAGE.save(tmp_path / "unlabelled.png")
    with pytest.raises(InputError, match="outside its class directories"):
        load_directory_splits(tmp_path, min_calibration_count=19)
    (tmp_path / "rare").mkdir()
    (tmp_path / "unlabelled.png").rename(tmp_path / "rare" / "only.png")
    with pytest.raises(InputError, match="rare is too small to split"):
        load_directory_splits(tmp_path, min_calibration_count=19)


def write_files(directory, paths):
    for path in map(directory.joinpath, paths.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        COLOUR_IMAGE.save(path) if path.suffix == ".png" else path.write_text("0")


@pytest.mark.parametrize(
    "paths",
    [
        "train/images/0.png train/labels/0.txt valid/images/1.png valid/labels/1.txt",
        "images/train/0.png labels/train/0.txt images/val/1.png labels/val/1.txt",
        "images/day/0.png labels/day/0.txt images/night/1.png labels/night/1.txt",
        "obj_train_data/0.png obj_train_data/0.txt",
        "VOC2012/JPEGImages/0.png VOC2012/SegmentationClass/0.png VOC2012/Annotations/0.xml",
        "train2017/0.png val2017/1.png annotations/instances_train2017.json",
        "train2017/0.png annotations/instances_train2017.json",
        "train/0.png train/_annotations.coco.json",
        "training/image_2/0.png training/label_2/0.txt",
    ],
)
def test_detection_set_raises(tmp_path, paths):
    write_files(tmp_path, paths)
    with pytest.raises(InputError, match="is an object detection set"):
        load_directory_splits(tmp_path)
    assert len(load_image_set(tmp_path, None, PREPROCESSING, requires_labels=False)) == paths.count(".png")


def test_image_directory_beside_table_raises(tmp_path):
    write_files(tmp_path, "images/0.png labels.csv")
    with pytest.raises(InputError, match=r"in a table \(labels.csv\), give that file"):
        load_directory_splits(tmp_path)


@pytest.mark.parametrize(
    ("paths", "expected_names"),
    [
        ("Images/pug/0.png Images/collie/1.png Annotation/pug/0.xml Annotation/collie/1.xml", ("collie", "pug")),
        ("good/0.png good/0.json log.csv", ("good",)),
        ("coconut/0.png coconut/camera.json", ("coconut",)),
    ],
)
def test_class_directories_may_have_annotations(tmp_path, paths, expected_names):
    write_files(tmp_path, paths)
    assert load_image_set(tmp_path, None, PREPROCESSING, requires_labels=True).class_names == expected_names


def test_find_image_files_enters_output_directories_except_figures(tmp_path):
    write_files(tmp_path, "0.png day/1.png day/figures/roc.png day/night/2.png figures/3.png")
    (tmp_path / "day/model.json").write_text('{"format_version": 3}')
    assert [path.name for path in find_image_files(tmp_path)] == ["0.png", "1.png", "2.png", "3.png"]
