"""Assemble the report of one evaluation."""

from maha_jax.base.types import Record
from maha_jax.evaluation.scoring import Evaluation
from maha_jax.ood.metrics import HEADLINE_METRICS
from maha_jax.report.overview import build_overview
from maha_jax.report.page import Report, ReportContext, render_page
from maha_jax.report.plots import (
    generate_detection_plots,
    generate_feature_plots,
    generate_training_plots,
    render_gallery,
)
from maha_jax.report.table import METRIC_STYLES
from maha_jax.report.tables import (
    describe_tuning,
    get_detector_title,
    list_warnings,
    select_primary_detector,
    tabulate_abstention,
    tabulate_detectors,
    tabulate_full_spectrum,
    tabulate_outlier_sets,
    tabulate_shifted_sets,
)
from maha_jax.report.thumbnails import select_thumbnails


def build_run_report(
    title: str,
    evaluation: Evaluation,
    training_log: list[Record],
    context: ReportContext | None,
    include_thumbnails: bool,
) -> Report:
    """Return the page and the figures of one evaluation.

    Args:
        title: The page's heading.
        evaluation: An evaluation whose `results` is the full content of `results.json`.
        training_log: The rows of `metrics.jsonl`. If it is empty, there are no training curves.
        context: The deployed model's class names, scores and audit findings. None for feature files.
        include_thumbnails: Whether to embed some of the images. That also requires `context`.
    """
    results = evaluation.results
    primary_detector = select_primary_detector(results)
    titles = {name: get_detector_title(results, name) for name in evaluation.scores}
    class_names = context.class_names if context else None
    sections = {
        "Detection": generate_detection_plots(evaluation.scores, titles, primary_detector, evaluation.outputs),
        "Features": generate_feature_plots(evaluation.outputs, evaluation.gaussianity, class_names),
        "Training": generate_training_plots({"": training_log}),
    }
    gallery = render_gallery("run", sections)
    if context and include_thumbnails:
        gallery = gallery._replace(thumbnails=select_thumbnails(evaluation.outputs, context))

    tables = [
        *tabulate_detectors(results),
        *tabulate_outlier_sets(results, primary_detector),
        *tabulate_shifted_sets(results, primary_detector),
        *tabulate_full_spectrum(results, has_sets=True),
    ]
    if results["groups"] and (abstention_table := tabulate_abstention(results)):
        tables.append(abstention_table)
    collapsed_tables = [
        table
        for tabulate_sets in (tabulate_outlier_sets, tabulate_shifted_sets)
        for name in evaluation.scores
        if name != primary_detector
        for table in tabulate_sets(results, name)
    ]

    page = render_page(
        gallery,
        title=title,
        subtitle=" ".join([_describe_run(results), *describe_tuning(results)]),
        warnings=list_warnings(results),
        results=results,
        overview=build_overview(results),
        headline_metrics=_format_headline_metrics(results, primary_detector),
        tables=tables,
        collapsed_tables=collapsed_tables,
    )
    return Report(page, gallery)


def _format_headline_metrics(results: Record, detector: str) -> dict[str, str]:
    metrics = {}
    if results["accuracy"] is not None:
        metrics["accuracy without rejection"] = results["accuracy"]
    for group in results["groups"]:
        for metric in HEADLINE_METRICS:
            name = f"{get_detector_title(results, detector)} {group} {METRIC_STYLES[metric].name}"
            metrics[name] = results["detectors"][detector][group][metric]
    return {name: f"{value:.1%}" for name, value in metrics.items()}


def _describe_run(results: Record) -> str:
    training_set = f"{results['data']['train']['count']:,} training examples"
    if "step" not in results:
        return f"Detectors fitted on the saved features of {training_set}."
    config = results["config"]
    return (
        f"{config['model']['architecture']} at width {config['model']['width']}, "
        f"{results['step']:,} steps on {training_set}, α = {config['loss']['alpha']:g}, seed {config['seed']}, "
        f"on {results['trained_with']['device']}."
    )
