"""The table of translation rules, with one module for each family of JAX primitives.

A rule is `rule(graph, eqn, *inputs)`. It appends to `graph` the nodes that compute the jaxpr equation `eqn` from the
tensors `inputs`, and returns the output tensor, or a list if there are several. To support a new primitive, add a row
to its family's table.
"""

from maha_jax.export.graph import TranslationRule
from maha_jax.export.rules.elementwise import ELEMENTWISE_RULES
from maha_jax.export.rules.indexing import INDEXING_RULES
from maha_jax.export.rules.linear_algebra import LINEAR_ALGEBRA_RULES
from maha_jax.export.rules.reductions import REDUCTION_RULES
from maha_jax.export.rules.shapes import SHAPE_RULES
from maha_jax.export.rules.windows import WINDOW_RULES

PRIMITIVE_RULES: dict[str, TranslationRule] = {
    **ELEMENTWISE_RULES,
    **SHAPE_RULES,
    **INDEXING_RULES,
    **REDUCTION_RULES,
    **LINEAR_ALGEBRA_RULES,
    **WINDOW_RULES,
}
