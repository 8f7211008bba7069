from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from lite_ext.data import encoding as module
from lite_ext.data.columns import as_table
from lite_ext.data.encoding import Encoding

ROW_COUNT = 40
PEOPLE = pd.DataFrame(
    {
        "age": [20.0, np.nan, 30.0, 70.0] * 10,
        "city": ["Oslo", "Rome", None, "Oslo"] * 10,
        "member": [True, False] * 20,
        "joined": pd.to_datetime(["1970-01-11", "1970-01-21"] * 20),
    }
)


def encode_table(table, new=None):
    encoding = Encoding.fit(as_table(table))
    return encoding.transform(encoding.align(as_table(table if new is None else new)))


def test_transform_orders_columns_of_mixed_table():
    encoding = Encoding.fit(PEOPLE)
    assert encoding.transform(PEOPLE)[:3].tolist() == [
        [20, 1, 10, 0, 0, 1, 0],
        [30, 0, 20, 1, 0, 0, 1],
        [30, 1, 10, 0, 1, 0, 0],
    ]
    assert encoding.sources.tolist() == [0, 2, 3, 0, 1, 1, 1]
    assert encoding.kinds == ["number", "category", "number", "date"]
    assert (encoding.n_columns, encoding.width) == (4, 7)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pd.DataFrame.convert_dtypes,
        lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
        lambda x: x.astype(object),
        lambda x: x.to_numpy(),
        lambda x: x.astype({"city": "category"}),
        lambda x: x.assign(joined=x.joined.dt.strftime("%Y-%m-%d")),
        lambda x: x.assign(joined=x.joined.dt.date),
        lambda x: x.assign(joined=x.joined.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    ],
)
def test_transform_is_independent_of_dtypes(convert):
    expected = encode_table(PEOPLE)
    assert np.array_equal(encode_table(convert(PEOPLE)), expected)
    assert np.array_equal(encode_table(PEOPLE, convert(PEOPLE)), expected)
    assert np.array_equal(encode_table(PEOPLE, convert(PEOPLE[2:3])), expected[2:3])


@given(st.integers(1, ROW_COUNT), st.booleans())
def test_transform_is_independent_of_chunk_size(size, with_dates):
    table = PEOPLE if with_dates else PEOPLE.drop(columns="joined")
    encoding = Encoding.fit(table)
    chunks = [
        encoding.transform(table[start : start + size]) for start in range(0, ROW_COUNT, size)
    ]
    assert np.array_equal(np.concatenate(chunks), encoding.transform(table))


def test_fit_treats_decimals_durations_and_numeric_text_as_numbers():
    values = np.arange(ROW_COUNT) + 0.5
    for column in [list(map(Decimal, values)), pd.to_timedelta(values, "D"), values.astype(str)]:
        assert np.array_equal(encode_table(pd.DataFrame({"x": column}))[:, 0], values)


@pytest.mark.parametrize("template", ["{},5", "$1,{}00", "{}/01/2024", "{} Jan 2024"])
def test_fit_rejects_unparsable_measurements(template):
    with pytest.raises(ValueError, match="covariate 'x' contains numbers or dates as text"):
        encode_table(pd.DataFrame({"x": [template.format(i) for i in range(1, 29)]}))


def test_align_matches_columns_by_name():
    shuffled = PEOPLE.iloc[:, ::-1].assign(id=range(ROW_COUNT))
    assert np.array_equal(encode_table(PEOPLE, shuffled), encode_table(PEOPLE))
    with pytest.raises(ValueError, match="no column 'city'; did you mean 'City'"):
        encode_table(PEOPLE, PEOPLE.rename(columns={"city": "City"}))
    with pytest.raises(ValueError, match="3 columns, but the model was fitted on 4"):
        encode_table(PEOPLE, np.zeros((1, 3)))


def test_transform_pools_rare_and_unseen_levels():
    table = pd.DataFrame({"city": ["Oslo"] * 10 + ["Bern", "Riga"]})
    new = pd.DataFrame({"city": ["Oslo", "Bern", "Lima"]})
    assert encode_table(table, new).tolist() == [[1, 0], [0, 1], [0, 1]]
    assert encode_table(table[:10], new).tolist() == [[1], [0], [0]]


def test_transform_matches_levels_across_dtypes():
    table = pd.DataFrame({"store": pd.Categorical([1, 2] * 5)})
    for column in ([2], [2.0], ["2"], ["2.0"]):
        assert encode_table(table, pd.DataFrame({"store": column})).tolist() == [[0, 1]]


def test_fit_warns_about_identifier_column():
    with pytest.warns(UserWarning, match="covariate 'id'.*mostly uninformative"):
        assert encode_table(pd.DataFrame({"id": [f"user{i}" for i in range(ROW_COUNT)]})).shape == (
            ROW_COUNT,
            1,
        )


def test_transform_imputes_median_for_newly_missing_value():
    assert encode_table(np.array([[1.0], [2.0], [9.0]]), [[np.nan]]).tolist() == [[2]]


def test_transform_handles_all_missing_column():
    assert encode_table(np.full((3, 1), np.nan)).tolist() == [[0, 1]] * 3
    assert encode_table(pd.DataFrame({"x": [None] * 3})).tolist() == [[0, 1]] * 3


