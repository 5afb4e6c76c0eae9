"""cifar10.py at a size for two CPU cores: a quarter of the width, and 15 epochs.

    python -m maha_jax.main --config=configs/cifar10_small.py

docs/results.md has its accuracy, detection metrics and running time.
"""

from ml_collections import ConfigDict

from maha_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("cifar10", {"model.width": 16, "epochs": 15})
