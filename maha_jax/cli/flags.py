"""Command-line flags that several commands share: plugins, config overrides, model flags and multi-host flags."""

import argparse
import contextlib
import io
import logging
import re
from collections.abc import Iterator, Sequence

from maha_jax.base.errors import InputError
from maha_jax.base.progress import log

_OVERRIDE_PREFIX = "--config."


def make_parser(command: str, description: str | None, *, list_keys: bool = False) -> argparse.ArgumentParser:
    """Return a parser for `python -m maha_jax.<command>`, with --plugin. With `list_keys`, its help lists every key."""
    epilog = None
    if list_keys:
        from maha_jax.config import default_config, flatten_config  # imports JAX, which `predict` may not need

        lines = [f"  {_OVERRIDE_PREFIX}{key}={value}" for key, value in flatten_config(default_config()).items()]
        epilog = "\n".join(["config keys, with their defaults (see docs/config.md):", *lines])
    parser = argparse.ArgumentParser(
        prog=f"python -m maha_jax.{command}",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file, and add its DETECTORS and OBJECTIVES (see docs/plugins.md); repeat it for more files",
    )
    return parser


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Separate `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments, and parse those.

    Args:
        parser: The command's parser.
        argv: The arguments, without the program's name.

    Returns:
        The parsed flags, and the unconverted value of each config override by its dotted key.

    Raises:
        InputError: If an override has no value.
    """
    parser_arguments = []
    overrides = {}
    arguments = iter(argv)
    for argument in arguments:
        if not argument.startswith(_OVERRIDE_PREFIX):
            parser_arguments.append(argument)
            continue
        key, separator, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not separator:
            next_argument = next(arguments, None)
            if next_argument is None or next_argument.startswith("--"):
                raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
            value = next_argument
        overrides[key] = value
    return parser.parse_args(parser_arguments), overrides


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select a saved model and its targets."""
    parser.add_argument(
        "--model", required=True, help="a run's model/ directory, or a copy of it; for predict, also an .onnx export"
    )
    parser.add_argument(
        "--reject_rate", "--reject-rate", type=float, help="the target fraction of in-distribution images to reject"
    )
    parser.add_argument(
        "--accuracy", type=float, help="also reject likely errors, to reach this accuracy among accepted images"
    )


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `join_hosts` reads."""
    group = parser.add_argument_group("multiple hosts (see docs/hosts.md)")
    group.add_argument("--distributed", action="store_true", help="detect the other hosts of a TPU slice or Slurm job")
    group.add_argument(
        "--coordinator", "--coordinator_address", metavar="HOST:PORT", help="host 0's address, instead of detection"
    )
    group.add_argument("--num_processes", type=int, metavar="N", help="with --coordinator: the number of hosts")
    group.add_argument("--process_id", type=int, metavar="I", help="with --coordinator: this host's index, from 0")


@contextlib.contextmanager
def join_hosts(flags: argparse.Namespace) -> Iterator[None]:
    """Connect to the other hosts, if any, and run the block on all of them. Only the leader prints.

    Args:
        flags: The values of the flags from `add_host_flags`.

    Raises:
        InputError: If the flags are incomplete or out of range, or the connection fails.
    """
    from maha_jax.base import hosts
    from maha_jax.cli.cluster import join_cluster

    _validate_host_flags(flags.coordinator, flags.num_processes, flags.process_id)
    if flags.coordinator or flags.distributed:
        log.info("Waiting for the other hosts.")
        join_cluster(flags.coordinator, flags.num_processes, flags.process_id)
        hosts.open_connections()
    with contextlib.ExitStack() as stack:
        if hosts.get_host_index() != 0:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        with hosts.synchronize_hosts():
            yield


def _validate_host_flags(coordinator: str | None, process_count: int | None, process_index: int | None) -> None:
    """Raise InputError unless all three values are valid, or all three are None."""
    if coordinator is None and process_count is None and process_index is None:
        return
    address = re.fullmatch(r".+:(?P<port>\d{1,5})", coordinator or "")
    is_valid_address = address is not None and 0 < int(address["port"]) < 2**16
    is_valid_index = process_count is not None and process_index in range(process_count)
    if not (is_valid_address and is_valid_index):
        raise InputError("Give all of --coordinator=HOST:PORT, --num_processes=N and --process_id=I, from 0 to N - 1.")
