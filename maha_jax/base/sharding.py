"""This process's shard of work that several processes divide, for code that need not know about hosts.

`hosts` is imported lazily, because it imports JAX, which decoding images does not need.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from maha_jax.base.types import Array, Json


class Shard(NamedTuple):
    """A process's position among its peers, and their collective operations. The defaults are a single process."""

    shard_index: int = 0
    shard_count: int = 1
    gather_rows: Callable[[Mapping[str, Array]], dict[str, Array]] = dict  # concatenates each array over the shards
    gather_json: Callable[[Json], list[Json]] = lambda value: [value]
    call_leader_first: Callable[[Callable[[], str]], str] = lambda function: function()
    # A barrier at the end of a block. An error in the block on any shard is raised on all.
    synchronize_block: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

    def get_index_range(self, total: int) -> range:
        """Return this shard's contiguous part of `range(total)`."""
        from maha_jax.base import hosts

        return hosts.compute_shard_range(total, self.shard_index, self.shard_count)


SINGLE_PROCESS = Shard()


def get_host_shard() -> Shard:
    """Return this host's shard of the job. Every host must then make the same calls with it."""
    from maha_jax.base import hosts

    return Shard(
        hosts.get_host_index(),
        hosts.get_host_count(),
        hosts.gather_rows,
        hosts.gather_json,
        _call_leader_first,
        hosts.synchronize_hosts,
    )


def _call_leader_first(function: Callable[[], str]) -> str:
    """Call `function` on the leader, then on the other hosts, which find its work done if they share its disk."""
    from maha_jax.base import hosts

    result = hosts.broadcast_leader_result(function)
    return result if hosts.get_host_index() == 0 else function()
