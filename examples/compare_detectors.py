"""Compare detectors on features saved from any framework.

python examples/compare_detectors.py train.npz test.npz outliers.npz

Each file holds `features` [n, d] and `logits` [n, k]. The first also holds `labels` [n], and the last layer's
`weights` [d, k] and `bias` [k].
"""

import sys

import numpy as np

import maha_jax

train, test, outliers = (dict(np.load(path)) for path in sys.argv[1:])
head = (train["weights"], train["bias"])

for name in maha_jax.DETECTORS:
    detector = maha_jax.fit_detector(name, train["features"], train["labels"], logits=train["logits"], head=head)
    id_scores = detector.score(test["features"], test["logits"])
    ood_scores = detector.score(outliers["features"], outliers["logits"])
    auroc = maha_jax.ood_metrics(id_scores, ood_scores)["auroc"]
    lower_bound, upper_bound = maha_jax.ood_intervals(id_scores, ood_scores, resamples=200)["auroc"]
    print(f"{name:10} AUROC {auroc:.3f} [{lower_bound:.3f}, {upper_bound:.3f}]")
