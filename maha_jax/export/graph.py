"""A builder that accumulates the nodes and constants of an ONNX graph."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import numpy as np
import onnx
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from maha_jax.export.equations import Shape, check_supported, get_aval, is_static_shape

type Tensor = str | np.ndarray  # the name of a tensor in the graph, or a constant
type TranslationRule = Callable[..., Tensor | list[Tensor]]  # (graph, eqn, *inputs) -> the equation's outputs

# The primitives that only wrap a jaxpr, and the parameter that holds it.
_CALL_JAXPR_PARAMETERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# In elements. The runtime folds larger constants at load time, so that `weights.T` is not stored beside `weights`.
_MAX_FOLDED_SIZE = 2**14


def get_onnx_dtype(dtype: np.dtype | type) -> int:
    """Returns the `onnx.TensorProto` element type of a NumPy dtype."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """An ONNX graph under construction, with one symbolic dimension: the batch size.

    Args:
      input_name: the graph input whose first dimension is the batch size.
      primitive_rules: the rule for each supported JAX primitive, by name.
      fused_rules: rules that replace the whole body of a `jax.jit` function, by the function's name.
      name_prefix: distinguishes the names of new tensors from those of a graph that is being extended.

    Attributes:
      nodes: the nodes, in execution order.
      constants: the initializers, by name. Equal constants share one entry.
      batch_dimension: the symbolic dimension to use for the batch size when tracing.
    """

    def __init__(
        self,
        input_name: str,
        primitive_rules: Mapping[str, TranslationRule],
        fused_rules: Mapping[str, TranslationRule],
        name_prefix: str,
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.batch_dimension = cast(int, jax.export.symbolic_shape("n")[0])
        self._primitive_rules = primitive_rules
        self._fused_rules = fused_rules
        self._name_prefix = name_prefix
        self._node_indices = itertools.count()
        self._batch_size_tensor = self.add_node("Shape", input_name, end=1)

    def add_node(self, op_type: str, *inputs: Tensor | Shape, **attributes: object) -> str:
        """Appends a node and returns the name of its output. An input that is a sequence becomes an int64 constant."""
        output_name = f"{self._name_prefix}{op_type}_{next(self._node_indices)}"
        node = onnx.helper.make_node(op_type, list(map(self._register_input, inputs)), [output_name], output_name)
        node.attribute.extend(onnx.helper.make_attribute(name, value) for name, value in attributes.items())
        self.nodes.append(node)
        return output_name

    def add_cast(self, x: Tensor, dtype: np.dtype | type) -> str:
        """Returns `x` converted to `dtype`."""
        return self.add_node("Cast", x, to=get_onnx_dtype(dtype))

    def add_shape_vector(self, shape: Shape) -> Tensor:
        """Returns `shape` as an int64 vector, which is computed from the batch size if a dimension is symbolic."""
        if is_static_shape(shape):
            return np.array(shape, np.int64)
        coefficients = [
            divmod(dimension, self.batch_dimension) if jax.export.is_symbolic_dim(dimension) else (0, dimension)
            for dimension in shape
        ]
        slopes, offsets = zip(*coefficients, strict=True)
        return self.add_node("Add", self.add_node("Mul", self._batch_size_tensor, slopes), offsets)

    def add_dimension_scalar(self, dimension: int) -> str:
        """Returns a static or symbolic `dimension` as an int64 scalar."""
        return self.add_node("Squeeze", self.add_shape_vector([dimension]))

    def add_reshape(self, x: Tensor, input_shape: Shape, output_shape: Shape) -> Tensor:
        """Returns `x` reshaped from `input_shape` to `output_shape`. Equal shapes add no node."""
        if tuple(input_shape) == tuple(output_shape):
            return x
        # With a constant target, the runtime's optimiser still knows the static dimensions. It allows only one -1.
        constant_shape = [-1 if jax.export.is_symbolic_dim(dimension) else dimension for dimension in output_shape]
        if constant_shape.count(-1) < 2:
            return self.add_node("Reshape", x, constant_shape)
        return self.add_node("Reshape", x, self.add_shape_vector(output_shape))

    def add_transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        """Returns `x` with its axes permuted. The identity permutation adds no node."""
        if list(permutation) == sorted(permutation):
            return x
        return self.add_node("Transpose", x, perm=list(map(int, permutation)))

    def add_broadcast(self, x: Tensor, input_shape: Shape, output_shape: Shape, output_axes: Sequence[int]) -> Tensor:
        """Returns `x` broadcast to `output_shape`, where axis i of `x` becomes axis `output_axes[i]`."""
        dimension_by_axis = dict(zip(output_axes, input_shape, strict=True))
        aligned_shape = tuple(dimension_by_axis.get(axis, 1) for axis in range(len(output_shape)))
        x = self.add_reshape(x, input_shape, aligned_shape)
        if aligned_shape == tuple(output_shape):
            return x
        return self.add_node("Expand", x, self.add_shape_vector(output_shape))

    def add_jaxpr(self, closed_jaxpr: ClosedJaxpr, *inputs: Tensor) -> list[Tensor]:
        """Appends the nodes that evaluate a jaxpr.

        Args:
          closed_jaxpr: the traced function, with its constants.
          *inputs: one tensor for each of its input variables.

        Returns:
          One tensor for each of its output variables.

        Raises:
          InputError: if a primitive has no rule, or has parameters that its rule does not support.
        """
        jaxpr = closed_jaxpr.jaxpr
        tensors: dict[Var, Tensor] = dict(zip(jaxpr.invars, inputs, strict=True))
        tensors.update(zip(jaxpr.constvars, map(np.asarray, closed_jaxpr.consts), strict=True))

        def get_tensor(atom: Var | Literal) -> Tensor:
            return np.array(atom.val, get_aval(atom).dtype) if isinstance(atom, Literal) else tensors[atom]

        for eqn in jaxpr.eqns:
            result = self._add_equation(eqn, *map(get_tensor, eqn.invars))
            outputs = result if isinstance(result, list) else [result]
            tensors.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(get_tensor, jaxpr.outvars))

    def _add_equation(self, eqn: JaxprEqn, *inputs: Tensor) -> Tensor | list[Tensor]:
        primitive_name = eqn.primitive.name
        if primitive_name in _CALL_JAXPR_PARAMETERS:
            function_name = eqn.params.get("name", "")
            if function_name in self._fused_rules:
                return self._fused_rules[function_name](self, eqn, *inputs)
            return self.add_jaxpr(eqn.params[_CALL_JAXPR_PARAMETERS[primitive_name]], *inputs)
        if _is_foldable(eqn, inputs):
            return jax.tree.map(np.asarray, eqn.primitive.bind(*inputs, **eqn.params))
        check_supported(eqn, primitive_name in self._primitive_rules)
        return self._primitive_rules[primitive_name](self, eqn, *inputs)

    def _register_input(self, value: Tensor | Shape) -> str:
        """Returns the tensor name of a node input. A constant is stored under a name derived from its content."""
        if isinstance(value, str):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        content_hash = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        name = "_".join([array.dtype.name, *map(str, array.shape), content_hash])
        self.constants[name] = array
        return name


def _is_foldable(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> bool:
    """Returns whether `eqn` has only constant inputs and small static outputs, and so is evaluated at export time."""
    if eqn.primitive.name == "dim_as_value":  # it has no inputs, but depends on the batch size
        return False
    if any(isinstance(tensor, str) for tensor in inputs):
        return False
    return all(is_static_shape(aval.shape) and aval.size <= _MAX_FOLDED_SIZE for aval in map(get_aval, eqn.outvars))
