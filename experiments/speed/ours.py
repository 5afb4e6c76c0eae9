"""maha_jax's implementation of each benchmark operation.

Each `prepare_<operation>` takes the implementation's name, a temporary directory and the workload's parameters. It does
the untimed set-up, and returns the function to time.
"""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import maha_jax
from maha_jax.base.array_files import write_arrays
from maha_jax.config import settings_of
from maha_jax.data.batches import get_batch_indices
from maha_jax.data.prefetch import count_cores
from maha_jax.models.inference import make_extractor
from maha_jax.runtime import quiet_blas, tune_process
from maha_jax.training.input_pipeline import choose_steps_per_dispatch
from maha_jax.training.mesh import make_mesh, put_on_mesh
from maha_jax.training.state import build_inference_network, create_initial_state
from maha_jax.training.step import make_train_steps
from speed.synthetic_data import generate_features, generate_images, write_identical_photos, write_labelled_photos

_SHARED_DIRECTORY = Path(__file__).parents[2] / "runs" / "benchmark"  # for the model that several workloads use
_IMPLEMENTATION_OVERRIDES = {"ours_alpha0": {"loss.alpha": 0}, "ours_bfloat16": {"model.precision": "bfloat16"}}

tune_process()


def prepare_matmul(implementation, directory, matrix_size):
    """Prepares the product of two square matrices, in the dtype that `implementation` names."""
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), implementation.removeprefix("ours_"))
    multiply_matrices = jax.jit(lambda a, b: jax.numpy.matmul(a, b, preferred_element_type="float32"))
    return lambda: multiply_matrices(matrix, matrix).block_until_ready()


def prepare_train(
    implementation, directory, width, batch_size, image_size, class_count, config_name="cifar10", image_count=4096
):
    """Prepares one dispatch of training steps, with the dataset on the device."""
    settings = _build_train_settings(implementation, width, batch_size, image_size, config_name)
    mesh = make_mesh(batch_size)
    state = jax.device_get(create_initial_state(settings, class_count))
    state, images, labels = put_on_mesh((state, *generate_images(image_count, image_size, class_count)), mesh)
    run_steps = make_train_steps(settings, 39_100, mesh)
    step_count = choose_steps_per_dispatch(jax.default_backend(), 50)
    start_steps = itertools.count(0, step_count)

    def run_dispatch():
        nonlocal state
        start_step = next(start_steps)
        row_indices = get_batch_indices(0, range(start_step, start_step + step_count), image_count, batch_size)
        state, _ = run_steps(state, images, labels, row_indices)
        jax.block_until_ready(state)
        if start_step == 0:
            quiet_blas()  # as the training loop does, once the step is compiled
        return step_count

    return run_dispatch


def prepare_train_imagenet(implementation, directory, **parameters):
    """Prepares `prepare_train`'s operation with the `imagenet` config."""
    return prepare_train(implementation, directory, **parameters, config_name="imagenet", image_count=256)


def prepare_loss(implementation, directory, width, batch_size, image_size, class_count):
    """Prepares the Mahalanobis loss and its gradient alone.

    A step at alpha=0 still computes the loss for the log, so comparing steps would not measure it.
    """
    feature_dim = 8 * width
    gaussians = maha_jax.init_gaussians(class_count, feature_dim)
    inputs = jax.device_put((gaussians, *generate_features(batch_size, feature_dim, class_count, seed=1)))
    compute_gradient = jax.jit(jax.value_and_grad(maha_jax.mahalanobis_loss, 1, has_aux=True)).lower(*inputs).compile()
    quiet_blas()
    return lambda: jax.block_until_ready(compute_gradient(*inputs))


def prepare_features(implementation, directory, width, batch_size, image_size, class_count):
    """Prepares feature extraction, on one batch on the CPU and on 64 on an accelerator."""
    settings = _build_train_settings(implementation, width, batch_size, image_size, "cifar10")
    run_extractor = make_extractor(
        build_inference_network(settings, create_initial_state(settings, class_count), class_count)
    )
    batch_count = 1 if jax.default_backend() == "cpu" else 64
    images, _ = generate_images(batch_count * batch_size, image_size, class_count)

    def extract_batches():
        run_extractor(images)
        return batch_count

    return extract_batches


def prepare_rmd(implementation, directory, **parameters):
    """Prepares fitting and scoring the RMD detector."""
    return _prepare_detector("rmd", **parameters)


def prepare_knn(implementation, directory, **parameters):
    """Prepares fitting and scoring the kNN detector."""
    return _prepare_detector("knn", **parameters)


