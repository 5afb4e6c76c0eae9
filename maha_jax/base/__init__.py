"""Errors, paths, atomic writes, lazy arrays and multi-host communication. It imports no other maha_jax package."""

__version__ = "0.4.0"
