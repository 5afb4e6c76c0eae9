"""A trained network, as plain data."""

import hashlib
from typing import NamedTuple

import jax
import numpy as np

from maha_jax.base.types import Array, Tree
from maha_jax.models.backbones import BackboneSettings
from maha_jax.ood.linalg import matmul


class Head(NamedTuple):
    """The linear layer from features [n, d] to logits [n, k]."""

    weights: Array  # [d, k]
    bias: Array  # [k]

    def __call__(self, features: Array) -> jax.Array:
        return matmul(features, self.weights) + self.bias


class Network(NamedTuple):
    """A backbone with its variables, and a head."""

    backbone: BackboneSettings
    variables: Tree  # the backbone's `params` and `batch_stats`
    head: Head
    refit_ridge: float = 0  # if positive, a linear discriminant fitted to the training features replaces `head`

    def compute_fingerprint(self) -> str:
        """Return a hash of the input normalisation, the variables and, unless it will be refitted, the head."""
        digest = hashlib.sha256(repr((self.backbone.mean, self.backbone.std)).encode())
        hashed_head = () if self.refit_ridge else self.head
        for leaf in jax.tree.leaves((self.variables, hashed_head)):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()[:16]
