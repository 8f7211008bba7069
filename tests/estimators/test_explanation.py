import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from lite_ext import LITE
from lite_ext.estimators.explanation import BASELINE_COLUMN, compute_shapley_values


def test_shapley_values_are_exact_for_pairwise_interactions():
    x = np.random.default_rng(0).normal(size=(6, 4))
    x[0] = x[1, 0] = 0

    def predict(rows):
        return (5 + 2 * rows[:, 0] + rows[:, 1] * rows[:, 2])[:, None]

    half = x[:, 1] * x[:, 2] / 2
    expected = np.column_stack([2 * x[:, 0], half, half, np.zeros(6), np.full(6, 5)])
    for table in x, sparse.csr_array(x):
        values = compute_shapley_values(predict, table, np.zeros((1, 4)))
        np.testing.assert_allclose(values[..., 0], expected, atol=1e-12)


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 900
    columns = {
        "income": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n)),
        "city": pd.Categorical(rng.choice(["Bern", "Oslo", "Rome"], n, p=[0.2, 0.5, 0.3])),
        "joined": pd.Timestamp("2020", tz="UTC") + pd.to_timedelta(rng.integers(999, size=n), "D"),
        "member": rng.random(n) < 0.5,
        "visits": pd.array(rng.integers(9, size=n), "Int64"),
    }
    return pd.DataFrame(columns, index=rng.permutation(n))


@pytest.fixture(scope="module")
def model(table):
    arm = np.resize(["none", "call", "mail"], len(table))
    y = 3 * ((arm == "mail") & (table["city"] == "Rome")) + np.random.default_rng(1).random(900)
    return LITE(control="none", n_members=4, max_steps=150).fit(table, y.to_numpy(), arm)


@pytest.mark.parametrize("background", [None, 3])
def test_explain_sums_to_prediction_for_each_arm(table, model, background):
    rows = table.iloc[:30]
    values = model.explain(rows, background and table.iloc[-background:])
    assert values.index.equals(rows.index)
    assert list(values["mail"]) == [*table, BASELINE_COLUMN]
    sums = np.column_stack([values[arm].sum(axis=1) for arm in ("call", "mail")])
    np.testing.assert_allclose(sums, model.predict(rows), atol=1e-4)


def test_explain_defaults_to_typical_row_and_is_independent_of_batch(table, model):
    rows = table.iloc[:30]
    values = model.explain(rows)["mail"]
    np.testing.assert_allclose(values["city"], 3 * (rows["city"] == "Rome"), atol=0.5)
    assert (values["city"][rows["city"] == "Oslo"] == 0).all()
    assert values.drop(columns="city").abs().max().max() < 0.5
    single_row = model.explain(rows.iloc[[7], ::-1])["mail"]
    np.testing.assert_allclose(single_row, values.iloc[[7]], atol=1e-4)


def test_explain_reads_duration_beside_category():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"wait": pd.to_timedelta(rng.random(200), "D"), "city": ["a", "b"] * 100})
    model = LITE(max_steps=20).fit(X, rng.normal(size=200), rng.integers(2, size=200))
    np.testing.assert_allclose(model.explain(X[:5]).sum(axis=1), model.predict(X[:5]), atol=1e-5)
