"""The captioned plots of a run: detection, features and training curves."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from maha_jax.base.lazy import map_row_chunks
from maha_jax.base.types import Options, Record
from maha_jax.evaluation.outputs import ID_SET_NAME, OutputsBySet
from maha_jax.evaluation.scoring import Scores
from maha_jax.ood.detectors.moments import compute_feature_mean, compute_second_moment
from maha_jax.ood.gaussianity import Gaussianity
from maha_jax.ood.metrics import risk_coverage
from maha_jax.report import figures
from maha_jax.report.page import Gallery

_MAX_DETECTORS_PER_PLOT = 6
# (file stem, keys in the training log, options of `plot_lines`, caption)
_TRAINING_PLOTS: tuple[tuple[str, tuple[str, ...], Options, str], ...] = (
    ("loss", ("base_loss", "maha_loss"), {}, "The cross-entropy of the last layer, and that of the Gaussians."),
    ("accuracy", ("accuracy",), {"percent_axes": "y"}, "Accuracy on augmented training batches."),
    (
        "within_class_variance",
        ("within_class_variance",),
        {"log_scale": True},
        "A steep, sustained decrease means that the features are collapsing.",
    ),
    (
        "shrinkage",
        ("shrinkage",),
        {"percent_axes": "y"},
        "The fraction of each batch's covariance that Ledoit-Wolf shrinkage replaces.",
    ),
)


class Plot(NamedTuple):
    """A figure, with the stem of its file names and its caption."""

    stem: str
    figure: Figure
    caption: str


def render_gallery(prefix: str, sections: Mapping[str, Iterator[Plot]]) -> Gallery:
    """Encode plots as a gallery without thumbnails.

    Args:
        prefix: The start of each file name.
        sections: Plots by heading. They are generators, so that each figure is created under the report's style.

    Returns:
        The gallery. Sections without plots are omitted.
    """
    captions: dict[str, dict[str, str]] = {}
    files: dict[str, bytes] = {}
    with figures.use_report_style():
        for heading, plots in sections.items():
            for plot in plots:
                stem = f"{prefix}_{plot.stem}"
                captions.setdefault(heading, {})[stem] = plot.caption
                files |= figures.encode_figure(plot.figure, stem)
    return Gallery(captions, {}, files)


def generate_training_plots(logs: Mapping[str, list[Record]]) -> Iterator[Plot]:
    """Yield the training curves of `logs`, by legend label ("" for a single run). Yield none if a log is empty."""
    if not all(logs.values()):
        return
    for stem, keys, options, caption in _TRAINING_PLOTS:
        series = {}
        for run_name, log in logs.items():
            epochs = [row["epoch"] for row in log]
            for key in keys:
                label = f"{run_name} {key}".strip() if len(keys) > 1 else run_name
                series[label] = (epochs, [row.get(key, np.nan) for row in log])
        yield Plot(stem, figures.plot_lines(series, "epoch", stem.replace("_", " "), **options), caption)


def compute_roc_curve(scores: Mapping[str, np.ndarray], outlier_sets: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Compute the ROC curve of one detector, averaged over outlier sets.

    Args:
        scores: Scores [n] by set, including the in-distribution test set.
        outlier_sets: The names of the sets to average over.

    Returns:
        The accept rates [t] of outliers and of in-distribution images, at t decreasing thresholds.
    """
    thresholds = np.concatenate([[np.inf], np.unique(scores[ID_SET_NAME])[::-1], [-np.inf]])

    def compute_accept_rates(set_name: str) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(scores[set_name]), thresholds) / len(scores[set_name])

    return np.mean([compute_accept_rates(name) for name in outlier_sets], axis=0), compute_accept_rates(ID_SET_NAME)


def generate_detection_plots(
    scores: Scores, titles: Mapping[str, str], primary_detector: str, outputs: OutputsBySet
) -> Iterator[Plot]:
    """Yield the score histograms of `primary_detector`, and risk-coverage and ROC curves of the first few detectors."""
    primary_scores = scores[primary_detector]
    samples = {"in-distribution" if name == ID_SET_NAME else name: values for name, values in primary_scores.items()}
    threshold = float(np.percentile(primary_scores[ID_SET_NAME], 5, method="lower"))
    yield Plot(
        "scores",
        figures.plot_histograms(samples, f"{titles[primary_detector]} score", threshold),
        "Scores of each set. Outliers to the right of the dotted line would be accepted.",
    )

    detectors = [primary_detector, *(name for name in scores if name != primary_detector)]
    scores_by_title = {titles[name]: scores[name] for name in detectors[:_MAX_DETECTORS_PER_PLOT]}
    error_mask = outputs.compute_error_mask()
    if error_mask is not None:
        curves = {
            title: risk_coverage(by_set[ID_SET_NAME], error_mask)[:2] for title, by_set in scores_by_title.items()
        }
        yield Plot(
            "risk_coverage",
            figures.plot_lines(curves, "test images accepted", "errors among them", percent_axes="xy"),
            "Risk and coverage: how many classification errors remain as the lowest scores are rejected.",
        )
    for group, set_names in outputs.groups.items():
        curves = {title: compute_roc_curve(by_set, set_names) for title, by_set in scores_by_title.items()}
        yield Plot(
            f"roc_{group}",
            figures.plot_lines(curves, f"{group} outliers accepted", "in-distribution accepted", percent_axes="xy"),
            f"ROC curves, averaged over the {group} sets.",
        )


def generate_feature_plots(
    outputs: OutputsBySet, gaussianity: Gaussianity | None, class_names: Sequence[str] | None
) -> Iterator[Plot]:
    """Yield a χ² Q-Q plot if `gaussianity` was measured, and a scatter plot if every set in `outputs` has features."""
    test_outputs = outputs.sets[ID_SET_NAME]
    if gaussianity is not None:
        yield Plot(
            "chi_squared",
            figures.plot_chi_squared_qq(gaussianity.distances, test_outputs.features.shape[1]),
            "Distances of test features to their class mean. Gaussian features would lie on the line.",
        )

    has_features = all(set_outputs.features is not None for set_outputs in outputs.sets.values())
    if not has_features or test_outputs.features.shape[1] < 2:
        return
    points = _project_features(outputs)
    outlier_points = {
        group: np.concatenate([points[name] for name in set_names]) for group, set_names in outputs.groups.items()
    }
    labels = test_outputs.labels
    if labels is None:
        labels = np.zeros(len(test_outputs.features), int)
        class_names = ["test"]
    elif class_names is None:
        class_names = [f"class {label}" for label in range(labels.max() + 1)]
    yield Plot(
        "features",
        figures.plot_feature_scatter(points[ID_SET_NAME], labels, class_names, outlier_points),
        "A sample of features, on the two directions in which the test features vary most.",
    )


def _project_features(outputs: OutputsBySet) -> dict[str, np.ndarray]:
    """Return each set's features on the first two principal directions of the test features, as [n, 2]."""
    test_features = outputs.sets[ID_SET_NAME].features
    mean = compute_feature_mean(test_features).astype(np.float32)
    covariance = compute_second_moment(lambda row_slice: test_features[row_slice] - mean, *test_features.shape)
    directions = np.linalg.eigh(covariance).eigenvectors[:, :-3:-1]  # the eigenvalues are in ascending order
    return {
        name: map_row_chunks(lambda features: (features - mean) @ directions, set_outputs.features)
        for name, set_outputs in outputs.sets.items()
    }
