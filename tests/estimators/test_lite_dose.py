import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.base import clone

import lite_ext
from lite_ext import LITE, LITEDose, OverlapWarning
from lite_ext.data.design import Design
from lite_ext.data.doses import Bands, DoseSample

QUICK_SETTINGS = {"max_steps": 100}


def simulate_confounded(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    dose = 10 + X[:, 0] + 2.5 * rng.normal(size=n_rows)
    return X, 2 * X[:, 0] + 0.5 * rng.normal(size=n_rows), dose, rng


def compute_response(X, dose):
    return dose * (0.5 + 0.2 * X[:, 1]) - 0.05 * (dose - 10) ** 2


@pytest.fixture(scope="module")
def model():
    X, base, dose, _ = simulate_confounded(1000)
    return LITEDose(**QUICK_SETTINGS).fit(X, base + compute_response(X, dose), dose)


def test_effect_recovers_and_covers_individual_curves(model):
    X = simulate_confounded(300, seed=1)[0].clip(-2, 2)
    truth = compute_response(X, 13) - compute_response(X, 8)
    effect, (low, high) = model.effect(X, T0=8, T1=13), model.effect_interval(X, T0=8, T1=13)
    assert np.sqrt(np.mean((effect - truth) ** 2)) < 0.2 * truth.std()
    assert np.mean((low < truth) & (truth < high)) > 0.85
    assert np.mean(high - low) < truth.std()
    np.testing.assert_allclose(np.diff(model.predict_outcomes(X, [8, 13]))[:, 0], effect)
    np.testing.assert_allclose(model.effect(X, T0=np.full(300, 13), T1=8), -effect)
    assert np.corrcoef(model.predict(X), X[:, 1])[0, 1] > 0.97


def test_average_slope_and_curve_adjust_for_confounding(model):
    slope, doses = model.average_slope(), np.array([7, 10, 13])
    assert 0.4 < slope.low < 0.5 < slope.high < 0.6  # the unadjusted slope is 0.78
    curve, truth = model.average_curve(doses), compute_response(np.zeros((3, 2)), doses)
    assert (curve.low < truth).all()
    assert (truth < curve.high).all()
    assert (curve.high - curve.low < 0.6).all()


def test_predict_outcomes_keeps_linear_response_linear():
    X, base, dose, _ = simulate_confounded(600, seed=1)
    actual = (
        LITEDose(**QUICK_SETTINGS).fit(X, base + 0.5 * dose, dose).predict_outcomes(X, [6, 10, 14])
    )
    assert np.abs(np.diff(actual, 2)).mean() < 0.02  # a fitted parabola has 0.05
    assert np.diff(actual).mean() == pytest.approx(2, abs=0.1)


def test_intervals_are_unbounded_outside_dose_range(model):
    X = np.zeros((2, 4))
    with pytest.warns(OverlapWarning):
        curve = model.average_curve([10, 60])
    with pytest.warns(OverlapWarning, match="at 60 is extrapolated"):
        low, _ = model.effect_interval(X, T0=10, T1=[12, 60])
    assert np.isfinite(curve.high).tolist() == np.isfinite(low).tolist() == [True, False]
    X[1, 2] = 50
    assert model.extrapolated(X, [10, 60]).tolist() == [[False, True], [True, True]]
    assert model.extrapolated(X).tolist() == [False, True]


def test_extrapolated_flags_doses_outside_conditional_support():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"child": rng.random(600) < 0.3, "weight": rng.normal(size=600)})
    dose = rng.random(600) * np.where(X["child"], 3, 10)
    with pytest.warns(OverlapWarning, match=r"1\d\d of 600 rows"):
        model = LITEDose(max_steps=1).fit(X, dose + rng.normal(size=600), dose)
    flags = model.extrapolated(X, [1, 9])
    assert flags[X["child"], 1].all()
    assert not flags[X["child"], 0].any()
    assert flags[~X["child"]].mean() < 0.05


def test_fit_recovers_jump_at_zero_dose_for_binary_outcome():
    rng = np.random.default_rng(0)
    X, dose = rng.normal(size=(1500, 2)), rng.lognormal(size=1500) * (rng.random(1500) < 0.6)
    y = rng.random(1500) < special.expit(2 * X[:, 0] - 1 + 2.5 * (dose > 0))
    model = LITEDose(**QUICK_SETTINGS).fit(X, y, dose)
    outcomes = model.predict_outcomes(X, [0, 0.3, 5])
    assert outcomes.min() >= 0
    assert outcomes.max() <= 1
    np.testing.assert_allclose(outcomes.mean(axis=0), [0.35, 0.72, 0.72], atol=0.06)


