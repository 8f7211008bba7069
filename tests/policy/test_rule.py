from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from lite_ext.estimators.arms import Prediction
from lite_ext.evaluation import Policy, Rule, policy_value
from lite_ext.inference.population import NO_OVERLAP
from lite_ext.policy.allocation import Cutoff, UpgradePath
from lite_ext.storage.policy_file import read_policy, write_policy
from tests.studies import replace_propensity

ARMS = ("none", "letter", "call")
COST = {"letter": 0.2, "call": 1.0}


def test_policy_assigns_arm_with_highest_net_gain():
    effects = np.array([[0.1, 0.9], [0.5, 1.2], [0.5, 1.4], [-1, -3]])
    assert Policy.fit(effects, ARMS, cost=COST).assignments.tolist() == [
        "none",
        "letter",
        "call",
        "none",
    ]
    minimizing = Policy.fit(effects, ARMS, cost=COST, higher_is_better=False)
    assert minimizing.assignments.tolist() == ["none", "none", "none", "call"]


@given(st.integers(0, 99), st.floats(0, 60), st.booleans())
def test_policy_respects_budget_and_is_within_one_row_of_lp_optimum(seed, budget, tied):
    effects = np.random.default_rng(seed).normal(1, 1, (80, 2)).round(0 if tied else 9)
    codes = Policy.fit(effects, ARMS, cost=COST, budget=budget).codes
    cost = np.array([0, 0.2, 1.0])
    gains = np.column_stack([np.zeros(80), effects]) - cost
    relaxed = optimize.linprog(
        -gains.ravel(), [np.tile(cost, 80)], [budget], np.kron(np.eye(80), np.ones(3)), np.ones(80)
    )
    assert cost[codes].sum() <= budget + 1e-9
    assert gains[np.arange(80), codes].sum() >= -relaxed.fun - gains.max() - 1e-9


@pytest.mark.parametrize("budget", [30, 0.3])
def test_budget_without_costs_is_row_count_or_fraction(budget):
    policy = Policy.fit(np.arange(1.0, 101), (0, 1), budget=budget)
    assert policy.assignments.tolist() == [0] * 70 + [1] * 30


def test_policy_breaks_ties_independently_of_row_order():
    treated = Policy.fit(np.ones(1000), (0, 1), cost=0.1, budget=30).assignments
    assert treated.sum() == 300
    assert 120 < treated[:500].sum() < 180


@given(st.integers(0, 99), st.floats(0, 60), st.integers(1, 80))
def test_allocation_is_independent_of_batch_size(seed, budget, batch_size):
    gains = np.random.default_rng(seed).normal(1, 1, (80, 3)).round()
    spend = np.array([0, 0.2, 1.0])
    full_path = UpgradePath.from_gains(gains, spend)
    batches = [
        UpgradePath.from_gains(gains[start : start + batch_size], spend, start)
        for start in range(0, 80, batch_size)
    ]
    cutoff = Cutoff.from_budget(budget, lambda: batches)
    np.testing.assert_array_equal(
        np.concatenate([batch.choose_options(cutoff) for batch in batches]),
        full_path.choose_options(Cutoff.from_budget(budget, lambda: [full_path])),
    )


def test_policy_exhausts_budget_despite_rounding_of_costs():
    effects = np.random.default_rng(0).integers(1, 4, 300_000)
    assert Policy.fit(effects, (0, 1), cost=0.07, budget=17_500).codes.sum() == 250_000


def test_assign_tolerates_rounding_errors_at_cutoff():
    effects = np.arange(1.0, 11)
    policy = Policy.fit(effects, (0, 1), budget=3)
    assert [policy.assign(effects + error).sum() for error in (-1e-5, 1e-5)] == [3, 3]


def test_to_probabilities_splits_budget_among_tied_rows():
    path = UpgradePath.from_gains(np.array([[0, 3.0], [0, 2], [0, 2], [0, -1]]), np.array([0, 1.0]))
    np.testing.assert_allclose(path.to_probabilities(0.375)[:, 1], [1, 0.25, 0.25, 0])
    np.testing.assert_allclose(path.to_probabilities(None)[:, 1], [1, 1, 1, 0])


