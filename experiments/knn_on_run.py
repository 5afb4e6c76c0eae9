"""Time exact kNN beside faiss on the features of an evaluated run, and on the benchmark's isotropic features.

  python experiments/knn_on_run.py RUN > experiments/results/knn_on_run.json

The bank is the training set. The queries are 5,000 test images and 5,000 outliers, or as many as the run has.
"""

import json
import sys
import time
from pathlib import Path

import faiss
import numpy as np
from speed.synthetic_data import generate_features

import maha_jax

K = 50
QUERIES_PER_KIND = 5000
REPETITION_COUNT = 2


def load_features(run_directory):
    """Returns the run's cached training features [n, d], and the queries [m, d]."""
    results = json.loads((run_directory / "results.json").read_text())

    def load_set(name):
        return np.load(next((run_directory / "features").glob(f"*-{results['data'][name]['fingerprint']}.npz")))[
            "features"
        ]

    outliers = np.concatenate([load_set(name) for names in results["groups"].values() for name in names])
    return load_set("train"), np.concatenate([load_set("id")[:QUERIES_PER_KIND], outliers[:QUERIES_PER_KIND]])


def search_with_faiss(bank, queries):
    """Returns the scores [m] of `knn`, from an exact faiss index. It normalises its arguments in place."""
    faiss.normalize_L2(bank)
    faiss.normalize_L2(queries)
    index = faiss.IndexFlatL2(bank.shape[1])
    index.add(bank)
    return -index.search(queries, K)[0][:, -1]


def compare_searches(bank, queries):
    """Returns the least wall and CPU time of each side, set-up included, and their largest difference in a score."""
    searches = {
        "ours": lambda: maha_jax.fit_detector("knn", bank, k=K).score(queries),
        "faiss": lambda: search_with_faiss(bank, queries),
    }
    result = {"bank": list(bank.shape), "queries": len(queries)}
    scores = {}
    for name, search in searches.items():
        durations = []
        for _ in range(REPETITION_COUNT):
            start_times = np.array([time.perf_counter(), time.process_time()])
            scores[name] = search()
            durations.append([time.perf_counter(), time.process_time()] - start_times)
        result[name] = dict(zip(("seconds", "cpu_seconds"), np.min(durations, axis=0).round(2), strict=True))
    return result | {"largest_difference": float(np.abs(scores["ours"] - scores["faiss"]).max())}


def main():
    bank, queries = load_features(Path(sys.argv[1]))
    generated = (
        generate_features(len(rows), bank.shape[1], 10, seed)[0] for seed, rows in enumerate((bank, queries), 1)
    )
    print(json.dumps({"run": compare_searches(bank, queries), "isotropic": compare_searches(*generated)}, indent=2))


if __name__ == "__main__":
    main()
