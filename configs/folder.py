"""From a directory of images to a classifier that abstains: the last four blocks of DINOv2-S, fine-tuned.

    python -m maha_jax.main --config=configs/folder.py --config.data.train=photos/

docs/your-images.md is the tutorial, and docs/results.md has the measurements behind these settings.
"""

from ml_collections import ConfigDict

from maha_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.epochs = 6
    config.min_steps = 120
    config.batch_size = 16
    config.log_every = 4
    config.model.architecture = "vit_small"
    config.model.pretrained = "facebook/dinov2-small"
    config.model.frozen_stages = 4
    config.model.kept_patches = 0.25  # the only augmentation: it preserves labels, and makes a step four times cheaper
    config.model.refit_ridge = 1.0  # on arrows that point left or right, the trained last layer stayed at chance
    config.model.stem = "imagenet"  # stem and frozen_norm apply only if the architecture is changed to a ResNet
    config.model.frozen_norm = True
    config.loss.alpha = 0.0  # the paper's loss was equal or slightly worse on the open-set tasks
    config.loss.cosine_scale = 15.0
    config.optimizer.kind = "adam"
    config.optimizer.learning_rate = 1.5e-4
    config.optimizer.head_rate = 10.0
    config.optimizer.warmup_epochs = 0.6
    config.optimizer.weight_decay = 0.0
    config.data.train = config.data.test = config.data.near = config.data.far = ""
    config.data.holdout = 0.0
    config.data.fit = "whole"
    # These four empty values select the preprocessing of the pretrained weights.
    config.data.image_size = 0
    config.data.interpolation = ""
    config.data.mean = ()
    config.data.std = ()
    config.data.flip = False
    config.data.crop_padding = 0
    config.eval.knn.k = 5
    config.eval["md++"].ridge = config.eval["rmd++"].ridge = 1.0
    config.eval["rmd++"].background = 0.9  # plain RMD uses only the k − 1 directions between the class means
    config.eval["rmd++"].outlier_weight = 3.0  # used only with data.train_outliers
    config.eval.fixed = ""  # with validation outliers, the options above are tuned too
    config.predict.detector = "rmd++"
    return config
