"""Pretrained weights from local paths and a fake hub, checked against a reference ResNet in NumPy."""

import hashlib
import http.server
import json
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, make_pattern_images, read_results_json, write_pattern_images
from huggingface_hub import constants
from safetensors.numpy import save, save_file

from maha_jax import InputError
from maha_jax.config import settings_of
from maha_jax.main import main
from maha_jax.models import resnet
from maha_jax.models.backbones import BACKBONES, BackboneSettings
from maha_jax.models.inference import extract_image_features
from maha_jax.models.network import Network
from maha_jax.models.pretrained import get_weights_revision, read_pretrained_preprocessing, read_weights

IMAGES = make_pattern_images(2, 0, size=38)[0]


def run_reference_resnet(images, architecture, width=2):
    """Run a random ResNet in NumPy with PyTorch's layouts. Return its tensors by torchvision's names, and features."""
    rng = np.random.default_rng(0)
    tensors = {}

    def add_tensor(name, *shape, min_value=-1.0):
        tensors[name] = (rng.uniform(min_value, 1, shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
        return tensors[name]

    def extract_windows(x, size, stride, padding_value):
        padded = np.pad(x, [(0, 0), (0, 0), *[(size // 2, size // 2)] * 2], constant_values=padding_value)
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]

    def apply_conv_norm(x, conv_name, norm_name, output_channels, kernel_size, stride):
        kernel = add_tensor(f"{conv_name}.weight", output_channels, x.shape[1], kernel_size, kernel_size)
        y = np.einsum("nihwab,oiab->nohw", extract_windows(x, kernel_size, stride, 0), kernel)
        mean, variance, scale, bias = (
            add_tensor(f"{norm_name}.{name}", output_channels, min_value=0.1)[:, None, None]
            for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + bias

    x = (images.transpose(0, 3, 1, 2) / np.float32(255) - 0.5) / 0.25
    x = np.maximum(apply_conv_norm(x, "conv1", "bn1", width, 7, 2), 0)
    x = extract_windows(x, 3, 2, -np.inf).max(axis=(4, 5))
    is_bottleneck = architecture == "resnet50"
    for stage_index, block_count in enumerate((3, 4, 6, 3) if is_bottleneck else (2, 2, 2, 2)):
        channels = width * 2**stage_index
        for block_index in range(block_count):
            block_name = f"layer{stage_index + 1}.{block_index}"
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            if is_bottleneck:
                conv_specs = [(channels, 1, 1), (channels, 3, stride), (4 * channels, 1, 1)]
            else:
                conv_specs = [(channels, 3, stride), (channels, 3, 1)]
            y = x
            for index, conv_spec in enumerate(conv_specs, 1):
                y = apply_conv_norm(
                    np.maximum(y, 0), f"{block_name}.conv{index}", f"{block_name}.bn{index}", *conv_spec
                )
            if y.shape != x.shape:
                x = apply_conv_norm(
                    x, f"{block_name}.downsample.0", f"{block_name}.downsample.1", y.shape[1], 1, stride
                )
            x = np.maximum(x + y, 0)
    add_tensor("fc.weight", 5, x.shape[1])
    return tensors, x.mean(axis=(2, 3))


@pytest.mark.parametrize(("architecture", "wrong_architecture"), [("resnet18", "resnet50"), ("resnet50", "resnet18")])
def test_loaded_resnet_matches_reference_features(architecture, wrong_architecture):
    tensors, expected = run_reference_resnet(IMAGES, architecture)
    settings = BackboneSettings(architecture, 2, "imagenet")
    features = extract_image_features(Network(settings, resnet.load_variables(settings, tensors), None), IMAGES)
    assert expected.std(axis=0).max() > 1e-3, "the features must depend on the image"
    np.testing.assert_allclose(features, expected, atol=1e-4)
    with pytest.raises(InputError, match="do not match the network"):
        resnet.load_variables(settings._replace(architecture=wrong_architecture), tensors)


def test_fine_tuning_updates_only_unfrozen_stages(tmp_path):
    tensors, _ = run_reference_resnet(IMAGES, "resnet18")
    save_file(tensors, tmp_path / "weights.safetensors")
    write_pattern_images(tmp_path / "photos", 90, 0)
    run_directory = tmp_path / "run"
    overrides = {
        "data.train": tmp_path / "photos",
        "data.image_size": 32,
        "model.pretrained": tmp_path / "weights.safetensors",
        "model.architecture": "resnet18",
        "model.frozen_stages": 4,
        "eval.detectors": "knn",
        "epochs": 2,
        "data.holdout": 0.3,
    }
    flags = [
        "--config=folder_resnet",
        f"--workdir={run_directory}",
        *(f"--config.{key}={value}" for key, value in overrides.items()),
    ]
    with pytest.raises(InputError, match="do not match the network"):
        main([*flags, "--config.model.width=3"])
    assert not run_directory.exists()

    main([*flags, "--config.model.width=2"])
    arrays = np.load(run_directory / "model" / "arrays.npz")
    np.testing.assert_array_equal(arrays["params/block3_1/conv2/norm/bias"], tensors["layer3.1.bn2.bias"])
    np.testing.assert_array_equal(arrays["batch_stats/block4_1/conv2/norm/var"], tensors["layer4.1.bn2.running_var"])
    assert not np.allclose(arrays["params/block4_1/conv2/norm/bias"], tensors["layer4.1.bn2.bias"])
    assert list(read_results_json(run_directory)["abstention"]["classes"]) == ["a", "b", "c"]
    assert "It rejects" in (run_directory / "report.html").read_text()


def test_preprocessing_comes_from_timm_config_unless_overridden(tmp_path):
    (tmp_path / "model.safetensors").touch()
    timm_config = {"input_size": [3, 160, 160], "interpolation": "bilinear", "mean": [0.5] * 3, "std": [0.1, 0.2, 0.3]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": timm_config}))
    overrides = {"data.train": tmp_path, "model.pretrained": tmp_path / "model.safetensors"}
    settings = settings_of("folder_resnet", overrides).resolve_paths_and_preprocessing()
    assert settings.data.preprocessing[:3] == (160, "whole", "bilinear")
    assert (settings.train.backbone.mean, settings.train.backbone.std) == ((0.5,) * 3, (0.1, 0.2, 0.3))
    assert (
        settings_of("folder_resnet", overrides | {"data.image_size": 96})
        .resolve_paths_and_preprocessing()
        .data.preprocessing.size
        == 96
    )


OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


def build_model_files(value):
    """Return a model's files, with `value` as both its one weight and its image size."""
    config = json.dumps({"pretrained_cfg": {"input_size": [value]}}).encode()
    return {"model.safetensors": save({"weight": np.float32([value])}), "config.json": config}


def read_model_values(source):
    """Return (the image size, the weight) of a model from `build_model_files`."""
    return read_pretrained_preprocessing(source, BACKBONES["resnet18"])["image_size"], read_weights(source)[
        "weight"
    ].item()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake hub on loopback, which serves `commits` under every repository name."""
    state = SimpleNamespace(
        commits={OLD_COMMIT: build_model_files(1), NEW_COMMIT: build_model_files(2)},
        refs={"main": NEW_COMMIT, "v1": OLD_COMMIT},
        failure=None,
        requests=[],
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            revision, filename = self.path.split("/")[-2:]
            commit = state.refs.get(revision, revision)
            content = state.commits.get(commit, {}).get(filename, b"")
            if state.failure:
                status, error_code = state.failure
            elif content:
                status, error_code = 200, ""
            else:
                status, error_code = 404, "EntryNotFound" if commit in state.commits else "RevisionNotFound"
            self.send_response_only(status)
            self.send_header("X-Error-Code", error_code)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        hub_constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
        }
        for name, value in hub_constants.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_XET_TELEMETRY_ENABLED", raising=False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
        yield state
        server.shutdown()


def test_every_preset_reads_its_pinned_revision(hub):
    names = {
        settings_of(str(path), {"data.train": "."}).train.pretrained
        for path in REPOSITORY_ROOT.glob("configs/[a-z]*.py")
    }
    assert len(names - {""}) >= 3
    revisions = {name: get_weights_revision(name) for name in names - {""}}
    assert not hub.requests
    for name, revision in revisions.items():
        hub.commits[revision] = build_model_files(3)
        assert read_model_values(name) == (3, 3)
        assert read_model_values(f"{name}@main") == (2, 2)


@pytest.mark.parametrize(
    ("suffix", "commit", "value"), [("", NEW_COMMIT, 2), ("@v1", OLD_COMMIT, 1), (f"@{OLD_COMMIT}", OLD_COMMIT, 1)]
)
def test_revision_selects_weights_and_config(hub, suffix, commit, value):
    assert read_model_values(f"owner/model{suffix}") == (value, value)
    assert get_weights_revision(f"owner/model{suffix}") == commit


def test_config_uses_commit_of_cached_weights_after_branch_update(hub):
    read_weights("owner/model")
    hub.refs["main"] = OLD_COMMIT
    assert read_model_values("owner/model") == (2, 2)


def test_repository_without_config_uses_defaults_and_is_cached(hub):
    del hub.commits[NEW_COMMIT]["config.json"]
    assert read_model_values("owner/model") == (224, 2)
    hub.requests.clear()
    assert read_model_values("owner/model") == (224, 2)
    assert not hub.requests


def test_download_accepts_a_very_large_timeout(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert read_model_values("owner/model") == (2, 2)


def test_hub_client_sends_no_telemetry(hub):
    read_weights("owner/model")
    assert set(hub.requests) == {"/owner/model/resolve/main/model.safetensors"}
    assert constants.HF_HUB_DISABLE_TELEMETRY
    assert os.environ["HF_XET_TELEMETRY_ENABLED"] == "0"


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((503, ""), "HTTP status 503. Try again later"),
        ((401, "RepoNotFound"), "Check the name"),
        ((404, "RevisionNotFound"), "no such revision"),
        ((404, "EntryNotFound"), "has no model.safetensors"),
    ],
)
def test_hub_error_names_its_cause(hub, failure, message):
    hub.failure = failure
    with pytest.raises(InputError, match=message):
        read_weights("owner/model")


def test_offline_mode_raises_for_an_uncached_config(hub, monkeypatch):
    read_weights("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_weights("owner/model")["weight"] == 2
    with pytest.raises(InputError, match=r"config\.json .* Offline mode is on"):
        read_model_values("owner/model")


def test_local_directory_takes_precedence_over_a_hub_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "models" / "dinov2-small"
    directory.mkdir(parents=True)
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        read_weights("models/dinov2-small")
    for filename, content in build_model_files(5).items():
        (directory / filename).write_bytes(content)
    assert read_model_values("models/dinov2-small") == (5, 5)
    for source in ("", "models/dinov2-small", "models/dinov2-small/model.safetensors"):
        assert get_weights_revision(source) is None
    with pytest.raises(InputError, match="does not exist"):
        read_weights("models/missing.safetensors")
    assert not hub.requests


def test_fp8_weights_raise_an_error_that_names_the_dtype(tmp_path):
    header = json.dumps({"weight": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))
    with pytest.raises(InputError, match="unsupported dtype float8_e4m3fn"):
        read_weights(str(tmp_path))
