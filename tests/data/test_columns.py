import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from lite_ext.data.columns import (
    MAX_ARMS,
    as_numbers,
    as_table,
    check_not_covariate,
    encode_arms,
    look_up_arms,
    require_columns,
    take_rows,
)

X = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        np.ma.masked_array,
        lambda x: x.astype(object),
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        sparse.coo_matrix,
        sparse.csc_array,
        pd.DataFrame,
        pl.DataFrame,
    ],
)
def test_as_table_keeps_values_of_every_container(convert):
    rows = take_rows(as_table(convert(X)), np.array([2, 0]))
    assert np.array_equal(rows.toarray() if sparse.issparse(rows) else rows, X[[2, 0]])


def test_as_table_does_not_copy_arrays():
    assert as_table(X) is X
    assert np.shares_memory(as_table(torch.from_numpy(X)), X)


def test_as_table_converts_masked_cells_to_nan():
    assert np.isnan(as_table(np.ma.masked_equal(X, 4))).sum() == 1


def test_as_table_keeps_numbers_in_mixed_list():
    assert as_table([[1.5, "a"], [2.5, "b"]])[0].tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (X[0], "reshape"),
        (X[None], "shape"),
        (X + 1j, "complex"),
        (pd.DataFrame(X, columns=["a", "b", "a"]), "duplicate column names: 'a'"),
    ],
)
def test_as_table_rejects_invalid_tables(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        as_table(table)


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 1],
        [True, False, True],
        ["1", "0", "1.0"],
        np.array([[1], [0], [1]]),
        pd.Series([1, 0, 1], dtype="Int64", index=[5, 3, 9]),
        pd.Series([1, 0, 1], dtype="category"),
        pl.Series([1, 0, 1]),
    ],
)
def test_as_numbers_accepts_every_container(values):
    assert as_numbers(values, "outcome", table=np.empty((3, 0))).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("invalid", "problem"), [(None, "missing"), (np.inf, "infinite"), ("many", "not a number")]
)
def test_as_numbers_reports_column_count_and_rows(invalid, problem):
    with pytest.raises(ValueError, match=f"outcome 'spend' is {problem} in 2 of 4 rows.*: 1, 3"):
        as_numbers(pd.Series([1.0, invalid, 2.0, invalid], name="spend"), "outcome")


def test_as_numbers_allows_missing_but_not_infinite():
    assert np.isnan(as_numbers([1, None], "outcome", allow_missing=True)[1])
    with pytest.raises(ValueError, match="infinite"):
        as_numbers([1, np.inf], "outcome", allow_missing=True)


def test_as_numbers_rejects_wrong_length():
    with pytest.raises(ValueError, match="2 rows, but X has 3"):
        as_numbers([1, 2], "outcome", table=np.empty((3, 0)))


@pytest.mark.parametrize(
    ("values", "control", "labels"),
    [
        ([1, 0, 2], None, (0, 1, 2)),
        ([1.0, 0.0], None, (0, 1)),
        ([True, False], None, (False, True)),
        ([1, 2, 10], "2", (2, 1, 10)),
        (np.float32([0.1, 0.5]), 0.1, (0.1, 0.5)),
        (["b", "none", "a"], "none", ("none", "a", "b")),
        (pd.Categorical(["b", "c"], categories=["a", "c", "b"]), "c", ("c", "b")),
    ],
)
def test_encode_arms_returns_builtin_labels_with_control_first(values, control, labels):
    actual, _ = encode_arms(values, control)
    assert actual == labels
    assert list(map(type, actual)) == list(map(type, labels))


@given(
    st.lists(st.sampled_from(["a", "b", "c", "None"]), min_size=2).filter(lambda x: len({*x}) > 1)
)
def test_encode_arms_codes_index_labels(values):
    labels, codes = encode_arms(values, values[-1])
    assert [labels[code] for code in codes] == values
    assert codes[-1] == 0


def test_encode_arms_normalizes_whitespace_and_unicode():
    labels, codes = encode_arms(["caf\u00e9", " cafe\u0301 ", "tea"], "tea")
    assert len(labels) == 2
    assert codes.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("values", "control", "message"),
    [
        (["b", "a"], None, "'a', 'b'; specify the control"),
        ([1, 2], None, "specify the control"),
        (["b", "a"], "c", "control 'c' is not an arm"),
        ([1, 1], None, "at least two arms"),
        ([0, 1, None], None, "missing in 1 of 3 rows"),
        (["a", "b", " "], "a", "missing in 1 of 3 rows"),
        (np.arange(MAX_ARMS + 1), None, "limit for arms"),
    ],
)
def test_encode_arms_rejects_invalid_treatments(values, control, message):
    with pytest.raises(ValueError, match=message):
        encode_arms(values, control)


def test_look_up_arms_reports_unknown_arm():
    with pytest.raises(ValueError, match="has 'c', but the arms are 'a', 'b'"):
        look_up_arms(["a", "c"], ("a", "b"))


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array, pd.DataFrame])
def test_check_not_covariate_detects_only_exact_duplicates(convert):
    values = np.random.default_rng(0).random((3000, 4))
    y = values[:, 2].copy()
    with pytest.raises(ValueError, match="covariate 2 is identical to the outcome"):
        check_not_covariate(as_table(convert(values)), outcome=y)
    y[-1] += 1
    check_not_covariate(as_table(convert(values)), outcome=y)


def test_check_not_covariate_detects_treatment_by_name_or_values():
    table = pd.DataFrame({"age": [1, 2, 3], "arm": ["a", "b", "a"]})
    with pytest.raises(ValueError, match="treatment 'arm' is among the covariates"):
        check_not_covariate(table, treatment=table.arm == "a")
    with pytest.raises(ValueError, match="'arm' is identical to the treatment"):
        check_not_covariate(table, treatment=["a", "b", "a"])


def test_require_columns_suggests_closest_name():
    with pytest.raises(ValueError, match="no column 'vist'; did you mean 'Visit'"):
        require_columns(["age", "vist"], ["age", "Visit", "spend"])
