"""Split conformal prediction within groups of classes (Mondrian conformal prediction; Vovk et al., 2005)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maha_jax.ood.calibration import check_calibration_size, compute_min_calibration_size, count_rejected_ranks

_MIN_OUT_OF_FOLD_COUNT = 59  # the threshold for a 5% reject rate is then the third lowest score


class CalibrationScores(NamedTuple):
    """Scores of held-out in-distribution examples, in groups. Each class takes its threshold from one group."""

    scores: np.ndarray  # [n]
    group_ids: np.ndarray  # [n], the group of each score; before any merging, its predicted label
    class_groups: np.ndarray  # [k], the group of each class
    # Whether a pool of small groups that is itself too small uses all scores, instead of merging with a larger group.
    # Those scores then count twice, and the reject rate can exceed its target.
    allows_overlap: bool = False


class Thresholds(NamedTuple):
    """The calibration scores of g groups and the ranks to reject, as a pytree of fixed-shape arrays."""

    scores: np.ndarray  # [g, max group size], padded with infinity
    group_sizes: np.ndarray  # [g], the number of scores in each group
    max_rejected_ranks: np.ndarray  # [g]
    class_groups: np.ndarray  # [k], the group of each class

    @jax.jit
    def apply_thresholds(self, scores: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Ranks each score within the group of its predicted class.

        Args:
          scores: [n].
          labels: [n], the predicted classes.

        Returns:
          The p-values [n], and the accept mask [n], which compares integer ranks and so is exact. A score that is not
          finite has a p-value of 0.
        """
        group_ids = jnp.asarray(self.class_groups)[labels]
        ranks = 1 + jnp.sum(jnp.asarray(self.scores)[group_ids] <= scores[:, None], axis=1)
        ranks = jnp.where(jnp.isfinite(scores), ranks, 0)
        p_values = ranks / (jnp.asarray(self.group_sizes)[group_ids] + 1)
        return p_values, ranks > jnp.asarray(self.max_rejected_ranks)[group_ids]

    def get_min_scores(self) -> np.ndarray:
        """Returns the lowest accepted score [k] of each class."""
        group_min_scores = np.sort(self.scores)[np.arange(len(self.group_sizes)), self.max_rejected_ranks - 1]
        return group_min_scores[self.class_groups]


def group_by_label(scores: np.ndarray, labels: np.ndarray, class_count: int) -> CalibrationScores:
    """Groups `scores` [n] by their predicted `labels` [n], with one group for each of `class_count` classes."""
    return CalibrationScores(scores, labels, np.arange(class_count))


def compute_min_group_size(reject_rate: float) -> int:
    """Returns the number of scores that a group needs for a separate threshold at `reject_rate`.

    It is at least the number for a rate of 5%, so that p-values do not change when the rate is raised above that.
    """
    return compute_min_calibration_size(min(reject_rate, 0.05))


def pool_out_of_fold_scores(scores: np.ndarray, labels: np.ndarray, class_count: int) -> CalibrationScores:
    """Like `group_by_label`, but pools the classes that have fewer than `_MIN_OUT_OF_FOLD_COUNT` scores.

    A smaller class's threshold would be its lowest or second lowest score, so one hard image would let most outliers be
    accepted. Out-of-fold scores have no per-class coverage guarantee, so pooling loses none.
    """
    calibration = group_by_label(scores, labels, class_count)
    return merge_small_groups(calibration, np.zeros(class_count), _MIN_OUT_OF_FOLD_COUNT)


