"""A policy in use: saved, served one row at a time, costed per row, and evaluated later."""

import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lite_ext import LITE, LITEDose, analyze, load_policy

COVARIATES = ["age", "member", "city", "score"]
RELEASED = Path(__file__).parents[1] / "cli" / "released"


def draw_customers(row_count=1500, seed=0, is_targeted=True):
    """The effect is 3 for members and 0 for the others, or else 1 for all."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": [f"c{seed}-{i}" for i in range(row_count)],
            "age": rng.uniform(20, 70, row_count).round(1),
            "member": rng.choice(["yes", "no"], row_count),
            "city": rng.choice(["Lima", "Oslo", "Pune"], row_count),
            "score": rng.normal(size=row_count),
            "coupon": rng.choice([0.2, 5.0], row_count),
            "t": rng.integers(2, size=row_count),
            "dose": rng.uniform(0, 2, row_count),
        }
    )
    table["effect"] = 3.0 * (table.member == "yes") if is_targeted else 1.0
    table["noise"] = table.age / 20 + rng.normal(size=row_count)
    return table.assign(y=table.noise + table.effect * table.t)


def draw_doses(**settings):
    return draw_customers(**settings).assign(y=lambda x: x.noise + x.effect * x.dose)


def analyze_customers(table, *, is_dose=False, **options):
    roles = {"treatment": "t", "propensity": 0.5, "estimator": LITE(max_steps=100)}
    if is_dose:
        roles = {"dose": "dose", "estimator": LITEDose(max_steps=100)}
    return analyze(table, outcome="y", **{"covariates": COVARIATES} | roles | options)


@pytest.fixture(scope="module")
def targeted():
    return analyze_customers(draw_customers(), cost=1)


@pytest.fixture(scope="module", params=[None, "id"], ids=["no row_id", "row_id"])
def random_policy(request):
    table = draw_customers(is_targeted=False)
    analysis = analyze_customers(table, budget=0.375, row_id=request.param)
    assert not analysis.policy.rule.targeted
    return analysis


@pytest.mark.parametrize("is_dose", [False, True], ids=["arms", "dose"])
def test_saved_policy_reproduces_recommendations(is_dose, tmp_path):
    table = draw_doses() if is_dose else draw_customers()
    analysis = analyze_customers(table, is_dose=is_dose, cost="coupon", budget=700, row_id="id")
    analysis.save(tmp_path / "results")
    with pytest.raises(FileExistsError):
        analysis.save(tmp_path / "results")
    policy, new = load_policy(tmp_path / "results"), draw_customers(300, seed=1)
    for budget in None, 150:
        np.testing.assert_array_equal(
            policy.recommend(new, budget), analysis.recommend(new, budget)
        )
    scored = pd.read_csv(tmp_path / "results" / "effects.csv")
    np.testing.assert_allclose(scored.iloc[:, -2], analysis.policy.assignments)
    assert scored.id.tolist() == table.id.tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["arms-1", "arms-2", "doses-2"])
def test_load_policy_opens_released_directory(name):
    expected = pd.read_csv(RELEASED / name / "scored.csv")
    actual = pd.Series(load_policy(RELEASED / name).recommend(expected))
    column = expected.filter(like="recommended").iloc[:, 0]
    assert column[:-1].fillna(-1).tolist() == actual[:-1].fillna(-1).tolist()  # The last is a tie.


def test_evaluate_reads_roles_of_earlier_release_from_its_summary(targeted, tmp_path):
    targeted.save(tmp_path)
    path = tmp_path / "policy.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"study": None}))
    later = draw_customers(seed=1)
    assert load_policy(tmp_path).evaluate(later, 0.5) == targeted.deployed.evaluate(later, 0.5)
    directory = shutil.copytree(RELEASED / "arms-2", tmp_path / "old")
    with pytest.raises(ValueError, match=r"needs its summary\.json"):
        load_policy(directory).evaluate(later)


def test_random_arm_is_independent_of_position_and_batch(random_policy):
    new = draw_customers(200, seed=1)
    together = random_policy.recommend(new)
    assert together.mean() == pytest.approx(0.375, abs=0.1)
    assert [random_policy.recommend(new[i : i + 1])[0] for i in range(200)] == together.tolist()
    np.testing.assert_array_equal(random_policy.recommend(new[::-1]), together[::-1])
    assert (random_policy.recommend(draw_customers(200, seed=2)) != together).any()
    assert random_policy.recommend(new, budget=50).sum() == 50


def test_random_arm_follows_row_id_when_covariates_change(random_policy):
    new = draw_customers(200, seed=1)
    is_same = random_policy.recommend(new) == random_policy.recommend(new.assign(age=new.age + 1))
    assert is_same.all() == (random_policy.policy.rule.row_id is not None)


def test_budget_is_filled_among_identical_rows_and_recommend_warns():
    table = draw_customers(is_targeted=False)
    analysis = analyze_customers(table, covariates=["member"], budget=400)
    assert analysis.policy.assignments.sum() == 400
    with pytest.warns(UserWarning, match="identical covariates.*row_id"):
        assert analysis.recommend(draw_customers(seed=1)).sum() == pytest.approx(400, abs=60)


@pytest.mark.filterwarnings("ignore:the budget ends among")
def test_saved_policy_divides_identical_rows_as_analysis_does(tmp_path):
    analysis = analyze_customers(draw_customers(), effect_modifiers=["member"], budget=0.25)
    analysis.save(tmp_path)
    recommended = load_policy(tmp_path).recommend(new := draw_customers(seed=1))
    assert recommended.mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(recommended, analysis.recommend(new))


def test_tree_matches_policy_whose_budget_ends_in_tied_group():
    analysis = analyze_customers(draw_customers(), effect_modifiers=["member"], budget=0.25)
    policy = analysis.summary()["policy"]
    assert policy["tree"]["estimate"] == pytest.approx(policy["total_gain"]["estimate"], rel=0.1)


def test_arm_of_row_with_missing_value_is_independent_of_batch():
    table = draw_customers().assign(member=lambda x: (x.member == "yes").mask(x.index % 10 == 0))
    analysis = analyze_customers(table.astype({"member": float}), cost=0.5)
    new = draw_customers(30, seed=1).assign(member=np.nan)
    with pytest.warns(UserWarning, match="'member' has shifted"):
        together = analysis.recommend(new)
    assert together.any()
    np.testing.assert_array_equal(together, [analysis.recommend(new[i:][:1])[0] for i in range(30)])


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_effect_modifiers_keep_overlap_of_all_covariates():
    table = draw_customers()
    table["t"] = 1 * (np.random.default_rng(1).random(len(table)) < expit(5 * table.score))
    table["y"] = table.noise + table.effect * table.t
    analysis = analyze_customers(table, propensity=None, effect_modifiers=["member"])
    assert not analysis.comparable[table.score.abs() > 1.5].any()
    assert analysis.summary()["policy"]["extrapolated_rows"] > 500


def test_save_writes_index_and_any_column_type_as_readable_text(tmp_path):
    table = draw_customers(300)[["y", "t", "age"]].set_axis(range(3), axis=1).rename_axis("key")
    table[3] = pd.cut(table[2], [0, 50, 100])
    table[4], table[5] = pd.Period("2020-02"), pd.Categorical([1, "a"] * 150)
    settings = {"outcome": 0, "treatment": 1, "estimator": LITE(max_steps=20)}
    analyze(table, covariates=[2, 3], **settings).save(tmp_path)
    saved = pd.read_csv(tmp_path / "effects.csv")
    assert list(saved.key) == list(table.index)
    assert (set(saved["3"]), set(saved["4"])) == ({"(0, 50]", "(50, 100]"}, {"2020-02"})


@pytest.mark.filterwarnings("ignore:the distribution")
@pytest.mark.parametrize(
    "change", [{"score": np.nan}, {"score": -999}, {"age": 9999}, {"city": "Lima (Peru)"}]
)
def test_unused_column_does_not_change_decision(targeted, change):
    new = draw_customers(200, seed=1)
    np.testing.assert_array_equal(targeted.recommend(new.assign(**change)), new.member == "yes")


def test_blank_decisive_column_leaves_rows_undecided(targeted):
    with pytest.warns(UserWarning, match="15 rows are undecided.*'member'"):
        assert not targeted.recommend(draw_customers(15, seed=1).assign(member=None)).any()


@pytest.mark.parametrize("words", [("Yes", "No"), (True, False), ("TRUE", "FALSE"), ("Y", "N")])
def test_other_spellings_of_yes_and_no_give_same_decision(targeted, words):
    new = draw_customers(200, seed=1)
    respelt = new.assign(member=new.member.map(dict(zip(("yes", "no"), words, strict=True))))
    np.testing.assert_array_equal(targeted.recommend(respelt), targeted.recommend(new))


@pytest.mark.parametrize(
    "change", [{"score": 0.3}, {"score": lambda x: x.score / 100}, {"city": "Oslo"}]
)
def test_recommend_names_shifted_column(targeted, change):
    with pytest.warns(UserWarning, match=f"distribution of '{next(iter(change))}'") as record:
        targeted.recommend(draw_customers(200, seed=1).assign(**change))
    assert len(record) == 1


def test_fresh_samples_seldom_raise_drift_warning(targeted):
    with warnings.catch_warnings(record=True, action="always") as record:
        for seed in range(1, 61):
            targeted.recommend(draw_customers((25, 100, 1000)[seed % 3], seed))
    assert len(record) <= 2


def test_budget_goes_by_benefit_over_each_rows_cost():
    table = draw_customers()
    analysis = analyze_customers(table, cost="coupon", budget=60)
    treated = analysis.policy.assignments == 1
    assert treated.sum() == 300
    assert ((table.coupon < 1) & (table.member == "yes"))[treated].all()
    policy = analysis.summary()["policy"]
    assert policy["spend"] == pytest.approx(60)
    assert policy["total_gain"]["low"] < 300 * 2.8 < policy["total_gain"]["high"]


def test_costs_can_change_at_scoring(targeted):
    new = draw_customers(200, seed=1)
    expected = (new.member == "yes") & (new.coupon < 1)
    np.testing.assert_array_equal(targeted.recommend(new, cost="coupon")[expected], 1)
    assert not targeted.recommend(new, cost="coupon")[new.coupon > 1].any()
    assert not targeted.recommend(new, cost=4).any()


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"cost": "coupon"}, {"coupon": lambda x: -x.coupon}, "cost 'coupon' is negative"),
        ({"cost": {1: "coupon"}}, {"coupon": np.nan}, "cost 'coupon' is missing"),
        ({"cost": "cupon"}, {}, "did you mean 'coupon'"),
        ({"effect_modifiers": ["coupon"]}, {}, "effect modifier 'coupon' is not a covariate"),
        ({"row_id": "id"}, {"id": None}, "row_id 'id' is missing"),
    ],
)
def test_analyze_names_cause_of_invalid_option(options, change, message):
    with pytest.raises(ValueError, match=message):
        analyze_customers(draw_customers().assign(**change), **options)


@pytest.mark.parametrize("is_dose", [False, True], ids=["arms", "dose"])
def test_effect_modifiers_alone_decide_while_all_covariates_adjust(is_dose, tmp_path):
    """`score` confounds, and also modifies the effect, which the model must average over."""
    table, rng = draw_customers(3000), np.random.default_rng(1)
    amount = rng.random(3000) < expit(table.score)
    amount = table.dose + np.tanh(table.score) / 2 if is_dose else 1 * amount
    table = table.assign(t=amount, dose=amount)
    table["y"] = table.noise + 2 * table.score + amount * (table.effect + table.score / 2)
    options = {} if is_dose else {"propensity": None}
    analysis = analyze_customers(
        table, is_dose=is_dose, effect_modifiers=["member", "age"], cost=1.5, **options
    )
    assert np.sqrt(np.mean((analysis.effects - table.effect) ** 2)) < 0.3
    analysis.save(tmp_path)
    new = draw_customers(200, seed=2)[["age", "member"]]
    np.testing.assert_array_equal(load_policy(tmp_path).recommend(new) > 0.9, new.member == "yes")


def test_evaluate_covers_gain_beside_promise_and_simple_rule(targeted):
    """The later study's effect is half of the first one's."""
    later = draw_customers(3000, seed=1).assign(y=lambda x: x.noise + x.effect * x.t / 2)
    evaluation = targeted.deployed.evaluate(later, propensity=0.5)
    assert evaluation.low < 0.25 < evaluation.high < evaluation.promised.low < 1
    assert evaluation.simple_rule.low < -0.25 < evaluation.simple_rule.high
    assert evaluation.lead.low < 0.5 < evaluation.lead.high


def test_evaluate_covers_gain_of_dose_policy():
    analysis, later = analyze_customers(draw_doses(), is_dose=True, cost=1), draw_doses(seed=1)
    truth = np.mean((later.effect - 1) * (analysis.recommend(later) - later.dose))
    evaluation = analysis.deployed.evaluate(later)
    assert evaluation.low < truth < evaluation.high < evaluation.low + 0.5


@pytest.mark.parametrize("arms", [lambda x: x.t * 2, 1])
def test_evaluate_rejects_study_with_other_arms(targeted, arms):
    with pytest.raises(ValueError, match="later study has the arms"):
        targeted.deployed.evaluate(draw_customers(seed=1).assign(t=arms))


def test_evaluate_rejects_study_with_other_doses():
    policy, later = analyze_customers(draw_doses(), is_dose=True).deployed, draw_doses(seed=1)
    for factor in 0.5, 2:
        with pytest.raises(ValueError, match="throughout the policy's range"):
            policy.evaluate(later.assign(dose=factor * later.dose))


def test_tied_group_is_divided_alike_after_rounding_error():
    options = {"effect_modifiers": ["member"], "budget": 0.25, "row_id": "id"}
    policy, new = analyze_customers(draw_customers(), **options).deployed, draw_customers(seed=1)
    expected = policy.recommend(new)
    assert expected.mean() == pytest.approx(0.25, abs=0.04)
    for factor in 1 - 1e-6, 1 + 1e-6:
        shifted = replace(policy, rule=replace(policy.rule, price=factor * policy.rule.price))
        np.testing.assert_array_equal(shifted.recommend(new), expected)


def test_sorted_batches_of_unequal_size_show_no_drift(targeted):
    monitor, table = targeted.deployed.create_drift_monitor(), draw_customers(44_000, seed=1)
    table = table.sort_values("age")
    for batch in table[:40_000], table[40_000:]:
        monitor.add_batch(batch)
    assert list(monitor.iter_shifts()) == []
