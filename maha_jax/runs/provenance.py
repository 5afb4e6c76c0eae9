"""Provenance of a result: the source code, the library versions and the devices."""

import hashlib
import importlib.metadata
import re
from pathlib import Path

import jax

from maha_jax.base import __version__
from maha_jax.base.types import Record

# Glob patterns, relative to the package, of the source files that determine the trained weights.
TRAINING_SOURCE_PATTERNS = (
    "training/*.py",
    "models/*.py",
    "data/augment.py",
    "data/batches.py",
    "ood/gaussians.py",
    "ood/l*.py",
)
_ALL_SOURCE_PATTERNS = ("**/*.py",)
_LIBRARY_NAMES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")
_DOCSTRING_OR_COMMENT_PATTERN = re.compile(rb'(?ms)^ *""".*?"""$|(^|  )# [^\n]*')


def describe_software(source_patterns: tuple[str, ...] = _ALL_SOURCE_PATTERNS) -> Record:
    """Return the package version, a hash of the source files that match `source_patterns`, and the library versions.

    Unlike a commit id, the hash covers wheels and uncommitted edits.
    """
    return {
        "version": __version__,
        "code": _hash_source_files(source_patterns),
        "libraries": {name: importlib.metadata.version(name) for name in _LIBRARY_NAMES},
    }


def describe_provenance(source_patterns: tuple[str, ...] = _ALL_SOURCE_PATTERNS) -> Record:
    """Return a description of the software and the devices. This initializes JAX's backend, which reserves them."""
    return describe_software(source_patterns) | {"device": describe_devices()}


def describe_devices() -> str:
    """Return the device count and type, as in "4 x cpu"."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _hash_source_files(source_patterns: tuple[str, ...]) -> str:
    """Hash the files without their docstrings, comments and blank lines, which affect no result."""
    package_directory = Path(__file__).parents[1]
    paths = {path for pattern in source_patterns for path in package_directory.glob(pattern)}
    code_lines = []
    for path in sorted(paths):
        if path.parent.name != "configs":
            code = _DOCSTRING_OR_COMMENT_PATTERN.sub(b"", path.read_bytes())
            code_lines += [line.rstrip() for line in code.splitlines() if line.strip()]
    return hashlib.sha256(b"\n".join(code_lines)).hexdigest()[:16]
