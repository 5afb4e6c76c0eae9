"""cifar10_best.py for two CPU cores: the network of cifar10_small.py, at under twice its training time.

    python -m maha_jax.main --config=configs/cifar10_best_small.py

docs/results.md has its accuracy, detection metrics and running time.
"""

from ml_collections import ConfigDict

from maha_jax.config import load_config


def get_config() -> ConfigDict:
    return load_config("cifar10_best", {"model.width": 16, "epochs": 25})
