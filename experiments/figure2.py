"""Figure 2: OOD detection and accuracy as functions of alpha. The plots are in WORKDIR/figure2/figures."""

from paper import run_experiment

ALPHAS = (0, 0.1, 0.5, 0.9)

if __name__ == "__main__":
    run_experiment("figure2", __doc__, lambda _: [{"loss.alpha": alpha} for alpha in ALPHAS])
