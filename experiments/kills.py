"""Kill a run at random times, and check that repeating the command gives exactly the result of an uninterrupted run.

  python experiments/kills.py --kills=20 --output=FILE.json --config=digits --config.checkpoint_seconds=0.5

Other flags are passed to maha_jax.main. The kills are distributed over the phases of the run, in order. Both runs
start with an empty data directory and an empty cache; they share only the compilation cache.
"""

import argparse
import collections
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from maha_jax.base.files import read_json, write_json
from maha_jax.runs.checkpoints import read_latest_checkpoint
from maha_jax.runs.logs import read_log
from maha_jax.runs.run_directory import read_run

PHASES = ("preparing data", "training", "saving", "evaluating")
POLL_SECONDS = 0.01
CHECKPOINT_COMMIT_SECONDS = 0.02  # an upper bound on how long a checkpoint stays unfinished
# The maximum kill delay of each attempt, as a fraction of the phase's duration. With a warm compilation cache the
# command may exit before the delay has passed, and is then started again with the next fraction.
MAX_DELAY_FRACTIONS = (0.8, 0.4, 0.2, 0.1)


def detect_phase(trial_directory):
    """Returns the phase of the running command, from its output and its run directory."""
    run_directory = trial_directory / "run"
    checkpoints_directory = run_directory / "checkpoints"
    output = (trial_directory / "output").read_text()
    if "Images:" not in output:
        return "preparing data" if "Run directory:" in output else "starting"
    has_training_message = "Resuming" in output or "Compiling" in output
    is_training = has_training_message and (run_directory / "metrics.jsonl").exists()
    if is_training and any(checkpoints_directory.glob("*.unfinished")):
        return "saving"
    if (run_directory / "config.json").exists():
        final_checkpoint = checkpoints_directory / str(read_run(run_directory).total_steps)
        if final_checkpoint.exists():
            return "evaluating"
    return "training" if is_training else "compiling"


def find_last_saved_step(trial_directory):
    """Returns the step of the newest complete checkpoint, or 0 if there is none."""
    checkpoint_paths = trial_directory.glob("run/checkpoints/*")
    return max((int(path.name) for path in checkpoint_paths if path.name.isdigit()), default=0)


def start_command(trial_directory, main_flags):
    """Starts maha_jax.main with its run directory, caches and output in `trial_directory`, and returns the process."""
    trial_directory.mkdir(exist_ok=True)
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(trial_directory.parent / "compiled"),
        **os.environ,
        "XDG_CACHE_HOME": str(trial_directory / "cache"),
        "TFDS_DATA_DIR": str(trial_directory / "tfds"),
    }
    command = [sys.executable, "-m", "maha_jax.main", f"--workdir={trial_directory / 'run'}", *main_flags]
    with (trial_directory / "output").open("w") as output_file:
        return subprocess.Popen(command, stdout=output_file, stderr=output_file, env=environment)


def run_attempt(trial_directory, main_flags, target_phase=None, delay_seconds=0):
    """Runs maha_jax.main once, until it exits or is killed.

    Args:
      trial_directory: holds the run directory, the caches and the output.
      main_flags: the flags for maha_jax.main.
      target_phase: one of `PHASES`, or None to let the command finish.
      delay_seconds: the time between the start of `target_phase` and the kill.

    Returns:
      The phase in which the command was killed, or None if it finished; and the seconds that it spent in each phase.

    Raises:
      SystemExit: if the command fails.
    """
    seconds_by_phase = collections.Counter()
    kill_time = None
    poll_time = time.monotonic()
    initial_step = find_last_saved_step(trial_directory)
    # In these phases the kill waits for a new checkpoint, so that each attempt resumes from a different step.
    needs_new_checkpoint = target_phase in ("training", "saving")
    process = start_command(trial_directory, main_flags)
    try:
        while process.poll() is None:
            phase = detect_phase(trial_directory)
            previous_poll_time = poll_time
            poll_time = time.monotonic()
            seconds_by_phase[phase] += poll_time - previous_poll_time
            awaits_checkpoint = needs_new_checkpoint and find_last_saved_step(trial_directory) <= initial_step
            if kill_time is None and phase == target_phase and not awaits_checkpoint:
                kill_time = poll_time + delay_seconds
            if kill_time is not None and poll_time >= kill_time:
                return phase, seconds_by_phase
            time.sleep(POLL_SECONDS)
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        sys.exit(f"Error: maha_jax.main failed:\n{(trial_directory / 'output').read_text()}")
    return None, seconds_by_phase


def kill_in_phase(trial_directory, main_flags, target_phase, phase_seconds, rng):
    """Kills the command at a random time within `phase_seconds` of entering `target_phase`, and returns a record."""
    for max_delay_fraction in MAX_DELAY_FRACTIONS:
        delay_seconds = rng.uniform(0, max_delay_fraction * phase_seconds)
        killed_phase, _ = run_attempt(trial_directory, main_flags, target_phase, delay_seconds)
        if killed_phase is not None:
            break
    return {
        "aimed at": target_phase,
        "delay": round(delay_seconds, 2),
        "hit": killed_phase,
        "last checkpoint": find_last_saved_step(trial_directory),
    }


def read_artifacts(run_directory):
    """Returns each output of a finished run, in a form that `==` compares exactly."""
    state = read_latest_checkpoint(read_run(run_directory)).state
    temporary_paths = [*run_directory.rglob("*.partial"), *run_directory.rglob("*.unfinished")]
    return {
        "weights": [leaf.tobytes() for leaf in jax.tree.leaves(state)],
        "log": [row | {"images_per_second": 0} for row in read_log(run_directory)],
        "results": read_json(run_directory / "results.json"),
        "scores": {name: values.tobytes() for name, values in np.load(run_directory / "scores.npz").items()},
        "model": (run_directory / "model" / "arrays.npz").read_bytes(),
        "leftovers": sorted(path.name for path in temporary_paths),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kill_seed", type=int, default=0)
    parser.add_argument("--output", type=Path)
    flags, main_flags = parser.parse_known_args()
    rng = random.Random(flags.kill_seed)
    target_phases = sorted((PHASES[index % len(PHASES)] for index in range(flags.kills)), key=PHASES.index)

    with tempfile.TemporaryDirectory() as root_directory:
        trial_directory = Path(root_directory) / "trial"
        _, seconds_by_phase = run_attempt(trial_directory, main_flags)
        expected_artifacts = read_artifacts(trial_directory / "run")
        shutil.rmtree(trial_directory)

        # Training resumes from its last checkpoint, so its duration is divided between the kills.
        seconds_by_phase["training"] /= len(target_phases) + 1
        seconds_by_phase["saving"] = CHECKPOINT_COMMIT_SECONDS
        kills = []
        for phase in target_phases:
            kills.append(kill_in_phase(trial_directory, main_flags, phase, seconds_by_phase[phase], rng))
            print(json.dumps(kills[-1]), flush=True)
        run_attempt(trial_directory, main_flags)
        actual_artifacts = read_artifacts(trial_directory / "run")

    matches_by_name = {name: actual_artifacts[name] == expected for name, expected in expected_artifacts.items()}
    print(json.dumps(matches_by_name))
    if flags.output:
        write_json(
            flags.output, {"flags": main_flags, "seed": flags.kill_seed, "kills": kills, "same": matches_by_name}
        )
    if not all(matches_by_name.values()):
        sys.exit("Error: the interrupted run differs from the uninterrupted run.")


if __name__ == "__main__":
    main()
