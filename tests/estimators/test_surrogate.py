from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from lite_ext import LITE, SurrogateCATE, SurrogateEncoder
from lite_ext.datasets import SurrogateWorld

WORLD = SurrogateWorld(n_columns=30)
HISTORY, TRIAL, TEST = WORLD.history(4000), WORLD.trial(1000), WORLD.trial(2000, 1).data

pytestmark = pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")


def fit_encoder(history, secondary=None):
    secondary = history.secondary if secondary is None else secondary
    return SurrogateEncoder(hidden=(), max_steps=600).fit(history.data.X, history.data.y, secondary)


@pytest.fixture(scope="module")
def encoder():
    return fit_encoder(HISTORY)


def fit_cate(encoder, trial=TRIAL, y=None, **settings):
    return SurrogateCATE(encoder, **settings).fit(
        trial.data.X, trial.secondary, trial.data.treatment, y
    )


def get_failed_checks(model):
    return {check.name for check in model.checks_ if check.passed is False}


def compute_relative_error(model, test=TEST):
    return test.root_pehe(model.predict(test.X)) / test.effect.std()


def test_encoder_recovers_five_latent_factors(encoder):
    phi = encoder.transform(TEST.X)
    assert 5 <= phi.shape[1] <= 6
    design = np.column_stack([np.ones(len(phi)), phi])
    assert np.linalg.lstsq(design, TEST.effect)[1][0] < 0.02 * len(phi) * TEST.effect.var()


@pytest.mark.parametrize("stage", [None, Ridge(), LITE(n_members=2, max_steps=300)])
def test_fit_recovers_effects_with_each_final_stage(encoder, stage):
    model = fit_cate(encoder, final_stage=stage)
    assert compute_relative_error(model) < 0.4
    _, low, high = model.average_effect(0.99)
    assert low < TEST.effect.mean() < high < low + 1.5
    assert not get_failed_checks(model)


def test_score_prefers_better_final_stage(encoder):
    new = WORLD.trial(2000, 2)
    good, constant = (
        fit_cate(encoder, final_stage=stage).score(new.data.X, new.secondary, new.data.treatment)
        for stage in (None, Ridge(1e9))
    )
    assert good > 0.5 * new.data.effect.var() > constant


def test_encoder_handles_mixed_and_missing_secondary_outcomes():
    world = replace(WORLD, mixed=True)
    history = world.history(4000)
    is_missing = np.random.default_rng(0).random(history.secondary.shape) < 0.2
    encoder = fit_encoder(history, np.where(is_missing, np.nan, history.secondary))
    assert encoder.kinds_[5:] == ("continuous", "binary", "binary", "count", "count", "continuous")
    assert (
        compute_relative_error(fit_cate(encoder, world.trial(1000)), world.trial(2000, 1).data)
        < 0.6
    )


@pytest.mark.parametrize("name", ["overlap", "range", "sufficiency", "surrogacy", "comparability"])
def test_checks_report_violated_assumption(encoder, name):
    trial = replace(WORLD, broken=name).trial(2000)
    assert name in get_failed_checks(fit_cate(encoder, trial, trial.data.y))


def test_fit_recovers_effects_when_sufficiency_fails(encoder):
    world = replace(WORLD, broken="sufficiency")
    assert (
        compute_relative_error(fit_cate(encoder, world.trial(2000)), world.trial(2000, 1).data)
        < 0.3
    )


def test_partially_observed_outcome_corrects_surrogacy_violation(encoder):
    trial = replace(WORLD, broken="surrogacy").trial(3000)
    is_observed = np.random.default_rng(0).random(3000) < np.where(
        trial.secondary[:, 0] > 0, 0.7, 0.3
    )
    truth = trial.data.effect.mean()
    assert abs(fit_cate(encoder, trial).average_effect().estimate - truth) > 1.5
    corrected = fit_cate(encoder, trial, np.where(is_observed, trial.data.y, np.nan))
    assert corrected.average_effect().estimate == pytest.approx(truth, abs=0.4)


def test_fit_supports_multiple_named_arms(encoder):
    arm = np.where(TRIAL.data.treatment, "new", np.where(np.arange(1000) % 2, "old", "placebo"))
    model = SurrogateCATE(encoder, control="old").fit(TRIAL.data.X, TRIAL.secondary, arm)
    new, placebo = model.predict(TEST.X).T
    assert model.arms_ == ("old", "new", "placebo")
    assert max(TEST.root_pehe(new), np.abs(placebo).mean()) < 0.5 * TEST.effect.std()


