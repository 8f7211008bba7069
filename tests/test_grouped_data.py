"""Default answers when categories, clusters or blocks are related to the treatment."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lite_ext import LITE, OverlapWarning, analyze
from lite_ext.evaluation import Study
from tests import cases


def is_covered(row, truth):
    return row["low"] <= truth <= row["high"]


def count_covered(make_case, draw_count):
    count = 0
    for seed in range(draw_count):
        case = make_case(seed)
        table, options = case.table, case.options
        clusters = table.get(options.get("clusters"))
        study = Study.fit(table[options["covariates"]], table.y, table.t, clusters=clusters)
        _, low, high = study.average.compute_interval()
        count += low <= case.effect.mean() <= high
    return count


def make_varying_stores(seed, n=3000):
    """The stores that treat more have larger effects, and many treat nobody."""
    rng = np.random.default_rng(seed)
    store, x = rng.integers(300, size=n), cases.draw_covariates(rng, n)
    quality = rng.normal(size=300)[store]
    t = rng.random(n) < expit(quality - 1)
    y = x.x0 + quality + t * (1 + quality) + rng.normal(size=n)
    return cases.build_case(x.assign(store=store.astype(str)), t, y, 1 + quality)


def make_periodic_confounder_among_zip_codes(seed):
    case = cases.make_zip_codes(seed)
    rng, wave = np.random.default_rng(seed), np.sin(4 * case.table.x1)
    t = rng.random(len(wave)) < expit(2 * wave + case.table.t - 0.5)
    return case._replace(table=case.table.assign(t=1 * t, y=case.table.y + 2 * wave))


@pytest.mark.parametrize(
    "make_case",
    [
        cases.make_confounding_clusters,
        cases.make_zip_codes,
        make_varying_stores,
        make_periodic_confounder_among_zip_codes,
    ],
)
def test_average_effect_covers_with_confounding_groups(make_case):
    assert count_covered(make_case, 10) >= 8


@pytest.mark.parametrize("make_case", [cases.make_confounding_clusters, cases.make_zip_codes])
def test_analyze_finds_no_effect_of_group_confounding(make_case):
    case = make_case(11)
    analysis = analyze(case.table, **case.options)
    assert is_covered(analysis.summary()["average_effect"][0], 0)
    assert np.abs(analysis.effects).mean() < 0.2


@pytest.mark.parametrize(
    ("is_covariate", "role"), [(True, "clusters"), (False, "clusters"), (False, "strata")]
)
def test_dose_gain_covers_with_confounding_stores(is_covariate, role):
    case = cases.make_store_prices(11)
    covariates = ["x0", "x1", *["store"] * is_covariate]
    options = case.options | {"covariates": covariates, "clusters": None} | {role: "store"}
    analysis = analyze(case.table, **options)
    summary = analysis.summary()
    assert is_covered(summary["average_slope"], 0)
    saving = 0.1 * (case.table.t - analysis.policy.assignments).sum()
    assert is_covered(summary["policy"]["total_gain"], saving)


@pytest.fixture(scope="module")
def blocked_trial():
    """The effect is 1. Better schools treat more pupils."""
    rng = np.random.default_rng(0)
    school, table = rng.integers(30, size=1500), cases.draw_covariates(rng, 1500)
    quality = rng.normal(size=30)[school]
    t = rng.random(1500) < expit(quality)
    return table.assign(school=school, t=t, y=table.x0 + 2 * quality + t + rng.normal(size=1500))


def analyze_blocked(table, **options):
    defaults = {"covariates": ["x0", "x1"], "estimator": LITE(max_steps=100)}
    return analyze(table, outcome="y", treatment="t", **defaults | options)


@pytest.mark.parametrize("options", [{}, {"propensity": 0.5}, {"clusters": "school"}])
def test_strata_give_each_block_its_propensity(blocked_trial, options):
    analysis = analyze_blocked(blocked_trial, strata="school", **options)
    rates = blocked_trial.groupby("school").t.transform("mean")
    np.testing.assert_allclose(analysis.study.propensity[:, 1], rates)
    summary = analysis.summary()
    assert is_covered((summary["average_effect"] or summary["effect_on_comparable"])[0], 1)
    assert "at random within the 30 strata in school" in analysis.verdict()


def test_pooled_propensity_of_blocked_trial_names_strata(blocked_trial):
    with pytest.warns(UserWarning, match="'school' can predict the arm.*`strata`"):
        analyze_blocked(blocked_trial, covariates=["x0", "school"], propensity=0.5)


def test_clusters_of_blocked_trial_are_adjusted_for(blocked_trial):
    analysis = analyze_blocked(blocked_trial, clusters="school", propensity=0.5)
    assert analysis.summary()["average_effect"][0]["estimate"] == pytest.approx(1, abs=0.2)


def test_strata_reject_missing_label(blocked_trial):
    table = blocked_trial.assign(school=blocked_trial.school.mask(lambda x: x == 3))
    with pytest.raises(ValueError, match=r"stratum.*missing"):
        analyze_blocked(table, strata="school")


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_analyze_refuses_panel_and_its_advice_recovers_effect():
    case = cases.make_firm_panel(11)
    with pytest.raises(ValueError, match=r"before/after panel.*groupby"):
        analyze(case.table, **case.options)
    table, after = case.table, case.table.year >= 2015
    change = table[after].groupby("firm").y.mean() - table[~after].groupby("firm").y.mean()
    units = pd.DataFrame({"y": change, "t": table.groupby("firm").t.max()})
    summary = analyze(units, outcome="y", treatment="t", covariates=[]).summary()
    assert is_covered(summary["average_effect"][0], 1)


def test_fit_warns_about_panel_and_adjusts_for_units():
    table = cases.make_firm_panel(11).table
    with pytest.warns(OverlapWarning, match="before/after panel"):
        model = LITE().fit(table[["firm", "year", "x0"]], table.y, table.t, clusters=table.firm)
    assert model.average_effect().estimate == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("role", ["strata", "clusters"])
@pytest.mark.parametrize("modifier", ["x0", "x1"])
def test_pairs_do_not_shrink_or_inflate_differences_in_effect(role, modifier):
    """x0 varies within pairs, and x1 only between them."""
    rng, pair = np.random.default_rng(0), np.arange(2000) // 2
    X = cases.draw_covariates(rng, 2000).assign(x1=rng.normal(size=1000)[pair])
    t, effect = (np.arange(2000) + rng.integers(2, size=1000)[pair]) % 2, X[modifier].to_numpy()
    y = X.x2.to_numpy() + 2 * rng.normal(size=1000)[pair] + t * effect + rng.normal(size=2000)
    model = LITE(max_steps=300).fit(X, y, t, **{role: pair})
    assert np.polyfit(effect, model.predict(X), 1)[0] == pytest.approx(1, abs=0.15)
    low, high = model.effect_interval(X)
    assert np.mean((low < effect) & (effect < high)) > 0.88


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_analyze_refuses_panel_of_two_periods():
    case = cases.make_firm_panel(11, firm_count=400)
    with pytest.raises(ValueError, match="before/after panel"):
        analyze(case.table[case.table.year.isin([2014, 2015])], **case.options)


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_blocks_with_one_arm_are_marked_as_extrapolated(blocked_trial):
    is_untreated = blocked_trial.school < 10
    table = blocked_trial.assign(t=blocked_trial.t & ~is_untreated)
    analysis = analyze_blocked(table, strata="school")
    assert not analysis.comparable[is_untreated].any()
    assert analysis.summary()["policy"]["extrapolated_rows"] >= is_untreated.sum()


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_dose_stays_within_range_of_its_block():
    case = cases.make_dose_limit(11, n=1000)
    table = case.table.assign(block=case.table.x0 < 0)
    analysis = analyze(table, outcome="y", dose="t", covariates=["x1"], strata="block")
    doses = analysis.policy.assignments
    assert doses[table.block].max() < 5.1 < 7 < doses[~table.block].mean()
