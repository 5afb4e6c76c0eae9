"""Check that the fast CPU convolution trains to the same results as XLA's, within the variation between seeds.

python experiments/same_results.py TRAIN.npz TEST.npz OUTLIERS.npz > experiments/results/same_results.json
"""

import argparse
import json

import numpy as np

import maha_jax
from maha_jax.config import settings_of
from maha_jax.data.batches import get_batch_indices
from maha_jax.models.inference import extract_image_features
from maha_jax.runtime import quiet_blas, tune_process
from maha_jax.training.mesh import make_mesh
from maha_jax.training.state import build_inference_network, create_initial_state
from maha_jax.training.step import make_train_steps

IMAGE_COUNT = 6400
EPOCH_COUNT = 4
BATCH_SIZE = 128
CLASS_COUNT = 10
STEP_COUNT = EPOCH_COUNT * IMAGE_COUNT // BATCH_SIZE
# The "gpu" platform selects XLA's built-in convolution, which also runs on the CPU.
PLATFORM_BY_CONVOLUTION = {"fast": "cpu", "xla": "gpu"}


def load_dataset(path):
    """Returns the first `IMAGE_COUNT` rows of each array in an .npz file."""
    return {name: array[:IMAGE_COUNT] for name, array in np.load(path).items()}


def train_cifar10_network(train_set, seed, platform):
    """Returns the `cifar10_small` network, trained in float32 with the convolution that `platform` selects."""
    overrides = {"seed": seed, "epochs": EPOCH_COUNT, "model.precision": "float32"}
    settings = settings_of("cifar10_small", overrides).train
    state = create_initial_state(settings, CLASS_COUNT)
    run_steps = make_train_steps(settings, STEP_COUNT, make_mesh(BATCH_SIZE), platform)
    for row_indices in get_batch_indices(seed, range(STEP_COUNT), IMAGE_COUNT, BATCH_SIZE):
        state, _ = run_steps(state, train_set["image"], train_set["label"], row_indices[None])
        if state.step == 1:
            quiet_blas()
    return build_inference_network(settings, state, CLASS_COUNT)


def evaluate_network(network, train_set, test_set, outlier_set):
    """Returns the test accuracy of `network`, and the AUROC of RMD on its features."""
    train_features, test_features, outlier_features = (
        extract_image_features(network, dataset["image"]) for dataset in (train_set, test_set, outlier_set)
    )
    predicted_labels = np.asarray(network.head(test_features)).argmax(axis=1)
    detector = maha_jax.fit_detector("rmd", train_features, train_set["label"])
    auroc = maha_jax.ood_metrics(detector.score(test_features), detector.score(outlier_features))["auroc"]
    return {"accuracy": np.mean(predicted_labels == test_set["label"]), "rmd_auroc": auroc}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "outliers"):
        parser.add_argument(name)
    flags = parser.parse_args()

    tune_process()
    train_set, test_set, outlier_set = map(load_dataset, (flags.train, flags.test, flags.outliers))
    results = {"images": IMAGE_COUNT, "epochs": EPOCH_COUNT, "width": 16, "fast": [], "xla": []}
    for seed in range(3):
        for convolution, platform in PLATFORM_BY_CONVOLUTION.items():
            network = train_cifar10_network(train_set, seed, platform)
            results[convolution].append({"seed": seed, **evaluate_network(network, train_set, test_set, outlier_set)})
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
