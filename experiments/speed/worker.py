"""Time one implementation of one workload, in a dedicated process, and print the result as JSON."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

MIN_REPETITIONS = 5
MAX_REPETITIONS = 200
SLOW_REPETITION_SECONDS = 8  # an operation that takes this long after its warm-up is timed only once
# If the first call of one of these takes over LONG_FIRST_CALL_SECONDS, warm-up is negligible, and is not excluded.
LONG_OPERATIONS = ("predict_command", "fit_command", "rmd_streamed", "streamed_job")
LONG_FIRST_CALL_SECONDS = 20


def time_repetition(run_workload):
    """Returns the seconds per repetition. A `run_workload` that performs several repetitions returns their count."""
    start_time = time.perf_counter()
    result = run_workload()
    elapsed_seconds = time.perf_counter() - start_time
    repetition_count = result if type(result) is int else 1
    return elapsed_seconds / repetition_count


def measure_implementation(operation, parameters, implementation, duration_seconds, directory):
    """Sets up an implementation, and times it repeatedly.

    Args:
      operation: the workload's operation.
      parameters: the workload's parameters.
      implementation: one of the workload's implementations.
      duration_seconds: how long to keep repeating after the first call.
      directory: an empty temporary directory for the implementation's files.

    Returns:
      The duration of the first call, the durations of the measured calls, and the peak resident memory in MB.
    """
    module_name = "ours" if implementation.startswith("ours") else "peers"
    module = importlib.import_module("speed.tuning" if operation.startswith("tun") else f"speed.{module_name}")
    run_workload = getattr(module, f"prepare_{operation}")(implementation, directory, **parameters)

    first_seconds = time_repetition(run_workload)
    deadline = time.perf_counter() + duration_seconds
    if operation in LONG_OPERATIONS and first_seconds > LONG_FIRST_CALL_SECONDS:
        durations = [first_seconds]
    else:
        durations = [time_repetition(run_workload)]
    if durations[0] < SLOW_REPETITION_SECONDS:
        while len(durations) < MIN_REPETITIONS or (time.perf_counter() < deadline and len(durations) < MAX_REPETITIONS):
            durations.append(time_repetition(run_workload))

    runs_in_subprocess = operation.endswith(("_command", "_job"))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if runs_in_subprocess else resource.RUSAGE_SELF)
    return {"first_seconds": first_seconds, "seconds": durations, "peak_mb": usage.ru_maxrss // 1024}


if __name__ == "__main__":
    print(json.dumps(measure_implementation(*json.loads(sys.argv[1]), Path(sys.argv[2]))))
