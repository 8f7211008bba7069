import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from scipy import sparse, special, stats

from lite_ext.inference.bayesian_ridge import BayesianRidge, Spectrum
from lite_ext.inference.effect_stage import (
    EffectMixture,
    EffectStage,
    Residuals,
    priors,
    sampler,
)
from lite_ext.inference.effect_stage.noise import ClusterEffects
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import subtract_control


def draw_trial(n_rows=2000, width=6, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, width)).astype(np.float32)
    return rng, x, rng.integers(2, size=n_rows) - 0.5


def fit_regression(x, treatment, outcome, ensemble_variance=0.0, **fields):
    """Return the regression, and its effects and standard errors on the training rows."""
    baseline = fields.pop("baseline", np.zeros(len(outcome)))
    expected = fields.pop("expected_treatment", np.full(len(outcome), 0.5))
    rows = Residuals(np.arange(len(outcome)), outcome, treatment, expected, baseline, **fields)
    model = EffectMixture.fit(
        x, rows, np.random.default_rng(0), ensemble_variance=ensemble_variance
    )
    inputs = x, baseline, rows.first
    return (
        model,
        model.predict_effect(*inputs),
        np.sqrt(model.predict_variance(*inputs, ensemble_variance)),
    )


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def test_sample_posterior_matches_enumeration_of_all_models():
    rng, size = np.random.default_rng(0), (0.3, 0.5, 0.2)
    x = rng.normal(size=(40, 3)) + rng.normal(size=(40, 1))
    y = x @ [0.3, 0, -0.2] + rng.normal(size=40)
    term_prior, slabs, uniform = np.array([0.5, 0.3, 0.2]), np.array([0.02, 0.5]), (0.5, 0.5)
    diffuse = np.array([[1e-9, 0, 0], [0.05, 0.05, 0]])
    hyperpriors = priors.EffectPriors(
        slab_probabilities=uniform, diffuse_probabilities=uniform, model_size_probabilities=size
    )
    prior = sampler.SamplerPrior(np.log(term_prior), slabs, diffuse, hyperpriors)

    slot_states = [(np.zeros(3), 1, 0)]
    slot_states += [(np.eye(3)[j] * slab, term_prior[j] / 2, 1) for j in range(3) for slab in slabs]
    log_posterior, means, squares = [], [], []
    for a, b, shared in itertools.product(slot_states, slot_states, diffuse):
        variances, model_size = a[0] + b[0] + shared, a[2] + b[2]
        covariance = np.eye(40) + x * variances @ x.T
        probability = a[1] * b[1] * size[model_size] / special.comb(2, model_size)
        log_posterior.append(
            np.log(probability) + stats.multivariate_normal.logpdf(y, cov=covariance)
        )
        gain = np.linalg.solve(covariance, x * variances).T
        means.append(gain @ y)
        squares.append(means[-1] ** 2 + variances - np.diag(gain @ x) * variances)
    mean, square = (special.softmax(log_posterior) @ values for values in (means, squares))

    columns = np.column_stack([x, y])
    actual_mean, deviations = sampler.sample_posterior(columns.T @ columns, prior, 400, rng)
    np.testing.assert_allclose(actual_mean[0], mean, atol=0.01)
    np.testing.assert_allclose(deviations[0].var(axis=0), square - mean**2, rtol=0.15)


