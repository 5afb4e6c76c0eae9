"""CPU time and peak memory of loading each source format, at 50,000 and 500,000 images of 32×32 pixels.

  python experiments/readers.py --output=experiments/results/readers.json [--formats npz npy]

Each source is generated, then listed and scanned as a training set in a new process, with memory_mb=64 so that both
sizes stream. Figures exclude the imports of maha_jax. Formats that are not named keep their figures in the output.
"""

import argparse
import io
import multiprocessing
import os
import resource
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from maha_jax.base.files import read_json, write_json
from maha_jax.data.loading import load_source
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.sources import parse_source

IMAGE_SIZE = 32
CLASS_COUNT = 10
MEMORY_LIMIT = 64 * 2**20


def encode_png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def write_npz(directory, images, labels):
    np.savez(directory / "data.npz", image=images, label=labels)
    return directory / "data.npz"


def write_float_npz(directory, images, labels):
    """Keras's names, with float16 pixels from 0 to 1, channels first, and one-hot labels."""
    pixels = (np.arange(256) / 255).astype(np.float16)[np.ascontiguousarray(images.transpose(0, 3, 1, 2))]
    np.savez(directory / "data.npz", x_train=pixels, y_train=np.eye(CLASS_COUNT, dtype=np.float32)[labels])
    return directory / "data.npz"


def write_npy(directory, images, labels):
    np.save(directory / "images.npy", images)
    np.save(directory / "labels.npy", labels)
    return directory / "images.npy"


def write_cifar(directory, images, labels):
    with tarfile.open(directory / "cifar-10-binary.tar.gz", "w:gz", compresslevel=0) as archive:
        for number, rows in enumerate(np.array_split(np.arange(len(images)), 5), 1):
            planes = images[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
            content = np.column_stack([labels[rows].astype(np.uint8), planes]).tobytes()
            member = tarfile.TarInfo(f"cifar-10-batches-bin/data_batch_{number}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return directory / "cifar-10-binary.tar.gz"


def write_svhn(directory, images, labels):
    import scipy.io

    arrays = {"X": np.moveaxis(images, 0, 3), "y": np.where(labels == 0, 10, labels)[:, None]}
    scipy.io.savemat(directory / "train_32x32.mat", arrays)
    return directory / "train_32x32.mat"


def write_parquet(directory, images, labels):
    """PNG files in one shard, with the library's default row groups of up to a million rows."""
    import pyarrow.parquet

    column = pyarrow.array({"bytes": encode_png(image), "path": ""} for image in images)
    pyarrow.parquet.write_table(pyarrow.table({"image": column, "label": labels}), directory / "train.parquet")
    return directory / "train.parquet"


def write_png_files(directory, images):
    """Return the files' paths, relative to `directory`."""
    paths = [f"images/{index // 1000}/{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(encode_png(image))
    return paths


def write_image_list(directory, images, labels):
    rows = zip(write_png_files(directory, images), labels, strict=True)
    (directory / "list.txt").write_text("".join(f"{path} {label}\n" for path, label in rows))
    return directory / "list.txt"


def write_metadata(directory, images, labels):
    rows = zip(write_png_files(directory, images), labels, strict=True)
    (directory / "metadata.csv").write_text("file_name,label\n" + "".join(f"{path},{label}\n" for path, label in rows))
    return directory


# Each writes images, uint8 [n, 32, 32, 3], and labels [n] under a directory, and returns the source's path.
FORMAT_WRITERS = {
    "npz": write_npz,
    "npz_float": write_float_npz,
    "npy": write_npy,
    "cifar": write_cifar,
    "svhn": write_svhn,
    "parquet": write_parquet,
    "image_list": write_image_list,
    "metadata": write_metadata,
}


def write_source(format_name, directory, image_count):
    images = np.random.default_rng(0).integers(256, size=(image_count, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    return FORMAT_WRITERS[format_name](directory, images, np.arange(image_count) % CLASS_COUNT)


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10  # Linux reports KiB


def measure_loading(path):
    start_seconds, start_megabytes = time.process_time(), get_peak_megabytes()
    image_set = load_source(parse_source(str(path)), ReadOptions(Preprocessing(IMAGE_SIZE), MEMORY_LIMIT))
    return {
        "cpu_seconds": round(time.process_time() - start_seconds, 1),
        "peak_megabytes": round(get_peak_megabytes() - start_megabytes),
        "fingerprint": image_set.fingerprint,
    }


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--formats", nargs="+", choices=FORMAT_WRITERS, default=list(FORMAT_WRITERS))
    parser.add_argument("--image_counts", nargs="+", type=int, default=[50_000, 500_000])
    flags = parser.parse_args()
    results = read_json(flags.output) if flags.output.exists() else {}
    for image_count in flags.image_counts:
        for format_name in flags.formats:
            with tempfile.TemporaryDirectory() as directory:
                os.environ["XDG_CACHE_HOME"] = f"{directory}/.cache"  # no scan is reused, and none is left
                path = call_in_new_process(write_source, format_name, Path(directory), image_count)
                results.setdefault(format_name, {})[str(image_count)] = call_in_new_process(measure_loading, path)
            write_json(flags.output, results)
    rows = [{"format": name, "images": count} | row for name in results for count, row in results[name].items()]
    print(tabulate(rows, headers="keys"))


if __name__ == "__main__":
    main()
