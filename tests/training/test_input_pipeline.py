"""Batch order, and streaming of batches from a set that is not in memory."""

import dataclasses

import numpy as np
import pytest
from helpers import make_lazy_array, make_pattern_images

from maha_jax.base import hosts
from maha_jax.config import settings_of
from maha_jax.data.batches import get_batch_indices
from maha_jax.data.pixels import Preprocessing
from maha_jax.data.records import ReadOptions
from maha_jax.data.scan import scan_records
from maha_jax.data.sources.arrays import build_array_records
from maha_jax.training.input_pipeline import choose_steps_per_dispatch, stream_batches

IMAGES, LABELS = make_pattern_images(50, 0)


@pytest.mark.parametrize("crop_area", [1, 0.3])
def test_stream_batches_reads_only_host_shard_and_resumes_exactly(monkeypatch, crop_area):
    settings = settings_of("digits", {"batch_size": 12, "data.crop_area": crop_area}).train
    read_indices = []
    records = build_array_records("a", make_lazy_array(IMAGES, read_indices))
    train_set = scan_records(records, ReadOptions(Preprocessing(8), 0))
    train_set = dataclasses.replace(train_set, labels=LABELS)

    def collect_batches(steps, dispatch_step_count):
        images, labels = zip(*stream_batches(settings, train_set, steps, dispatch_step_count), strict=True)
        return np.concatenate(images), np.concatenate(labels)

    images, labels = collect_batches(range(12), 1)
    expected_indices = get_batch_indices(0, range(12), 50, 12)
    np.testing.assert_array_equal(labels, LABELS[expected_indices])
    np.testing.assert_array_equal(images.mean(axis=(2, 3)).argmax(axis=2), labels)
    assert np.array_equal(images, IMAGES[expected_indices]) == (crop_area == 1)
    if crop_area < 1:
        assert len({image.tobytes() for batch in images for image in batch}) == 144

    # Resume at step 6, as the second of two hosts.
    monkeypatch.setattr(hosts, "get_shard_range", lambda total: range(total // 2, total))
    read_indices.clear()
    resumed_images, _ = collect_batches(range(6, 12), 3)
    np.testing.assert_array_equal(resumed_images, images[6:, 6:])
    assert sorted(np.concatenate(read_indices)) == sorted(expected_indices[6:, 6:].ravel())


def test_batch_indices_cover_every_example_in_new_order_per_epoch():
    first_epoch, second_epoch = get_batch_indices(0, range(8), 50, 16).reshape(2, -1)
    assert sorted(first_epoch[:50]) == sorted(second_epoch[:50]) == list(range(50))
    assert first_epoch.tolist() != second_epoch.tolist()
    np.testing.assert_array_equal(get_batch_indices(0, range(5, 6), 50, 16)[0], second_epoch[16:32])


def test_steps_per_dispatch_exceeds_one_only_on_accelerators():
    assert choose_steps_per_dispatch("gpu", 39_100) == 50
    assert choose_steps_per_dispatch("cpu", 39_100) == 1