@pytest.mark.parametrize("known_noise", [True, False])
def test_bayesian_ridge_matches_direct_model_averaging(known_noise):
    rng, variances = np.random.default_rng(0), np.array([0.01, 0.1, 1])
    x, y, fixed = rng.normal(size=(30, 4)), rng.normal(size=30), rng.normal(size=(4, 1))
    roots, log_prior = [rng.normal(size=(4, rank)) for rank in (0, 2, 5)], rng.normal(size=(3, 3))
    log_evidence, means, squares = [], [], []
    for root, variance in itertools.product(roots, variances):
        prior = fixed @ fixed.T + variance * root @ root.T
        marginal = np.eye(30) + x @ prior @ x.T
        gain, distance = np.linalg.solve(marginal, x @ prior).T, y @ np.linalg.solve(marginal, y)
        deviance, noise = (distance, 1) if known_noise else (30 * np.log(distance), distance / 28)
        log_evidence.append(-(deviance + np.linalg.slogdet(marginal)[1]) / 2)
        means.append(gain @ y)
        squares.append(np.outer(gain @ y, gain @ y) + noise * (prior - gain @ x @ prior))
    probabilities = special.softmax(log_prior.ravel() + log_evidence)
    mean, square = probabilities @ means, np.tensordot(probabilities, squares, 1)

    spectra = [Spectrum.from_roots(x.T @ x, fixed, root) for root in roots]
    ridge = BayesianRidge(spectra, variances, y @ x, log_prior, None if known_noise else y @ y, 30)
    np.testing.assert_allclose(ridge.probabilities.ravel(), probabilities)
    np.testing.assert_allclose(ridge.mean, mean)
    np.testing.assert_allclose(ridge.compute_covariance(), square - np.outer(mean, mean))


def test_regression_reads_default_priors_at_call_time():
    rng, x, treatment = draw_trial(300)
    outcome = treatment * x[:, 0] + rng.normal(size=300)
    _, effect, error = fit_regression(x, treatment, outcome)
    inflated = replace(priors.DEFAULT_PRIORS, variance_inflation=6)
    with mock.patch.object(priors, "DEFAULT_PRIORS", inflated):
        np.testing.assert_allclose(fit_regression(x, treatment, outcome)[2], 2 * error)
    no_terms = replace(
        inflated, model_size_probabilities=(1, 1e-300), diffuse_probabilities=(1, *[1e-300] * 4)
    )
    with mock.patch.object(priors, "DEFAULT_PRIORS", no_terms):
        assert fit_regression(x, treatment, outcome)[1].std() < 0.01 * effect.std()


@pytest.mark.parametrize(
    "shape",
    [
        lambda x: 0.5 * x[0],
        lambda x: 1.2 * (x[0] > 0) * (x[1] < 0.5),
        lambda x: 0.8 * np.exp(-(x[2] ** 2)),
        lambda x: 0.8 * np.tanh(x[0]) * np.tanh(x[1]) * 1.5,
        lambda x: 0.2 * x.sum(axis=0),
    ],
    ids=["slope", "subgroup", "bump", "interaction", "diffuse"],
)
def test_regression_recovers_and_covers_each_effect_shape(shape):
    rng, x, treatment = draw_trial(4000)
    truth = 1 + shape(x.T)
    _, effect, error = fit_regression(x, treatment, treatment * truth + rng.normal(size=4000))
    assert compute_rms(effect - truth) < 0.45 * truth.std()
    assert np.mean(np.abs(effect - truth) < 1.96 * error) > 0.85
    assert compute_rms(error) < 0.5 * truth.std()


def test_regression_finds_no_heterogeneity_in_noise():
    rng, x, treatment = draw_trial(width=30)
    _, effect, _ = fit_regression(x, treatment, treatment + rng.normal(size=2000))
    assert compute_rms(effect - 1) < 0.1


def test_regression_weights_first_stage_by_its_accuracy():
    rng, x, treatment = draw_trial()
    truth, noise = 2 * np.sin(2 * x[:, :4].sum(axis=1)), rng.normal(size=2000)
    accurate, effect, _ = fit_regression(
        x, treatment, treatment * truth + noise, 0.01, first_effect=truth - 5
    )
    assert accurate.additive.first_stage_weight > 0.9
    assert compute_rms(effect - truth) < 0.2
    inaccurate, effect, _ = fit_regression(x, treatment, noise, 0.01, first_effect=truth)
    assert inaccurate.additive.first_stage_weight < 0.1
    assert compute_rms(effect) < 0.2