def prepare_rmd_streamed(implementation, directory, train_count, feature_dim, class_count):
    """Prepares RMD on lazy features, which are generated on each read from a pool of noise and the class means."""
    noise, _ = generate_features(min(train_count, 10_007), feature_dim, class_count=1, seed=1)
    means = np.random.default_rng(0).standard_normal((class_count, feature_dim), np.float32)
    labels = np.arange(train_count) % class_count

    def generate_rows(row_indices):
        return noise[row_indices % len(noise)] + means[labels[row_indices]]

    features = maha_jax.LazyArray((train_count, feature_dim), np.float32, generate_rows)
    return lambda: maha_jax.fit_detector("rmd", features, labels).score(features[:1000])


def prepare_main_command(implementation, directory, flags, exit_status):
    """Prepares `maha_jax.main` with `flags`, which must end with `exit_status`."""
    return _prepare_command("main", flags, directory, exit_status)


def prepare_evaluate_command(
    implementation, directory, train_count, query_count, feature_dim, class_count, detectors, report
):
    """Prepares `maha_jax.evaluate` on feature files, with `query_count` split over a test set and six outlier sets."""
    weights = np.random.default_rng(0).standard_normal((class_count, feature_dim), np.float32).T / 20
    far_set_names = [f"far{index}" for index in range(5)]
    query_set_names = ["test", "near", *far_set_names]
    row_counts = {"train": train_count} | dict.fromkeys(query_set_names, query_count // len(query_set_names))
    for seed, (set_name, row_count) in enumerate(row_counts.items(), 1):
        features, labels = generate_features(row_count, feature_dim, class_count, seed)
        np.savez(directory / set_name, features=features, labels=labels, weights=weights, bias=np.zeros(class_count))
    flags = [
        *(f"--{set_name}={directory / set_name}.npz" for set_name in ("train", "test", "near")),
        "--far=" + ",".join(f"{directory / set_name}.npz" for set_name in far_set_names),
        f"--detectors={detectors}",
        "--workdir=out",
        f"--config.eval.report={report}",
    ]
    return _prepare_command("evaluate", flags, directory)


def prepare_cifar10_job(implementation, directory, train_count, query_count, epoch_count, width):
    """Prepares the complete `cifar10` job on random pixels, with sets as large as the paper's."""
    flags = ["--config=cifar10", f"--config.epochs={epoch_count}", f"--config.model.width={width}"]
    image_counts = {"train": train_count, "test": query_count, "near": query_count, "far": 6 * query_count}
    # Each set adds a different offset to the pixels, so that no image occurs in two sets.
    for pixel_offset, (set_name, image_count) in enumerate(image_counts.items(), 3):
        images, labels = generate_images(image_count, 32, 10)
        np.savez(directory / set_name, image=images + np.uint8(pixel_offset), label=labels)
        flags.append(f"--config.data.{set_name}={directory / set_name}.npz")
    return _prepare_command("main", flags, directory)


def prepare_streamed_job(implementation, directory, train_count, image_size, width, memory_limit_mb=None):
    """Prepares one epoch and the evaluation on random pixels. The network is small, to expose the cost of reading."""

    def generate_pixels(seed_offset, row_indices):
        rng = np.random.default_rng(seed_offset + row_indices[0])
        return rng.integers(256, size=(len(row_indices), image_size, image_size, 3), dtype=np.uint8)

    is_cifar_size = image_size == 32
    overrides = {
        "epochs": 1,
        "batch_size": 128 if is_cifar_size else 8,
        "optimizer.warmup_epochs": 0,
        "eval.report": False,
        "model.architecture": "resnet18",
        "model.stem": "imagenet",
        "model.width": width,
        "data.near": "",
    }
    seed_offset = 0
    for set_name, image_count in {"train": train_count, "test": 1000, "far": 1000}.items():
        shape = (image_count, image_size, image_size, 3)
        images = maha_jax.LazyArray(shape, np.uint8, functools.partial(generate_pixels, seed_offset))
        path = directory / f"{set_name}.npz"
        write_arrays(path, {"image": images, "label": np.arange(image_count) % 10})
        overrides[f"data.{set_name}"] = path
        seed_offset += image_count
    config_name = "cifar10" if is_cifar_size else "imagenet"
    flags = [f"--config={config_name}", *(f"--config.{key}={value}" for key, value in overrides.items())]
    return _prepare_command("main", flags, directory, memory_limit_mb=memory_limit_mb)


def prepare_fit_command(implementation, directory, image_count, class_count):
    """Prepares `fit_predictor` on generated photos, in a new process."""
    photo_directory = write_labelled_photos(directory / "photos", image_count, class_count)
    code = "maha_jax.fit_predictor(sys.argv[1]).save(sys.argv[2])"
    return lambda: _run_python(code, photo_directory, directory / "model")


def prepare_predict_command(implementation, directory, image_count, width, height):
    """Prepares `maha_jax.predict` on JPEGs of `width` × `height` pixels."""
    photo_directory = write_identical_photos(directory / "photos", image_count, width, height)
    flags = [f"--model={_get_model_path(implementation)}", "--output=out.csv", photo_directory]
    run_command = _prepare_command("predict", flags, directory, cache_directory=directory / "cache")
    if image_count > 1:  # a long command is timed once, so fill the cache first; `predict_1` times the empty cache
        warm_up_flags = [*flags[:-1], photo_directory / "0.jpg"]
        (directory / "warm_up").mkdir()
        _prepare_command("predict", warm_up_flags, directory / "warm_up", cache_directory=directory / "cache")()
    return run_command


def prepare_predictor_calls(implementation, directory, batch_sizes):
    """Prepares one call of a loaded predictor for each of `batch_sizes`."""
    predictor = maha_jax.load_predictor(_get_model_path(implementation))
    images, _ = generate_images(max(batch_sizes), 224, 2)
    return lambda: [predictor(images[:batch_size]) for batch_size in batch_sizes]


def prepare_onnx_image(implementation, directory):
    """Prepares the exported ONNX model on one image."""
    from maha_jax.export.session import open_session, run_session

    session = open_session(_get_or_export_model("int8" if "int8" in implementation else "float32"), count_cores())
    images, _ = generate_images(1, 224, 2)
    return lambda: run_session(session, images)


def _build_train_settings(implementation, width, batch_size, image_size, config_name):
    overrides = {"model.width": width, "batch_size": batch_size, "data.image_size": image_size}
    return settings_of(config_name, overrides | _IMPLEMENTATION_OVERRIDES.get(implementation, {})).train


def _prepare_detector(detector_name, train_count, query_count, feature_dim, class_count):
    train_features, train_labels = generate_features(train_count, feature_dim, class_count, seed=1)
    query_features, _ = generate_features(query_count, feature_dim, class_count, seed=2)
    return lambda: maha_jax.fit_detector(detector_name, train_features, train_labels).score(query_features)


def _prepare_command(module_name, flags, directory, exit_status=0, memory_limit_mb=None, cache_directory=None):
    """Each repetition is a new process in a new directory. They share only compiled programs and `cache_directory`."""
    limit_prefix = ["prlimit", f"--data={memory_limit_mb * 10**6}"] if memory_limit_mb else []
    command = [*limit_prefix, sys.executable, "-m", f"maha_jax.{module_name}", *flags]
    repetition_indices = itertools.count()

    def run_repetition():
        working_directory = directory / str(next(repetition_indices))
        working_directory.mkdir()
        environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory or working_directory)}
        result = subprocess.run(command, cwd=working_directory, capture_output=True, env=environment)
        if result.returncode != exit_status:
            raise RuntimeError(result.stderr.decode())

    return run_repetition


