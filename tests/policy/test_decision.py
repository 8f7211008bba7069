"""`choose_policy` and `evaluate_policy`, on given effect predictions so that nothing is trained."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lite_ext.estimators.base import ActionEffects
from lite_ext.evaluation import Policy, Rule, Study, compare_arms
from lite_ext.policy.decision import HeldOut, choose_policy, evaluate_policy

N_ROWS = 4000


def decide_and_evaluate(study, effects, cost=None, budget=None):
    rule = Rule.from_arms(study.arms, cost, True).set_budget(budget, len(study))
    cross_fitted = HeldOut(study, np.reshape(effects, (len(study), -1)))
    policy = choose_policy(rule, study, ActionEffects(cross_fitted.effects), cross_fitted, [])
    return policy, evaluate_policy(policy, study, cross_fitted, 0.95)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "noise": rng.normal(size=N_ROWS),
            "age": np.where(rng.random(N_ROWS) < 0.1, np.nan, rng.integers(20, 60, N_ROWS)),
            "city": rng.choice(["Lima", "Oslo", "Pune"], N_ROWS),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(3, size=N_ROWS), "D"),
        }
    )


def simulate_trial(table, effects):
    rng = np.random.default_rng(1)
    outcomes = np.column_stack([np.zeros(N_ROWS), effects])
    arm, probability = rng.integers(outcomes.shape[1], size=N_ROWS), 1 / outcomes.shape[1]
    y = outcomes[np.arange(N_ROWS), arm] + rng.normal(size=N_ROWS)
    return Study.fit(table, y, arm, propensity=np.full(outcomes.shape[1], probability))


@pytest.fixture(scope="module")
def homogeneous_study(table):
    return simulate_trial(table, np.tile([1.0, 0.5], (N_ROWS, 1)))


def test_choose_policy_ignores_noise_in_near_constant_predictions(homogeneous_study):
    predictions = np.random.default_rng(0).normal([1, 0.98], 0.03, (2, N_ROWS, 2))
    (first, summary), (second, _) = (
        decide_and_evaluate(homogeneous_study, x, cost=0.1, budget=100) for x in predictions
    )
    np.testing.assert_array_equal(first.codes, second.codes)
    assert np.bincount(first.codes, minlength=3).tolist() == [3000, 1000, 0]
    assert summary["total_gain"]["estimate"] == pytest.approx(
        1000 * (homogeneous_study.average.estimate[0] - 0.1)
    )
    assert summary["without_budget"]["spend"] == pytest.approx(400)
    further = summary["without_budget"]["further_gain"]["estimate"]
    assert further == pytest.approx(3 * summary["total_gain"]["estimate"])
    assert summary["tree"] is summary["simple_rule"] is None


@pytest.mark.parametrize(("arm", "targeted"), [(0, True), (1, False)])
def test_choose_policy_needs_more_variation_to_target_inferior_arm(
    homogeneous_study, arm, targeted
):
    effects = np.tile([1.0, 0.5], (N_ROWS, 1))
    effects[:, arm] += 2 * homogeneous_study.average.standard_error[arm] * (-1) ** np.arange(N_ROWS)
    assert decide_and_evaluate(homogeneous_study, effects)[0].rule.targeted == targeted


@pytest.mark.parametrize("budget", [None, 1000])
def test_choose_policy_rejects_predictions_that_held_out_rows_contradict(table, budget):
    effects = 1 + table.noise.to_numpy()
    study = simulate_trial(table, effects)
    policy, summary = decide_and_evaluate(study, 2 - effects, budget=budget)
    assert not policy.rule.targeted
    assert policy.codes.sum() == (budget or N_ROWS)
    assert summary["total_gain"]["low"] < effects @ policy.codes < summary["total_gain"]["high"]


def test_untargeted_rule_spends_later_budget_in_predicted_order(table):
    effects = 3 + table.noise.to_numpy().clip(-2.5)
    policy, _ = decide_and_evaluate(simulate_trial(table, effects), 3 * (effects - 2))
    assert policy.codes.all()
    later = Policy.from_rule(policy.rule.set_budget(500, N_ROWS), policy.predicted)
    assert effects[later.codes == 1].min() > np.quantile(effects, 0.85)


def test_compare_arms_estimates_pairwise_contrasts(homogeneous_study):
    control, other = compare_arms(homogeneous_study, 1).itertuples()
    assert (control.arm, other.arm) == (0, 2)
    assert other.estimate == pytest.approx(-np.diff(homogeneous_study.average.estimate).item())
    assert 0.35 < other.low < 0.5 < other.high < 0.65


def test_evaluate_policy_avoids_winners_curse_among_null_arms(table):
    study, rng = simulate_trial(table, np.zeros((N_ROWS, 12))), np.random.default_rng(0)
    study = replace(study, outcomes=np.zeros((N_ROWS, 13)))
    reported_gains, max_estimates = [], []
    for _ in range(30):
        draw = replace(study, sample=replace(study.sample, y=rng.normal(size=N_ROWS)))
        reported_gains.append(
            decide_and_evaluate(draw, np.zeros((N_ROWS, 12)))[1]["total_gain"]["estimate"] / N_ROWS
        )
        max_estimates.append(draw.average.estimate.max())
    assert abs(np.mean(reported_gains)) < 0.5 * np.mean(max_estimates)
    assert min(reported_gains) >= 0


def test_evaluate_policy_covers_gain_and_tree_recovers_subgroup(table):
    responders = ((table.age > 39) & (table.city == "Oslo")) | (table.joined > "2020-01-02")
    effects = np.where(responders, 2.0, 0.0)
    policy, summary = decide_and_evaluate(simulate_trial(table, effects), effects, cost=0.5)
    np.testing.assert_array_equal(policy.codes, responders)
    assert summary["total_gain"]["low"] < 1.5 * responders.sum() < summary["total_gain"]["high"]
    assert summary["simple_rule"]["lead_low"] > 0
    assert summary["tree"]["estimate"] == pytest.approx(summary["total_gain"]["estimate"], rel=0.03)
    conditions = {
        (
            condition["covariate"],
            condition["relation"],
            condition["value"],
            condition["includes_missing"],
        )
        for leaf in summary["tree"]["leaves"]
        for condition in leaf["conditions"]
    }
    assert {("city", "is", "Oslo", False), ("joined", "above", "2020-01-02", False)} < conditions
    assert {name for name, *_, or_missing in conditions if or_missing} == {"age"}
    assert "noise" not in {name for name, *_ in conditions}


def test_gain_curve_matches_total_gain_and_tree_respects_budget(table):
    effects = 1 + table.noise.to_numpy()
    _, summary = decide_and_evaluate(simulate_trial(table, effects), effects, budget=500)
    curve = pd.DataFrame(summary["gain_curve"]).set_index("budget")
    assert curve.estimate[500] == pytest.approx(summary["total_gain"]["estimate"])
    best = np.r_[0, np.sort(effects)[::-1].cumsum()][curve.index.astype(int)]
    np.testing.assert_allclose(curve.estimate, best, rtol=0.1)
    assert curve.index[-1] == (effects > 0).sum()
    np.testing.assert_allclose(curve.simple_rule, curve.index * curve.simple_rule[500] / 500)
    treated = [
        leaf["share"] * part["share"]
        for leaf in summary["tree"]["leaves"]
        for part in leaf["arms"]
        if part["arm"]
    ]
    assert sum(treated) * N_ROWS == pytest.approx(500)
