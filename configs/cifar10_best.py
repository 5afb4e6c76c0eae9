"""The best recipe that we have found for cifar10.py's network. Meant for a GPU or TPU; not yet run at this size.

    python -m maha_jax.main --config=configs/cifar10_best.py

It trains on normalised features, with rotated images as extra classes, with Muon, and without the paper's loss.
docs/results.md has the comparisons behind each choice.
"""

from ml_collections import ConfigDict

from maha_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.loss.alpha = 0.0
    config.loss.feature_length = 10.0
    config.data.rotated = 0.2
    config.optimizer.muon_rate = 0.025
    config.optimizer.learning_rate = 0.2
    config.optimizer.warmup_epochs = 0.75
    config.predict.detector = "fdbd"  # RMD gains little from this recipe
    return config
