"""ONNX Runtime on the CPU, with its telemetry disabled. No other module imports onnxruntime."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maha_jax.data.prefetch import map_with_prefetch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import

import onnxruntime

INPUT_NAME = "image"
_ERROR_LOG_LEVEL = 3
_MAX_CHUNK_SIZE = 64
_CHUNK_PIXEL_COUNT = 2**16  # a larger chunk's activations do not fit in the CPU cache

type Session = onnxruntime.InferenceSession


def open_session(source: bytes | Path, thread_count: int = 1, simplified_path: Path | None = None) -> Session:
    """Loads a model.

    Args:
      source: the serialised model, or its path.
      thread_count: the threads that one call may use.
      simplified_path: if set, only the optimisations that yield standard operators apply, and their result is written
        to this file.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERROR_LOG_LEVEL
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, the cores decode images
    if simplified_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified_path)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_session(session: Session, images: np.ndarray, output_names: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Returns the outputs `output_names`, by default all, for uint8 `images` [n, height, width, 3]."""
    output_names = output_names or [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(output_names, {INPUT_NAME: images}), strict=True))


def choose_chunk_size(image_size: int) -> int:
    """Returns the fastest number of images of `image_size` × `image_size` pixels for one call."""
    return min(max(_CHUNK_PIXEL_COUNT // image_size**2, 1), _MAX_CHUNK_SIZE)


def run_in_parallel(session: Session, pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Like `run_session`, but each core runs its own chunks of `pixels`, which needs no barrier after each node."""
    chunk_size = choose_chunk_size(pixels.shape[1])
    chunks = np.split(pixels, range(chunk_size, len(pixels), chunk_size))
    outputs = list(map_with_prefetch(functools.partial(run_session, session), chunks))
    return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
