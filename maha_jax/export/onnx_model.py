"""Assembly of a self-contained ONNX model: image preprocessing, followed by a translated JAX function."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
import onnx

from maha_jax.base.errors import InputError
from maha_jax.base.types import Array
from maha_jax.data.pixels import Preprocessing
from maha_jax.export.equations import Shape
from maha_jax.export.graph import GraphBuilder, Tensor, get_onnx_dtype
from maha_jax.export.resize import add_preprocessing
from maha_jax.export.rules import PRIMITIVE_RULES
from maha_jax.export.rules.fused import FUSED_RULES
from maha_jax.export.session import INPUT_NAME

type ArrayFunction = Callable[..., Mapping[str, Array]]

_OPSET_VERSION = 18
_IR_VERSION = 8
_PAGE_BYTES = 2**12
_MAX_CONSTANT_BYTES = 2**31 - 2**24  # protobuf's limit, minus a margin for the nodes


def build_onnx_model(function: ArrayFunction, preprocessing: Preprocessing, metadata: dict[str, str]) -> bytes:
    """Translates a JAX function of preprocessed images into an ONNX model that takes images of any size.

    Args:
      function: maps uint8 [n, size, size, 3] to named arrays. It closes over its weights, and is traced with a
        symbolic n.
      preprocessing: how the model resizes its input before `function`.
      metadata: stored as the model's metadata properties.

    Returns:
      The serialised model. Its input is `image`, uint8 RGB [n, height, width, 3]. Its outputs have the names and
      the order of the dict that `function` returns; `jax.jit` sorts a dict's keys.

    Raises:
      InputError: if `function` uses an unsupported primitive, or if its constants exceed 2 GB.
    """
    graph = create_graph("")
    size = preprocessing.size
    input_spec = jax.ShapeDtypeStruct((graph.batch_dimension, size, size, 3), np.uint8)
    output_infos = _add_function(graph, function, [input_spec], [add_preprocessing(graph, INPUT_NAME, preprocessing)])
    return serialize_graph(graph, output_infos, metadata)


def extend_onnx_model(content: bytes, function: ArrayFunction, metadata: dict[str, str]) -> bytes:
    """Returns the serialised model `content`, followed by a JAX `function` of its float32 outputs [n, ...]."""
    model = onnx.load_from_string(content)
    graph = load_graph(model, "extension_")
    input_specs = []
    for output in model.graph.output:
        row_shape = [dimension.dim_value for dimension in output.type.tensor_type.shape.dim[1:]]
        input_specs.append(jax.ShapeDtypeStruct((graph.batch_dimension, *row_shape), np.float32))
    output_infos = _add_function(graph, function, input_specs, [output.name for output in model.graph.output])
    return serialize_graph(graph, output_infos, metadata)


def split_weights(content: bytes, weights_filename: str) -> tuple[bytes, bytes]:
    """Returns a serialised model without its large constants, and the content of the file that it reads them from.

    ONNX Runtime maps that file into memory, which loads a model in less than half the time.
    """
    model = onnx.load_from_string(content)
    weights = bytearray()
    for tensor in model.graph.initializer:
        if len(raw_data := tensor.raw_data) >= _PAGE_BYTES:
            onnx.external_data_helper.set_external_data(tensor, weights_filename, len(weights), len(raw_data))
            tensor.ClearField("raw_data")
            weights += raw_data + bytes(-len(raw_data) % _PAGE_BYTES)
    return model.SerializeToString(), bytes(weights)


def create_graph(name_prefix: str) -> GraphBuilder:
    """Returns an empty graph of the input `image`, whose tensors' names start with `name_prefix`."""
    return GraphBuilder(INPUT_NAME, PRIMITIVE_RULES, FUSED_RULES, name_prefix)


def load_graph(model: onnx.ModelProto, name_prefix: str) -> GraphBuilder:
    """Like `create_graph`, but starts from the nodes and the constants of `model`."""
    graph = create_graph(name_prefix)
    graph.nodes.extend(model.graph.node)
    graph.constants.update({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer})
    return graph


def serialize_graph(graph: GraphBuilder, output_infos: list[onnx.ValueInfoProto], metadata: dict[str, str]) -> bytes:
    """Returns the serialised model of the nodes and constants that the outputs depend on."""
    live_names = {output.name for output in output_infos}
    nodes = []
    for node in reversed(graph.nodes):
        if live_names.intersection(node.output):
            live_names.update(node.input)
            nodes.append(node)
    constants = {name: array for name, array in graph.constants.items() if name in live_names}
    if sum(array.nbytes for array in constants.values()) > _MAX_CONSTANT_BYTES:
        raise InputError("The model exceeds the 2 GB size limit of an ONNX file. Choose a smaller detector.")
    input_info = onnx.helper.make_tensor_value_info(INPUT_NAME, get_onnx_dtype(np.uint8), ["n", "height", "width", 3])
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes[::-1], "classifier", [input_info], output_infos),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name="maha_jax",
    )
    # The initializers are added last, because `make_graph` and `make_model` each copy their arguments.
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _add_function(
    graph: GraphBuilder, function: ArrayFunction, input_specs: list[jax.ShapeDtypeStruct], inputs: list[str]
) -> list[onnx.ValueInfoProto]:
    """Appends the nodes of `function(*inputs)`, and returns its outputs' declarations, in the order of its dict."""
    output_names: list[str] = []

    def compute_output_list(*arrays: Array) -> list[Array]:
        outputs = function(*arrays)
        output_names.extend(outputs)
        return list(outputs.values())

    jaxpr = jax.make_jaxpr(compute_output_list)(*input_specs)
    return [
        _add_output(graph, name, tensor, aval.shape, aval.dtype)
        for name, tensor, aval in zip(output_names, graph.add_jaxpr(jaxpr, *inputs), jaxpr.out_avals, strict=True)
    ]


def _add_output(graph: GraphBuilder, name: str, tensor: Tensor, shape: Shape, dtype: np.dtype) -> onnx.ValueInfoProto:
    """Exposes `tensor` under `name`, and returns its declaration as a graph output."""
    graph.add_node("Identity", tensor)
    graph.nodes[-1].output[0] = name
    onnx_shape = [str(dimension) if jax.export.is_symbolic_dim(dimension) else dimension for dimension in shape]
    return onnx.helper.make_tensor_value_info(name, get_onnx_dtype(dtype), onnx_shape)
