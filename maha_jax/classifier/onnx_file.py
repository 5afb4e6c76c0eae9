"""Load an ONNX export for prediction, without JAX."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, get_file_signature
from maha_jax.classifier.summary import ModelSummary, decode_summary
from maha_jax.data.prefetch import count_cores

_CHUNKS_PER_CORE = 4  # in a batch


class OnnxModel(NamedTuple):
    """An export that is ready to run."""

    summary: ModelSummary
    decision_function: Callable[[np.ndarray], dict[str, np.ndarray]]  # of preprocessed pixels [n, size, size, 3]
    batch_size: int


def is_onnx_path(path: AnyPath) -> bool:
    """Return whether `path` names an ONNX file, whether or not it exists."""
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def read_onnx_model(path: AnyPath) -> OnnxModel:
    """Load the export at `path`.

    Raises:
      InputError: if the file is missing, corrupt, or not an export of this version.
    """
    from maha_jax.export import session as sessions  # only this path needs onnxruntime

    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    file_signature = get_file_signature(path)
    source = path if isinstance(path, Path) else path.read_bytes()
    core_count = count_cores()
    try:
        session = sessions.open_session(source, core_count)
        summary = decode_summary(session.get_modelmeta().custom_metadata_map)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # onnxruntime's exception types have no other common base
        raise InputError(
            f"{path} is corrupt, or is not an export of this version of maha_jax. Export the model again."
        ) from error
    chunk_size = sessions.choose_chunk_size(summary.preprocessing.size)

    @functools.cache
    def open_single_threaded_session() -> sessions.Session:
        """Load the file again on first use. If it has been replaced or removed since, the first session serves."""
        with contextlib.suppress(Exception):
            single_threaded_session = sessions.open_session(source)
            if get_file_signature(path) == file_signature:
                return single_threaded_session
        return session

    def compute_decisions(pixels: np.ndarray) -> dict[str, np.ndarray]:
        """All cores share a small input, for latency. For throughput, each takes its own chunks of a large one."""
        if len(pixels) >= 2 * core_count * chunk_size:
            return sessions.run_in_parallel(open_single_threaded_session(), pixels)
        return sessions.run_session(session, pixels)

    return OnnxModel(summary, compute_decisions, _CHUNKS_PER_CORE * core_count * chunk_size)
