"""Count the bytes that one training step all-reduces across devices. The step is traced, and not executed.

python experiments/traffic.py
"""

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from tabulate import tabulate

from maha_jax.config import settings_of
from maha_jax.training.mesh import make_mesh
from maha_jax.training.state import get_state_shapes
from maha_jax.training.step import make_train_steps

DEVICE_COUNTS = (8, 64, 256)


def count_all_reduce_bytes(jaxpr):
    """Returns the total size of the inputs of every `psum` in `jaxpr` and in its nested jaxprs."""
    byte_count = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("psum"):
            byte_count += sum(variable.aval.size * variable.aval.dtype.itemsize for variable in equation.invars)
        byte_count += sum(map(count_all_reduce_bytes, jaxprs_in_params(equation.params)))
    return byte_count


def count_float32_megabytes(tree):
    """Returns the size in MB of the leaves of `tree`, at four bytes per element."""
    return 4 * sum(leaf.size for leaf in jax.tree.leaves(tree)) / 1e6


def measure_traffic(config_name, class_count):
    """Returns the table row for a shipped config: the MB all-reduced in one step, and the MB that each device sends."""
    settings = settings_of(config_name)
    batch_size = settings.train.batch_size
    image_size = settings.data.preprocessing.size
    state = get_state_shapes(settings.train, class_count)
    images = np.zeros((1, batch_size, image_size, image_size, 3), np.uint8)
    labels = np.zeros((1, batch_size), np.int32)
    run_steps = make_train_steps(settings.train, 1000, make_mesh(batch_size), platform="tpu")
    jaxpr = run_steps.trace(state, None, None, (images, labels)).jaxpr.jaxpr

    total_mb = count_all_reduce_bytes(jaxpr) / 1e6
    gradient_mb = count_float32_megabytes((state.params, state.head))
    gaussians_mb = count_float32_megabytes(state.objectives)
    row = {
        "MB per step": config_name,
        "gradient": gradient_mb,
        "Gaussians": gaussians_mb,
        "BatchNorm": total_mb - gradient_mb - gaussians_mb,
        "total": total_mb,
    }
    for device_count in DEVICE_COUNTS:
        # In a ring all-reduce, each of N devices sends 2 (N − 1) / N times the total.
        row[f"sent by each of {device_count}"] = 2 * (device_count - 1) / device_count * total_mb
    return row


if __name__ == "__main__":
    rows = [measure_traffic("cifar10", 10), measure_traffic("imagenet", 1000)]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))