@pytest.mark.parametrize(("mode", "arms"), [("average", [0, 1, 0]), ("undecided", [0, 0, 0])])
def test_from_rule_ignores_predictions_of_extrapolated_rows(mode, arms):
    rule = Rule((0, 1), True, (0, 0), None, without_overlap=mode, average=(1.0,))
    effects = np.array([[-1.0], [-1], [5]])
    outside = {NO_OVERLAP: np.array([False, True, False]), 4: np.array([False, False, True])}
    assert (
        Policy.from_rule(
            rule, Prediction(effects, effects, effects, outside).actions
        ).assignments.tolist()
        == arms
    )


def test_saved_rule_assigns_rows_one_by_one(tmp_path):
    effects = np.random.default_rng(0).normal(1, 1, (50, 2))
    policy = Policy.fit(effects, ARMS, cost=COST, budget=8)
    write_policy(vars(policy.rule), {}, tmp_path / "policy.json")
    loaded = replace(policy, rule=Rule(**read_policy(tmp_path / "policy.json")[0]))
    assert [loaded.assign(row[None])[0] for row in effects] == policy.assignments.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 9}', "newer release"),
        ('{"version": 3}', "no key 'actions'"),
        ("[1", "damaged"),
    ],
)
def test_read_policy_rejects_damaged_or_newer_file(tmp_path, text, message):
    (tmp_path / "policy.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_policy(tmp_path / "policy.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": {"letter": 1}}, "cost is missing for 'call'"),
        ({"cost": COST | {"cal": 1}}, "names 'cal'"),
        ({"cost": -1}, "at least 0"),
        ({"budget": np.nan}, "finite"),
        ({"cost": COST | {"none": 0.1}, "budget": 0.3}, "even the cheapest arm costs 0.4"),
    ],
)
def test_policy_fit_rejects_invalid_cost_or_budget(options, message):
    with pytest.raises(ValueError, match=message):
        Policy.fit(np.ones((4, 2)), ARMS, **options)


def test_policy_value_is_net_gain_over_control(study_from_scores):
    effects = np.tile([3.0, -1.0], 50)
    policy = Policy.fit(effects, (0, 1), cost=0.5, budget=25)
    value = policy_value(study_from_scores(effects), policy).set_index("rule")
    assert value["estimate"].to_dict() == {
        "policy": 1.25,
        "random": 0.25,
        "everybody": 0.5,
        "nobody": 0,
    }
    assert value["lead"].tolist() == [0, 1, 0.75, 1.25]
    assert value["affordable"].tolist() == [True, True, False, True]


def test_policy_value_covers_true_value(data, study):
    policy = Policy.fit(data.effect, study.arms, cost=1)
    targeted, random, *_ = policy_value(study, policy, level=0.99).itertuples()
    assert targeted.low < np.maximum(data.effect - 1, 0).mean() < targeted.high
    assert random.lead_low > 0


def test_policy_value_is_imprecise_when_assigned_arm_is_unobserved(study):
    unobserved = (study.arm == 0) & (study.propensity[:, 1] < 0.2)
    propensity = np.where(unobserved[:, None], [0.9995, 0.0005], study.propensity)
    policy = Policy.fit(unobserved, study.arms)
    value = policy_value(replace_propensity(study, propensity), policy).iloc[0]
    assert value.low < 0 < value.high


def test_policy_value_rejects_mismatched_row_count(study):
    with pytest.raises(ValueError, match="policy is for 3 rows"):
        policy_value(study, Policy.fit(np.ones(3), study.arms))


@pytest.mark.parametrize("sign", [1, -1])
def test_rows_without_overlap_are_treated_only_if_gain_is_probable(sign):
    rule = Rule((0, 1), sign > 0, (0, 0.2), without_overlap="bound")
    effects, margins = sign * np.ones((3, 1)), np.array([[1.1], [1.3], [1.3]])
    outside = {NO_OVERLAP: np.array([True, True, False])}
    prediction = Prediction(effects, effects - margins, effects + margins, outside)
    assert Policy.from_rule(rule, prediction.actions).assignments.tolist() == [1, 0, 1]
