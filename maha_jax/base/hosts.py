"""Collective communication between the hosts (processes) of a job. With one host, no collective runs.

Only the leader, host 0, writes files or prints, so the hosts need no shared file system. `run_on_leader` is the only
test for leadership.

Every collective starts with an all-gather of one fixed-size control message per host. A host that fails sends its
error in such a message, so the other hosts raise it at their next collective and never deadlock.
"""

import contextlib
import functools
import io
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maha_jax.base.errors import InputError, RunError, format_error_with_remedy
from maha_jax.base.types import Array, Json, Tree

_CONTROL_MESSAGE_BYTES = 2**14
_MAX_ERROR_LENGTH = 2500  # characters; even as 6-byte JSON escapes they fit in a control message
_PAYLOAD_ALIGNMENT_BYTES = 2**16  # payloads are padded to a multiple of this, so that few shapes are compiled
_SHUTDOWN_TIMEOUT_SECONDS = 5


class PropagatedError(InputError):
    """An error that has been sent to every host."""


def open_connections() -> None:
    """Open the connections between hosts. Call this right after `jax.distributed.initialize`.

    Raises:
        InputError: If the hosts have different device counts.
    """
    device_counts = [len(jax.local_devices(host_index)) for host_index in range(get_host_count())]
    if len(set(device_counts)) > 1:
        raise InputError(f"The hosts have different device counts, {device_counts}. Give every host the same number.")
    _exchange_messages()  # later, one host may lag behind the others by more than the connection timeout


def exit_process(exit_status: int) -> NoReturn:
    """Exit with `exit_status` after a failure. JAX's exit handler would wait minutes for unresponsive hosts."""
    sys.stdout.flush()
    sys.stderr.flush()
    threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [exit_status]).start()
    with contextlib.suppress(Exception):
        jax.distributed.shutdown()
    os._exit(exit_status)


def get_host_count() -> int:
    """Return the number of hosts. Without `jax.distributed` it is 1, and no backend is initialised."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def get_host_index() -> int:
    """Return this host's index. Without `jax.distributed` it is 0, and no backend is initialised."""
    return jax.process_index() if jax.distributed.is_initialized() else 0


def run_on_leader[T](function: Callable[[], T]) -> T | None:
    """Return `function()` on the leader. The other hosts return None immediately, without calling it."""
    return function() if get_host_index() == 0 else None


