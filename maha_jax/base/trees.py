"""Conversion between pytrees and flat dicts with keys such as "params/head/bias".

`flax.traverse_util` has equivalents, but Flax is slow to import.
"""

from collections.abc import Mapping

import jax

from maha_jax.base.types import Array, Tree


def flatten_named_leaves(tree: Tree) -> dict[str, Array]:
    """Return the leaves of `tree` by their "/"-joined key paths, in the order of `jax.tree.leaves`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten_dict(flat_dict: Mapping[str, object], separator: str = "/") -> Tree:
    """Return nested dicts, made by splitting the keys of `flat_dict` at `separator`."""
    tree: Tree = {}
    for name, value in flat_dict.items():
        *parent_keys, leaf_key = name.split(separator)
        subtree = tree
        for key in parent_keys:
            subtree = subtree.setdefault(key, {})
        subtree[leaf_key] = value
    return tree