@pytest.mark.parametrize("unit", [1e-9, -3e7])
def test_regression_is_equivariant_to_outcome_scale(unit):
    rng, x, treatment = draw_trial(500)
    outcome, first = treatment * x[:, 0] + rng.normal(size=500), x[:, 0] + x[:, 1].astype(float)
    baseline = rng.normal(size=500)
    _, effect, error = fit_regression(
        x, treatment, outcome, 0.1, first_effect=first, baseline=baseline
    )
    fields = {"first_effect": unit * first, "baseline": unit * (baseline + 50)}
    _, scaled, scaled_error = fit_regression(x, treatment, unit * outcome, 0.1 * unit**2, **fields)
    np.testing.assert_allclose(scaled / unit, effect, atol=1e-3)
    np.testing.assert_allclose(scaled_error / abs(unit), error, atol=1e-3)


def test_regression_downweights_high_variance_rows():
    rng, x, treatment = draw_trial()
    noise = rng.normal(size=2000) * np.where(x[:, 1] > 0, 10, 0.5)
    _, effect, _ = fit_regression(x, treatment, treatment * 0.5 * x[:, 0] + noise)
    assert compute_rms(effect - 0.5 * x[:, 0]) < 0.25  # Least squares on the right column has 0.45.


def test_regression_restores_effect_in_winsorised_tail():
    rng, x, treatment = draw_trial(40_000, 3)
    probability = 0.01 + 0.02 * (treatment + 0.5) * (x[:, 0] > 0)
    spend = (rng.random(40_000) < probability) * rng.exponential(100, 40_000)
    _, effect, error = fit_regression(x, treatment, spend - spend.mean())
    observed = spend[treatment > 0].mean() - spend[treatment < 0].mean()
    assert effect.mean() == pytest.approx(observed, abs=spend.std() / 100)  # a standard error
    assert compute_rms(effect - 2 * (x[:, 0] > 0)) < 0.5
    assert np.mean(np.abs(effect - 2 * (x[:, 0] > 0)) < 1.96 * error) > 0.85


@pytest.mark.parametrize("by_cluster", [True, False], ids=["cluster assignment", "random effects"])
def test_regression_with_clusters_avoids_false_heterogeneity_and_covers(by_cluster):
    rng, x, treatment = draw_trial(3000)
    cluster = rng.integers(60, size=3000)
    x[:, :4] = rng.normal(size=(60, 4))[cluster]
    shared = rng.normal(size=60)[cluster]
    treatment = cluster % 2 - 0.5 if by_cluster else treatment
    outcome = shared * (1 if by_cluster else 2 * treatment) + rng.normal(size=3000)
    _, naive, _ = fit_regression(x, treatment, outcome)
    _, effect, error = fit_regression(x, treatment, outcome, cluster=cluster)
    assert effect.std() < 0.4 * naive.std()
    assert np.mean(np.abs(effect) < 1.96 * error) > 0.9
    assert error.min() > 0.2  # The mean of 60 clusters has a standard error of 0.26.


@pytest.mark.parametrize("block_size", [1, 7, 100])
def test_gram_correction_is_independent_of_block_size(block_size):
    rng = np.random.default_rng(0)
    cluster, treatment = np.sort(rng.integers(6, size=50)), rng.normal(size=50)
    columns = rng.normal(size=(3, 50))
    correction = ClusterEffects(
        np.flatnonzero(np.diff(cluster, prepend=-1)), 0.7
    ).create_correction(treatment, 3)
    for start in range(0, 50, block_size):
        rows = slice(start, min(start + block_size, 50))
        correction.add_block(columns[:, rows], rows)
    covariance = np.eye(50) + 0.7 * np.outer(treatment, treatment) * (cluster[:, None] == cluster)
    expected = columns @ np.linalg.solve(covariance, columns.T)
    np.testing.assert_allclose(columns @ columns.T - correction.gram, expected)


