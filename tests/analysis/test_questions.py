"""Uptake, missing outcomes, named groups and several outcomes, through `analyze`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lite_ext import evaluation
from lite_ext.inference.propensity import PropensityFit
from tests.studies import COVARIATES, run_quick_analysis

AGES = ["young", "middle", "old"]


def simulate_offers(n_rows=2400, seed=0):
    """Half of the rows are compliers. The effect of uptake is 1, 2 or 3, by age group."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n_rows, len(COVARIATES))), columns=COVARIATES)
    age, arm, latent = (
        rng.integers(3, size=n_rows),
        rng.integers(2, size=n_rows),
        rng.random(n_rows),
    )
    took = (latent > 0.8) | (latent > 0.3) & (arm == 1)
    y = 10 + 2 * table["x0"] + 3 * latent + took * (1 + age) + 0.5 * rng.normal(size=n_rows)
    return table.assign(
        age=pd.Categorical.from_codes(age, AGES, ordered=True),
        arm=arm,
        took=took,
        always_taker=latent > 0.8,
        y=y,
        bought=rng.random(n_rows) < 0.2 + 0.2 * arm,
        # Outcomes are missing most often in treated rows with a high x0.
        is_missing=rng.random(n_rows) < expit(-1.5 + arm * (1 + table["x0"])),
        school=np.arange(n_rows) // 20,
        weight=rng.uniform(0.5, 2, n_rows),
    )


def is_covering(row, truth):
    return row["low"] < truth < row["high"]


@pytest.fixture(scope="module")
def table():
    return simulate_offers()


@pytest.fixture(scope="module")
def analysis(table):
    design = {"weights": "weight", "clusters": "school"}
    return run_quick_analysis(table, outcome=["y", "bought"], took="took", by="age", **design)


@pytest.fixture(scope="module")
def incomplete_analysis(table):
    masked = table.assign(**table[["y", "bought"]].astype(float).mask(table["is_missing"]))
    with pytest.warns(UserWarning, match="More outcomes are missing in one arm"):
        return run_quick_analysis(
            masked, outcome=["y", "bought"], propensity=0.5, missing_outcomes="weight"
        )


def test_complier_effect_equals_wald_ratio(analysis):
    summary = analysis.summary()
    (itt,), (compliers,) = summary["average_effect"], summary["effect_on_compliers"]
    (uptake,) = summary["uptake"]["average_effect"]
    assert compliers.keys() == itt.keys()
    assert compliers["estimate"] == pytest.approx(itt["estimate"] / uptake["estimate"])
    assert is_covering(itt, 1)
    assert is_covering(uptake, 0.5)
    assert is_covering(compliers, 2)
    assert compliers["high"] - compliers["low"] < 0.8


def test_by_keeps_group_order_and_tests_differences(analysis):
    (by,) = analysis.summary()["by"]
    assert [row["group"] for row in by["effects"]] == AGES
    assert all(map(is_covering, by["effects"], [0.5, 1, 1.5]))
    assert all(map(is_covering, by["effect_on_compliers"], [1, 2, 3]))
    assert max(by[key][0]["equality_p_value"] for key in ("effects", "effect_on_compliers")) < 0.01
    assert not by["needs_adjusting"]


def test_additional_outcome_has_adjusted_means_and_risk_ratio(analysis):
    summary = analysis.summary()
    (other,) = summary["other_outcomes"]
    assert (summary["outcome"], other["outcome"], other["binary_outcome"]) == ("y", "bought", True)
    assert all(map(is_covering, other["adjusted_means"], [0.2, 0.4]))
    control, treated = (row["estimate"] for row in other["adjusted_means"])
    assert other["average_effect"][0]["estimate"] == pytest.approx(treated - control)
    assert other["relative_effect"][0]["estimate"] == pytest.approx(treated / control - 1)
    assert is_covering(other["relative_effect"][0], 1)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_additional_outcomes_reuse_propensity_and_leave_policy_unchanged(table, monkeypatch):
    single, fit, calls = run_quick_analysis(table[:400]), PropensityFit.fit, []
    monkeypatch.setattr(PropensityFit, "fit", lambda *args: calls.append(args) or fit(*args))
    multiple = run_quick_analysis(table[:400], outcome=["y", "bought"], took="took")
    assert len(calls) == 1
    np.testing.assert_array_equal(multiple.effects, single.effects)
    np.testing.assert_array_equal(multiple.policy.codes, single.policy.codes)


