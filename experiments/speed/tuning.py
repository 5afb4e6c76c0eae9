"""The workloads of tuning on validation outliers, for maha_jax and for pytorch-ood.

Both sides get the same rows and the same candidates, and compute an AUROC for each.
"""

import itertools
import subprocess
import sys

import numpy as np

from speed.synthetic_data import generate_features


def _generate_outputs(train_count, query_count, feature_dim, class_count):
    """Returns an `OutputsBySet` with `query_count` validation outliers, which are mixtures of two classes."""
    from maha_jax.evaluation.outputs import Outputs, OutputsBySet

    weights = np.random.default_rng(0).standard_normal((class_count, feature_dim), np.float32).T / 20
    features, labels = generate_features(train_count, feature_dim, class_count, seed=1)
    sources, _ = generate_features(query_count + 1, feature_dim, class_count, seed=2)
    outliers = np.where(np.arange(feature_dim) % 8, sources[1:], sources[:-1])
    train = Outputs(features, features @ weights, labels)
    head = (weights, np.zeros(class_count, np.float32))
    return OutputsBySet(train, {"id": Outputs()}, {}, head, val_outliers=Outputs(outliers, outliers @ weights))


def prepare_tuning(implementation, directory, **parameters):
    """Prepares choosing the options of every detector that has a grid."""
    from maha_jax.config import settings_of
    from maha_jax.evaluation.tuning import select_validation_set, tune_detector

    outputs = _generate_outputs(**parameters)
    settings = settings_of({}).eval

    def tune_detectors():
        validation_set = select_validation_set(outputs)
        return [
            tune_detector(validation_set, name, settings.detectors[name], grid) for name, grid in settings.grids.items()
        ]

    if implementation == "ours":
        return tune_detectors
    return _prepare_peer_loop(
        select_validation_set(outputs), settings.grids, is_refitted=implementation == "pytorch_ood"
    )


def _prepare_peer_loop(validation_set, grids, is_refitted):
    """Unless `is_refitted`, a detector is fitted once, and each candidate only replaces its attributes."""
    import torch
    from pytorch_ood import detector as peer
    from sklearn.metrics import roc_auc_score

    train, last_layer, id_outputs, outliers, *_ = validation_set
    bank, labels = torch.tensor(train.features), torch.tensor(train.labels)
    queries = torch.tensor(np.concatenate([id_outputs.features, outliers.features]))
    outlier_mask = np.arange(len(queries)) >= len(id_outputs.features)
    weights, bias = map(torch.tensor, last_layer)
    dim = len(weights)
    linear = torch.nn.Linear(*weights.shape).requires_grad_(False)
    linear.load_state_dict({"weight": weights.T, "bias": bias})
    head = torch.nn.Sequential(torch.nn.Flatten(), linear)
    feature_maps = queries[..., None, None]

    def iterate_fitted(fit, values):
        detector = None
        for value in values:
            if is_refitted or detector is None:
                detector = fit()
            yield detector, value

    def score_mahalanobis(name):
        transform = torch.nn.functional.normalize if name.endswith("++") else lambda rows: rows
        detector_class = peer.RMD if name.startswith("r") else peer.Mahalanobis
        rows, fit_rows = transform(queries), transform(bank)
        # pytorch-ood has neither option. Even the loop that refits gets every background weight for free.
        for detector, ridge in iterate_fitted(
            lambda: detector_class(None).fit_features(fit_rows, labels), grids[name]["ridge"]
        ):
            diagonal = ridge * detector.cov.trace() / dim * torch.eye(dim)
            detector.precision = torch.linalg.inv(detector.cov + diagonal)
            if detector_class is peer.Mahalanobis:
                yield detector.predict_features(rows)
                continue
            detector.background_precision = torch.linalg.inv(detector.background_cov + diagonal)
            scores, background_distances = detector.predict_features(rows), detector._background_score(rows)
            yield from (scores + (1 - weight) * background_distances for weight in grids[name].get("background", [1]))

    def score_candidates():
        logits = linear(queries)
        for name in ("md", "rmd", "md++", "rmd++"):
            yield from score_mahalanobis(name)
        ks = [k for k in grids["knn"]["k"] if k <= len(bank)]
        for detector, detector.k in iterate_fitted(lambda: peer.KNN(None).fit_features(bank, labels), ks):
            yield detector.predict_features(queries)
        for detector, detector.alpha in iterate_fitted(
            lambda: peer.NCI(None, linear).fit_features(bank), grids["nci"]["alpha"]
        ):
            yield detector.predict_features(queries)
        for principal_dim in {value or dim // 2 for value in grids["vim"]["dim"] if value < dim}:
            yield peer.ViM(None, principal_dim, weights.T, bias).fit_features(bank, labels).predict_features(queries)
        for percentile in grids["react"]["percentile"]:
            detector = peer.ReAct(None, head, percentile=percentile / 100).fit_feature_maps(bank, labels)
            yield detector.predict_feature_maps(feature_maps)
        for percentile in grids["ash"]["percentile"]:
            yield peer.ASH(None, head, "ash-b", percentile / 100).predict_feature_maps(feature_maps)
        for percentile in grids["scale"]["percentile"]:
            yield peer.SCALE(None, head, percentile / 100).predict_feature_maps(feature_maps)
        for temperature in grids["energy"]["temperature"]:
            yield peer.EnergyBased(None, temperature).predict_logits(logits)
        for gamma, top in itertools.product(grids["gen"]["gamma"], grids["gen"]["top"]):
            yield peer.GEN(None, gamma, top).predict_logits(logits)

    return lambda: [roc_auc_score(outlier_mask, scores) for scores in score_candidates()]


def prepare_tuned_evaluate_command(implementation, directory, test_count, **parameters):
    """Prepares `maha_jax.evaluate` without a report, on `test_count` test rows and as many outliers."""
    outputs = _generate_outputs(**parameters)
    weights, bias = outputs.head
    np.savez(
        directory / "train", features=outputs.train.features, labels=outputs.train.labels, weights=weights, bias=bias
    )
    np.savez(directory / "val_outliers", features=outputs.val_outliers.features)
    for seed, name in enumerate(("test", "near"), 3):
        np.savez(directory / name, features=generate_features(test_count, *weights.shape, seed)[0])
    set_names = ["train", "test", "near"] + ([] if implementation == "ours_untuned" else ["val_outliers"])
    flags = [f"--workdir={directory / 'out'}", *(f"--{name}={directory / name}.npz" for name in set_names)]
    command = [sys.executable, "-m", "maha_jax.evaluate", *flags, "--config.eval.report=false"]
    return lambda: subprocess.run(command, check=True, capture_output=True)
