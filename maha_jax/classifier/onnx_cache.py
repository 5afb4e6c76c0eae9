"""A cache of float32 ONNX exports in the user's cache directory, with which `predict` starts without JAX.

An entry is a graph, `<key>-<checksum of both files>.onnx`, and its constants, `<key>.weights`.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

from maha_jax.base.checksums import hash_file
from maha_jax.base.errors import InputError
from maha_jax.base.files import write_bytes
from maha_jax.base.paths import AnyPath, get_file_signature, get_user_cache_directory
from maha_jax.classifier.onnx_file import read_onnx_model
from maha_jax.classifier.predictor import Predictor

_MAX_CACHE_BYTES = 2**30
_MAX_MODEL_BYTES = 2**29


def load_cached_predictor(model_directory: AnyPath, targets: object, load: Callable[[], Predictor]) -> Predictor:
    """Return a predictor that runs the cached export of a model, after exporting it if necessary.

    Args:
      model_directory: the model's directory.
      targets: whatever else determines the result of `load`. Its `repr` is part of the key.
      load: loads the model for JAX. Its result is returned if the model cannot be exported or cached.
    """
    directory = get_user_cache_directory() / "onnx"
    try:
        key = _compute_key(model_directory, targets)
        directory.mkdir(exist_ok=True)
        if graph_path := _find_entry(directory, key):
            return Predictor(read_onnx_model(graph_path))
    except (OSError, InputError):  # `load` reports a model's missing files
        return load()

    predictor = load()
    with contextlib.suppress(Exception):  # whatever prevents the export, JAX can still predict
        _, array_bytes, _ = get_file_signature(model_directory / "arrays.npz")
        is_unchanged = _compute_key(model_directory, targets) == key  # a run may have just replaced the model
        if is_unchanged and cast(int, array_bytes) < _MAX_MODEL_BYTES and os.access(directory, os.W_OK):
            return Predictor(read_onnx_model(_write_entry(directory, key, predictor)))
    return predictor


def _find_entry(directory: Path, key: str) -> Path | None:
    """Return the graph of the entry `key`, if both of its files are intact."""
    weights_path = directory / f"{key}.weights"
    for graph_path in directory.glob(f"{key}-*.onnx"):
        if weights_path.exists() and graph_path.stem == _name_graph(graph_path.read_bytes(), weights_path):
            with contextlib.suppress(OSError):  # a read-only cache is usable
                os.utime(graph_path)
                os.utime(weights_path)
            return graph_path
    return None


def _write_entry(directory: Path, key: str, predictor: Predictor) -> Path:
    """Export `predictor` as the entry `key`, and return the path of its graph."""
    from maha_jax.classifier.export import serialize_model  # these import JAX
    from maha_jax.export.onnx_model import split_weights

    weights_path = directory / f"{key}.weights"
    graph, weights = split_weights(serialize_model(predictor.model, is_onnx=True), weights_path.name)
    _evict_files(directory, _MAX_CACHE_BYTES - len(graph) - len(weights))
    write_bytes(weights_path, weights)
    graph_path = directory / f"{_name_graph(graph, weights_path)}.onnx"
    write_bytes(graph_path, graph)
    return graph_path


def _name_graph(graph: bytes, weights_path: Path) -> str:
    checksum = hashlib.sha256(graph + hash_file(weights_path).encode()).hexdigest()
    return f"{weights_path.stem}-{checksum}"


def _compute_key(model_directory: AnyPath, targets: object) -> str:
    """Hash the model, the targets and this package's source files, which change without a new version in a clone."""
    metadata = (model_directory / "model.json").read_bytes()  # it has the checksum of the arrays
    _, *arrays_signature = get_file_signature(model_directory / "arrays.npz")
    source_signatures = sorted(map(get_file_signature, Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(repr((metadata, arrays_signature, targets, source_signatures)).encode()).hexdigest()[:32]


def _evict_files(directory: Path, max_bytes: int) -> None:
    """Remove the least recently used files, until the rest total at most `max_bytes`."""
    for path in sorted(directory.glob("[!.]*"), key=lambda path: -path.stat().st_mtime):
        max_bytes -= path.stat().st_size
        if max_bytes < 0:
            path.unlink()
