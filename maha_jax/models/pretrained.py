"""Pretrained weights and their preprocessing, from a local path or the Hugging Face hub, read without PyTorch."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from maha_jax.base.errors import InputError
from maha_jax.base.files import read_json
from maha_jax.base.types import Options, Tree
from maha_jax.models.backbones import BackboneSpec

_WEIGHTS_FILENAME = "model.safetensors"
_CONFIG_FILENAME = "config.json"
# The commit of each repository that a preset names. Stored runs compare `model.pretrained`, so it omits the revision.
_PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_IMAGENET_PREPROCESSING = {
    "input_size": [224],
    "interpolation": "bicubic",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def get_weights_revision(source: str) -> str | None:
    """Return the commit hash of the hub model `NAME[@REVISION]`, or None for a local path or an empty `source`.

    A pinned name or a full hash needs no request. A branch or tag resolves to the commit of its cached weights,
    which are downloaded if the cache has none.

    Raises:
        InputError: If `source` is neither an existing path nor a hub name, or if the download fails.
    """
    if not source or Path(source).expanduser().exists():
        return None
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@(\w[\w./-]*))?", source)
    if not match or source.endswith(".safetensors"):
        raise InputError(
            f"{source} does not exist. Give a .safetensors file, its directory, or a name like facebook/dinov2-small"
        )
    repository, requested_revision = match.groups()
    revision = requested_revision or _PINNED_REVISIONS.get(repository, "main")
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    weights_path = _require_weights(_download_file(repository, revision, _WEIGHTS_FILENAME), source)
    return weights_path.parent.name  # the cache's layout is snapshots/COMMIT/FILENAME


def _find_file(source: str, filename: str) -> Path | None:
    """Return the local path of the model's file `filename`, or None if `source` has no such file."""
    if revision := get_weights_revision(source):
        return _download_file(source.partition("@")[0], revision, filename)
    path = Path(source).expanduser()
    if path.is_dir():
        path /= filename
    elif filename != _WEIGHTS_FILENAME:
        path = path.with_name(filename)
    return path if path.is_file() else None


def _require_weights(path: Path | None, source: str) -> Path:
    if path is None:
        raise InputError(
            f"{source} has no {_WEIGHTS_FILENAME}. Set model.pretrained to a .safetensors file or another model."
        )
    return path


