"""The training settings. Each field mirrors a config key, which docs/config.md describes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from maha_jax.base.types import Options
from maha_jax.models.backbones import BackboneSettings
from maha_jax.training.objectives import OBJECTIVES, Objective


class OptimizerSettings(NamedTuple):
    """The keys under `config.optimizer`."""

    learning_rate: float
    final_learning_rate: float
    warmup_epochs: float
    momentum: float
    nesterov: bool
    weight_decay: float
    muon_rate: float
    kind: str
    head_rate: float


class Augmentation(NamedTuple):
    """The augmentation keys under `config.data`."""

    flip: bool
    crop_padding: int
    crop_area: float  # the minimum area fraction of a random resized crop; 1 disables the crop
    rotated: float  # the probability of a rotation by 90°, 180° or 270°

    @property
    def is_enabled(self) -> bool:
        """Whether any augmentation is enabled, so that an image's pixels vary between steps."""
        return self.flip or self.crop_padding != 0 or self.crop_area != 1 or self.rotated != 0


class TrainSettings(NamedTuple):
    """All settings of the training stage."""

    backbone: BackboneSettings
    optimizer: OptimizerSettings
    augmentation: Augmentation
    loss: Options  # the options of all objectives; `outlier_ratio` is 0 without `data.train_outliers`
    pretrained: str
    precision: str
    seed: int
    epochs: int
    batch_size: int
    min_steps: int
    refit_ridge: float
    objectives: Mapping[str, Objective] = OBJECTIVES  # the built-in ones, and those of plugins

    @property
    def outlier_batch_size(self) -> int:
        """The number of training outliers that each step adds to its `batch_size` labelled images."""
        return math.ceil(round(self.loss["outlier_ratio"] * self.batch_size, 9))
