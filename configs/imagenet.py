"""ResNet-50 on ImageNet at 224 pixels, streamed. Meant for GPUs or a TPU slice; it has not been trained in full.

    python -m maha_jax.main --config=configs/imagenet.py --config.data.train=ILSVRC/ --config.data.test=

That reads train/ and val/ class directories; the default is a prepared tfds imagenet2012. The schedule is that of
Goyal et al. (2017) at batch 256, with cosine decay. Scale the learning rate with batch_size. See docs/large-data.md.
"""

from ml_collections import ConfigDict

from maha_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.epochs = 90
    config.batch_size = 256
    config.checkpoint_seconds = 300.0
    config.model.architecture = "resnet50"
    config.model.stem = "imagenet"
    config.optimizer.warmup_epochs = 5.0
    config.optimizer.weight_decay = 1e-4
    config.loss.alpha = 0.0  # the paper's loss is untested at this size; see docs/large-data.md
    config.data.train = "imagenet2012:train"
    config.data.test = "imagenet2012:validation"
    config.data.near = ""
    config.data.far = "dtd:all"
    config.data.image_size = 224
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.data.crop_padding = 0
    config.data.crop_area = 0.08
    return config