def test_regression_weights_select_population_but_add_no_information():
    rng, x, treatment = draw_trial()
    included, noise = rng.random(2000) < 0.25, rng.normal(size=2000)
    outcome = treatment * included + noise
    _, effect, error = fit_regression(x, treatment, outcome, weight=np.where(included, 1e6, 1.0))
    _, subset, subset_error = fit_regression(x[included], treatment[included], outcome[included])
    assert effect.mean() == pytest.approx(subset.mean(), abs=0.03)
    assert error.mean() == pytest.approx(subset_error.mean(), rel=0.25)


def test_subsample_rows_keeps_small_arm_and_mean_effect():
    rng = np.random.default_rng(0)
    treatment = (rng.random(100_000) < 0.005) - 0.005
    zeros, outcome = np.zeros(100_000), treatment + rng.normal(size=100_000)
    rows = Residuals(np.arange(100_000), outcome, treatment, zeros, zeros)
    subsample = rows.subsample_rows(2000, rng)
    assert len(subsample) < 2200
    assert np.sum(subsample.treatment > 0) == np.sum(treatment > 0)
    assert subsample.estimate_effect_offset() == pytest.approx(rows.estimate_effect_offset())


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_array])
def test_regression_finds_one_modifier_among_many_columns(matrix_type):
    rng, _, treatment = draw_trial()
    x = (rng.random((2000, 500)) < 0.2).astype(np.float32)
    _, effect, _ = fit_regression(
        matrix_type(x), treatment, treatment * x[:, 400] + rng.normal(size=2000)
    )
    assert compute_rms(effect - x[:, 400]) < 0.2


def test_regression_corrects_bias_along_propensity():
    """Both nuisance models underfit the confounder, so least squares estimates about 0.5."""
    rng, x, _ = draw_trial(4000)
    expected = special.expit(0.5 * x[:, 0])
    treatment = (rng.random(4000) < special.expit(2 * x[:, 0])) - expected
    outcome = 0.5 * x[:, 0] + 0.3 * rng.normal(size=4000)
    assert treatment @ outcome / (treatment @ treatment) > 0.4
    assert compute_rms(fit_regression(x, treatment, outcome, expected_treatment=expected)[1]) < 0.08


@pytest.mark.parametrize("size", [0, 2])
def test_regression_handles_noiseless_outcomes_and_constant_columns(size):
    _, x, treatment = draw_trial(100)
    with np.errstate(all="raise", under="ignore"):
        _, effect, error = fit_regression(0 * x, treatment, size * treatment)
    np.testing.assert_allclose(effect, size, atol=1e-4)
    assert error.max() < 0.01


def test_effect_stage_recovers_binary_outcome_effects_of_three_arms():
    rng, x, _ = draw_trial(9000)
    arm, truth = rng.integers(3, size=9000), np.full((9000, 3), 0.3)
    truth[:, 1] += 0.3 * (x[:, 0] > 0)
    truth[:, 2] -= 0.1
    y = 1.0 * (rng.random(9000) < truth[np.arange(9000), arm])
    flat, ensemble_variance = np.full((9000, 3), 1 / 3), np.full((9000, 2), 1e-4)
    study = Study.fit(x, y, arm, propensity=flat)
    stage = EffectStage.fit(replace(study, first_stage=flat), x, ensemble_variance[0], rng)
    outcomes = stage.predict_outcomes(x, flat)
    errors = subtract_control(outcomes - truth)
    assert compute_rms(errors) < 0.04
    variance = stage.predict_effect_variance(x, flat, ensemble_variance)
    assert np.mean(errors**2 < 1.96**2 * variance) > 0.9
    np.testing.assert_allclose(outcomes @ stage.arm_weights, 1 / 3)


def test_regression_covers_undetectable_heterogeneity_in_small_study():
    covered = []
    for seed in range(4):
        rng, x, treatment = draw_trial(100, 300, seed)
        truth = 0.4 * x[:, :4].sum(axis=1)
        _, effect, error = fit_regression(x, treatment, treatment * truth + rng.normal(size=100))
        covered.append(np.abs(effect - truth) < 1.96 * error)
    assert np.mean(covered) > 0.8
