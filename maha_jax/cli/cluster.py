"""Initialise `jax.distributed`, with clear errors and with overrides for JAX defaults that fail on some clusters."""

import contextlib
import errno
import ipaddress
import math
import os
import socket
import sys
import threading
from collections.abc import Mapping

import jax

from maha_jax.base.errors import InputError

_HEARTBEAT_TIMEOUT_SECONDS = 60
_JOIN_TIMEOUT_SECONDS = 300
# Open MPI 5 sets only the second.
_MPIRUN_VARIABLES = {"OMPI_MCA_orte_hnp_uri", "OMPI_COMM_WORLD_LOCAL_RANK"}
# Keyed by a substring of JAX's error message.
_REMEDIES = {
    "should be defined": (
        "Outside a TPU slice, Slurm and Open MPI, give --coordinator=HOST:PORT, --num_processes and --process_id."
    ),
    "Failed to start RPC server": (
        "The coordinator's port is in use, or its bind address does not belong to this host. "
        "Choose another port with --coordinator, or with JAX_COORDINATOR_PORT under --distributed."
    ),
    "mpi4py": "Run: pip install mpi4py",
}


def join_cluster(coordinator: str | None, process_count: int | None, process_index: int | None) -> None:
    """Start `jax.distributed`, and wait for the other processes. Exit with status 1 if they do not join in time.

    Args:
        coordinator: Process 0's address, as HOST:PORT. With None, JAX detects a TPU VM, Slurm or Open MPI.
        process_count: The number of processes. None if `coordinator` is None.
        process_index: This process's index, from 0. None if `coordinator` is None.

    Raises:
        InputError: If the coordinator's port is in use, or JAX fails to initialise.
    """
    if coordinator and process_index == 0:
        _check_port_available(int(coordinator.rpartition(":")[2]))
    # The service would suppress SIGTERM outside training. The training loop handles that signal itself.
    jax.config.update("jax_enable_preemption_service", False)
    # At its own timeout JAX aborts the process with a C++ stack trace, so this timer must expire first.
    timer = threading.Timer(_JOIN_TIMEOUT_SECONDS, _exit_on_join_timeout, [coordinator])
    timer.start()
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            local_device_ids=None if coordinator else _select_slurm_gpus(os.environ),
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or _get_bind_address(coordinator),
            initialization_timeout=_JOIN_TIMEOUT_SECONDS + 60,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join the other hosts ({error}). {_find_remedy(error)}") from error
    finally:
        timer.cancel()
    # Only process 0 writes to the compilation cache, so on a second start it alone would skip compiling. On GPUs the
    # others then wait for its shard of the autotuning. A directory that the user sets is assumed to be shared by all.
    if jax.process_count() > 1 and jax.default_backend() == "gpu" and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_enable_compilation_cache", False)


def _find_remedy(error: Exception) -> str:
    return next((remedy for cause, remedy in _REMEDIES.items() if cause in str(error)), "See docs/hosts.md.")


def _check_port_available(port: int) -> None:
    """Raise InputError if `port` is in use. gRPC sets SO_REUSEPORT, so two coordinators would share it silently."""
    try:
        socket.create_server(("127.0.0.1", port)).close()  # it also conflicts with a listener on every interface
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop the process that uses it, or choose another.") from error


def _exit_on_join_timeout(coordinator: str | None) -> None:
    """Report the timeout and exit. The main thread is blocked in C++, where no exception reaches it."""
    print(
        f"Error: Not every host joined {coordinator or 'the coordinator'} within {_JOIN_TIMEOUT_SECONDS} s. "
        "Check that every process has started, with its own process ID, and can reach host 0's port.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)


def _get_bind_address(coordinator: str | None) -> str | None:
    """Return `coordinator` if it is a loopback address, since by default the service has no authentication.

    Otherwise return None, for JAX's default of every interface: on host 0 the coordinator's name may resolve to
    127.0.1.1, or to an address on another network.
    """
    host = (coordinator or "").rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return coordinator
    return None


def _select_slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return this task's GPUs, as indices into CUDA_VISIBLE_DEVICES, or None to use JAX's selection.

    JAX assigns GPU i to a node's i-th task. With --gpus-per-task=1 each task sees only one GPU, as GPU 0.
    """
    visible_count = len([device for device in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if device])
    is_srun = {"SLURM_LOCALID", "SLURM_NTASKS", "SLURM_STEP_NUM_NODES"} <= environment.keys()
    # mpirun starts its daemons with srun, and its processes inherit their Slurm variables.
    is_mpirun = not _MPIRUN_VARIABLES.isdisjoint(environment)
    if not visible_count or not is_srun or is_mpirun or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None

    requested_count = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # COUNT or TYPE:COUNT
    if requested_count == str(visible_count):
        return list(range(visible_count))
    tasks_per_node = math.ceil(int(environment["SLURM_NTASKS"]) / int(environment["SLURM_STEP_NUM_NODES"]))
    gpus_per_task = max(visible_count // tasks_per_node, 1)
    first_index = int(environment["SLURM_LOCALID"]) * gpus_per_task
    return [(first_index + offset) % visible_count for offset in range(gpus_per_task)]
