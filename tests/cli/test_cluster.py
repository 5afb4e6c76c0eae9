"""The options that `join_cluster` passes to a fake JAX. No test starts a service or detects a cluster."""

import argparse
import os
import socket
import threading
from types import SimpleNamespace

import pytest

from maha_jax import InputError
from maha_jax.base import hosts
from maha_jax.cli import cluster, flags


@pytest.fixture
def cluster_joiner(monkeypatch):
    """A function that calls `join_cluster` with a fake JAX, and returns the options and config that JAX received."""

    def join_fake_cluster(
        coordinator=None, *, backend="gpu", process_count=2, error=None, callback=None, **environment
    ):
        received_options = {}

        def initialize(*arguments, **options):
            received_options.update(options)
            if callback:
                callback()
            if error:
                raise error

        fake_jax = SimpleNamespace(
            config=SimpleNamespace(update=received_options.__setitem__),
            distributed=SimpleNamespace(initialize=initialize),
            process_count=lambda: process_count,
            default_backend=lambda: backend,
        )
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "jax", fake_jax)
            patch.setattr(os, "environ", environment)
            if coordinator:
                cluster.join_cluster(coordinator, process_count, 0)
            else:
                cluster.join_cluster(None, None, None)
        return received_options

    return join_fake_cluster


def make_srun_environment(tasks_per_node, local_task_index, visible_devices, **extra_variables):
    return {
        "SLURM_NTASKS": str(2 * tasks_per_node),
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_LOCALID": str(local_task_index),
        "CUDA_VISIBLE_DEVICES": visible_devices,
    } | extra_variables


@pytest.mark.parametrize(
    ("environment", "expected_gpus"),
    [
        (make_srun_environment(4, 3, "0", SLURM_GPUS_PER_TASK="1"), [0]),
        (make_srun_environment(4, 3, "3", SLURM_GPUS_PER_TASK="1"), [0]),  # without GPU renumbering
        (make_srun_environment(4, 3, "0"), [0]),  # --gpu-bind=single:1
        (make_srun_environment(4, 3, "0,1,2,3", SLURM_GPUS_PER_TASK="1"), [3]),  # with --gpu-bind=none
        (make_srun_environment(2, 1, "2,3", SLURM_GPUS_PER_TASK="h100:2"), [0, 1]),
        (make_srun_environment(4, 3, "0,1,2,3"), [3]),  # --gpus-per-node=4
        (make_srun_environment(2, 1, "4,5,6,7"), [2, 3]),
        (make_srun_environment(1, 0, "GPU-a,GPU-b"), [0, 1]),
        (make_srun_environment(4, 3, ""), None),
        (make_srun_environment(4, 3, "0", JAX_LOCAL_DEVICE_IDS="2"), None),
        (make_srun_environment(1, 0, "0,1", OMPI_MCA_orte_hnp_uri="x"), None),
        (
            make_srun_environment(1, 0, "0,1", OMPI_COMM_WORLD_LOCAL_RANK="1"),
            None,
        ),  # Open MPI 5: JAX uses the local rank
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_join_cluster_divides_visible_gpus_among_slurm_tasks(cluster_joiner, environment, expected_gpus):
    assert cluster_joiner(**environment)["local_device_ids"] == expected_gpus


def test_join_cluster_skips_detection_with_explicit_coordinator(cluster_joiner):
    options = cluster_joiner("127.0.0.1:1", **make_srun_environment(4, 3, "0,1,2,3"))
    assert (options["cluster_detection_method"], options["local_device_ids"]) == ("deactivate", None)


@pytest.mark.parametrize("coordinator", ["127.0.0.1:1", "localhost:1", "[::1]:1"])
def test_join_cluster_binds_loopback_coordinator_to_loopback(cluster_joiner, coordinator):
    assert cluster_joiner(coordinator)["coordinator_bind_address"] == coordinator


@pytest.mark.parametrize("coordinator", ["node1.invalid:1", "192.0.2.1:1", None])
def test_join_cluster_leaves_other_bind_addresses_to_jax_or_environment(cluster_joiner, coordinator):
    assert cluster_joiner(coordinator)["coordinator_bind_address"] is None
    assert (
        cluster_joiner(coordinator, JAX_COORDINATOR_BIND_ADDRESS="127.0.0.1:2")["coordinator_bind_address"]
        == "127.0.0.1:2"
    )


def test_join_cluster_disables_compilation_cache_only_for_gpus_without_shared_directory(cluster_joiner):
    assert cluster_joiner()["jax_enable_compilation_cache"] is False
    for options in (
        cluster_joiner(backend="tpu"),
        cluster_joiner(backend="cpu"),
        cluster_joiner(process_count=1),
        cluster_joiner(JAX_COMPILATION_CACHE_DIR="/nfs"),
    ):
        assert "jax_enable_compilation_cache" not in options


def test_join_cluster_suggests_flags_when_detection_fails(cluster_joiner):
    with pytest.raises(InputError, match="--coordinator=HOST:PORT"):
        cluster_joiner(error=ValueError("coordinator_address should be defined."))


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("UNKNOWN: Failed to start RPC server", "port is in use"),
        ("Open MPI 5 or newer requires mpi4py for distributed initialization.", "pip install mpi4py"),
        ("INVALID_ARGUMENT: mtls_key_file is missing", "docs/hosts.md"),
    ],
)
def test_join_cluster_error_includes_cause_and_remedy(cluster_joiner, cause, remedy):
    with pytest.raises(InputError, match=remedy) as raised:
        cluster_joiner(error=RuntimeError(cause))
    assert cause in str(raised.value)
    assert "--num_processes" not in str(raised.value)


def test_join_cluster_rejects_port_in_use(cluster_joiner):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {port} is in use"):
            cluster_joiner(f"127.0.0.1:{port}")


def test_host_flags_reject_port_out_of_range():
    arguments = argparse.Namespace(coordinator="127.0.0.1:65536", num_processes=2, process_id=0)
    with pytest.raises(InputError, match="HOST:PORT"), flags.join_hosts(arguments):
        pass


def test_join_cluster_exits_on_timeout_before_jax_aborts(cluster_joiner, monkeypatch, capsys):
    exit_statuses = []
    exit_event = threading.Event()

    def record_exit(status):
        exit_statuses.append(status)
        exit_event.set()

    monkeypatch.setattr(os, "_exit", record_exit)
    monkeypatch.setattr(cluster, "_JOIN_TIMEOUT_SECONDS", 0.01)
    options = cluster_joiner("127.0.0.1:1", callback=lambda: exit_event.wait(10))
    assert exit_statuses == [1]
    assert options["initialization_timeout"] > 0.01
    assert "Not every host joined 127.0.0.1:1 within 0.01 s" in capsys.readouterr().err


def test_join_cluster_cancels_timer_on_success(cluster_joiner):
    previous_threads = set(threading.enumerate())
    cluster_joiner()
    for thread in set(threading.enumerate()) - previous_threads:
        thread.join(10)
        assert not thread.is_alive()


def test_connect_rejects_unequal_device_counts(monkeypatch):
    monkeypatch.setattr(hosts, "get_host_count", lambda: 2)
    monkeypatch.setattr(hosts.jax, "local_devices", range)
    with pytest.raises(InputError, match="same number"):
        hosts.open_connections()
