"""Metrics under covariate shift: on images of the training classes that come from another distribution."""

from collections.abc import Mapping

import numpy as np

from maha_jax.base.types import Record
from maha_jax.data.shifted import SHIFTED_PREFIX
from maha_jax.evaluation.outputs import ID_SET_NAME, OutputsBySet
from maha_jax.ood.metrics import ood_metrics, risk_coverage

_ACCEPT_RATE = 0.95  # of the clean test set, as for FPR95


def measure_shift(scores: Mapping[str, Mapping[str, np.ndarray]], outputs: OutputsBySet) -> Record:
    """Computes the `shifted` and `full_spectrum` entries of `results.json`; neither if there is no shifted set.

    A detector's reject rate is at the highest threshold that accepts 95% of the clean test set. Its full-spectrum AUROC
    (Yang, Zhou and Liu, 2023, arXiv:2204.05306) counts the clean set and all shifted sets as in-distribution.

    Args:
      scores: [n], by detector and by the name of each set of `outputs.merge_shifted_sets()`.
      outputs: the labels and logits of those sets.
    """
    if not outputs.shifted:
        return {}
    id_set_names = [ID_SET_NAME, *outputs.shifted]
    thresholds = {
        detector: -np.quantile(-by_set[ID_SET_NAME], _ACCEPT_RATE, method="inverted_cdf")
        for detector, by_set in scores.items()
    }

    def measure_set(name: str) -> Record:
        set_scores = {detector: by_set[name] for detector, by_set in scores.items()}
        error_mask = _compute_error_mask(outputs, name)
        return {
            "count": len(next(iter(set_scores.values()))),
            "accuracy": None if error_mask is None else float(np.mean(~error_mask)),
            "reject_rate": {key: float(np.mean(values < thresholds[key])) for key, values in set_scores.items()},
            "aurc": {}
            if error_mask is None
            else {key: risk_coverage(values, error_mask).aurc for key, values in set_scores.items()},
        }

    def compute_full_spectrum_aurocs(by_set: Mapping[str, np.ndarray]) -> dict[str, float]:
        id_scores = np.concatenate([by_set[name] for name in id_set_names])
        aurocs: dict[str, float] = {}
        for group, set_names in outputs.groups.items():
            aurocs |= {name: ood_metrics(id_scores, by_set[name])["auroc"] for name in set_names}
            aurocs[group] = float(np.mean([aurocs[name] for name in set_names]))
        return aurocs

    return {
        "shifted": {name.removeprefix(SHIFTED_PREFIX): measure_set(name) for name in id_set_names},
        "full_spectrum": {detector: compute_full_spectrum_aurocs(by_set) for detector, by_set in scores.items()},
    }


def _compute_error_mask(outputs: OutputsBySet, name: str) -> np.ndarray | None:
    """Returns the mask [n] of a set's misclassified examples, under the networks that scored the set."""
    if name == ID_SET_NAME:
        return outputs.compute_error_mask()
    shifted = outputs.shifted[name]
    if outputs.folds and outputs.is_tested_on_calibration_set:
        return np.concatenate([fold.outliers[name].predict_labels() for fold in outputs.folds]) != shifted.labels
    return None if shifted.logits is None else shifted.predict_labels() != shifted.labels
