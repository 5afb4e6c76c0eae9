"""Explicit maps from the fields of records to the keys that files store, so that a field can be renamed."""

from collections.abc import Callable, Mapping

import jax

from maha_jax.base.types import Record, Tree

type StoredKeys = Mapping[str, str]  # {field name: stored key}


def encode_record(record: object, stored_keys: StoredKeys) -> Record:
    """Return {stored key: field value} for the fields of `record` that `stored_keys` lists."""
    return {key: getattr(record, field) for field, key in stored_keys.items()}


def decode_record[T](record_type: Callable[..., T], stored: Record, stored_keys: StoredKeys, **fields: object) -> T:
    """Build a record from its stored form; the inverse of `encode_record`.

    Args:
        record_type: The record's constructor.
        stored: {stored key: value}. Keys that `stored_keys` does not list are ignored.
        stored_keys: {field name: stored key}.
        **fields: Values for the fields that `stored` lacks. Any other missing field takes its default.

    Returns:
        The record.
    """
    stored_fields = {field: stored[key] for field, key in stored_keys.items() if key in stored}
    return record_type(**(fields | stored_fields))


def encode_tree(tree: Tree, stored_keys: Mapping[type, StoredKeys]) -> Tree:
    """Return `tree` with `encode_record` applied, at any depth, to every record whose type is in `stored_keys`."""

    def is_record(node: object) -> bool:
        return type(node) in stored_keys

    def encode_node(node: object) -> Tree:
        return encode_tree(encode_record(node, stored_keys[type(node)]), stored_keys) if is_record(node) else node

    return jax.tree.map(encode_node, tree, is_leaf=is_record)