def _run_python(code, *arguments):
    """Runs `code` in a subprocess, so that start-up is timed, and so that this process claims no device."""
    subprocess.run([sys.executable, "-c", f"import sys, maha_jax; {code}", *arguments], check=True)


def _get_or_fit_model():
    """Returns the directory of the shared model: the `folder` config, after three steps on generated photos."""
    model_directory = _SHARED_DIRECTORY / "model"
    if not model_directory.exists():
        photo_directory = write_labelled_photos(_SHARED_DIRECTORY / "photos", 40, 2)
        code = "maha_jax.fit_predictor(sys.argv[1], config={'min_steps': 0, 'epochs': 1}).save(sys.argv[2])"
        _run_python(code, photo_directory, model_directory)
    return model_directory


def _get_or_export_model(precision):
    """Returns the path of the shared model's ONNX export in `precision`."""
    onnx_path = _SHARED_DIRECTORY / f"{precision}.onnx"
    if not onnx_path.exists():
        calibration_arguments = [_SHARED_DIRECTORY / "photos"] if precision == "int8" else []
        code = "maha_jax.load_predictor(sys.argv[1]).export(*sys.argv[2:])"
        _run_python(code, _get_or_fit_model(), onnx_path, precision, *calibration_arguments)
    return onnx_path


def _get_model_path(implementation):
    """Returns what a user passes as the model: its directory by default, and its export for int8."""
    return _get_or_export_model("int8") if "int8" in implementation else _get_or_fit_model()
