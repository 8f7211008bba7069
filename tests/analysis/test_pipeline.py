import json

import numpy as np
import pandas as pd
import pytest

from lite_ext import LITE, OverlapWarning, evaluation
from tests.studies import COVARIATES, run_analysis, run_quick_analysis, simulate_table

NO_EVIDENCE = "no evidence that effects differ"


@pytest.fixture(scope="module")
def table():
    return simulate_table(effect="linear", random_state=1)


@pytest.fixture(scope="module")
def analysis(table):
    return run_analysis(table, cost=1)


def test_analyze_finds_average_effect_modifiers_and_targeting_gain(analysis):
    summary = analysis.summary()
    (average,) = summary["average_effect"]
    assert average["low"] < 1 < average["high"]
    assert summary["heterogeneity"]["verdict"] == "effects differ"
    assert [group["covariate"] for group in summary["heterogeneity"]["groups"]] == ["x0", "x1"]
    assert "targeting pays" in analysis.verdict()
    np.testing.assert_array_equal(analysis.policy.assignments, analysis.effects > 1)


def test_summary_is_strict_json_and_a_copy(analysis):
    summary = analysis.summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    summary["overlap"].clear()
    assert analysis.summary()["overlap"]


def test_analyze_is_reproducible_and_leaves_global_rng_unchanged(table):
    np.random.seed(0)  # noqa: NPY002
    estimator = LITE(n_members=2, max_steps=200)
    first, second = (
        run_quick_analysis(table, estimator=estimator, random_state=3) for _ in range(2)
    )
    assert first.summary() == second.summary()
    assert first.summary()["heterogeneity"]["verdict"] == "effects differ"
    np.testing.assert_array_equal(first.model.predict(table[COVARIATES]), first.effects)
    assert np.random.rand() == np.random.RandomState(0).rand()  # noqa: NPY002


def test_average_effect_agrees_across_model_summary_and_study(table, analysis):
    expected = LITE().fit(table[COVARIATES], table["y"], table["arm"]).average_effect()
    assert analysis.model.average_effect() == expected
    (reported,) = analysis.summary()["average_effect"]
    for row in reported, evaluation.average_effect(analysis.study).iloc[0]:
        assert (row["estimate"], row["low"], row["high"]) == pytest.approx(expected, rel=1e-12)


def test_evaluation_rejects_in_sample_predictions(analysis):
    with pytest.raises(ValueError, match=r"analysis\.held_out"):
        evaluation.rate(analysis.study, analysis.effects)
    with pytest.raises(ValueError, match=r"analysis\.held_out"):
        evaluation.policy_value(analysis.study, analysis.policy)
    (expected,) = analysis.summary()["heterogeneity"]["rate"]
    actual = evaluation.rate(analysis.held_out.study, analysis.held_out.effects)
    assert actual["estimate"][0] == pytest.approx(expected["estimate"], rel=1e-12)


@pytest.mark.parametrize("effect", ["constant", "zero"])
def test_analyze_finds_no_heterogeneity_in_constant_effects(effect):
    summary = run_analysis(simulate_table(400, effect=effect)).summary()
    assert summary["heterogeneity"]["verdict"] == NO_EVIDENCE


def test_lower_is_better_equals_negated_outcome(table, analysis):
    negated = run_analysis(table.assign(y=-table["y"]), cost=1, higher_is_better=False)
    np.testing.assert_array_equal(negated.policy.assignments, analysis.policy.assignments)
    values = [result.summary()["policy"]["value"][0]["estimate"] for result in (negated, analysis)]
    assert values[0] == pytest.approx(values[1])


def test_analyze_accepts_per_arm_costs_and_propensities():
    table = simulate_table(n_arms=3, selection=0).assign(propensity=1 / 3)
    table["arm"] = np.array(["none", "letter", "call"])[table["arm"]]
    analysis = run_quick_analysis(
        table,
        control="none",
        propensity={"letter": "propensity", "call": 1 / 3},
        cost={"letter": 0.1, "call": 0.5},
        budget=50,
    )
    np.testing.assert_allclose(analysis.study.propensity, 1 / 3)
    assignments = pd.Series(analysis.policy.assignments)
    assert 49.5 <= assignments.map({"none": 0, "letter": 0.1, "call": 0.5}).sum() <= 50 + 1e-9
    assert "drawn at random" in analysis.verdict()


def test_analyze_gives_same_verdict_for_polars(table, analysis):
    polars = pytest.importorskip("polars")
    assert run_analysis(polars.from_pandas(table), cost=1).verdict() == analysis.verdict()


def test_analyze_excludes_single_arm_subgroup_from_average():
    table = simulate_table(effect="constant", selection=0)
    table["x4"] = table.index < 300
    table.loc[table["x4"], "arm"] = 1
    table.loc[table["x4"], "y"] += 50
    with pytest.warns(OverlapWarning, match="300 of 1,500 rows"):
        analysis = run_quick_analysis(table)
    summary = analysis.summary()
    assert analysis.verdict().startswith("Poor overlap")
    assert "300 of 1,500 rows" in analysis.verdict()
    np.testing.assert_array_equal(analysis.comparable, ~table["x4"])
    assert summary["average_effect"] is None
    for (row,) in summary["effect_on_comparable"], summary["effect_on_treated"]:
        assert row["estimate"] == pytest.approx(1, abs=0.4)


