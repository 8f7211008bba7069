"""Default answers on outcomes whose tail matters, and on one whose tail is an error."""

import numpy as np
import pytest
from scipy import stats

from lite_ext import LITE, analyze, load
from lite_ext.data.outliers import clip_isolated_outliers
from lite_ext.evaluation import Study, effects_by_group
from tests import cases

pytestmark = pytest.mark.filterwarnings("ignore:A few extreme outcomes")


def fit_case(case):
    X = case.table[case.options["covariates"]]
    return LITE().fit(X, case.table.y, case.table.t, propensity=case.options["propensity"]), X


def test_analyze_withholds_treatment_from_rows_with_rare_losses():
    case = cases.make_loan_defaults(11)
    analysis, risky = analyze(case.table, **case.options), case.table.risky
    assert analysis.effects[risky].mean() == pytest.approx(-100, abs=60)
    assert analysis.effects[~risky].mean() == pytest.approx(20, abs=5)
    assert case.effect @ analysis.policy.assignments == 16_000


def test_analyze_treats_segment_with_rare_gains(tmp_path):
    case = cases.make_large_contracts(11)
    analysis = analyze(case.table, **case.options)
    assert np.mean(analysis.policy.assignments == case.table.business) > 0.97
    assert analysis.effects[case.table.business].mean() == pytest.approx(137, abs=60)
    analysis.model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(case.table), analysis.effects)


@pytest.mark.parametrize("kind", ["zero-inflated", "counts", "lognormal"])
def test_row_effects_of_multiplied_outcome_are_not_shrunk(kind):
    coverages = []
    for seed in range(11, 14):
        case, rng = cases.make_zero_inflated_spend(seed), np.random.default_rng(seed + 100)
        if kind != "zero-inflated":
            baseline = np.exp(0.8 * case.table.x0 + 0.3 * case.table.x1).to_numpy()
            mean = baseline * (1 + 0.4 * case.table.t)
            y = rng.poisson(mean) if kind == "counts" else mean * rng.lognormal(-0.5, 1, len(mean))
            case = case._replace(table=case.table.assign(y=y), effect=0.4 * baseline)
        model, X = fit_case(case)
        gap = model.predict(X).mean() - model.average_effect().estimate
        assert abs(gap) <= model.average_.standard_error[0]
        top = np.argsort(case.effect)[-500:]
        low, high = model.effect_interval(X.iloc[top])
        coverages.append(np.mean((low <= case.effect[top]) & (case.effect[top] <= high)))
    assert np.mean(coverages) >= 0.88


def test_analyze_recommends_dose_below_toxic_threshold():
    case = cases.make_toxic_dose(11)
    analysis = analyze(case.table, **case.options)
    assert 6 < analysis.policy.assignments.mean() <= analysis.policy.assignments.max() <= 7
    assert analysis.summary()["policy"]["total_gain"]["low"] > 0


def test_mistyped_outcome_is_named_and_does_not_decide_row_effects():
    case = cases.make_loan_defaults(11)
    case.table.loc[np.flatnonzero(case.table.t & ~case.table.risky)[0], "y"] = -1e9
    with pytest.warns(UserWarning, match=r"-1e\+09"):
        model, X = fit_case(case)
    assert model.predict(X[~X.risky]).mean() == pytest.approx(20, abs=5)
    assert model.predict(X[X.risky]).mean() == pytest.approx(-100, abs=60)


@pytest.mark.parametrize(("value", "count", "is_kept"), [(5e3, 2, 0), (5e3, 20, 1), (9999, 20, 0)])
def test_clip_isolated_outliers_keeps_only_frequent_events(value, count, is_kept):
    y = np.r_[np.full(count, value), np.random.default_rng(0).normal(size=2000)]
    assert (clip_isolated_outliers(y)[0] == value) == is_kept


def test_small_control_arm_is_not_charged_with_treated_arms_largest_outcome():
    ratios, covered = [], []
    for seed in range(10):
        case = cases.make_small_holdout(seed)
        y, t = case.table.y, case.table.t
        study = Study.fit(case.table[["x0", "x1"]], y, t, propensity=0.94)
        _, low, high = study.average.compute_interval()
        welch = stats.ttest_ind(y[t == 1], y[t == 0], equal_var=False).confidence_interval()
        ratios.append((high - low) / (welch.high - welch.low))
        covered.append(low < case.effect.mean() < high)
    assert sum(covered) >= 9
    assert np.median(ratios) <= 1.5
    assert np.sum(np.array(ratios) <= 2) >= 9


def test_study_accepts_weights_that_depend_on_outcome():
    case = cases.make_downsampled_trial(11, n=60_000)
    table = case.table
    study = Study.fit(table[["x0", "x1"]], table.y, table.t, propensity=0.5, sample_weight=table.w)
    group, variance = table[table.x1 > 0], 0
    for _, arm in group.groupby("t"):
        errors = arm.w * (arm.y - np.average(arm.y, weights=arm.w))
        variance += np.square(errors).sum() / arm.w.sum() ** 2
    error = effects_by_group(study, table.x1 > 0).set_index("group").standard_error["True"]
    assert error == pytest.approx(variance**0.5, rel=0.2)


@pytest.mark.parametrize("kind", ["opposite events", "crossing rates"])
def test_tail_effects_that_cancel_on_average_are_found(kind):
    rng = np.random.default_rng(0)
    X, t = cases.draw_covariates(rng, 4000), rng.integers(2, size=4000)
    X["segment"] = sign = rng.choice([-1, 1], 4000)
    if kind == "opposite events":
        tail = -2000 * t * sign * (rng.random(4000) < 0.04)
    else:
        tail = -2000 * (rng.random(4000) < 0.025 + 0.02 * sign * (2 * t - 1))
    effects = LITE().fit(X, rng.normal(50, 10, 4000) + tail, t, propensity=0.5).predict(X)
    assert effects[sign > 0].mean() < -30 < 30 < effects[sign < 0].mean()
