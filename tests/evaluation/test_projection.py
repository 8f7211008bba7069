from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lite_ext import evaluation
from lite_ext.data.design import Design
from lite_ext.evaluation import Study, best_linear_projection


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 1200
    size = pd.Categorical.from_codes(rng.integers(3, size=n), ["S", "M", "L"], ordered=True)
    return pd.DataFrame({"age": rng.normal(40, 5, n), "size": size, "z": rng.normal(size=n)})


@pytest.fixture(scope="module")
def trial(table):
    arm, noise = np.arange(len(table)) % 2, np.random.default_rng(1).normal(size=len(table))
    effect = 0.2 * table["age"] + 2 * (table["size"] == "L")
    return Study.fit(table, table["z"] + arm * effect + noise, arm, propensity=0.5)


def test_projection_recovers_numeric_and_categorical_coefficients(trial):
    result = best_linear_projection(trial, ["age", "size"])
    assert result["term"].tolist() == ["(intercept)", "age", "size: M", "size: L"]
    assert ((result["low"] < [0, 0.2, 0, 2]) & (result["high"] > [0, 0.2, 0, 2])).all()
    assert (result["p_value"] < 0.001).tolist() == [False, True, False, True]


@pytest.mark.parametrize("cluster_size", [1, 30])
def test_projection_standard_errors_match_jackknife(trial, table, cluster_size):
    """The leave-one-cluster-out jackknife equals HC3, which grf uses."""
    subset, x = trial.take(slice(600)), np.c_[np.ones(600), table[["age", "z"]][:600]]
    weight, unit = np.random.default_rng(2).uniform(0.2, 3, 600), np.arange(600) // cluster_size
    design = Design.from_inputs(x, weight, unit if cluster_size > 1 else None)
    study = replace(subset, sample=replace(subset.sample, design=design))

    def fit_wls(rows):
        sqrt_weight = np.sqrt(weight[rows])
        return np.linalg.lstsq(x[rows] * sqrt_weight[:, None], study.scores[rows, 0] * sqrt_weight)[
            0
        ]

    changes = [fit_wls(unit != omitted) - fit_wls(unit >= 0) for omitted in np.unique(unit)]
    result = best_linear_projection(study, x[:, 1:])
    np.testing.assert_allclose(result["estimate"], fit_wls(unit >= 0))
    np.testing.assert_allclose(result["standard_error"], np.linalg.norm(changes, axis=0))


def test_projection_adds_missing_indicator_and_drops_collinear_term(trial, table):
    age = table["age"].mask(table.index % 10 == 0)
    result = best_linear_projection(trial, pd.DataFrame({"age": age, "months": 12 * age}))
    estimates = result.set_index("term")["estimate"]
    assert estimates["age"] == pytest.approx(0.2, abs=0.05)
    assert estimates.dropna().index.tolist() == ["(intercept)", "age", "age: (missing)"]


def test_effects_by_group_accepts_column_names_and_keeps_order(trial, table):
    named = evaluation.effects_by_group(trial, "size")
    assert named["group"].tolist() == ["S", "M", "L"]
    pd.testing.assert_frame_equal(named, evaluation.effects_by_group(trial, table["size"]))
    crossed = evaluation.effects_by_group(trial, ["size", "age"])
    assert [label[:3] for label in crossed["group"][::4]] == ["S, ", "M, ", "L, "]
    assert crossed["rows"].to_numpy().reshape(3, 4).sum(axis=1).tolist() == named["rows"].tolist()
    with pytest.raises(ValueError, match="no column 'sise'; did you mean 'size'"):
        evaluation.effects_by_group(trial, "sise")
