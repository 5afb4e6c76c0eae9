"""The accuracy of the paper's loss with up to 1,000 classes: 8×8 images with one digit in each colour channel.

  python experiments/many_classes.py --output=FILE.json

Each run is digits.py for 25 epochs, 2 of them warm-up, with the loss's defaults. There are no random shifts, with which
no loss fits the training set in that time. Runs that the output already has are skipped.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tabulate import tabulate

from maha_jax.base.files import read_json, write_json
from maha_jax.cli.messages import run_command
from maha_jax.config import settings_of
from maha_jax.data.splits import splits_of
from maha_jax.models.inference import extract_image_features
from maha_jax.ood.loss import DEFAULT_DECAY, DEFAULT_TEMPERATURE
from maha_jax.runs.provenance import describe_provenance
from maha_jax.training.loop import train

TASKS = ((1000, 6), (100, 6), (10, 60))  # (classes, training images of each)
BATCH_SIZES = (64, 32)
LOSSES = {"alpha_0": {"loss.alpha": 0}, "fitted": {}, "fixed": {"loss.fit_temperature": False}}
TEST_IMAGE_COUNT = 3000
# Of each digit's images, these train and those test.
TRAIN_INDICES, TEST_INDICES = range(130), range(130, 170)


def make_images(labels, image_indices, rng):
    """uint8 [n, 8, 8, 3], whose channels show the three decimal digits of `labels` [n]."""
    digits = load_digits()
    pool = np.stack([digits.images[digits.target == digit][: TEST_INDICES.stop] for digit in range(10)])
    channels = pool[labels[:, None] // [100, 10, 1] % 10, rng.choice(image_indices, (len(labels), 3))]
    return (channels.transpose(0, 2, 3, 1) * 255 / 16).astype(np.uint8)


def measure_accuracy(class_count, images_per_class, batch_size, loss_name, seed):
    rng = np.random.default_rng(seed)
    train_labels = np.arange(class_count * images_per_class) % class_count
    test_labels = np.arange(TEST_IMAGE_COUNT) % class_count
    overrides = {"epochs": 25, "batch_size": batch_size, "seed": seed, "data.holdout": 0, "data.near_copies": False}
    overrides |= {"data.crop_padding": 0}
    overrides |= dict.fromkeys(("data.test", "data.near", "data.far"), "")
    overrides |= {"optimizer.warmup_epochs": 2, "loss.decay": DEFAULT_DECAY, "loss.temperature": DEFAULT_TEMPERATURE}
    settings = settings_of("digits", overrides | LOSSES[loss_name])
    splits = splits_of(make_images(train_labels, TRAIN_INDICES, rng), train_labels, None, settings.data)
    network = train(settings.train, splits)
    logits = network.head(extract_image_features(network, make_images(test_labels, TEST_INDICES, rng)))
    return float(np.mean(np.array(splits.class_names, int)[logits.argmax(axis=1)] == test_labels))


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags = parser.parse_args(argv)
    results = read_json(flags.output) if flags.output.exists() else {**describe_provenance(), "accuracy": {}}
    for seed, batch_size, task, loss_name in itertools.product(flags.seeds, BATCH_SIZES, TASKS, LOSSES):
        by_loss = results["accuracy"].setdefault(f"{task[0]} classes of {task[1]}, batch {batch_size}", {})
        if str(seed) not in (by_seed := by_loss.setdefault(loss_name, {})):
            by_seed[str(seed)] = round(measure_accuracy(*task, batch_size, loss_name, seed), 4)
            write_json(flags.output, results)
    rows = [
        {"task": task, **{name: list(by_seed.values()) for name, by_seed in by_loss.items()}}
        for task, by_loss in results["accuracy"].items()
    ]
    print(tabulate(rows, "keys"))


if __name__ == "__main__":
    run_command(main)
