"""Support for run directories in earlier released formats.

This file imports no submodule: commands import `settings` before they load Flax and Orbax, which `snapshot` needs.
"""
