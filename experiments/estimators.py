"""RMD under each estimator of the test-time Gaussians, which the paper leaves open.

  python experiments/estimators.py RUN

It scores the test and outlier sets of an evaluated run, and writes RUN/estimators.json.
"""

import argparse

import numpy as np

from maha_jax import fit_detector, load_predictor, ood_metrics
from maha_jax.base.files import write_json
from maha_jax.base.paths import parse_path
from maha_jax.cli.messages import run_command
from maha_jax.data.outliers import list_set_names_by_group
from maha_jax.data.splits import load_splits
from maha_jax.models.inference import extract_image_features
from maha_jax.runs.run_directory import MODEL_DIRNAME, read_run

ESTIMATORS = [
    (name, options | {"shrinkage_batch": batch_size})
    for name, options in (("rmd", {}), ("rmd++", {}), ("rmd++", {"background": 0.75}))
    for batch_size in (0, 128, 32)
]


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directory", type=parse_path)
    run = read_run(parser.parse_args(argv).run_directory)
    splits, network = (
        load_splits(run.settings.data, run.training_set_metadata),
        load_predictor(run.directory / MODEL_DIRNAME).model.network,
    )
    features = {
        name: extract_image_features(network, splits.get_image_sets()[name].inputs)
        for name in ("train", "id", *splits.outliers)
    }
    rows = []
    for detector_name, options in ESTIMATORS:
        detector = fit_detector(detector_name, features["train"], splits.train.labels, **options)
        id_scores = detector.score(features["id"])
        metrics = {name: ood_metrics(id_scores, detector.score(features[name])) for name in splits.outliers}
        for group, names in list_set_names_by_group(splits.outliers).items():
            metrics[group] = {key: float(np.mean([metrics[name][key] for name in names])) for key in metrics[names[0]]}
        rows.append({"detector": detector_name, "options": options, "metrics": metrics})
    write_json(run.directory / "estimators.json", rows)


if __name__ == "__main__":
    run_command(main)
