"""Runs commands as real processes without their two seconds of imports.

The processes are forked from a server that has imported the libraries but has not initialised a JAX backend.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile

import jax

from maha_jax.base import hosts

FORK_SERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORK_SERVER_CONTEXT.set_forkserver_preload(
    ["maha_jax.cli.flags", "maha_jax.runs.run", "maha_jax.models.resnet", "tensorboardX", "sklearn.datasets"]
)


def run_module(module_name, flags, environment, output_path):
    """Run `module_name` as `__main__` in a forked process, appending stdout and stderr to `output_path`."""
    os.environ.clear()
    os.environ.update(environment)
    output_descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for standard_descriptor in (1, 2):
        os.dup2(output_descriptor, standard_descriptor)
    # JAX read its environment variables, and registered its exit handler, in the server.
    atexit.register(jax.distributed.shutdown)
    device_count = environment.get("JAX_NUM_CPU_DEVICES")
    if device_count:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", int(device_count))
    else:  # match the pytest process's devices, so that both share compilation cache entries
        jax.config.update("jax_num_cpu_devices", 4)
        hosts.get_ordered_devices = lambda: jax.devices()[:1]
    sys.argv[1:] = flags
    runpy.run_module(module_name, run_name="__main__")


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use, for `python -m MODULE FLAGS`. stderr goes to stdout."""

    def __init__(self, arguments, *, env=None, stdout=None, stderr=None):
        self.args = arguments
        _, _, module_name, *flags = arguments
        self._output_file = stdout if hasattr(stdout, "name") else tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = FORK_SERVER_CONTEXT.Process(
            target=run_module, args=(module_name, flags, env or dict(os.environ), self._output_file.name)
        )
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout):
        self.wait(timeout)
        with self._output_file:
            return self._output_file.read(), None

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def kill(self):
        self._process.kill()