def test_complier_interval_is_unbounded_for_irrelevant_instrument(table):
    random_uptake = np.random.default_rng(1).random(400) < 0.5
    analysis = run_quick_analysis(table[:400].assign(took=random_uptake), took="took", by=["age"])
    summary = analysis.summary()
    for row in summary["effect_on_compliers"] + summary["by"][0]["effect_on_compliers"]:
        assert (row["low"], row["high"]) == (None, None)


def test_by_flags_post_treatment_column(table):
    masked = table[:600].assign(y=table["y"].mask(table["always_taker"]))
    analysis = run_quick_analysis(
        masked, by=["age", "took", "always_taker"], missing_outcomes="weight"
    )
    assert [by["needs_adjusting"] for by in analysis.summary()["by"]] == [False, True, True]
    assert "took predicts the arm or who is missing" in analysis.verdict()


def test_analyze_warns_about_low_observation_probability(table):
    masked = table[:600].assign(y=table["y"].mask(table["x1"] > 1))
    with pytest.warns(UserWarning, match="hardly ever observed"):
        run_quick_analysis(masked, missing_outcomes="weight")


def test_missing_outcome_weighting_removes_complete_case_bias(table, incomplete_analysis):
    complete_case_means = table[~table["is_missing"]].groupby("arm")["y"].mean()
    assert complete_case_means[1] - complete_case_means[0] < 0.5
    summary = incomplete_analysis.summary()
    (average,) = summary["average_effect"]
    assert is_covering(average, 1)
    assert average["high"] - average["low"] < 0.5
    assert incomplete_analysis.model.average_effect().estimate == average["estimate"]
    assert incomplete_analysis.effects.mean() == pytest.approx(1, abs=0.3)
    fractions = [row["share"] for row in summary["missing_outcomes"]]
    assert fractions == pytest.approx(table.groupby("arm")["is_missing"].mean().tolist())
    assert incomplete_analysis.verdict().startswith("More outcomes are missing in one arm")


def test_binary_outcome_with_missing_values_stays_binary(incomplete_analysis):
    (other,) = incomplete_analysis.summary()["other_outcomes"]
    assert other["binary_outcome"]
    assert is_covering(other["average_effect"][0], 0.2)


def test_missing_outcome_weighting_is_robust_to_wrong_outcome_model(incomplete_analysis):
    study = incomplete_analysis.study
    misspecified = replace(study, outcomes=np.full_like(study.outcomes, study.sample.y.mean()))
    assert evaluation.average_effect(misspecified)["estimate"][0] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {"y": lambda t: t["y"].mask(t["is_missing"])},
            {},
            "'y' is missing.*missing_outcomes=.weight",
        ),
        (
            {"y": lambda t: t["y"].mask(t["arm"] == 1)},
            {"missing_outcomes": "weight"},
            "the arm 1 has no known outcome",
        ),
        ({"y": np.nan}, {"missing_outcomes": "weight"}, "missing in every row"),
        ({}, {"missing_outcomes": "drop"}, "must be .error. or .weight., not 'drop'"),
        ({"took": lambda t: 2 * t["took"]}, {"took": "took"}, "neither 0 nor 1.*such as 2"),
        ({"took": 0}, {"took": "took"}, "'took' is 0 in every row"),
        ({}, {"took": "arm"}, "both treatment and took"),
        ({}, {"took": "took", "covariates": ["x0", "took"]}, "uptake 'took' is among the cov"),
        ({}, {"took": "took", "by": "took"}, "both took and by"),
        ({}, {"by": ["agee"]}, "did you mean 'age'"),
        ({}, {"outcome": ["y", "x1"]}, "outcome 'x1' is among the covariates"),
    ],
)
def test_analyze_rejects_invalid_uptake_or_outcome_arguments(table, change, options, message):
    with pytest.raises(ValueError, match=message):
        run_quick_analysis(table[:200].assign(**change), **options)
