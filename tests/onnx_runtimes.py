"""Runs an ONNX model in each runtime that exports support."""

import importlib.util
import sys

from maha_jax.export.session import open_session, run_session

# OpenVINO is not in the dev extra, because it requires a telemetry package and an older NumPy. .ci/run installs it with
# `pip install --no-deps openvino`.
RUNTIME_NAMES = tuple(filter(importlib.util.find_spec, ("onnxruntime", "openvino")))


def load_onnx_function(runtime_name, content):
    """Return a function from images to the outputs by name, for the serialised model `content`."""
    if runtime_name == "onnxruntime":
        session = open_session(content)
        return lambda images: run_session(session, images)
    sys.modules["openvino_telemetry"] = None  # if it is installed, OpenVINO then falls back to a stub
    import openvino

    core = openvino.Core()
    model = core.compile_model(
        core.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    )
    output_names = [output.name for output in open_session(content).get_outputs()]
    return lambda images: dict(zip(output_names, model(images).to_tuple(), strict=True))
