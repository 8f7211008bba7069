import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lite_ext.data.design import Design
from lite_ext.datasets import simulate
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.study import Study
from tests.studies import make_study


def estimate_mean(values, weight=None, cluster=None):
    weight = None if weight is None else weight / weight.mean()
    return Estimates.mean(values, Design(len(values), weight, cluster))


@pytest.mark.parametrize("misspecified", ["outcomes", "propensity"])
def test_average_effect_is_doubly_robust(misspecified):
    data = simulate(40_000, n_arms=3)
    outcomes = np.zeros((40_000, 3)) if misspecified == "outcomes" else data.outcomes
    propensity = np.full((40_000, 3), 1 / 3) if misspecified == "propensity" else data.propensity
    _, low, high = make_study(
        data.y, data.treatment, outcomes, propensity
    ).average.compute_interval(0.999)
    truth = data.effect.mean(axis=0)
    assert ((low < truth) & (truth < high) & (high - low < 0.4)).all()


def test_mean_interval_matches_student_t():
    values = np.random.default_rng(0).normal(size=400)
    result = estimate_mean(values[:, None]).compute_interval(0.9)
    assert isinstance(result.estimate, float)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert (result.low, result.high) == pytest.approx(expected, abs=1e-4)


@given(st.floats(1e-6, 1e6), st.integers(0, 99))
def test_mean_is_invariant_to_weight_scale_and_ignores_zero_weights(scale, seed):
    rng = np.random.default_rng(seed)
    values, kept = rng.normal(size=(500, 2)), rng.random(500) < 0.7
    np.testing.assert_allclose(
        estimate_mean(values, kept * scale).compute_interval(),
        estimate_mean(values[kept]).compute_interval(),
        atol=1e-3,
    )


def test_interval_covers_with_rare_arm():
    rng, arm, covered = np.random.default_rng(0), (np.arange(200) < 4).astype(int), []
    for _ in range(300):
        models = np.zeros((200, 2)), np.tile([0.98, 0.02], (200, 1))
        _, low, high = make_study(rng.normal(size=200), arm, *models).average.compute_interval()
        covered.append(low < 0 < high)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize("level", [0, 95, np.nan])
def test_compute_interval_rejects_invalid_level(level):
    with pytest.raises(ValueError, match="level"):
        estimate_mean(np.eye(3)).compute_interval(level)


@given(st.integers(2, 9), st.integers(0, 99))
def test_mean_counts_clustered_duplicates_once(copies, seed):
    values = np.random.default_rng(seed).normal(size=(30, 2))
    copied = estimate_mean(values.repeat(copies, axis=0), cluster=np.arange(30).repeat(copies))
    np.testing.assert_allclose(copied.compute_interval(), estimate_mean(values).compute_interval())


def test_interval_covers_with_ten_unequal_clusters():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        cluster = np.arange(10).repeat(np.ceil(rng.lognormal(2, 0.8, 10)).astype(int))
        values = rng.normal(size=10)[cluster] + rng.normal(size=len(cluster))
        _, low, high = estimate_mean(values[:, None], cluster=cluster).compute_interval()
        covered.append(low < 0 < high)
    assert 0.93 < np.mean(covered) < 0.99


def test_interval_is_wide_with_one_dominant_weight():
    values = np.r_[0, np.random.default_rng(0).normal(size=999)][:, None]
    _, low, high = estimate_mean(values, np.r_[1e6, np.ones(999)]).compute_interval()
    assert high - low > 4


def test_gain_over_constant_equals_mse_reduction():
    data = simulate(500)
    predicted, observed = 0.5 * data.effect + 0.3, data.outcomes[np.arange(500), data.treatment]
    study = make_study(observed, data.treatment, data.outcomes, 0.5)
    expected = data.effect.var() - data.root_pehe(predicted) ** 2
    assert study.estimate_gain_over_constant(
        predicted[:, None]
    ).compute_interval().estimate == pytest.approx(expected)


def test_study_predicts_outcomes_out_of_fold():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((300, 200), dtype=np.float32), rng.normal(size=300)
    assert (
        Study.fit(X, y, np.arange(300) % 2, propensity=0.5).compute_residuals().var()
        > 0.95 * y.var()
    )


def test_study_predicts_rows_outside_training_subsample():
    data = simulate(30_000, n_columns=5)
    outcomes = Study.fit(data.X, data.y, data.treatment).outcomes
    assert np.sqrt(np.mean((outcomes - data.outcomes) ** 2)) < 0.3


def test_swap_control_preserves_contrasts():
    data = simulate(900, n_arms=3)
    study = make_study(data.y, data.treatment, data.outcomes, data.propensity)
    first, second = study.average.estimate
    assert study.swap_control(2).arms == (2, 0, 1)
    assert study.swap_control(2).average.estimate == pytest.approx([-second, first - second])


@pytest.mark.parametrize("rate", [0.01, 0.02, 0.04])
def test_interval_covers_when_arm_has_no_events(rate):
    rng, arm, covered = np.random.default_rng(0), (np.arange(1000) < 100).astype(int), []
    models = np.full((1000, 2), rate), np.tile([0.9, 0.1], (1000, 1))
    for _ in range(300):
        _, low, high = make_study(
            rng.binomial(1, rate, 1000), arm, *models
        ).average.compute_interval()
        covered.append(low < 0 < high)
    assert np.mean(covered) > 0.93