def _download_file(repository: str, revision: str, filename: str) -> Path | None:
    """Return the file's path in the hub's cache, or None if the revision has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True  # the environment variable is read only at the first import
    os.environ.setdefault("HF_XET_TELEMETRY_ENABLED", "0")  # huggingface_hub 1.x does not pass its setting to hf_xet
    # httpcore2 2.19 raises OverflowError for a connection timeout above 2**31 ms.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)
    try:
        # The cache also records missing files, so a second run makes no request.
        path = try_to_load_from_cache(repository, filename, revision=revision)
        path = path or hf_hub_download(repository, filename, revision=revision)
        return Path(path) if isinstance(path, str) else None
    except Exception as error:  # the hub's errors come from several HTTP libraries
        # LocalEntryNotFoundError wraps offline mode, connection errors and server errors alike.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.EntryNotFoundError):
            return None
        raise InputError(
            f"Cannot download {filename} of {repository}@{revision}. {_describe_hub_error(cause or error)}, "
            f"or set model.pretrained to a local directory with {_WEIGHTS_FILENAME} and {_CONFIG_FILENAME}."
        ) from error


def _describe_hub_error(error: BaseException) -> str:
    """Return the cause of a failed download, and a remedy."""
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "Offline mode is on, and the file is not cached. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    if isinstance(error, errors.RevisionNotFoundError):
        return "The repository has no such revision. Check the revision"
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "It is neither a local path nor a public repository. Check the name, set HF_TOKEN if it is restricted"
    if status:
        return f"The hub returned HTTP status {status}. Try again later"
    reason = " ".join(str(error).split())[:200]
    return f"The transfer failed ({type(error).__name__}: {reason}). Check the network and the free disk space"


def read_pretrained_preprocessing(source: str, backbone_spec: BackboneSpec) -> Options:
    """Read the preprocessing that pretrained weights expect.

    Args:
        source: A local path, a hub model `NAME[@REVISION]`, or "" for no pretrained weights.
        backbone_spec: The architecture's row of `BACKBONES`.

    Returns:
        `image_size`, `interpolation`, `mean` and `std` from timm's config.json, with ImageNet's values as defaults.

    Raises:
        InputError: If `source` does not exist, or its config.json cannot be downloaded or parsed.
    """
    config_path = _find_file(source, _CONFIG_FILENAME) if source else None
    config = read_json(config_path) if config_path else {}
    timm_config = config.get("pretrained_cfg", {}) if isinstance(config, dict) else {}
    preprocessing = _IMAGENET_PREPROCESSING | timm_config
    # DINOv2's config states 518 pixels, which costs seven times as much as the 224 (16 patches) it mostly trained at.
    image_size = 16 * backbone_spec.patch_size if backbone_spec.patch_size else preprocessing["input_size"][-1]
    return {"image_size": image_size} | {key: preprocessing[key] for key in ("interpolation", "mean", "std")}


def read_weights(source: str) -> dict[str, np.ndarray]:
    """Read pretrained tensors, downloading them if necessary.

    Args:
        source: A .safetensors file, a directory with a model.safetensors, or a hub model `NAME[@REVISION]`.

    Returns:
        The tensors by name, in PyTorch's layouts.

    Raises:
        InputError: If the file is missing, cannot be downloaded, is corrupt or has an unsupported dtype.
    """
    path = _require_weights(_find_file(source, _WEIGHTS_FILENAME), source)
    try:
        return load_file(path)
    except AttributeError as error:  # safetensors looks up each dtype in NumPy, which has no FP8
        raise InputError(
            f"{path} has tensors of the unsupported dtype {error.name}. Use float32, float16 or bfloat16 weights."
        ) from error
    except (SafetensorError, TypeError) as error:
        raise InputError(
            f"{path} is not a readable safetensors file ({error}). Download or convert it again."
        ) from error


def convert_tensors(
    variable_shapes: Tree, tensors: dict[str, np.ndarray], get_tensor_name: Callable[[tuple[str, ...]], str]
) -> Tree:
    """Convert PyTorch tensors to a backbone's variables.

    Args:
        variable_shapes: The variables' pytree, with a `jax.ShapeDtypeStruct` at each leaf.
        tensors: The tensors by name. Convolution kernels are [out, in, h, w], and linear weights are [out, in].
        get_tensor_name: Maps a leaf's path to its name in `tensors`.

    Returns:
        float32 NumPy arrays in the structure of `variable_shapes`, with kernels [h, w, in, out] and weights [in, out].

    Raises:
        InputError: If a tensor is missing or has the wrong shape, or if one whose name ends in "weight" is unused.
    """
    unused_names = {name for name in tensors if name.endswith("weight")}

    def convert_tensor(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = get_tensor_name(tuple(entry.key for entry in path))
        if name not in tensors:
            raise _make_mismatch_error(f"{name} is missing")
        unused_names.discard(name)
        tensor = tensors[name]
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if tensor.shape != expected.shape:
            raise _make_mismatch_error(f"{name} has shape {tensor.shape} after transposing, not {expected.shape}")
        return np.ascontiguousarray(tensor, np.float32)

    variables = jax.tree.map_with_path(convert_tensor, variable_shapes)
    if unused_names:
        raise _make_mismatch_error(f"{min(unused_names)} is unused")
    return variables


def _make_mismatch_error(reason: str) -> InputError:
    return InputError(
        f"The pretrained weights do not match the network: {reason}. "
        "Set model.architecture to that of the weights, with model.width=64, and for a ResNet model.stem=imagenet."
    )
