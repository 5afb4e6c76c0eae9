"""Small synthetic data sets, and functions that run the commands and read their outputs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from fork_server import ForkedProcess
from PIL import Image

from maha_jax import LazyArray
from maha_jax.runs.checkpoints import read_latest_checkpoint
from maha_jax.runs.logs import read_log
from maha_jax.runs.run_directory import read_run

REPOSITORY_ROOT = Path(__file__).parent.parent
COLOURS = {"red": (150, 0, 0), "green": (0, 150, 0), "blue": (0, 0, 150), "yellow": (150, 150, 0), "grey": (70, 70, 70)}


def make_pattern_images(image_count, seed, size=8):
    """Return (noisy images [n, size, size, 3], labels [n]), where a label is the index of the brightest channel."""
    labels = np.arange(image_count) % 3
    images = np.random.default_rng(seed).integers(120, size=(image_count, size, size, 3), dtype=np.uint8)
    images[np.arange(image_count), ..., labels] += 130
    return images, labels


def write_pattern_images(directory, image_count, seed, class_names="abc"):
    """Write `make_pattern_images` as PNG files, in one subdirectory per class."""
    for index, (image, label) in enumerate(zip(*make_pattern_images(image_count, seed), strict=True)):
        class_directory = directory / class_names[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}.png")


def make_coloured_images(colour_names, images_per_class, seed):
    """Return (noisy images [n, 12, 16, 3], string labels [n]) for the space-separated `colour_names`."""
    labels = np.repeat(colour_names.split(), images_per_class)
    noise = np.random.default_rng(seed).integers(100, size=(len(labels), 12, 16, 3))
    colours = np.array([COLOURS[label] for label in labels])
    return (noise + colours[:, None, None]).astype(np.uint8), labels


def write_coloured_images(directory, colour_names, images_per_class, seed):
    """Write `make_coloured_images` as PNG files, in one subdirectory per class, and return `directory`."""
    for index, (image, label) in enumerate(
        zip(*make_coloured_images(colour_names, images_per_class, seed), strict=True)
    ):
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / label / f"{index:03}.png")
    return directory


def make_clustered_features(sample_count, seed=0):
    """Return (features [n, 24], labels [n], logits [n, 5], head). Each of the 5 classes activates 4 features."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(sample_count) % 5)
    means = 2 * np.eye(6).repeat(4, axis=1)[:5]
    features = np.abs(means[labels] + 0.4 * rng.normal(size=(sample_count, 24))).astype(np.float32)
    weight_noise = 0.05 * np.random.default_rng(99).normal(size=(24, 5))
    weights = (means.T / 3 + weight_noise).astype(np.float32)
    bias = np.linspace(-0.2, 0.3, 5, dtype=np.float32)
    return features, labels, features @ weights + bias, (weights, bias)


def make_outlier_features(sample_count):
    """Return features [n, 24] that activate the 4 features that no class of `make_clustered_features` does."""
    mean = 2 * (np.arange(24) >= 20)
    noise = 0.4 * np.random.default_rng(2).normal(size=(sample_count, 24))
    return np.abs(mean + noise).astype(np.float32)


def make_lazy_array(array, read_history=None):
    """Wrap `array` in a `LazyArray` that appends the row indices of every read to the list `read_history`."""

    def read_rows(row_indices):
        if read_history is not None:
            read_history.append(row_indices)
        return array[row_indices]

    return LazyArray(array.shape, array.dtype, read_rows)


def make_tiny_run_flags(data_directory, run_directory, **overrides):
    """Return the flags of a 24-step run. `loss__alpha=0` adds --config.loss.alpha=0, and None omits a flag."""
    settings = {
        "epochs": 4,
        "batch_size": 16,
        "log_every": 5,
        "model.architecture": "resnet4",
        "model.width": 6,
        "model.norm_momentum": 0.5,
        "data.train": data_directory / "train.npz",
        "data.test": data_directory / "test.npz",
        "data.near": data_directory / "noise.npz",
        "data.far": f"{data_directory / 'grey.npz'},{data_directory / 'dark.npz'}",
        "eval.detectors": "rmd,msp",
        "eval.report": False,
    }
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    config_flags = [f"--config.{key}={value}" for key, value in settings.items() if value is not None]
    return ["--config=digits", f"--workdir={run_directory}", *config_flags]


