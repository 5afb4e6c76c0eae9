"""The output files of an evaluation: results, scores, the audit, the summaries, the report and its figures."""

import contextlib

import numpy as np

from maha_jax.base.array_files import read_arrays, write_arrays
from maha_jax.base.checksums import verify_json, write_checked_json
from maha_jax.base.errors import CorruptFileError, InputError
from maha_jax.base.files import check_format_version, read_json, write_bytes, write_text
from maha_jax.base.paths import AnyPath, get_absolute_path, remove_file
from maha_jax.base.stored_keys import decode_record, encode_record
from maha_jax.base.types import Array, Record
from maha_jax.classifier.audit import AUDIT_COLUMNS
from maha_jax.evaluation.scoring import GAUSSIANITY_KEYS, EvalSettings, Evaluation
from maha_jax.report.latex import LATEX_PREAMBLE
from maha_jax.report.page import Gallery, Report, ReportContext
from maha_jax.report.table import format_csv
from maha_jax.report.tables import CSV_KEY_COLUMNS, format_results_summary, format_summary_files
from maha_jax.runs.logs import read_log
from maha_jax.runs.provenance import describe_provenance
from maha_jax.runs.run_directory import (
    AUDIT_FILENAME,
    FIGURES_DIRNAME,
    REPORT_FILENAME,
    RESULTS_FILENAME,
    SCORES_FILENAME,
    SUMMARY_FILE_STEM,
)

FORMAT_VERSION = 1
# Lists the run's figures: a sweep's report reuses them, and `discard_results` removes no other file.
_GALLERY_INDEX_FILENAME = "run_gallery.json"
_GALLERY_KEYS = {"figures": "figures", "thumbnails": "mistakes"}  # {field name: stored key}
# The start of each summary file, by suffix. A file that starts otherwise is the user's, and is never replaced.
_SUMMARY_PREFIXES = {"tex": LATEX_PREAMBLE, "csv": ",".join(CSV_KEY_COLUMNS)}


def write_evaluation(
    output_directory: AnyPath,
    settings: EvalSettings,
    evaluation: Evaluation,
    metadata: Record,
    report_context: ReportContext | None = None,
) -> str:
    """Replace the output files in `output_directory` with those of `evaluation`.

    Args:
      output_directory: a run directory, or the --workdir of an evaluation of feature files.
      settings: select whether to write a report, and whether it includes images.
      evaluation: the results and the scores.
      metadata: further entries of `results.json`, which describe what was evaluated.
      report_context: the model's class names, scores and audit findings; None for feature files.

    Returns:
      The summary to print.
    """
    results = {
        "format_version": FORMAT_VERSION,
        **evaluation.results,
        **metadata,
        "evaluated_with": describe_provenance(),
    }
    discard_results(output_directory)
    write_arrays(output_directory / SCORES_FILENAME, _flatten_scores(evaluation))
    write_checked_json(output_directory / RESULTS_FILENAME, results)
    if results.get("audit") is not None:
        audit_rows = [AUDIT_COLUMNS, *(finding.values() for finding in results["audit"])]
        write_text(output_directory / AUDIT_FILENAME, format_csv(audit_rows))
    lines = [format_results_summary(results), ""]
    for suffix, text in format_summary_files(results).items():
        path = output_directory / f"{SUMMARY_FILE_STEM}.{suffix}"
        if path.exists():
            lines.append(f"Not written: {path} exists, and is not from maha_jax. Move it, and evaluate again.")
        else:
            write_text(path, text)
            lines.append(f"Table: {path}")
    summary = "\n".join(lines)
    if not settings.report:
        return summary
    from maha_jax.report.run_report import build_run_report  # imports Matplotlib, which is slow to load

    title = get_absolute_path(output_directory).name
    log_rows = read_log(output_directory)
    report = build_run_report(title, evaluation._replace(results=results), log_rows, report_context, settings.photos)
    index_path = output_directory / FIGURES_DIRNAME / _GALLERY_INDEX_FILENAME
    write_checked_json(index_path, encode_record(report.gallery, _GALLERY_KEYS))
    write_report(output_directory, report)
    return f"{summary}\nReport: {output_directory / REPORT_FILENAME}"


