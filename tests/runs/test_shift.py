import json

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from maha_jax import InputError
from maha_jax.evaluate import main


def test_shift_metrics_equal_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    scores, errors = {}, {}
    for name, count, margin in [("test", 100, 4), ("fog", 70, 2), ("blur", 50, 1), ("a", 30, 0), ("b", 60, 0.5)]:
        labels = np.arange(count) % 3
        logits = (rng.normal(size=(count, 3)) + margin * np.eye(3)[labels]).astype(np.float32)
        np.savez(name, logits=logits, labels=labels)
        scores[name], errors[name] = logsumexp(logits, axis=1), logits.argmax(axis=1) != labels
    flags = ["--workdir=out", "--train=test.npz", "--test=test.npz", "--far=a.npz,b.npz", "--detectors=energy"]
    main([*flags, "--shifted=fog.npz,blur.npz", "--config.eval.report=false"])
    results = json.loads((tmp_path / "out" / "results.json").read_text())

    assert list(results["shifted"]) == ["id", "fog", "blur"]
    threshold = np.sort(scores["test"])[5]
    for name, metrics in zip(["test", "fog", "blur"], results["shifted"].values(), strict=True):
        risks = np.cumsum(errors[name][np.argsort(-scores[name])]) / np.arange(1, len(errors[name]) + 1)
        assert (metrics["accuracy"], metrics["reject_rate"]["energy"], metrics["aurc"]["energy"]) == pytest.approx(
            (1 - errors[name].mean(), np.mean(scores[name] < threshold), risks.mean())
        )

    def compute_auroc(id_names, outlier_name):
        all_scores = np.concatenate([scores[name] for name in (outlier_name, *id_names)])
        return roc_auc_score(np.arange(len(all_scores)) >= len(scores[outlier_name]), all_scores)

    expected = {name: compute_auroc(["test", "fog", "blur"], name) for name in "ab"}
    assert results["full_spectrum"]["energy"] == pytest.approx(expected | {"far": np.mean(list(expected.values()))})
    assert results["detectors"]["energy"]["a"]["auroc"] == pytest.approx(compute_auroc(["test"], "a"))

    with pytest.raises(InputError, match=r"--val_outliers shares 60 rows with b\.npz"):
        main([*flags, "--val_outliers=b.npz"])
