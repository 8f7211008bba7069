import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lite_ext.data.folds import OutOfFold, assign_folds, make_splits, predict_out_of_fold

ARMS = st.lists(st.integers(0, 3), min_size=6, max_size=60).map(np.array)


@given(ARMS, st.integers(2, 5))
def test_assign_folds_balances_arms(arm, n_folds):
    fold = assign_folds(arm, n_folds, np.random.default_rng(0))
    assert all(np.ptp(np.bincount(fold[arm == k], minlength=n_folds)) <= 1 for k in set(arm))


@given(ARMS, st.integers(2, 5), st.integers(0, 99))
def test_assign_folds_keeps_clusters_intact_and_balances_arms(arm_of_cluster, n_folds, seed):
    rng = np.random.default_rng(seed)
    cluster = np.arange(len(arm_of_cluster)).repeat(rng.integers(1, 9, len(arm_of_cluster)))
    fold = assign_folds(arm_of_cluster[cluster], n_folds, rng, cluster)
    fold_of_cluster = fold[np.unique(cluster, return_index=True)[1]]
    assert np.array_equal(fold, fold_of_cluster[cluster])
    for k in set(arm_of_cluster):
        assert np.ptp(np.bincount(fold_of_cluster[arm_of_cluster == k], minlength=n_folds)) <= 1


@given(ARMS, st.integers(2, 5))
def test_predict_out_of_fold_uses_model_without_row(arm, n_folds):
    rng = np.random.default_rng(0)
    splits = make_splits(assign_folds(arm, n_folds, rng), rng)
    seen = predict_out_of_fold(
        [set(split.training) for split in splits],
        lambda model, rows: np.array([row in model for row in rows], float),
        splits,
    )
    assert np.array_equal(seen, np.zeros(len(arm)))


@given(ARMS, st.sampled_from([3, 10**6]))
def test_out_of_fold_maps_all_rows_from_stored_or_new_predictions(arm, max_rows):
    rng = np.random.default_rng(0)
    splits = make_splits(fold := assign_folds(arm, 3, rng), rng)
    expected = 10 * np.arange(len(arm)) + fold
    fitted = OutOfFold(range(len(splits)), lambda k, rows: 10 * rows + k, splits, max_rows)
    assert len(fitted.rows) == min(max_rows, len(arm))
    assert np.array_equal(fitted.predictions, expected[fitted.rows])
    assert np.array_equal(fitted.map_predictions(np.subtract), expected - np.arange(len(arm)))


def test_predict_out_of_fold_refuses_rows_without_model():
    splits = make_splits(np.arange(9) % 3, np.random.default_rng(0))
    with pytest.raises(ValueError, match="every row must be held out"):
        predict_out_of_fold([0, 1], lambda _, rows: rows, splits[:2])
