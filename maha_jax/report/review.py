"""The review page of `predict --report`: the predictions that a person should inspect."""

import heapq
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np

from maha_jax.base.types import Record
from maha_jax.report.page import Gallery, Thumbnail, make_thumbnail, render_page

_MAX_THUMBNAILS = 60  # per section


def _get_confidence(row: Record) -> float:
    return max(row["probabilities"].values())


def select_for_review(rows: list[Record]) -> list[Record]:
    """Return the rejected prediction `rows` with the lowest p-values, then the least confident accepted ones."""
    rejected_rows = [row for row in rows if not row["accepted"]]
    accepted_rows = [row for row in rows if row["accepted"]]
    return [
        *heapq.nsmallest(_MAX_THUMBNAILS, rejected_rows, key=lambda row: (row["p_value"], row["score"])),
        *heapq.nsmallest(_MAX_THUMBNAILS, accepted_rows, key=_get_confidence),
    ]


def render_review(rows: list[Record], pixels: Mapping[str, np.ndarray], summary: str, warnings: list[str]) -> str:
    """Return the HTML of the review page.

    Args:
        rows: The result of `select_for_review`.
        pixels: The preprocessed uint8 image [size, size, 3] of each row, by path.
        summary: A line of text under the heading.
        warnings: Messages to highlight at the top.
    """
    sections: dict[str, list[Thumbnail]] = {}
    for row in rows:
        heading = "Accepted, the least certain first" if row["accepted"] else "Rejected, the lowest p-value first"
        # Users share the page, so show only the file name and its parent directory.
        short_path = "/".join(PurePath(row["path"]).parts[-2:]).lstrip("/")
        detail = f"probability {_get_confidence(row):.0%}\np-value {row['p_value']:.3f}\n{short_path}"
        sections.setdefault(heading, []).append(make_thumbnail(pixels[row["path"]], row["label"], detail))
    subtitle = f"{summary} Each section shows up to {_MAX_THUMBNAILS}."
    return render_page(Gallery({}, sections, {}), title="Review", subtitle=subtitle, warnings=warnings)
