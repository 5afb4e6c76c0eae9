"""Time maha_jax and its peers sequentially on the same workloads, on the default device.

  pip install -e ".[peers]" && python experiments/benchmark.py

Workloads that are already in the output file are skipped, so the command resumes. Run it on an otherwise idle machine.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed.workloads import (
    GENERAL_WORKLOADS,
    TORCH_BFLOAT16_CHANNELS_LAST,
    TORCH_BFLOAT16_COMPILED,
    WORKLOADS,
    count_flops,
    serialize_parameters,
    shrink_workload,
)
from tabulate import tabulate

from maha_jax.base.files import read_json, write_json

EXPERIMENTS_DIRECTORY = Path(__file__).absolute().parent
REPORTED_PACKAGES = ("jax", "flax", "numpy", "torch", "onnxruntime", "faiss-cpu", "pytorch-ood")


def describe_machine():
    """Returns the backend, the hardware and the package versions that a results file is valid for."""
    # A subprocess queries JAX, so that this process never holds a device.
    code = "import jax; print(jax.default_backend(), jax.device_count(), 'x', jax.devices()[0].device_kind)"
    backend, device = subprocess.check_output([sys.executable, "-c", code], text=True).strip().split(" ", 1)
    installed_versions = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in importlib.metadata.distributions()
    }
    cpu_fields = dict(re.findall(r"(model name|cpu family)\s*: (.*)", read_cpuinfo()))
    return {
        "backend": backend,
        "device": device,
        "cpu": cpu_fields | {"cores": os.cpu_count()},
        "python": platform.python_version(),
        "versions": {name: installed_versions.get(name) for name in REPORTED_PACKAGES},
    }


def build_worker_environment(cache_directory):
    """Returns a worker's environment. `cache_directory` is empty, so that the first call includes compilation."""
    search_paths = [str(EXPERIMENTS_DIRECTORY), str(EXPERIMENTS_DIRECTORY.parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": cache_directory,
        "TORCHINDUCTOR_CACHE_DIR": cache_directory,
        "PYTHONPATH": os.pathsep.join(filter(None, search_paths)),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # start-up is timed with cached bytecode, as after installation
    return environment


def time_implementation(workload, implementation, duration_seconds):
    """Runs `implementation` in a worker process, and returns its timing statistics, or {"error": message}."""
    with tempfile.TemporaryDirectory() as directory:
        environment = build_worker_environment(f"{directory}/compiled")
        arguments = json.dumps([workload.operation, workload.parameters, implementation, duration_seconds])
        command = [sys.executable, "-m", "speed.worker", arguments, directory]
        start_time = time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr[-2000:], file=sys.stderr)
        last_error_line = process.stderr.strip().rpartition("\n")[2]
        return {"error": last_error_line[:200]}
    measurement = json.loads(process.stdout.splitlines()[-1])
    durations = measurement.pop("seconds")
    return {
        "median_seconds": statistics.median(durations),
        "min_seconds": min(durations),
        "max_seconds": max(durations),
        "repeats": len(durations),
        **measurement,
        "process_seconds": time.perf_counter() - start_time,
    }


def time_workload(workload, duration_seconds, peak_gflops, skipped_implementations):
    """Times every implementation of a workload.

    Args:
      workload: a row of `WORKLOADS`.
      duration_seconds: how long each implementation is repeated.
      peak_gflops: the throughput of a plain matrix product, or None if it has not been measured.
      skipped_implementations: the names of those not to time.

    Returns:
      The workload's entry in the results file: its parameters, and the timings by implementation.
    """
    implementations = [name for name in workload.implementations if name not in skipped_implementations]
    timings = {name: time_implementation(workload, name, duration_seconds) for name in implementations}
    int8_seconds = timings.get("ours_int8", {}).get("median_seconds")
    reference_seconds = timings[workload.implementations[0]].get("median_seconds")
    flop_count = count_flops(workload)
    for timing in timings.values():
        if "error" in timing:
            continue
        median_seconds = timing["median_seconds"]
        timing["time_over_ours"] = median_seconds / reference_seconds if reference_seconds else None
        if int8_seconds:
            timing["time_over_ours_int8"] = median_seconds / int8_seconds
        if "batch_size" in workload.parameters:
            timing["images_per_second"] = workload.parameters["batch_size"] / median_seconds
        if flop_count:
            timing["gflops"] = flop_count / median_seconds / 1e9
            timing["share_of_matmul"] = timing["gflops"] / peak_gflops if peak_gflops else None
        timing |= {key: float(f"{value:.4g}") for key, value in timing.items() if type(value) is float}
    return {"sizes": serialize_parameters(workload), "contenders": timings}


def find_peak_gflops(entries_by_workload, is_cpu):
    """Returns the highest throughput in the "matmul" entry, or None without one. On the CPU only float32 counts."""
    timings = entries_by_workload.get("matmul", {}).get("contenders", {})
    throughputs = [timing.get("gflops", 0) for name, timing in timings.items() if not (is_cpu and "bfloat16" in name)]
    return max(throughputs, default=None)


def list_skipped_implementations(is_cpu):
    """Returns the number types that cannot help: int8 kernels are for the CPU, and some CPUs only emulate bfloat16."""
    if not is_cpu:
        return ["ours_int8", "torch_int8"]
    return [] if "bf16" in read_cpuinfo() else ["torch_bfloat16", TORCH_BFLOAT16_CHANNELS_LAST, TORCH_BFLOAT16_COMPILED]


def read_cpuinfo():
    """Returns Linux's description of the CPU, or "" on another system."""
    return Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""


def has_error(workload_entry):
    """Returns whether any implementation in a workload's entry failed."""
    return any("error" in timing for timing in workload_entry["contenders"].values())


def parse_arguments():
    """Returns the validated command-line flags."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="default: experiments/results/speed_BACKEND.json")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help="any of: %(choices)s")
    parser.add_argument("--redo", action="store_true", help="also time workloads that are already in --output")
    parser.add_argument("--seconds", type=float, default=4, help="how long to repeat each implementation (default: 4)")
    parser.add_argument("--tiny", action="store_true", help="run a smoke test at reduced sizes; requires --output")
    flags = parser.parse_args()
    if flags.tiny and not flags.output:
        parser.error("--tiny requires --output, so that it does not overwrite real results")
    return flags


def main():
    flags = parse_arguments()
    machine = describe_machine() | {"tiny": flags.tiny}
    output_path = flags.output or EXPERIMENTS_DIRECTORY / "results" / f"speed_{machine['backend']}.json"
    results = read_json(output_path) if output_path.exists() else {"machine": machine, "works": {}}
    if results["machine"] != machine:
        sys.exit(f"Error: {output_path} is from another machine or other versions. Delete it, or change --output.")

    entries = results["works"]
    is_cpu = machine["backend"] == "cpu"
    default_workloads = GENERAL_WORKLOADS if is_cpu else WORKLOADS
    requested_names = flags.only or list(default_workloads)
    pending_names = [name for name in requested_names if flags.redo or name not in entries or has_error(entries[name])]
    duration_seconds = 0 if flags.tiny else flags.seconds
    skipped_names = list_skipped_implementations(is_cpu)
    for name in pending_names:
        workload = shrink_workload(WORKLOADS[name]) if flags.tiny else WORKLOADS[name]
        entries[name] = time_workload(workload, duration_seconds, find_peak_gflops(entries, is_cpu), skipped_names)
        write_json(output_path, results)
        rows = [{name: implementation, **timing} for implementation, timing in entries[name]["contenders"].items()]
        print(tabulate(rows, "keys"), end="\n\n", flush=True)

    failed_names = [name for name in pending_names if has_error(entries[name])]
    if failed_names:
        sys.exit(
            f"Error: an implementation failed in {', '.join(failed_names)}. "
            "If the peers are not installed, run: pip install '.[peers]'"
        )


if __name__ == "__main__":
    main()
