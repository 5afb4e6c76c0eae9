import numpy as np

from maha_jax.data.assignment import AssignmentOptions, SplitColumns, assign_splits


def make_columns(labels, group_ids, conflict_indices=()):
    indices = np.arange(len(labels))
    return SplitColumns(
        np.array(labels), np.array(group_ids), indices.astype("S24"), np.isin(indices, conflict_indices)
    )


def test_assign_splits_holds_out_first_conflict_free_groups_of_each_class():
    source = make_columns([0, 0, 0, 0, 0, 1, 1, 1], [0, 1, 1, 2, 3, 4, 5, 6], conflict_indices=[0])
    indices = assign_splits(source, {}, AssignmentOptions(("a", "b"), holdout_fraction=0.3))
    assert (indices.train.tolist(), indices.test.tolist()) == ([0, 3, 4, 6, 7], [1, 2, 5])
    (calibration_group,) = source.group_ids[indices.calibration]
    np.testing.assert_array_equal(indices.unseen_mask, source.group_ids[indices.test] != calibration_group)


def test_assign_splits_excludes_leaked_images_unless_test_set_is_published():
    source = make_columns([0, 1], [0, 1])
    predefined = {"test": make_columns([0, 0, 1, 2], [0, 2, 3, 4]), "calibration": make_columns([1, 1, 1], [1, 3, 3])}
    options = AssignmentOptions(("a", "b"), holdout_fraction=0.3)
    indices = assign_splits(source, predefined, options)
    assert (indices.test.tolist(), indices.calibration.tolist()) == ([1, 2], [1])
    assert (indices.leaked["test"].tolist(), indices.unknown["test"].tolist()) == ([0], [3])
    indices = assign_splits(source, predefined, options._replace(is_test_published=True))
    assert (indices.test.tolist(), indices.unseen_mask.tolist()) == ([0, 1, 2], [False, True, False])