def test_transform_neither_copies_clean_arrays_nor_mutates_input():
    X = np.ones((5, 3), np.float32)
    assert encode_table(X) is X
    X[0, 0] = np.nan
    assert encode_table(X).dtype == np.float32
    assert np.isnan(X[0, 0])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_encoding_rejects_infinite_covariates(convert):
    X = np.array([[1, np.nan], [2, -np.inf]])
    with pytest.raises(ValueError, match="covariate 1 is infinite in 1 of 2 rows"):
        encode_table(convert(X))
    with pytest.raises(ValueError, match="covariate 1 has infinite"):
        encode_table(convert(np.eye(2)), convert(X))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("age", "old", "covariate 'age' is not a number.*'old'"),
        ("age", date(2024, 1, 1), "covariate 'age' is not a number"),
        ("joined", 45000, "contained dates at fit"),
        ("joined", "01/02/2024", "must contain dates such as"),
    ],
)
def test_transform_rejects_changed_column_kind(column, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encode_table(PEOPLE, PEOPLE.assign(**{column: value}))


def test_transform_accepts_sparse_and_dense_interchangeably():
    X = np.array([[0, 1], [np.nan, 0], [3, 0]])
    expected = [[0, 1, 0], [0, 0, 1], [3, 0, 0]]
    assert encode_table(sparse.csr_array(X)).toarray().tolist() == expected
    assert encode_table(sparse.csr_array(X), X).toarray().tolist() == expected
    assert np.array_equal(encode_table(X, sparse.csr_array(X)), encode_table(X))


def test_transform_keeps_wide_sparse_input_sparse():
    X = sparse.random_array(
        (2000, 100_000), density=1e-4, format="csr", random_state=np.random.default_rng(0)
    )
    assert (encode_table(X) != X).nnz == 0


def test_transform_encodes_high_cardinality_category_sparsely():
    shops = np.arange(250_000) % 50_000
    table = pd.DataFrame({"shop": pd.Series(shops).map("shop {:05}".format), "age": 1.0})
    encoded = encode_table(table)
    assert encoded.shape == (250_000, 50_001)
    assert np.array_equal(encoded[:, 1:].indices, shops)


def test_fit_enforces_size_limits(monkeypatch):
    with pytest.raises(ValueError, match="1,000,001 columns; the limit is 1,000,000"):
        Encoding.fit(sparse.csr_array((5, module.MAX_COLUMNS + 1)))
    with pytest.raises(ValueError, match="at least one row"):
        Encoding.fit(PEOPLE[:0])
    monkeypatch.setattr(module, "MAX_LEVELS", 2)
    with pytest.raises(ValueError, match="'city' has 3 levels, and the limit is 2"):
        Encoding.fit(PEOPLE)


def test_fit_treats_digit_strings_as_codes_only_if_frequent():
    amounts, codes = np.r_[np.arange(270), [500] * 30], np.arange(300) % 30
    table = pd.DataFrame({"amount": amounts, "code": codes}).astype(str)
    assert Encoding.fit(table).kinds == ["number", "category"]


def test_is_unfamiliar_detects_new_levels_despite_rare_level():
    seen = pd.Series(["north", "south"] * 50 + ["isle"])
    [category] = Encoding.fit(seen.to_frame()).categories
    assert not category.is_unfamiliar(seen).any()
    assert category.is_unfamiliar(seen + " coast").all()


def test_fit_treats_zero_padded_digits_as_codes():
    table = pd.DataFrame({"zip": [f"{i:05}" for i in range(9980, 10020)]})
    with pytest.warns(UserWarning, match="mostly uninformative"):
        assert Encoding.fit(table).kinds == ["category"]


@pytest.mark.parametrize("rows", [3, ROW_COUNT])
def test_encoding_without_covariates_has_width_zero(rows):
    for table in (PEOPLE[[]][:rows], np.empty((rows, 0))):
        assert encode_table(table).shape == (rows, 0)
        assert Encoding.fit(table).sources.tolist() == []


@pytest.mark.parametrize("rows", [2, ROW_COUNT])
@pytest.mark.parametrize("columns", [["store"], ["store", "x"]])
def test_transform_keeps_codes_above_float64_precision(rows, columns):
    codes = [2**53 + 1, None, 2**53, 2**53] * 10
    table = pd.DataFrame({"store": pd.Categorical(codes), "x": 0.5})[columns]
    expected = encode_table(table)
    assert expected[0].tolist() != expected[2].tolist()
    for new in (table, pl.DataFrame({"store": codes, "x": 0.5})):
        assert np.array_equal(encode_table(table, new[columns][:rows]), expected[:rows])
    new = pd.DataFrame({"store": codes[:1], "x": 0.5})
    assert np.array_equal(encode_table(table, new[columns]), expected[:1])


@pytest.mark.parametrize("word", ["today", "now"])
def test_transform_rejects_relative_date(word):
    with pytest.raises(ValueError, match=f"must contain dates.*'{word}'"):
        encode_table(PEOPLE, PEOPLE.assign(joined=word))


def test_fit_treats_timedelta_objects_as_days():
    column = pd.Series([pd.Timedelta(hours=36), None], dtype=object)
    assert encode_table(column.to_frame()).tolist() == [[1.5, 0], [1.5, 1]]
