"""Ablations: the baseline, the method, and the method with one setting changed at a time."""

from paper import Overrides, list_baseline_and_method, run_experiment

ABLATIONS: list[Overrides] = [
    {"loss.shrinkage": False},
    {"loss.decay": 0},
    {"batch_size": 32},
]


def list_variants(alpha: float) -> list[Overrides]:
    """Returns the overrides for the baseline, for the method with weight `alpha`, and for each of its ablations."""
    return list_baseline_and_method(alpha) + [{"loss.alpha": alpha, **ablation} for ablation in ABLATIONS]


if __name__ == "__main__":
    run_experiment("ablations", __doc__, list_variants)
