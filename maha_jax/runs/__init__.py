"""Run directories and sweeps: the only package that knows their layout, which docs/runs.md describes."""