def _flatten_scores(evaluation: Evaluation) -> dict[str, Array]:
    """Return the arrays of `scores.npz`, by stored key."""
    arrays = {
        f"{detector_name}/{set_name}": scores
        for detector_name, scores_by_set in evaluation.scores.items()
        for set_name, scores in scores_by_set.items()
    }
    if evaluation.gaussianity:
        statistics = encode_record(evaluation.gaussianity, GAUSSIANITY_KEYS)
        arrays |= {f"gaussianity/{name}": values for name, values in statistics.items()}
    return arrays


def write_report(output_directory: AnyPath, report: Report) -> None:
    """Write `report.html`, and the report's figures to `figures/`."""
    for name, content in report.gallery.files.items():
        write_bytes(output_directory / FIGURES_DIRNAME / name, content)
    write_bytes(output_directory / REPORT_FILENAME, report.page.encode(errors="backslashreplace"))


def _read_gallery_index(output_directory: AnyPath) -> Gallery | None:
    """Return the gallery without its files; None if the index is missing or corrupt. An evaluation rewrites it."""
    path = output_directory / FIGURES_DIRNAME / _GALLERY_INDEX_FILENAME
    with contextlib.suppress(FileNotFoundError, CorruptFileError):
        return decode_record(Gallery, verify_json(read_json(path), path), _GALLERY_KEYS, files={})
    return None


def _list_figure_stems(gallery: Gallery) -> list[str]:
    """Only identifiers are accepted, so that an index cannot name a path outside `figures/`."""
    return [stem for section in gallery.figures.values() for stem in section if stem.isidentifier()]


def read_gallery(output_directory: AnyPath) -> Gallery | None:
    """Return the gallery with its PNG files; None if the index is corrupt, or if it or a figure is missing."""
    gallery = _read_gallery_index(output_directory)
    if gallery is None:
        return None
    filenames = [f"{stem}.png" for stem in _list_figure_stems(gallery)]
    try:
        files = {name: (output_directory / FIGURES_DIRNAME / name).read_bytes() for name in filenames}
    except FileNotFoundError:
        return None
    return gallery._replace(files=files)


def discard_results(output_directory: AnyPath) -> None:
    """Remove the results, scores, summaries, report and figures of an earlier evaluation."""
    gallery = _read_gallery_index(output_directory)
    stems = _list_figure_stems(gallery) if gallery else []
    figure_filenames = [f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf")]
    for name in (RESULTS_FILENAME, SCORES_FILENAME, REPORT_FILENAME):
        remove_file(output_directory / name)
    for suffix, prefix in _SUMMARY_PREFIXES.items():
        path = output_directory / f"{SUMMARY_FILE_STEM}.{suffix}"
        if path.is_file() and path.read_bytes().startswith(prefix.encode()):
            remove_file(path)
    for name in (*figure_filenames, _GALLERY_INDEX_FILENAME):
        remove_file(output_directory / FIGURES_DIRNAME / name)


def read_results(output_directory: AnyPath) -> Record | None:
    """Return the contents of `results.json`; None if it is missing.

    Raises:
      InputError: if the file is corrupt, from another program or in a newer format.
    """
    path = output_directory / RESULTS_FILENAME
    if not path.exists():
        return None
    results = read_json(path)
    if not isinstance(results, dict) or not {"format_version", "detectors"} <= results.keys():
        raise InputError(f"{path} is not from maha_jax. Choose another --workdir.")
    check_format_version(results["format_version"], FORMAT_VERSION, output_directory)
    return verify_json(results, path)


def read_scores(output_directory: AnyPath) -> dict[str, np.ndarray]:
    """Return the arrays of `scores.npz`, whose scores [n] have keys of the form DETECTOR/SET."""
    return read_arrays(output_directory / SCORES_FILENAME)
