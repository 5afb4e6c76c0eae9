"""Streaming from disk gives the same results as loading into memory."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_same_run,
    make_clustered_features,
    make_outlier_features,
    make_tiny_run_flags,
    read_results_json,
)

from maha_jax import InputError
from maha_jax.config import settings_of
from maha_jax.evaluate import main as evaluate
from maha_jax.main import main
from maha_jax.training.state import get_state_shapes


def test_streamed_run_equals_in_memory_run_bit_for_bit(data, finished_run, tmp_path):
    main(make_tiny_run_flags(data, tmp_path, data__memory_mb=0, eval__report=True))
    assert_same_run(tmp_path, finished_run)
    streamed_results = read_results_json(tmp_path)
    in_memory_results = read_results_json(finished_run)
    assert streamed_results["data"] == in_memory_results["data"]
    assert streamed_results["detectors"]["rmd"] == in_memory_results["detectors"]["rmd"]


def test_large_feature_files_are_streamed_and_checked(tmp_path):
    for name, seed in (("train", 0), ("test", 1)):
        features, labels, _, (weights, bias) = make_clustered_features(300, seed)
        np.savez(tmp_path / name, features=features, labels=labels, weights=weights, bias=bias)
    np.savez(tmp_path / "far", features=make_outlier_features(40))
    flags = [f"--{name}={tmp_path / name}.npz" for name in ("train", "test", "far")]
    flags += ["--detectors=rmd,vim", "--config.eval.report=false"]
    for memory_mb in (0, 1):
        evaluate([*flags, f"--workdir={tmp_path / str(memory_mb)}", f"--config.data.memory_mb={memory_mb}"])
    for key in ("data", "detectors", "accuracy"):
        assert read_results_json(tmp_path / "0")[key] == read_results_json(tmp_path / "1")[key]

    features[77, 3] = np.nan
    np.savez(tmp_path / "far", features=features)
    with pytest.raises(InputError, match=r"far\.npz: features holds NaN or infinity, first in row 77"):
        evaluate([*flags, f"--workdir={tmp_path / '0'}", "--config.data.memory_mb=0"])


def test_imagenet_config_has_resnet50_parameter_count():
    shapes = get_state_shapes(settings_of("imagenet").train, 1000)
    assert sum(leaf.size for leaf in jax.tree.leaves((shapes.params, shapes.head))) == 25_557_032  # torchvision's count
    assert shapes.objectives["mahalanobis"].means.shape == (1000, 2048)
