"""The table of detectors, and the validation of their options."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple

from maha_jax.base.errors import InputError, make_unknown_name_error
from maha_jax.base.plugins import PluginOrigin
from maha_jax.base.types import Options
from maha_jax.ood.detectors import confidence, geometry, mahalanobis, neighbours, shaping
from maha_jax.ood.detectors.inputs import Grid, fit_stateless, share_fit, store_head


class DetectorSpec(NamedTuple):
    """The definition of a detector: its two functions, their required inputs, its default options and its citation."""

    fit: Callable = fit_stateless  # (TrainingSet, options) -> arrays by name
    # (arrays, features [n, d], logits [n, k], options) -> scores [n]; pure, and unused inputs are None. It is required.
    score: Callable = None  # type: ignore[assignment]
    fit_inputs: str = ""  # the required inputs of `fit`: a space-separated subset of "features labels logits head"
    score_inputs: str = "features"  # the required inputs of `score`: a space-separated subset of "features logits"
    options: Options = {}  # noqa: RUF012
    title: str = ""
    citation: str = ""
    accepts_probabilities: bool = False  # whether `score` depends only on the softmax of the logits
    check: Callable | None = None  # (TrainingSet, options); raises `InputError` quickly if `fit` cannot use them
    grid: Grid | None = None  # the values to try for each option, if there are validation outliers
    # (TrainingSet, candidates) -> `GridScorer`, for candidates that differ only in the options of `grid`. It shares
    # the work between them. Without it, each candidate is fitted separately.
    fit_grid: Callable | None = None
    # (arrays, features, options) -> `score` [n] in NumPy, for many rows on the CPU. `score` recomputes any NaN.
    score_in_bulk: Callable | None = None
    origin: PluginOrigin | None = None  # set by `adapt_detector`, for a user's detector

    def __hash__(self) -> int:
        """A `Detector` holds its spec as a static argument of `jax.jit`, and a dict has no hash."""
        return hash((self.fit, self.score))

    @property
    def is_available(self) -> bool:
        """False for a stub, which stands for a plugin's detector that a stored run or model names."""
        return not (self.origin and self.origin.unavailable_reason)

    def check_available(self, alternative: str = "") -> None:
        """Raises `InputError` for a stub. `alternative` is a remedy that needs no plugin."""
        if self.origin and not self.is_available:
            self.origin.raise_unavailable(alternative=alternative)


_MD_FUNCTIONS = (mahalanobis.fit_md, mahalanobis.score_md)
_RMD_FUNCTIONS = (mahalanobis.fit_rmd, mahalanobis.score_rmd)
_COVARIANCE_OPTIONS = {"ridge": 1e-6, "shrinkage_batch": 0}
_BANK_OPTIONS = {"bank_size": 100_000}
# These two grids are ours. The others are from OpenOOD's configs/postprocessors/.
_RIDGE_GRID: Grid = {"ridge": (1e-6, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0)}
_BACKGROUND_GRID: Grid = {"background": (1.0, 0.9, 0.75, 0.5)}
_PRUNING_GRID: Grid = {"percentile": (65.0, 70.0, 75.0, 80.0, 85.0, 90.0, 95.0)}


def _share_moments(*, is_relative: bool = False, is_normalized: bool = False) -> Callable:
    return functools.partial(mahalanobis.fit_mahalanobis_grid, is_relative=is_relative, is_normalized=is_normalized)


