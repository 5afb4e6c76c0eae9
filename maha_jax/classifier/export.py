"""Export of a `Model` as a single verified file, for ONNX runtimes or for JAX."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from PIL import Image

from maha_jax.base.compilation_cache import suppress_cache_writes
from maha_jax.base.errors import InputError, RunError
from maha_jax.base.files import write_bytes
from maha_jax.base.paths import AnyPath
from maha_jax.base.types import Array, ArrayLike, Record
from maha_jax.classifier.model import Model, apply_decision_rule, build_decision_rule, summarize_model
from maha_jax.classifier.onnx_file import is_onnx_path
from maha_jax.classifier.summary import encode_summary
from maha_jax.models.inference import compute_features, make_extractor
from maha_jax.ood.guard import UNRELATED_SCORE

type _Outputs = Mapping[str, Array]  # an array for each of _OUTPUT_NAMES
type _PredictFunction = Callable[[Array], _Outputs]  # takes preprocessed pixels, uint8 [n, size, size, 3]

_ONNX_PRODUCER_NAME = b"maha_jax"
_OUTPUT_NAMES = ("label", "score", "p_value", "accepted", "probabilities")
_TEST_IMAGE_COUNT = 2
_TOLERANCE = 0.005  # only floating-point rounding differs


def check_export_path(path: AnyPath) -> None:
    """Raises an `InputError` if `path` has an unsupported suffix, or if it exists and is not an earlier export."""
    if path.suffix.lower() not in (".onnx", ".jaxexport") or path.is_dir():
        raise InputError(f"Cannot export to {path}. Name a file that ends in .onnx, or in .jaxexport for JAX.")
    if path.exists() and not _is_earlier_export(path):
        raise InputError(f"{path} exists, and is not an earlier export. Choose another name, or delete it.")


def export_model(model: Model, path: AnyPath, precision: str, calibration_images: ArrayLike | None) -> Record | None:
    """Serialises, verifies and writes `model`. `Predictor.export` documents the arguments, result and errors."""
    check_export_path(path)
    if precision not in ("float32", "int8"):
        raise InputError(f"precision must be float32 or int8, not {precision!r}.")
    if precision == "float32":
        if calibration_images is not None:
            raise InputError("calibration_images has no effect in float32. Set precision=int8, or remove it.")
        write_bytes(path, serialize_model(model, is_onnx_path(path)))
        return None
    if not is_onnx_path(path):
        raise InputError(f"precision=int8 is only available in ONNX. Name a file that ends in .onnx, not {path}.")
    if calibration_images is None:
        raise InputError("precision=int8 needs calibration_images. The training images are suitable.")
    content, report = _serialize_to_int8(model, calibration_images)
    write_bytes(path, content)
    return report | {"bytes": len(content)}


def serialize_model(model: Model, is_onnx: bool) -> bytes:
    """Returns the content of a float32 export, after comparing its outputs with the predictor's."""
    function = functools.partial(_compute_outputs, model)
    if is_onnx:
        from maha_jax.export.onnx_model import build_onnx_model  # imported lazily: JAX's format needs no onnx

        content = build_onnx_model(function, model.preprocessing, encode_summary(summarize_model(model)))
        exported_function = _load_onnx_function(content)
    else:
        input_shape = (*jax.export.symbolic_shape("batch"), *[model.preprocessing.size] * 2, 3)
        export_function = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
        content = bytes(export_function(jax.ShapeDtypeStruct(input_shape, np.uint8)).serialize())
        exported_function = jax.export.deserialize(bytearray(content)).call
    reference_function = make_extractor(model.network, apply_decision_rule, build_decision_rule(model))
    _verify_export(model, exported_function, reference_function)
    return content


def _serialize_to_int8(model: Model, calibration_images: ArrayLike) -> tuple[bytes, Record]:
    """Returns the content of an int8 export, and its comparison with float32."""
    from maha_jax.classifier import int8
    from maha_jax.export.onnx_model import extend_onnx_model

    network_content, model, report = int8.quantize_model(model, calibration_images)
    decision_function = functools.partial(apply_decision_rule, build_decision_rule(model))
    content = extend_onnx_model(network_content, decision_function, encode_summary(summarize_model(model)))

    def compute_reference_outputs(pixels: np.ndarray) -> _Outputs:
        return int8.decide_on_features(model, int8.compute_onnx_features(network_content, pixels))

    _verify_export(model, _load_onnx_function(content), compute_reference_outputs)
    return content, report


def _load_onnx_function(content: bytes) -> _PredictFunction:
    from maha_jax.export.session import open_session, run_session

    return functools.partial(run_session, open_session(content))


def _is_earlier_export(path: AnyPath) -> bool:
    if is_onnx_path(path):
        with path.open("rb") as file:
            return _ONNX_PRODUCER_NAME in file.read(32)
    content = bytearray(path.read_bytes())
    try:
        exported = jax.export.deserialize(content)
        return set(jax.tree.unflatten(exported.out_tree, exported.out_avals)) == set(_OUTPUT_NAMES)
    except Exception:  # flatbuffers does not validate its input, so another format may raise any exception
        return False


def _compute_outputs(model: Model, pixels: Array) -> dict[str, jax.Array]:
    """The function that is exported: from preprocessed pixels to the arrays in `_OUTPUT_NAMES`."""
    network = model.network
    # The "gpu" platform selects XLA's built-in convolution, which supports a symbolic batch size.
    features = compute_features(network.backbone, network.variables, pixels, "gpu")
    return apply_decision_rule(build_decision_rule(model), *features)


def _verify_export(model: Model, exported_function: _PredictFunction, reference_function: _PredictFunction) -> None:
    """Raises a `RunError` that names the outputs in which the functions differ, on images of low-frequency noise."""
    noise = np.random.default_rng(0).integers(256, size=(_TEST_IMAGE_COUNT, 6, 7, 3), dtype=np.uint8)
    pixels = np.stack([np.asarray(Image.fromarray(image).resize((model.preprocessing.size,) * 2)) for image in noise])
    expected = reference_function(pixels)
    with suppress_cache_writes():
        actual = exported_function(pixels)
    calibration_scores = model.held_out.scores[model.held_out.scores > UNRELATED_SCORE]
    score_range = np.ptp(calibration_scores) if len(calibration_scores) else 0
    # The expected decision is derived from the exported score, which may lie on the other side of a threshold.
    rule = build_decision_rule(model)
    expected_p_values, expected_accepted = rule.thresholds.apply_thresholds(actual["score"], actual["label"])
    expected_accepted &= np.max(actual["probabilities"], axis=1) >= rule.min_confidence
    matches_by_name = {
        "score": np.allclose(
            actual["score"], expected["score"], rtol=_TOLERANCE, atol=_TOLERANCE * score_range, equal_nan=True
        ),
        "probabilities": np.allclose(actual["probabilities"], expected["probabilities"], rtol=0, atol=2 * _TOLERANCE),
        "p_value": np.allclose(actual["p_value"], expected_p_values),
        "accepted": np.array_equal(actual["accepted"], expected_accepted),
    }
    mismatched_names = [name for name, matches in matches_by_name.items() if not matches]
    if mismatched_names:
        raise RunError(
            f"Export verification failed: the outputs {mismatched_names} differ from the predictor's "
            f"(tolerance={_TOLERANCE}). No file was written."
        )
