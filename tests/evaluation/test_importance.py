import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from lite_ext import evaluation
from lite_ext.evaluation import Study


def test_drivers_importance_matches_variance_of_each_term(study):
    result = evaluation.drivers(study, lambda X: 2 * X[:, 4] + X[:, 1])
    assert result["covariate"][:2].tolist() == [4, 1]
    np.testing.assert_allclose(result["share"][:3], [0.8, 0.2, 0], atol=0.03)


def test_drivers_importance_is_zero_for_constant_model(study):
    assert (evaluation.drivers(study, lambda X: np.ones(len(X)))["share"] == 0).all()


def test_drivers_passes_dataframe_with_dtypes_and_leaves_it_unchanged(data):
    X = pd.DataFrame({"age": data.X[:300, 0], "town": pd.Categorical(list("abc") * 100)})
    original = X.copy()
    study = Study.fit(X, data.y[:300], data.treatment[:300]).take(slice(0, 200))
    result = evaluation.drivers(study, lambda X: X["town"].cat.codes)
    assert result[["covariate", "share"]].to_numpy().tolist() == [["town", 1], ["age", 0]]
    pd.testing.assert_frame_equal(X, original)


def test_drivers_needs_few_predictions_for_wide_sparse_input(data):
    X = sparse.random_array((400, 5000), density=0.05, format="csr", random_state=0)
    calls = []

    def predict(rows):
        calls.append(rows.shape)
        return rows[:, [4321]].toarray()

    result = evaluation.drivers(Study.fit(X, data.y[:400], data.treatment[:400]), predict)
    assert (result["covariate"][0], result["share"][0]) == (4321, pytest.approx(1))
    assert len(calls) < 100