def compute_shard_range(item_count: int, shard_index: int, shard_count: int) -> range:
    """Return shard `shard_index` of `shard_count` contiguous shards of `range(item_count)`."""
    return range(item_count * shard_index // shard_count, item_count * (shard_index + 1) // shard_count)


def get_shard_range(item_count: int) -> range:
    """Return this host's contiguous shard of `range(item_count)`."""
    return compute_shard_range(item_count, get_host_index(), get_host_count())


def get_ordered_devices() -> list[jax.Device]:
    """Return all devices sorted by host, so that a host's devices hold its shard of a batch.

    On a TPU slice, the order of `jax.devices()` differs from this.

    Raises:
        InputError: If the backend spans several hosts but `jax.distributed` is not initialised.
    """
    if jax.process_count() != get_host_count():
        raise InputError(
            f"This is one of {jax.process_count()} hosts. Run the command on every host, with --distributed."
        )
    return sorted(jax.devices(), key=lambda device: (device.process_index, device.id))


@functools.cache
def _build_all_gather() -> tuple[NamedSharding, Callable]:
    """Return the sharding of an all-gather's input, and the jitted function that replicates that input."""
    mesh = Mesh(np.array(get_ordered_devices()), ("devices",))
    input_sharding = NamedSharding(mesh, PartitionSpec("devices"))
    replicated_sharding = NamedSharding(mesh, PartitionSpec())
    return input_sharding, jax.jit(lambda shards: shards, out_shardings=replicated_sharding)


def _start_all_gather(payload: bytes, min_byte_count: int) -> Callable[[], np.ndarray]:
    """Start an all-gather of `payload`, padded with spaces to `min_byte_count`, which must be equal on all hosts.

    Returns:
        A function that waits for the result, uint8 [host_count, padded_byte_count].
    """
    input_sharding, replicate = _build_all_gather()
    padded_byte_count = _round_up(min_byte_count, jax.local_device_count())
    padded_payload = np.frombuffer(payload.ljust(padded_byte_count), np.uint8)
    all_payloads = replicate(jax.make_array_from_process_local_data(input_sharding, padded_payload))
    return lambda: np.asarray(all_payloads).reshape(get_host_count(), -1)


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _start_message_exchange(value: Json, error_message: str | None = None) -> Callable[[], list[Json]]:
    """Start an all-gather of control messages.

    Returns:
        A function that waits for every host's `value`. It raises `PropagatedError` if any sent an `error_message`.
    """
    if get_host_count() == 1:
        return lambda: [value]
    if error_message is not None:
        error_message = error_message[:_MAX_ERROR_LENGTH]
    payload = json.dumps([value, error_message], ensure_ascii=False).encode(errors="replace")
    wait_for_payloads = _start_all_gather(payload, _CONTROL_MESSAGE_BYTES)

    def wait_for_values() -> list[Json]:
        messages = [json.loads(row.tobytes()) for row in wait_for_payloads()]
        errors = [(host_index, error) for host_index, (_, error) in enumerate(messages) if error is not None]
        if errors:
            host_index, first_error = errors[0]
            have_all_failed = len(errors) == get_host_count()
            raise PropagatedError(first_error if have_all_failed else f"On host {host_index}: {first_error}")
        return [host_value for host_value, _ in messages]

    return wait_for_values


def _exchange_messages(value: Json = None, error_message: str | None = None) -> list[Json]:
    """The blocking form of `_start_message_exchange`."""
    wait_for_values = _start_message_exchange(value, error_message)
    return wait_for_values()


@contextlib.contextmanager
def synchronize_hosts() -> Iterator[None]:
    """Wait at the end of this context until every host has reached it.

    Raises:
        PropagatedError: If any host raised `InputError`, `RunError` or `OSError` in the context. With one host, the
            original error is raised.
    """
    try:
        yield
    except (InputError, RunError, OSError) as error:
        if not isinstance(error, PropagatedError):
            _exchange_messages(error_message=format_error_with_remedy(error))
        raise
    _exchange_messages()


def start_all_reduce_any(*flags: bool) -> Callable[[], list[bool]]:
    """Start a logical OR of `flags` across hosts, and return a function that waits for one result per flag."""
    wait_for_flags = _start_message_exchange(flags)
    return lambda: [any(flag_by_host) for flag_by_host in zip(*wait_for_flags(), strict=True)]


def _gather_bytes(payload: bytes) -> list[bytes]:
    """Return every host's `payload`. Their lengths may differ."""
    lengths = _exchange_messages(len(payload))
    wait_for_payloads = _start_all_gather(payload, _round_up(max(lengths), _PAYLOAD_ALIGNMENT_BYTES))
    return [row[:length].tobytes() for row, length in zip(wait_for_payloads(), lengths, strict=True)]


def gather_json(value: Json) -> list[Json]:
    """Return every host's JSON-serialisable `value`, in host order."""
    if get_host_count() == 1:
        return [value]
    return [json.loads(payload) for payload in _gather_bytes(json.dumps(value).encode())]


def broadcast_leader_result(function: Callable[[], Json]) -> Json:
    """Call `function` on the leader only, and return its JSON-serialisable result on every host."""
    return gather_json(run_on_leader(function))[0]


def gather_rows(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Concatenate every host's `arrays` by name along axis 0, in host order. Row counts may differ."""
    if get_host_count() == 1:
        return dict(arrays)
    arrays_by_host = _gather_arrays(arrays)
    return {name: np.concatenate([host_arrays[name] for host_arrays in arrays_by_host]) for name in arrays}


def broadcast_arrays(arrays: Mapping[str, Array] | None) -> dict[str, Array]:
    """Return the leader's `arrays`, of any names and shapes, on every host. None becomes an empty dict."""
    leader_arrays = run_on_leader(lambda: arrays) or {}
    if get_host_count() == 1:
        return dict(leader_arrays)
    return dict(_gather_arrays(leader_arrays)[0])


def _gather_arrays(arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return [np.load(io.BytesIO(payload), allow_pickle=False) for payload in _gather_bytes(buffer.getvalue())]


def broadcast_tree(tree: Tree, get_shapes: Callable[[], Tree]) -> Tree:
    """Return the leader's pytree on every host.

    Args:
        tree: A pytree of arrays on the leader, and None on the other hosts.
        get_shapes: Returns the same pytree with leaves that have `shape` and `dtype`. Called where `tree` is None.

    Returns:
        A pytree of NumPy arrays. With one host, `tree` itself, even if it is None.
    """
    if get_host_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    _exchange_messages()  # raises if a host has failed
    if tree is None:
        tree = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_shapes())
    return jax.device_get(multihost_utils.broadcast_one_to_all(tree))
