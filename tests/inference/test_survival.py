"""Censored times: restricted mean survival, its curves, and the inputs that are refused."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lite_ext import LITE, analyze, load_policy
from lite_ext.data.sample import Sample
from lite_ext.inference.survival import apply_censoring

ROLES = {"outcome": "time", "treatment": "t", "covariates": ["x", "z"], "event": "event"}


def compute_restricted_mean(rate):
    return -np.expm1(-rate) / rate


def draw_trial(row_count=3000, seed=0, dependence=1):
    """The treatment divides the hazard by 4 where z > 0. Censoring depends on x and the arm."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "z"])
    table["t"] = rng.integers(2, size=row_count)
    control = np.exp(0.8 * table.x)
    treated = control / np.where(table.z > 0, 4, 1)
    time = rng.exponential(1 / np.where(table.t, treated, control))
    limit = rng.exponential(1.5 * np.exp(-dependence * (0.6 * table.x + 0.5 * table.t)))
    return table.assign(
        time=np.minimum(time, limit),
        event=time <= limit,
        uncensored=np.minimum(time, 1),
        effect=compute_restricted_mean(treated) - compute_restricted_mean(control),
        survival_effect=np.exp(-treated) - np.exp(-control),
    )


def compute_pseudo_outcome(table, **design):
    sample = Sample.from_inputs(table[["x", "z"]], table.time, table.t, **design)
    return apply_censoring(sample, table.time, table.event, 1, np.random.default_rng(0))


@pytest.fixture(scope="module")
def analysis():
    estimator = LITE(max_steps=100)
    return analyze(draw_trial(), **ROLES, horizon=1, propensity=0.5, cost=0.1, estimator=estimator)


def test_pseudo_outcome_equals_uncensored_outcome():
    table = draw_trial(500).assign(time=lambda x: x.uncensored, event=lambda x: x.uncensored < 1)
    np.testing.assert_allclose(compute_pseudo_outcome(table).y, table.uncensored, atol=1e-6)


def test_pseudo_outcome_is_unbiased_under_dependent_censoring():
    table = draw_trial(30_000)
    errors = pd.Series(compute_pseudo_outcome(table).y) - table.uncensored
    assert (errors.groupby([table.t, table.x > 0]).mean().abs() < 0.01).all()


def test_curve_matches_kaplan_meier_under_independent_censoring():
    table = draw_trial(5000, dependence=0)
    curves = compute_pseudo_outcome(table).survival
    times = stats.CensoredData.right_censored(table.time, ~table.event)
    expected = stats.ecdf(times).sf.evaluate(curves.times)
    np.testing.assert_allclose(curves.observed.mean(axis=1), expected, atol=0.012)


@pytest.mark.parametrize("tied_time", [0, 0.5, 1])
def test_tied_events_precede_censoring_at_same_time_only(tied_time):
    table, rng = draw_trial(20_000), np.random.default_rng(1)
    time = np.where(rng.random(len(table)) < 0.5, tied_time, rng.exponential(4, len(table)))
    limit = rng.uniform(0, 1.3, len(table)) * (rng.random(len(table)) < 0.8)
    sample = compute_pseudo_outcome(table.assign(time=np.minimum(time, limit), event=time <= limit))
    assert sample.y.mean() == pytest.approx(time.clip(max=1).mean(), abs=0.01)
    assert sample.survival.observed[-1].mean() == pytest.approx(np.mean(time > 1), abs=0.02)


def test_censoring_may_depend_on_strata():
    table, rng = draw_trial(10_000), np.random.default_rng(1)
    site = rng.integers(2, size=len(table))
    time, limit = rng.exponential(np.where(site, 0.5, 4)), rng.exponential(np.where(site, 0.7, 20))
    table = table.assign(time=np.minimum(time, limit), event=time <= limit)
    mean = compute_pseudo_outcome(table, strata=site).y.mean()
    assert mean == pytest.approx(time.clip(max=1).mean(), abs=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_horizon_beyond_all_follow_up_is_refused(seed):
    table, rng = draw_trial(), np.random.default_rng(seed)
    time, limit = rng.exponential(0.4, len(table)), rng.uniform(0, 0.6, len(table))
    with pytest.raises(ValueError, match=r"only 0 of .* were followed"):
        compute_pseudo_outcome(table.assign(time=np.minimum(time, limit), event=time <= limit))


def test_analysis_recovers_effects_on_restricted_mean_and_survival(analysis):
    table, summary = draw_trial(), analysis.summary()
    (average,), (at_horizon,) = summary["average_effect"], summary["survival"]["effect_at_horizon"]
    assert average["low"] < table.effect.mean() < average["high"]
    assert at_horizon["low"] < table.survival_effect.mean() < at_horizon["high"]
    assert np.mean((analysis.effects - table.effect) ** 2) < 0.5 * table.effect.var()
    censored = (~table.event & (table.time < 1)).groupby(table.t).mean()
    assert [row["share"] for row in summary["survival"]["censored"]] == pytest.approx(
        list(censored)
    )


def test_report_states_censoring_assumption(analysis, tmp_path):
    analysis.report(tmp_path / "report.html")
    assert "Censoring is independent" in (tmp_path / "report.html").read_text("utf-8")


def test_saved_policy_is_evaluated_on_later_censored_study(analysis, tmp_path):
    analysis.save(tmp_path)
    policy, later = load_policy(tmp_path), draw_trial(seed=1)
    evaluation = policy.evaluate(later, propensity=0.5)
    expected = np.mean(policy.recommend(later) * (later.effect - 0.1))
    assert evaluation.low < expected < evaluation.high
    assert expected > 0.03


def test_estimator_fits_and_scores_censored_times():
    train, test = (draw_trial(seed=seed) for seed in (0, 1))
    event = train.event.map({True: "Yes", False: "No"})
    model = LITE(horizon=1, max_steps=100).fit(train[["x", "z"]], train.time, train.t, event=event)
    assert model.score(test[["x", "z"]], test.time, test.t, event=test.event) > 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {"time": lambda x: x.time.clip(upper=0.5), "event": lambda x: x.time < 0.5},
            {},
            "followed",
        ),
        ({"time": lambda x: x.time - 0.1}, {}, "'time' is negative"),
        ({"event": lambda x: x.event + 1}, {}, "1 and 2 is ambiguous"),
        ({"event": lambda x: x.event & (x.t == 0)}, {}, "arm 1 has no event"),
        ({}, {"horizon": None}, "needs both `event`"),
        ({}, {"event": None}, "needs both `event`"),
        ({}, {"horizon": -1}, "horizon must be a positive number"),
        ({}, {"covariates": ["x", "event"]}, "among the covariates"),
        ({"time": lambda x: x.time.where(x.event)}, {"event": None, "horizon": None}, "censored"),
    ],
)
def test_analyze_names_cause_of_invalid_times(change, options, message):
    with pytest.raises(ValueError, match=message):
        analyze(draw_trial(400).assign(**change), **ROLES | {"horizon": 1} | options)