def test_analyze_reports_average_for_small_known_propensities():
    rng = np.random.default_rng(0)
    table = simulate_table(10_000, effect="zero")
    table["propensity"] = np.where(table["x0"] > 1, 0.03, 0.5)
    table["arm"] = rng.binomial(1, table["propensity"])
    (average,) = run_quick_analysis(table, propensity="propensity").summary()["average_effect"]
    assert abs(average["estimate"]) < 3 * average["standard_error"] < 0.15


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"outcome": "Y"}, "no column 'Y'; did you mean 'y'"),
        ({}, {"outcome": "arm"}, "both outcome and treatment"),
        ({}, {"covariates": ["x0", "y"]}, "outcome 'y' is among the covariates"),
        ({}, {"secondary": ["x0"]}, "both history and secondary"),
        ({}, {"propensity": 0.1}, "implies about 1,350 rows in the arm 0"),
        ({}, {"cost": -1}, "cost must be"),
        ({"arm": lambda t: t["arm"].mask(t.index < 3, 2)}, {}, "the arm 2 has 3 usable rows"),
        ({"y": lambda t: t["y"].mask(t.index == 7)}, {}, "outcome 'y' is missing in 1 of"),
        ({"x0": lambda t: 5 * t["arm"] + t["x0"] / 9}, {}, "the arms do not overlap"),
    ],
)
def test_analyze_rejects_invalid_input(table, change, options, message):
    with pytest.raises(ValueError, match=message):
        run_quick_analysis(table.assign(**change), **options)


@pytest.fixture(scope="module")
def history_and_trial():
    """The effect on the surrogate `early` is 1, and y = 2 * early + noise, so the ATE is 2."""
    rng = np.random.default_rng(0)
    table = simulate_table(3000, effect="constant", selection=0).rename(columns={"y": "early"})
    table["y"] = 2 * table["early"] + rng.normal(size=3000)
    return table[:2400].query("arm == 0").drop(columns="arm"), table[2400:]


def run_surrogate_analysis(history, trial):
    return run_analysis(trial, history=history, secondary=["early"])


def test_surrogate_report_states_surrogacy_assumption(history_and_trial, tmp_path):
    history, trial = history_and_trial
    analysis = run_surrogate_analysis(history, trial.drop(columns="y"))
    (average,) = analysis.summary()["average_effect"]
    assert (average["estimate"], average["low"], average["high"]) == analysis.model.average_effect()
    assert average["estimate"] == pytest.approx(2, abs=0.6)
    assert analysis.verdict().startswith("These effects are predicted")
    assert "affects y only through early" in analysis.verdict()
    analysis.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8").lower()
    assert all(check.name.lower() in page for check in analysis.model.checks_)


def test_verdict_omits_failed_surrogacy_check_that_estimate_corrects(history_and_trial):
    history, trial = history_and_trial
    analysis = run_surrogate_analysis(history, trial.assign(y=trial["y"] - 4 * trial["arm"]))
    assert "Failed check" not in analysis.verdict()
    assert analysis.model.checks_[3].passed is False
    assert analysis.summary()["average_effect"][0]["estimate"] == pytest.approx(-2, abs=0.7)


def test_analyze_reproduces_hillstrom_effects(data_directory):
    table = pd.read_csv(data_directory / "hillstrom/hillstrom.csv")
    summary = run_analysis(
        table,
        outcome="visit",
        treatment="segment",
        control="No E-Mail",
        covariates=table.columns[:8],
        propensity=1 / 3,
    ).summary()
    estimates = [row["estimate"] for row in summary["average_effect"]]
    assert estimates == pytest.approx([0.077, 0.045], abs=0.002)
    by_womens = next(g for g in summary["heterogeneity"]["groups"] if g["arm"] == "Womens E-Mail")
    assert by_womens["covariate"] == "womens"
    assert [row["estimate"] for row in by_womens["effects"]] == pytest.approx(
        [0.011, 0.073], abs=0.003
    )


@pytest.mark.filterwarnings("ignore:Poor overlap")
def test_analyze_reports_poor_overlap_on_lalonde(data_directory):
    trial, survey = (
        pd.read_csv(data_directory / f"lalonde/{name}.csv") for name in ("nsw_dw", "cps_controls")
    )
    table = pd.concat([trial[trial["treat"] == 1], survey])
    analysis = run_analysis(
        table, outcome="re78", treatment="treat", covariates=table.columns[2:-1]
    )
    assert analysis.verdict().startswith("Poor overlap")
    assert analysis.summary()["average_effect"] is None
    (row,) = analysis.summary()["effect_on_treated"]
    assert row["low"] < 1794 < row["high"] < row["low"] + 4000


def test_budget_goes_to_extrapolated_rows_only_for_clear_gain_under_poor_overlap():
    with pytest.warns(OverlapWarning):
        analysis = run_quick_analysis(simulate_table(effect="linear", selection=4), budget=150)
    treated = analysis.policy.assignments == 1
    low = analysis.model.effect_interval(analysis.study.covariates.table, 0.8)[0]
    assert treated.sum() == 150
    assert low[treated & ~analysis.comparable].min() + 1e-3 >= analysis.policy.rule.price > 0
    assert analysis.summary()["policy"]["budget"] == pytest.approx(150)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [("a.csv", {}, "read the file"), (None, {"treatment": ["arm"]}, "one column")],
)
def test_analyze_rejects_path_or_treatment_list(table, source, options, message):
    with pytest.raises(TypeError, match=message):
        run_quick_analysis(source or table, **options)