# fmt: off
DETECTORS = {
    "rmd": DetectorSpec(
        *_RMD_FUNCTIONS,
        "features labels", "features", _COVARIANCE_OPTIONS,
        "RMD", "Ren et al., 2021, arXiv:2106.09022",
        grid=_RIDGE_GRID, fit_grid=_share_moments(is_relative=True),
        score_in_bulk=mahalanobis.score_rmd_in_bulk,
    ),
    "msp": DetectorSpec(
        fit_stateless, confidence.score_msp,
        "", "logits", {},
        "MSP", "Hendrycks and Gimpel, 2017, arXiv:1610.02136",
        accepts_probabilities=True,
    ),
    "energy": DetectorSpec(
        fit_stateless, confidence.score_energy,
        "", "logits", {"temperature": 1.0},
        "Energy", "Liu et al., 2020, arXiv:2010.03759",
        grid={"temperature": (1.0, 10.0, 100.0, 1000.0)}, fit_grid=share_fit(fit_stateless, confidence.score_energy),
    ),
    "knn": DetectorSpec(
        neighbours.fit_knn, neighbours.score_knn,
        "features", "features", {"k": 50} | _BANK_OPTIONS,
        "KNN", "Sun et al., 2022, arXiv:2204.06507",
        grid={"k": (50, 100, 200, 500, 1000)}, fit_grid=neighbours.fit_knn_grid,
        score_in_bulk=neighbours.score_knn_by_pruning,
    ),
    "vim": DetectorSpec(
        geometry.fit_vim, geometry.score_vim,
        "features logits head", "features logits", {"dim": 0},
        "ViM", "Wang et al., 2022, arXiv:2203.10807",
        check=geometry.check_vim,
        grid={"dim": (256, 1000)}, fit_grid=geometry.fit_vim_grid,
    ),
    "md": DetectorSpec(
        *_MD_FUNCTIONS,
        "features labels", "features", _COVARIANCE_OPTIONS,
        "MD", "Lee et al., 2018, arXiv:1807.03888",
        grid=_RIDGE_GRID, fit_grid=_share_moments(),
    ),
    "md++": DetectorSpec(
        *mahalanobis.add_l2_normalization(*_MD_FUNCTIONS),
        "features labels", "features", _COVARIANCE_OPTIONS,
        "MD++", "Müller and Hein, 2025, arXiv:2505.18032",
        grid=_RIDGE_GRID, fit_grid=_share_moments(is_normalized=True),
    ),
    "rmd++": DetectorSpec(
        *mahalanobis.add_l2_normalization(*_RMD_FUNCTIONS),
        "features labels", "features", _COVARIANCE_OPTIONS | {"background": 1.0, "outlier_weight": 0.0},
        "RMD++", "Müller and Hein, 2025, arXiv:2505.18032",
        grid=_RIDGE_GRID | _BACKGROUND_GRID, fit_grid=_share_moments(is_relative=True, is_normalized=True),
    ),
    "maxlogit": DetectorSpec(
        fit_stateless, confidence.score_maxlogit,
        "", "logits", {},
        "MaxLogit", "Hendrycks et al., 2022, arXiv:1911.11132",
    ),
    "gen": DetectorSpec(
        fit_stateless, confidence.score_gen,
        "", "logits", {"gamma": 0.1, "top": 100},
        "GEN", "Liu, Lochman and Zach, CVPR 2023",
        accepts_probabilities=True,
        grid={"gamma": (0.01, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0), "top": (10, 50, 100, 200, 500, 1000)},
        fit_grid=confidence.fit_gen_grid,
    ),
    "react": DetectorSpec(
        shaping.fit_react, shaping.score_react,
        "features head", "features", {"percentile": 90.0},
        "ReAct", "Sun, Guo and Li, 2021, arXiv:2111.12797",
        grid={"percentile": (85.0, 90.0, 95.0, 99.0)}, fit_grid=shaping.fit_react_grid,
    ),
    "ash": DetectorSpec(
        store_head, shaping.score_ash,
        "head", "features", {"percentile": 90.0},
        "ASH", "Djurisic et al., 2023, arXiv:2209.09858",
        grid=_PRUNING_GRID, fit_grid=shaping.fit_ash_grid,
    ),
    "scale": DetectorSpec(
        store_head, shaping.score_scale,
        "head", "features", {"percentile": 85.0},
        "SCALE", "Xu et al., 2024, arXiv:2310.00227",
        grid=_PRUNING_GRID, fit_grid=shaping.fit_scale_grid,
    ),
    "nnguide": DetectorSpec(
        neighbours.fit_nnguide, neighbours.score_nnguide,
        "features logits", "features logits", {"k": 100, "bank_fraction": 0.01} | _BANK_OPTIONS,
        "NNGuide", "Park, Jung and Teoh, 2023, arXiv:2309.14888",
        check=neighbours.check_nnguide,
    ),
    "fdbd": DetectorSpec(
        geometry.fit_head_and_centre, geometry.score_fdbd,
        "features head", "features", {},
        "fDBD", "Liu and Qin, 2024, arXiv:2312.11536",
    ),
    "nci": DetectorSpec(
        geometry.fit_head_and_centre, geometry.score_nci,
        "features head", "features", {"alpha": 1e-4},
        "NCI", "Liu and Qin, 2025, arXiv:2311.01479",
        grid={"alpha": (1e-4, 1e-3, 0.01, 0.1)}, fit_grid=share_fit(geometry.fit_head_and_centre, geometry.score_nci),
    ),
}
# fmt: on

# {option name: (predicate, its description in error messages)}. Any other option must be positive.
_OPTION_CONSTRAINTS: dict[str, tuple[Callable[[float], bool], str]] = {
    "alpha": (lambda value: value >= 0, "at least 0"),
    "background": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "bank_fraction": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "dim": (lambda value: value >= 0, "at least 0, which means half of the features"),
    "outlier_weight": (lambda value: value >= 0, "at least 0"),
    "percentile": (lambda value: 0 <= value <= 100, "from 0 to 100"),
    "shrinkage_batch": (lambda value: value == 0 or value >= 2, "at least 2, or 0 for maximum likelihood"),
}
_POSITIVE_CONSTRAINT = (lambda value: value > 0, "above 0")


def resolve_detector(detector: str | DetectorSpec) -> tuple[str, DetectorSpec]:
    """Returns the name and the spec of a built-in detector's name or spec, or of a spec from `adapt_detector`."""
    if isinstance(detector, DetectorSpec) and detector.origin:
        return detector.origin.name, detector
    for name, spec in DETECTORS.items():
        if detector in (name, spec):
            return name, spec
    raise make_unknown_name_error("detector", str(detector), DETECTORS)


def resolve_detector_options(detector: str | DetectorSpec, overrides: Mapping[str, float]) -> Options:
    """Returns the default options of `detector`, updated with `overrides`. A plugin's options have no range.

    Raises:
      InputError: if the detector or an option is unknown, or a value has the wrong type or is out of range.
    """
    name, spec = resolve_detector(detector)
    options = dict(spec.options)
    for key, value in overrides.items():
        if key not in options:
            raise make_unknown_name_error(f"{name} option", key, options)
        option_type = type(options[key])
        if spec.origin:
            options[key] = spec.origin.convert_option(key, value, option_type)
            continue
        is_valid_type = isinstance(value, numbers.Integral if option_type is int else numbers.Real)
        is_in_range, range_description = _OPTION_CONSTRAINTS.get(key, _POSITIVE_CONSTRAINT)
        if not (is_valid_type and math.isfinite(value) and is_in_range(value)):
            type_description = "an integer" if option_type is int else "a number"
            raise InputError(f"{name}'s {key} must be {type_description} {range_description}, not {value!r}.")
        options[key] = option_type(value)
    return options
