"""Render tables, figures and thumbnails as one self-contained HTML page."""

import base64
import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import PureWindowsPath
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from maha_jax.base.types import Json, Record
from maha_jax.classifier.audit import Finding
from maha_jax.config import SOURCE_KEYS, flatten_config
from maha_jax.data.outliers import SOURCE_LIST_KEYS
from maha_jax.report.overview import Overview
from maha_jax.report.table import Table
from maha_jax.report.tables import METRIC_LEGEND

Thumbnail = dict[str, str]  # "image" (a data URI), "caption" and "detail"
_ABSOLUTE_PATH = re.compile(r"[/\\~]|\w:\\|\w+://")  # POSIX, home, Windows or URL


class Gallery(NamedTuple):
    """The figures and thumbnails of one run or sweep."""

    figures: dict[str, dict[str, str]]  # {section: {file stem: caption}}
    thumbnails: dict[str, list[Thumbnail]]  # by heading
    files: dict[str, bytes]  # the contents of STEM.png and STEM.pdf for each figure, by file name


class ReportContext(NamedTuple):
    """The inputs of a run's report that its `Evaluation` does not contain."""

    class_names: tuple[str, ...]
    scores: dict[str, np.ndarray]  # the deployed model's scores [n], by set
    findings: list[Finding]


class Report(NamedTuple):
    """An HTML page, and the gallery whose files are written beside it."""

    page: str
    gallery: Gallery


def make_thumbnail(pixels: np.ndarray, caption: str, detail: str) -> Thumbnail:
    """Return a captioned thumbnail of uint8 `pixels` [height, width, 3], at most 128 pixels on a side."""
    image = Image.fromarray(pixels)
    image.thumbnail((128, 128))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"image": _encode_png_uri(buffer.getvalue()), "caption": caption, "detail": detail}


def render_page(
    gallery: Gallery,
    *,
    title: str,
    subtitle: str,
    warnings: Sequence[str],
    results: Record | None = None,
    overview: Overview | None = None,
    headline_metrics: Mapping[str, str] | None = None,
    tables: Sequence[Table] = (),
    collapsed_tables: Sequence[Table] = (),
    collapsed_galleries: Mapping[str, Gallery] | None = None,
) -> str:
    """Return the HTML of a page.

    Args:
        gallery: The figures and thumbnails to embed.
        title: The page's heading.
        subtitle: A line of text under the heading.
        warnings: Messages to highlight at the top.
        results: The content of a `results.json`, for its config, provenance and notes. Without it, the page has no
            Details section.
        overview: The opening section.
        headline_metrics: Formatted values by name, to open the Detectors section.
        tables: The tables of the Detectors section. Without any, the section is omitted.
        collapsed_tables: Tables for the Details section.
        collapsed_galleries: Galleries for the Details section, by heading.
    """
    collapsed_galleries = collapsed_galleries or {}
    source = resources.files("maha_jax.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return template.render(
        title=title,
        subtitle=subtitle,
        warnings=warnings,
        has_thumbnails=bool(gallery.thumbnails) or any(other.thumbnails for other in collapsed_galleries.values()),
        overview=overview,
        data_notes=results.get("notes", []) if results else [],
        gallery=_embed_gallery(gallery),
        headline_metrics=headline_metrics or {},
        metric_legend=METRIC_LEGEND,
        tables=tables,
        collapsed_tables=collapsed_tables,
        collapsed_galleries={heading: _embed_gallery(other) for heading, other in collapsed_galleries.items()},
        metadata=_format_metadata(results) if results else None,
    )


def _encode_png_uri(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def _embed_gallery(gallery: Gallery) -> Record:
    """Return the template's view of `gallery`, in which each figure is a pair (data URI, caption)."""
    figures = {
        section: [(_encode_png_uri(gallery.files[f"{stem}.png"]), caption) for stem, caption in captions.items()]
        for section, captions in gallery.figures.items()
    }
    return {"figures": figures, "thumbnails": gallery.thumbnails}


def _format_metadata(results: Record) -> str:
    """Return the config, the data fingerprints and the provenance in `results` as JSON."""
    config = {key: _redact_paths(key, value) for key, value in flatten_config(results.get("config") or {}).items()}
    metadata = {"config": config} | {key: results.get(key) for key in ("data", "trained_with", "evaluated_with")}
    return json.dumps(metadata, indent=2, ensure_ascii=False)


def _redact_paths(key: str, value: Json) -> Json:
    """Remove directories from the `value` of a config key, since users share the page and paths can be private."""
    if key.removeprefix("data.") in SOURCE_LIST_KEYS:
        sources = next(csv.reader([value]))
        return ",".join(map(_strip_directory, sources))
    if key in (*SOURCE_KEYS, "model.pretrained"):
        return _strip_directory(value)
    return value


def _strip_directory(source: str) -> str:
    # PureWindowsPath splits at both kinds of slash.
    return PureWindowsPath(source).name if _ABSOLUTE_PATH.match(source) else source
