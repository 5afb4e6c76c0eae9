"""Cross-validation folds that keep each cluster of similar examples together.

Near-duplicate photos are not independent. With one of them in training and another held out, the held-out score is too
high, and a threshold calibrated on it rejects far more new photos than the target reject rate.
"""

import math

import numpy as np
import scipy

from maha_jax.base.lazy import RowArray

FOLD_COUNT = 3
NEVER_HELD_OUT = -1  # the fold id of an example that is in every fold's training set
_CUT_FRACTION = 0.8  # the dendrogram is cut at this fraction of the class's median pairwise distance
# A fraction of the mean L2 norm. With DINOv2-S features, simulated fixed cameras have median distances up to 0.07,
# and ordinary classes from 0.09.
_FIXED_CAMERA_MAX_DISTANCE = 0.08
_FIXED_CAMERA_MIN_CLUSTER_SIZE = 3
_MAX_CLUSTERED_ROWS = 4000  # per call of `cluster_features`, whose distance matrix is quadratic in this


def cluster_features(features: np.ndarray) -> np.ndarray:
    """Clusters the `features` [n, d] of one class by average linkage, and returns the cluster ids [n].

    Nearly equal examples in a few large clusters indicate a fixed camera. New examples fall into those same clusters,
    so holding a cluster out would overestimate their distances. In that case each example is a separate cluster.
    """
    if len(features) < 2:
        return np.zeros(len(features), int)
    distances = scipy.spatial.distance.pdist(features)
    median_distance = np.median(distances)
    linkage = scipy.cluster.hierarchy.linkage(distances, "average")
    cluster_ids = scipy.cluster.hierarchy.fcluster(linkage, _CUT_FRACTION * median_distance, "distance") - 1
    is_fixed_camera = (
        median_distance < _FIXED_CAMERA_MAX_DISTANCE * np.linalg.norm(features, axis=1).mean()
        and np.bincount(cluster_ids).mean() > _FIXED_CAMERA_MIN_CLUSTER_SIZE
    )
    return np.arange(len(features)) if is_fixed_camera else cluster_ids


def _split_large_class(features: RowArray, row_indices: np.ndarray) -> list[np.ndarray]:
    """Splits `row_indices` into chunks of at most `_MAX_CLUSTERED_ROWS`.

    The rows are sorted by their projection on one direction first, so that few similar pairs are separated.
    """
    if len(row_indices) <= _MAX_CLUSTERED_ROWS:
        return [row_indices]
    chunk_count = math.ceil(len(row_indices) / _MAX_CLUSTERED_ROWS)
    direction = features[row_indices[0]] - features[row_indices[1]]
    projections = np.concatenate([features[chunk] @ direction for chunk in np.array_split(row_indices, chunk_count)])
    return np.array_split(row_indices[np.argsort(projections, kind="stable")], chunk_count)


def find_clusters(
    features: RowArray, labels: np.ndarray, group_ids: np.ndarray, cluster_mask: np.ndarray
) -> np.ndarray:
    """Merges groups of examples into clusters by feature similarity within each class.

    Args:
      features: [n, d].
      labels: [n].
      group_ids: [n]. They also order the examples, so that the result does not depend on the order of the rows.
      cluster_mask: [n], the examples to cluster by similarity. The others are linked only through their group.

    Returns:
      Cluster ids [n], equal for examples with the same group id and for similar examples of the same class.
    """
    unique_group_ids, group_indices = np.unique(group_ids, return_inverse=True)
    edges = [np.zeros((2, 0), int)]
    for label in np.unique(labels[cluster_mask]):
        class_rows = np.flatnonzero(cluster_mask & (labels == label))
        _, first_in_group = np.unique(group_indices[class_rows], return_index=True)
        for chunk_rows in _split_large_class(features, class_rows[first_in_group]):
            cluster_ids = cluster_features(features[chunk_rows])
            _, first_in_cluster, cluster_indices = np.unique(cluster_ids, return_index=True, return_inverse=True)
            representative_rows = chunk_rows[first_in_cluster[cluster_indices]]
            edges.append(group_indices[np.stack([chunk_rows, representative_rows])])
    sources, targets = np.hstack(edges)
    group_count = len(unique_group_ids)
    graph = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(group_count, group_count))
    _, component_ids = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return component_ids[group_indices]


def assign_folds(labels: np.ndarray, cluster_ids: np.ndarray, fold_count: int = FOLD_COUNT) -> np.ndarray:
    """Assigns each cluster to one fold, and spreads each class as evenly as its clusters allow.

    Args:
      labels: [n].
      cluster_ids: [n], from `find_clusters`.
      fold_count: the number of folds.

    Returns:
      Fold ids [n]. If a class would be entirely in one fold, one of its clusters gets `NEVER_HELD_OUT`, so that every
      fold trains on that class.
    """
    _, cluster_indices, cluster_sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    labels_by_cluster = np.split(labels[np.argsort(cluster_indices, kind="stable")], np.cumsum(cluster_sizes)[:-1])
    class_counts = np.zeros((fold_count, labels.max() + 1), int)
    cluster_folds = np.zeros(len(cluster_sizes), int)
    for cluster_index in np.argsort(-cluster_sizes, kind="stable"):
        cluster_labels = labels_by_cluster[cluster_index]
        # Choose the fold with the fewest examples of the cluster's classes, and break ties by fold size.
        fold_sizes = class_counts.sum(axis=1)
        same_class_counts = class_counts[:, cluster_labels].sum(axis=1)
        fold_id = np.lexsort((fold_sizes, same_class_counts))[0]
        np.add.at(class_counts[fold_id], cluster_labels, 1)
        cluster_folds[cluster_index] = fold_id
    single_fold_labels = np.flatnonzero(np.count_nonzero(class_counts, axis=0) == 1)
    for label in single_fold_labels:
        cluster_folds[cluster_indices[labels == label].min()] = NEVER_HELD_OUT
    return cluster_folds[cluster_indices]


def list_folds(fold_ids: np.ndarray) -> list[np.ndarray]:
    """Returns the held-out mask [n] of each non-empty fold in `fold_ids` [n]. Negative ids are never held out."""
    return [fold_ids == fold_id for fold_id in np.unique(fold_ids[fold_ids >= 0])]