def test_average_slope_respects_clusters_and_weights():
    rng = np.random.default_rng(0)
    cluster, X = np.arange(800) // 20, rng.normal(size=(800, 2))
    dose = rng.random(40)[cluster]
    y = rng.normal(size=40)[cluster] + 0.3 * rng.normal(size=800)
    slope = LITEDose(max_steps=1).fit(X, y, dose, clusters=cluster).average_slope()
    assert slope.low < 0 < slope.high
    assert slope.high - slope.low > 1.5  # 0.5 for independent rows
    dose, included = rng.random(800), X[:, 0] > 0
    y = 3 * dose * included + 0.3 * rng.normal(size=800)
    slope = LITEDose(**QUICK_SETTINGS).fit(X, y, dose, sample_weight=included).average_slope()
    assert 2.7 < slope.low < 3 < slope.high < 3.3


def test_saved_model_round_trips(model, tmp_path):
    model.save(tmp_path / "model")
    loaded, X = lite_ext.load(tmp_path / "model"), simulate_confounded(20)[0]
    for actual, expected in zip(
        *((*x[:3], *x.actions[:2]) for x in (loaded.predict_all(X), model.predict_all(X))),
        strict=True,
    ):
        np.testing.assert_array_equal(actual, expected)
    assert loaded.average_curve(10) == model.average_curve(10)
    assert loaded.average_slope() == model.average_slope()
    assert clone(loaded).get_params() == model.get_params()


@pytest.mark.parametrize(("column", "value"), [("y", 1e6), ("dose", 1e6), ("dose", -999)])
def test_fit_warns_about_outlier_and_reports_slope_without_it(column, value):
    X, base, dose, _ = simulate_confounded(300)
    columns = {"y": base + 0.5 * dose, "dose": dose}
    columns[column][7] = value
    with pytest.warns(UserWarning, match=r"from 0: 7\).*average slope is \+0\.[45]"):
        LITEDose(max_steps=1).fit(X, **columns)


@pytest.mark.parametrize(
    ("dose", "message"),
    [
        (lambda X: np.full(300, 5), "the dose is 5 in every row"),
        (lambda X: np.arange(300) < 2, "the dose is 0 in nearly every row"),
        (lambda X: 2 * X[:, 0] - X[:, 1], "the covariates determine the dose"),
        (lambda X: X[:, 2], "identical to the dose"),
        (lambda X: np.r_[np.nan, X[1:, 0]], "dose.*missing"),
        (lambda X: ["high", "low"] * 150, "not a number"),
    ],
)
def test_fit_rejects_invalid_doses(dose, message):
    X, y, _, _ = simulate_confounded(300)
    with pytest.raises(ValueError, match=message), warnings.catch_warnings(action="ignore"):
        LITEDose(max_steps=1).fit(X, y, dose(X))


def test_from_doses_keeps_frequent_extreme_dose():
    X, y, _, rng = simulate_confounded(300)
    sample = DoseSample.from_doses(X, y, rng.choice([0, 1, 2, 3, 100], 300))
    assert sample.bands.knots.tolist() == [0, 1, 2, 3, 100]


@pytest.mark.parametrize("digits", [0, 3])
def test_lite_suggests_dose_for_continuous_treatment(digits):
    X, y, dose, _ = simulate_confounded(300)
    with pytest.raises(ValueError, match=r"an amount.*`dose`"):
        LITE().fit(X, y, dose.round(digits))


@pytest.mark.parametrize(
    "draw_doses",
    [
        lambda rng: rng.choice([0, 50], 500),
        lambda rng: rng.choice([0, 5, 10, 200], 500),
        lambda rng: rng.lognormal(sigma=2, size=500),
        lambda rng: rng.normal(size=500).clip(0),
        lambda rng: rng.standard_t(2, 500).round() * (rng.random(500) < 0.5),
        lambda rng: np.where(rng.random(500) < 0.9, 7, rng.random(500)),
    ],
)
def test_bands_basis_reproduces_linear_function(draw_doses):
    dose = draw_doses(np.random.default_rng(0)).astype(float)
    bands = Bands.fit(dose, Design(500))
    assert np.isin(bands.knots, dose).all()
    assert np.bincount(bands.find_band(dose)).min() >= 12
    basis = bands.evaluate_basis(dose)
    np.testing.assert_allclose(basis.sum(axis=1), 1)
    np.testing.assert_allclose(basis @ bands.knots, dose, atol=1e-9)
    np.testing.assert_allclose(bands.evaluate_basis(bands.knots), np.eye(len(bands)), atol=1e-9)
