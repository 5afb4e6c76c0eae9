"""Split the Mahalanobis distance of outliers into the components inside and outside the subspace that RMD uses.

  python experiments/geometry.py runs/cifar10-paper/loss.alpha=0.0 runs/cifar10-paper/loss.alpha=0.5

Each argument is the directory of one variant of a finished sweep. Distances are squared, and in within-class standard
deviations. "Inside" is the span of the class means. Each cell is the mean and standard deviation over the seeds.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from tabulate import tabulate

from maha_jax import InputError, fit_detector, ood_metrics
from maha_jax.cli.messages import run_command
from maha_jax.data.splits import load_splits
from maha_jax.evaluation.outputs import ID_SET_NAME, extract_sets
from maha_jax.report.aggregate import compute_seed_statistics
from maha_jax.runs.cache import open_cache
from maha_jax.runs.checkpoints import read_latest_checkpoint
from maha_jax.runs.results import read_results
from maha_jax.runs.run_directory import read_run
from maha_jax.training.state import build_inference_network


def compute_geometry_metrics(train_features, train_labels, features_by_set, set_names_by_group):
    """Measures the distances between the class means, the test images and the outliers.

    Args:
      train_features: [n, d].
      train_labels: [n].
      features_by_set: features [m, d] by set name, for the in-distribution test set and each outlier set.
      set_names_by_group: the names of the outlier sets in each group, such as "near" and "far".

    Returns:
      The value of each metric, by its row title.
    """
    md = fit_detector("md", train_features, train_labels)
    rmd = fit_detector("rmd", train_features, train_labels)
    centre, projection, means = (np.asarray(rmd.arrays[key]) for key in ("centre", "projection", "means"))
    inside_distances = {
        name: cdist((features - centre) @ projection, means, "sqeuclidean").min(axis=1)
        for name, features in features_by_set.items()
    }
    outside_distances = {
        name: -md.score(features) - inside_distances[name] for name, features in features_by_set.items()
    }
    squared_mean_norms = np.sum(means**2, axis=1)
    metrics = {
        "Centre to a class mean, on average": np.mean(squared_mean_norms),
        "Centre to the nearest class mean": np.min(squared_mean_norms),
        "Test image to the nearest mean, inside: 95th percentile": np.percentile(inside_distances[ID_SET_NAME], 95),
    }
    for group, set_names in set_names_by_group.items():
        medians = [np.median(inside_distances[name]) for name in set_names]
        metrics[f"The same for {group} outliers: median"] = np.mean(medians)
    for component, distances in (("inside", inside_distances), ("outside", outside_distances)):
        for group, set_names in set_names_by_group.items():
            aurocs = [ood_metrics(-distances[ID_SET_NAME], -distances[name])["auroc"] for name in set_names]
            metrics[f"AUROC of the distance {component}, {group}"] = 100 * np.mean(aurocs)
    return metrics


def measure_run_geometry(run_directory):
    """Returns `compute_geometry_metrics` for the latest checkpoint of a run."""
    run = read_run(run_directory)
    network = build_inference_network(run.settings.train, read_latest_checkpoint(run).state, len(run.class_names))
    splits = load_splits(run.settings.data, run.training_set_metadata)
    outputs = extract_sets(network, splits, passes=open_cache(run).passes)
    features_by_set = {name: set_outputs.features for name, set_outputs in outputs.sets.items()}
    return compute_geometry_metrics(outputs.train.features, outputs.train.labels, features_by_set, outputs.groups)


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variant_directories", nargs="+", type=Path)
    columns = {}
    for variant_directory in parser.parse_args(argv).variant_directories:
        run_directories = [path for path in sorted(variant_directory.glob("seed*")) if read_results(path)]
        if not run_directories:
            raise InputError(f"{variant_directory} has no finished run. Pass a sweep directory that contains seed0/.")
        metrics_per_seed = list(map(measure_run_geometry, run_directories))
        row_titles = list(metrics_per_seed[0])
        columns[""] = row_titles
        columns[str(variant_directory)] = [
            compute_seed_statistics(float(metrics[title]) for metrics in metrics_per_seed).format_mean_and_std()
            for title in row_titles
        ]
    print(tabulate(columns, "keys", "github"))


if __name__ == "__main__":
    run_command(main)