def run_cli_subprocess(command_name, *flags, **subprocess_options):
    """Run `python -m maha_jax.<command_name>` in a new interpreter, and return its `CompletedProcess`."""
    return run_python_subprocess("-m", f"maha_jax.{command_name}", *flags, **subprocess_options)


def run_python_subprocess(*arguments, **subprocess_options):
    """Run a new interpreter with `arguments`, and return its `CompletedProcess` with the output as text."""
    command_line = [sys.executable, *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True, timeout=300, **subprocess_options)


@contextlib.contextmanager
def start_cli_processes(command_name, *flags_by_host, device_count=None):
    """Start a command with one process per list of flags, and yield the processes. They are killed on exit."""
    host_count = len(flags_by_host)
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        free_port = port_probe.getsockname()[1]
    cluster_flags = [f"--coordinator=127.0.0.1:{free_port}", f"--num_processes={host_count}"]
    process_environment = dict(os.environ)
    if device_count:
        process_environment["JAX_NUM_CPU_DEVICES"] = str(device_count)
    processes = []
    try:
        for host_index, flags in enumerate(flags_by_host):
            command_line = [sys.executable, "-m", f"maha_jax.{command_name}", *flags]
            if host_count > 1:
                command_line += [*cluster_flags, f"--process_id={host_index}"]
            processes.append(ForkedProcess(command_line, env=process_environment))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_for_exit_codes(processes, *expected_exit_codes):
    """Wait for `processes`, assert their exit codes and that none printed a traceback, and return their outputs."""
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert tuple(process.returncode for process in processes) == expected_exit_codes, "\n".join(outputs)
    assert not any("Traceback" in output for output in outputs), "\n".join(outputs)
    return outputs


def wait_for_step(run_directory, min_step, process):
    """Wait for a checkpoint at `min_step` or later. The test fails if `process` exits first."""

    def has_checkpoint():
        names = (path.name for path in (run_directory / "checkpoints").glob("*"))
        return any(name.isdigit() and int(name) >= min_step for name in names)

    while not has_checkpoint():
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.01)


def read_final_state(run_directory):
    """Return the train state of the run's latest checkpoint."""
    return read_latest_checkpoint(read_run(run_directory)).state


def assert_same_run(run_directory, reference_directory):
    """Assert that two runs have identical final states and, apart from throughput, identical logs."""

    def read_log_without_throughput(directory):
        return [row | {"images_per_second": 0} for row in read_log(directory)]

    jax.tree.map(np.testing.assert_array_equal, read_final_state(run_directory), read_final_state(reference_directory))
    assert read_log_without_throughput(run_directory) == read_log_without_throughput(reference_directory)


def read_results_json(directory):
    """Return the parsed results.json of `directory`."""
    return json.loads((directory / "results.json").read_text())


def read_directory_contents(directory):
    """Return {path: bytes} for every file under `directory` except its lock."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


class ParsedHtml(HTMLParser):
    """The tag names, the `src` and `href` values, and the text of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def make_frame(seed, frame_index=0):
    """Frames with one seed are near-duplicates: later ones are shifted and darker."""
    noise = Image.fromarray(np.random.default_rng(seed).integers(60, 250, (8, 8, 3), np.uint8))
    texture = np.asarray(noise.resize((100, 100), Image.Resampling.BICUBIC))
    crop = slice(frame_index, frame_index + 96)
    return (texture[crop, crop] * (1 - frame_index / 10)).astype(np.uint8)