def test_surrogate_index_matches_secondary_columns_by_name():
    frame = pd.DataFrame(HISTORY.secondary).add_prefix("s")
    encoder = SurrogateEncoder(max_steps=20).fit(HISTORY.data.X, HISTORY.data.y, frame)
    index = encoder.surrogate_index(HISTORY.data.X, frame)
    assert (encoder.surrogate_index(HISTORY.data.X, frame.iloc[:, ::-1]) == index).all()
    with pytest.raises(ValueError, match="s3"):
        encoder.surrogate_index(HISTORY.data.X, frame.drop(columns="s3"))


@pytest.mark.parametrize(
    ("secondary", "message"),
    [
        (TRIAL.secondary[:, :9], "9 columns, but the history had 10"),
        (TRIAL.secondary[:9], "9 rows, but `X` has 1,000"),
        (np.where(TRIAL.secondary > 3, np.nan, 0), "missing"),
    ],
)
def test_fit_rejects_mismatched_secondary_outcomes(encoder, secondary, message):
    with pytest.raises(ValueError, match=message):
        fit_cate(encoder, replace(TRIAL, secondary=secondary))


def test_clone_keeps_fitted_encoder(encoder):
    assert clone(SurrogateCATE(encoder)).encoder is encoder
    with pytest.raises(NotFittedError):
        fit_cate(SurrogateEncoder())


def test_fit_adjusts_for_confounder_absent_from_history():
    rng = np.random.default_rng(0)

    def simulate_sites(sites, is_trial):
        x, site = rng.normal(size=1000), rng.integers(2, size=1000)
        arm = is_trial * (rng.random(1000) < 0.25 + 0.5 * site)
        early = x + 3 * site + arm + rng.normal(0, 0.5, 1000)
        return pd.DataFrame({"x": x, "site": np.array(sites)[site]}), early[:, None], arm

    X, early, _ = simulate_sites(["A", "B"], False)
    encoder = SurrogateEncoder(hidden=(), max_steps=600)
    encoder.fit(X, early[:, 0] + rng.normal(0, 0.5, 1000), early)
    X, early, arm = simulate_sites(["C", "D"], True)
    model = SurrogateCATE(encoder).fit(X, early, arm)
    assert get_failed_checks(model) == {"range", "sufficiency"}
    assert model.average_effect().estimate == pytest.approx(1, abs=0.2)
    assert model.predict(X).mean() == pytest.approx(1, abs=0.2)


def test_fit_recovers_step_modifier_absent_from_history(encoder):
    data = TRIAL.data
    step = 4.0 * (data.X[:, 25] > 0)
    model = SurrogateCATE(encoder).fit(
        data.X, TRIAL.secondary, data.treatment, data.y + data.treatment * step
    )
    truth = TEST.effect + 4.0 * (TEST.X[:, 25] > 0)
    # A linear fit to the step has an RMSE of 1.2.
    assert np.sqrt(np.mean((model.predict(TEST.X) - truth) ** 2)) < 1.0


def test_fit_respects_weights_and_clusters(encoder):
    data, included = TRIAL.data, np.arange(1000) % 2
    y = data.y + 20 * data.treatment * (1 - included)
    weighted = SurrogateCATE(encoder).fit(
        data.X, TRIAL.secondary, data.treatment, y, sample_weight=included
    )
    assert weighted.predict(TEST.X).mean() == pytest.approx(TEST.effect.mean(), abs=1)

    def compute_interval_width(rows, **design):
        model = SurrogateCATE(encoder)
        model.fit(data.X[rows], TRIAL.secondary[rows], data.treatment[rows], **design)
        low, high = model.effect_interval(TEST.X)
        return np.mean(high - low)

    copies = np.arange(200).repeat(8)
    assert compute_interval_width(copies, clusters=copies) > 0.7 * compute_interval_width(
        np.arange(200)
    )


def test_make_trial_does_not_clip_rare_high_index():
    rng = np.random.default_rng(0)
    X, bought = rng.normal(size=(3000, 3)), rng.random(3000) < 0.01
    spend = bought * rng.normal(100, 5, 3000)
    encoder = SurrogateEncoder(max_steps=200).fit(X, spend, bought)
    sample = SurrogateCATE(encoder).make_trial(X, bought, np.arange(3000) % 2, None).sample
    assert not sample.outliers.any()
    assert sample.fitting_y[bought].min() > 80
