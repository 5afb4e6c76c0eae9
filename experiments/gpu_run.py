"""Everything that needs an accelerator, offline, in tasks that resume.

  python experiments/gpu_run.py --data=DIR --output=DIR

DIR holds cifar10_train.npz, cifar10_test.npz and the outlier sets. A call stops after --minutes, with exit status 3
while tasks are left: repeat it until it exits with 0. The benchmark has the device to itself. The other tasks run
--parallel at a time, so that one's start-up overlaps another's training.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
TIMEOUT_STATUS = 3
EXCLUSIVE_TASKS = ("benchmark",)
TINY_SETTINGS = {
    "model.architecture": "resnet4",
    "model.width": 6,
    "epochs": 1,
    "data.image_size": 8,
    "eval.detectors": "rmd",
    "eval.report": False,
}


def list_sources(flags):
    stems = {"train": "cifar10_train", "test": "cifar10_test", "near": flags.near, "far": flags.far}
    return {name: [flags.data / f"{stem}.npz" for stem in text.split(",")] for name, text in stems.items()}


def list_tasks(flags):
    """{task name: the arguments of each Python command}, in order of priority."""
    settings = {f"data.{name}": ",".join(map(str, paths)) for name, paths in list_sources(flags).items()}
    settings |= TINY_SETTINGS if flags.tiny else {}

    def build_run(name, config, seed, **overrides):
        run_directory = flags.runs / f"{name}_seed{seed}"
        options = [f"--config.{key}={value}" for key, value in (settings | overrides | {"seed": seed}).items()]
        training = ["-m", "maha_jax.main", f"--config=configs/{config}.py", f"--workdir={run_directory}", *options]
        return {run_directory.name: [training, ["experiments/estimators.py", str(run_directory)]]}

    def build_paper_run(alpha, seed=0):
        return build_run(f"alpha_{alpha}", "cifar10", seed, **{"loss.alpha": alpha})

    benchmark = ["experiments/benchmark.py", f"--output={flags.output / 'speed.json'}", *["--tiny"] * flags.tiny]
    tests = ["-m", "pytest", "-q", "-m", "device", "-n", "4", *["tests/ood/test_loss.py"] * flags.tiny]
    return {
        **build_paper_run(0.5),
        **build_paper_run(0.0),
        **build_run("best", "cifar10_best", 0),
        **{
            name: task for seed in (1, 2) for alpha in (0.5, 0.0) for name, task in build_paper_run(alpha, seed).items()
        },
        "benchmark": [[*benchmark, "--only", "train_accelerator"]],
        **build_paper_run(0.1),
        **build_paper_run(0.9),
        "tests": [tests],
    }


def run_command(arguments, log_path, deadline):
    """The exit status, or None after `deadline`. Training saves a checkpoint when it is terminated."""
    if time.monotonic() >= deadline:
        return None
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log_path.open("a") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)
        process.wait()
        return None


def run_task(name, commands, flags, deadline):
    """The status of the first command that does not succeed, or 0. A finished task leaves OUTPUT/NAME/seconds.json."""
    output_directory, seconds = flags.output / name, []
    output_directory.mkdir(parents=True, exist_ok=True)
    for arguments in commands:
        start = time.monotonic()
        status = run_command(arguments, output_directory / "output.log", deadline)
        seconds.append(round(time.monotonic() - start, 1))
        for filename in ("results.json", "estimators.json", "metrics.jsonl", "scores.npz", "report.html"):
            if (flags.runs / name / filename).exists():
                shutil.copy(flags.runs / name / filename, output_directory)
        if status != 0:
            print(f"{name}: {'timed out' if status is None else f'failed; see {output_directory}/output.log'}")
            return status
    (output_directory / "seconds.json").write_text(json.dumps(seconds))
    print(f"{name}: finished in {sum(seconds):.0f} s", flush=True)
    return 0


def main():
    def parse_absolute_path(text):
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=parse_absolute_path, required=True)
    parser.add_argument(
        "--output", type=parse_absolute_path, required=True, help="for the results; keep it between calls"
    )
    parser.add_argument(
        "--runs", type=parse_absolute_path, default="runs/gpu", help="for the run directories; keep it too"
    )
    parser.add_argument("--near", default="cifar100", help="stems of .npz files (default: %(default)s)")
    parser.add_argument("--far", default="svhn,dtd_part,miniplaces,mnist", help="(default: %(default)s)")
    parser.add_argument("--only", nargs="+", metavar="TASK", help="these tasks, in this order")
    parser.add_argument("--parallel", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=9, help="(default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    flags = parser.parse_args()

    tasks, deadline = list_tasks(flags), time.monotonic() + 60 * flags.minutes
    if unknown := set(flags.only or ()) - tasks.keys():
        parser.error(f"unknown task {min(unknown)}. Choose from: {', '.join(tasks)}")
    if missing := [path.name for paths in list_sources(flags).values() for path in paths if not path.is_file()]:
        parser.error(f"{flags.data} lacks {', '.join(missing)}. Check --data, --near and --far.")

    statuses, futures = [], []
    with ThreadPoolExecutor(flags.parallel) as pool:
        for name in flags.only or tasks:
            if (flags.output / name / "seconds.json").exists():
                continue
            if name in EXCLUSIVE_TASKS:
                for future in futures:
                    future.result()
                statuses.append(run_task(name, tasks[name], flags, deadline))
            else:
                futures.append(pool.submit(run_task, name, tasks[name], flags, deadline))
    statuses += [future.result() for future in futures]
    sys.exit(1 if any(statuses) else TIMEOUT_STATUS if None in statuses else 0)


if __name__ == "__main__":
    main()
