"""Time the paper's job up to the compilation of its training step for CUDA. It needs no accelerator.

python experiments/startup.py --config.data.train=cifar10_train.npz --config.data.test=cifar10_test.npz \
    --config.data.near=cifar100.npz --config.data.far=svhn.npz
"""

import contextlib
import json
import sys
import time

seconds = {}


@contextlib.contextmanager
def time_phase(name):
    start = time.perf_counter()
    yield
    seconds[name] = round(time.perf_counter() - start, 2)


with time_phase("imports"):
    import numpy as np

    import maha_jax.main
    import maha_jax.runs.run  # noqa: F401
    from maha_jax.config import settings_of
    from maha_jax.data.splits import load_splits
    from maha_jax.training.input_pipeline import choose_steps_per_dispatch
    from maha_jax.training.loop import count_training_steps
    from maha_jax.training.mesh import make_mesh
    from maha_jax.training.state import create_initial_state
    from maha_jax.training.step import make_train_steps

with time_phase("loading"):
    settings = settings_of("cifar10", dict(flag.removeprefix("--config.").split("=", 1) for flag in sys.argv[1:]))
    splits = load_splits(settings.data)
with time_phase("initialisation"):
    state = create_initial_state(settings.train, len(splits.class_names))
with time_phase("tracing"):
    step_count = count_training_steps(settings.train, splits)
    batches = np.zeros((choose_steps_per_dispatch("gpu", step_count), settings.train.batch_size), np.int32)
    run_steps = make_train_steps(settings.train, step_count, make_mesh(settings.train.batch_size), "gpu")
    traced_steps = run_steps.trace(state, splits.train.images, splits.train.labels, batches)
with time_phase("lowering"):
    traced_steps.lower(lowering_platforms=("cuda",))
print(json.dumps(seconds | {"total": round(sum(seconds.values()), 2)}))
