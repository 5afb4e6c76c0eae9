"""Type aliases that document values whose structure a type checker cannot verify."""

from typing import Any

type ArrayLike = Any  # a NumPy, JAX, PyTorch or lazy array, or nested lists, as passed by a user
type Array = Any  # a NumPy, JAX or lazy array, or a tracer
type Tree = Any  # a pytree of arrays
type Json = Any  # a JSON-serialisable value
type Record = dict[str, Json]
type Options = dict[str, Any]  # settings by name: numbers, booleans or strings
