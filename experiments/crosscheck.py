"""Compare every detector with pytorch-ood and with a float64 reference, on the features of an evaluated run.

  python experiments/crosscheck.py RUN TRAIN.npz > experiments/results/crosscheck.json

TRAIN.npz supplies the labels. Where the defaults differ, pytorch-ood's options are set to those of maha_jax.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytorch_ood
import torch
from pytorch_ood import detector as peer
from scipy.stats import spearmanr

import maha_jax

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from references import compute_reference_scores

QUERIES_PER_SET = 500


def load_features(run_directory):
    """Returns the cached features [n, d] of the training set, the test set and the first near-OOD set."""
    results = json.loads((run_directory / "results.json").read_text())
    features = []
    for set_name in ("train", "id", results["groups"]["near"][0]):
        fingerprint = results["data"][set_name]["fingerprint"]
        cache_path = next((run_directory / "features").glob(f"*-{fingerprint}.npz"))
        features.append(np.load(cache_path)["features"])
    return features


def compute_peer_scores(train_features, train_labels, head, query_features, query_logits):
    """Returns pytorch-ood's scores [m] by detector name, negated so that a higher score means in-distribution."""
    weights, bias = head
    linear = torch.nn.Linear(*weights.shape).requires_grad_(False)
    linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    feature_map_head = torch.nn.Sequential(torch.nn.Flatten(), linear)
    bank = torch.tensor(train_features)
    labels = torch.tensor(train_labels).long()
    queries = torch.tensor(query_features)

    def score_logits(detector):
        return detector.predict_logits(torch.tensor(query_logits))

    def score_features(detector, transform=lambda features: features):
        return detector.fit_features(transform(bank), labels).predict_features(transform(queries))

    def score_feature_maps(detector):
        return detector.predict_feature_maps(queries[..., None, None])

    outlier_scores = {
        "msp": score_logits(peer.MaxSoftmax(None)),
        "maxlogit": score_logits(peer.MaxLogit(None)),
        "energy": score_logits(peer.EnergyBased(None)),
        "gen": score_logits(peer.GEN(None)),
        "md": score_features(peer.Mahalanobis(None)),
        "rmd": score_features(peer.RMD(None)),
        "md++": score_features(peer.Mahalanobis(None), torch.nn.functional.normalize),
        "rmd++": score_features(peer.RMD(None), torch.nn.functional.normalize),
        "knn": score_features(peer.KNN(None)),
        "vim": score_features(peer.ViM(None, len(weights) // 2, linear.weight, linear.bias)),
        "react": score_feature_maps(peer.ReAct(None, feature_map_head).fit_feature_maps(bank, labels)),
        "ash": score_feature_maps(peer.ASH(None, feature_map_head, "ash-b", 0.9)),
        "scale": score_feature_maps(peer.SCALE(None, feature_map_head, 0.85)),
        "nnguide": score_features(peer.NNGuide(None, linear, k=100)),
        "fdbd": score_features(peer.fDBD(None, linear)),
        "nci": score_features(peer.NCI(None, linear, 1e-4)),
    }
    return {name: -scores.numpy() for name, scores in outlier_scores.items()}


def main():
    run_directory, train_path = map(Path, sys.argv[1:])
    train_features, *test_sets = load_features(run_directory)
    train_labels = np.load(train_path)["label"]
    model_arrays = np.load(run_directory / "model" / "arrays.npz")
    weights = model_arrays["params/head/kernel"]
    bias = model_arrays["params/head/bias"]
    head = (weights, bias)
    train_logits = train_features @ weights + bias
    query_features = np.concatenate([features[:QUERIES_PER_SET] for features in test_sets])
    query_logits = np.concatenate([(features @ weights + bias)[:QUERIES_PER_SET] for features in test_sets])

    def compute_scores(name, **options):
        detector = maha_jax.fit_detector(name, train_features, train_labels, logits=train_logits, head=head, **options)
        return detector.score(query_features, query_logits)

    comparisons = {}
    peer_scores_by_name = compute_peer_scores(train_features, train_labels, head, query_features, query_logits)
    for name, peer_scores in peer_scores_by_name.items():
        scores = compute_scores(name)
        float64_scores = compute_reference_scores(name, train_features, train_labels, head, query_features)
        relative_error = np.abs(scores - float64_scores).max() / float64_scores.std()
        # pytorch-ood's NNGuide keeps all training features in its bank.
        comparable_scores = compute_scores(name, bank_fraction=1.0) if name == "nnguide" else scores
        comparisons[name] = {
            "rank_correlation_with_pytorch_ood": round(spearmanr(comparable_scores, peer_scores).statistic, 6),
            "largest_error_over_float64_std": float(f"{relative_error:.2g}"),
        }
    sizes = {"train": len(train_features), "scored": len(query_features), "dim": query_features.shape[1]}
    print(json.dumps({"pytorch_ood": pytorch_ood.__version__, "sizes": sizes, "detectors": comparisons}, indent=2))


if __name__ == "__main__":
    main()
