import numpy as np
import pillow_heif
import tifffile
from helpers import make_pattern_images

from maha_jax.data.assignment.restore import TrainingSetMetadata
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.splits import DataSettings, load_splits, splits_of


def test_load_splits_restores_run_with_black_tiffs_and_excluded_heif_class(tmp_path):
    images, labels = make_pattern_images(30, 0)
    order = np.argsort(labels, kind="stable")
    images, labels = images[order], labels[order].astype(str)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        planes = np.moveaxis(image.astype(np.uint16) * 16, 2, 0)
        tifffile.imwrite(tmp_path / label / f"{index:02}.tif", planes, photometric="rgb", planarconfig="separate")
    for name in ("phone", "raw"):
        (tmp_path / name).mkdir()
    pillow_heif.from_bytes("RGB", (16, 16), bytes(768)).save(tmp_path / "phone" / "0.heic")
    (tmp_path / "raw" / "0.cr3").write_bytes(b"junk")

    settings = DataSettings(str(tmp_path), Preprocessing(images.shape[1]), near_copies=False)
    released = splits_of(images >> 4, labels, None, settings)  # Pillow kept the high byte
    metadata = TrainingSetMetadata(released.class_names, released.train.fingerprint, None, released.assignment)
    assert load_splits(settings, metadata).train.fingerprint == released.train.fingerprint