def merge_small_groups(calibration: CalibrationScores, detector_ids: np.ndarray, min_count: int) -> CalibrationScores:
    """Pools the groups with fewer than `min_count` scores. If that pool is too small, the next smallest group joins it.

    Args:
      calibration: the scores of k classes.
      detector_ids: [k], the detector of each class. Scores of different detectors are not comparable, and are never
        pooled.
      min_count: the minimum number of scores in a group.

    Returns:
      The regrouped scores. A pool takes the id of its smallest group.
    """
    scores = calibration.scores
    group_ids = calibration.group_ids
    class_groups = calibration.class_groups.copy()
    group_sizes = np.bincount(group_ids, minlength=class_groups.max() + 1)
    for detector_id in np.unique(detector_ids):
        detector_groups = np.unique(class_groups[detector_ids == detector_id])
        groups_by_size = detector_groups[np.argsort(group_sizes[detector_groups], kind="stable")]
        pooled_groups = groups_by_size[group_sizes[groups_by_size] < min_count]
        if not len(pooled_groups):
            continue
        if group_sizes[pooled_groups].sum() >= min_count:
            source_groups = pooled_groups
        elif calibration.allows_overlap:
            source_groups = groups_by_size
        else:
            pooled_groups = groups_by_size[: len(pooled_groups) + 1]
            source_groups = pooled_groups
        pool_id = pooled_groups[0]
        pool_mask = np.isin(group_ids, source_groups)
        keep_mask = ~np.isin(group_ids, pooled_groups)
        scores = np.concatenate([scores[keep_mask], scores[pool_mask]])
        group_ids = np.concatenate([group_ids[keep_mask], np.full(pool_mask.sum(), pool_id)])
        class_groups[np.isin(class_groups, pooled_groups)] = pool_id
    return CalibrationScores(scores, group_ids, class_groups)


def replace_classes(old: CalibrationScores, new: CalibrationScores, class_mask: np.ndarray) -> CalibrationScores:
    """Replaces the calibration scores of some classes.

    Args:
      old: the current scores, of at most k classes.
      new: the replacement scores, of k classes.
      class_mask: [k], the classes that take their group from `new`. The others keep their group in `old`.

    Returns:
      The scores of the groups that some class still uses, with the groups renumbered from 0.
    """
    id_offset = old.class_groups.max() + 1
    class_groups = np.where(class_mask, new.class_groups + id_offset, np.resize(old.class_groups, len(class_mask)))
    scores = np.concatenate([old.scores, new.scores])
    group_ids = np.concatenate([old.group_ids, new.group_ids + id_offset])
    used_groups, class_groups = np.unique(class_groups, return_inverse=True)
    keep_mask = np.isin(group_ids, used_groups)
    return old._replace(
        scores=scores[keep_mask],
        group_ids=np.searchsorted(used_groups, group_ids[keep_mask]),
        class_groups=class_groups,
    )


def count_scores_by_detector(calibration: CalibrationScores, detector_ids: np.ndarray) -> np.ndarray:
    """Counts the calibration scores of each distinct id in `detector_ids` [k], in ascending order of id."""
    score_counts = []
    for detector_id in np.unique(detector_ids):
        detector_groups = calibration.class_groups[detector_ids == detector_id]
        score_counts.append(np.isin(calibration.group_ids, detector_groups).sum())
    return np.array(score_counts)


def build_thresholds(calibration: CalibrationScores, detector_ids: np.ndarray, reject_rate: float) -> Thresholds:
    """Builds the thresholds of each group, after pooling the groups that are too small for `reject_rate`.

    Args:
      calibration: the scores of k classes.
      detector_ids: [k], the detector of each class.
      reject_rate: the target reject rate, in (0, 1).

    Raises:
      InputError: if `reject_rate` is out of range, or a detector has too few scores for it.
    """
    check_calibration_size(count_scores_by_detector(calibration, detector_ids).min(), reject_rate)
    merged = merge_small_groups(calibration, detector_ids, compute_min_group_size(reject_rate))
    used_groups, class_groups = np.unique(merged.class_groups, return_inverse=True)
    scores_by_group = [merged.scores[merged.group_ids == group_id] for group_id in used_groups]
    group_sizes = [len(scores) for scores in scores_by_group]
    padded_scores = np.full((len(group_sizes), max(group_sizes)), np.inf, np.float32)
    for row, scores in zip(padded_scores, scores_by_group, strict=True):
        row[: len(scores)] = scores
    max_rejected_ranks = [count_rejected_ranks(group_size, reject_rate) for group_size in group_sizes]
    return Thresholds(
        padded_scores,
        np.array(group_sizes, np.int32),
        np.array(max_rejected_ranks, np.int32),
        class_groups.astype(np.int32),
    )
