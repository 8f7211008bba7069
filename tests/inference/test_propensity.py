import numpy as np
import pytest
from scipy import sparse, special

from lite_ext.data.sample import Sample
from lite_ext.datasets import simulate
from lite_ext.inference.diagnostics import diagnose_overlap
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.study import Study

ARM = np.array([0, 1, 1, 0, 0, 1])


def validate_propensity(propensity, arm=ARM):
    X = np.empty((len(arm), 0))
    return Sample.from_inputs(X, np.arange(len(arm)), arm, propensity=propensity).known_propensity


def make_sample(X, arm, weight=None):
    return Sample.from_inputs(
        X, np.random.default_rng(1).normal(size=len(arm)), arm, weights=weight
    )


def fit_propensity(*arguments):
    sample, rng = make_sample(*arguments), np.random.default_rng(0)
    return PropensityFit.fit(sample, sample.make_splits(5, rng), rng).propensity


@pytest.mark.parametrize("propensity", [0.3, [0.3] * 6, [[0.3]] * 6, [0.7, 0.3], [[0.7, 0.3]] * 6])
def test_from_inputs_accepts_every_propensity_shape(propensity):
    np.testing.assert_allclose(validate_propensity(propensity), [[0.7, 0.3]] * 6)


def test_from_inputs_normalises_rounded_propensities():
    np.testing.assert_allclose(
        validate_propensity([0.33] * 3, np.arange(9) % 3), np.full((9, 3), 1 / 3)
    )


@pytest.mark.parametrize(
    ("propensity", "message"),
    [
        (30, "outside"),
        ([0.5, np.nan, 0.5, 0.5, 0.5, 0.5], r"missing or outside \[0, 1\] in 1 of 6 rows.*: 1"),
        ([0.5, 0.6], "not 1 in sum"),
        ([0.5, 0, 0.5, 0.5, 0.5, 0.5], "is 0 for the arm that was given"),
        ([0.5] * 3, "shape"),
    ],
)
def test_from_inputs_rejects_invalid_propensities(propensity, message):
    with pytest.raises(ValueError, match=message):
        validate_propensity(propensity)


@pytest.mark.parametrize("n_rows", [1500, 25_000])
def test_propensity_fit_learns_nonlinear_selection(n_rows):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 8), dtype=np.float32)
    truth = special.expit(0.8 * X[:, 0] ** 2 - 2 + X[:, 1] * X[:, 2])
    fitted = fit_propensity(X, rng.binomial(1, truth))
    assert np.std(fitted[:, 1] - truth) < 0.4 * truth.std()
    assert fitted[:, 1].mean() == pytest.approx(truth.mean(), abs=0.02)


def test_propensity_fit_does_not_overfit_wide_trial():
    data = simulate(400, n_columns=150, selection=0)
    assert fit_propensity(data.X, data.treatment)[:, 1].std() < 0.08


def test_propensity_fit_handles_wide_sparse_features():
    rng = np.random.default_rng(0)
    flag = rng.random(1500) < 0.3
    noise = sparse.random_array((1500, 100_000), density=1e-4, dtype=np.float32, random_state=rng)
    X = sparse.hstack([noise, flag[:, None]], format="csr", dtype=np.float32)
    truth = np.where(flag, 0.85, 0.3)
    fitted = fit_propensity(X, rng.binomial(1, truth))
    assert np.abs(fitted[:, 1] - truth).mean() < 0.06


def test_propensity_fit_uses_weights_regardless_of_scale():
    data = simulate(1000, selection=0)
    weight = np.where(data.treatment == 1, 3.0, 1.0)
    fitted = fit_propensity(data.X, data.treatment, weight)
    assert fitted[:, 1].mean() == pytest.approx(0.75, abs=0.03)
    rescaled = fit_propensity(data.X, data.treatment, weight * 1e6)
    np.testing.assert_allclose(rescaled, fitted, atol=0.01)


def test_propensity_fit_is_positive_for_arm_with_three_rows():
    data = simulate(200)
    arm = np.r_[2, 2, 2, data.treatment[3:]]
    fitted = fit_propensity(data.X, arm)
    assert (fitted > 0).all()
    np.testing.assert_allclose(fitted.sum(axis=1), 1)


def test_overlap_warning_counts_rows_of_single_arm_subgroup():
    data = simulate(2000, selection=0)
    in_subgroup = np.arange(2000) < 300
    X = np.column_stack([data.X, in_subgroup]).astype(np.float32)
    study = Study.cross_fit(make_sample(X, data.treatment | in_subgroup), np.random.default_rng(0))
    assert diagnose_overlap(study).message.startswith("300 of 2,000 rows")


def test_overlap_warning_ignores_rare_arm_in_trial():
    rng = np.random.default_rng(0)
    X, arm = rng.standard_normal((5000, 5), dtype=np.float32), rng.binomial(1, 0.01, 5000)
    assert diagnose_overlap(Study.cross_fit(make_sample(X, arm), rng)) is None
