"""A first run, in under a minute and with no download: scikit-learn's digits 0 to 5.

    python -m maha_jax.main --config=configs/digits.py

The near outliers are the digits 6 to 9; the far ones are test digits with their pixels shuffled.
"""

from ml_collections import ConfigDict

from maha_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.epochs = 20
    config.batch_size = 64
    config.log_every = 10
    config.model.width = 8
    config.optimizer.learning_rate = 0.05
    config.data.train = "digits:train"
    config.data.test = "digits:test"
    config.data.near = "digits_held_out"
    config.data.far = "digits_scrambled"
    config.data.image_size = 8
    config.data.mean = (0.3, 0.3, 0.3)
    config.data.std = (0.38, 0.38, 0.38)
    config.data.flip = False
    config.data.crop_padding = 1
    # With only 260 steps, a shorter moving average performs as well as the default.
    config.loss.decay = 0.95
    config.loss.temperature = 1.0
    return config
