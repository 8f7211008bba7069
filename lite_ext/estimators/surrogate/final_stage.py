"""A T-learner of Bayesian ridge regressions, from which a trial's effect stage starts.

In arm k,   outcome - baseline = intercept_k + features (shared + specific_k) + noise,

with specific_0 = 0. The baseline is the untreated outcome that the historical data predict. The
prior variances of the shared and arm-specific slopes are averaged over a grid by marginal
likelihood. A trial too small to show heterogeneity therefore gives a nearly constant effect, and a
control arm that resembles the historical data gains their precision.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from lite_ext.data.design import Design
from lite_ext.inference.bayesian_ridge import BayesianRidge, Spectrum
from lite_ext.utils.arrays import Codes, Floats

# The grid of total variances that a group of slopes explains, over the noise variance. The first
# is effectively zero, and has extra prior weight so that weak evidence leaves the slopes at zero.
_SIGNAL_TO_NOISE_GRID = np.array([1e-5, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0])
_GRID_LOG_PRIOR = np.log([4.0, 1, 1, 1, 1, 1, 1, 1, 1, 1])
_INTERCEPT_PRIOR_STD = 1e3  # uninformative


@dataclass(frozen=True, eq=False)
class RidgeStage:
    coefficients: Floats  # (K, 1 + features): each arm's intercept and slopes
    effect_covariance: Floats  # (K - 1, 1 + features, 1 + features), against the control

    @classmethod
    def fit(cls, features: Floats, y: Floats, arm: Codes, n_arms: int, weight: Floats) -> Self:
        """`weight` is each row's effective sample size, as from `compute_effective_weights`."""
        width, centre, unit = 1 + features.shape[1], y.mean(), y.std() or 1.0
        sqrt_weight = np.sqrt(weight)
        y = sqrt_weight * (y - centre) / unit
        # The coefficients are the shared block, which is the control's, then one block per arm.
        gram, moment = np.zeros((n_arms, width, n_arms, width)), np.zeros((n_arms, width))
        for k in range(n_arms):
            rows = _add_intercept(features[arm == k]) * sqrt_weight[arm == k, None]
            arm_gram, blocks = rows.T @ rows, {0, k}
            for i, j in product(blocks, blocks):
                gram[i, :, j] += arm_gram
            moment[list(blocks)] += y[arm == k] @ rows
        gram, moment = gram.reshape(moment.size, -1), moment.ravel()

        # One spectrum per variance of the shared slopes; each covers all arm-specific variances.
        axes = np.eye(len(gram)).reshape(-1, n_arms, width)
        intercepts, shared = _INTERCEPT_PRIOR_STD * axes[..., 0], axes[:, 0, 1:]
        specific = axes[:, 1:, 1:].reshape(len(gram), -1)
        variances = _SIGNAL_TO_NOISE_GRID / max(width - 1, 1)
        fixed_roots = (np.c_[intercepts, np.sqrt(variance) * shared] for variance in variances)
        spectra = [Spectrum.from_roots(gram, fixed, specific) for fixed in fixed_roots]
        log_prior = np.add.outer(_GRID_LOG_PRIOR, _GRID_LOG_PRIOR)
        squares, degrees_of_freedom = float(y @ y), max(weight.sum() - n_arms, 3)
        ridge = BayesianRidge(spectra, variances, moment, log_prior, squares, degrees_of_freedom)
        covariance = np.einsum("kikj->kij", ridge.compute_covariance().reshape((n_arms, width) * 2))
        coefficients = ridge.mean.reshape(n_arms, width)
        coefficients[1:] += coefficients[0]
        coefficients *= unit
        coefficients[:, 0] += centre
        return cls(coefficients, covariance[1:] * unit**2)

    def predict_outcomes(self, features: Floats) -> Floats:
        return np.asarray(_add_intercept(features) @ self.coefficients.T)

    def predict_effect_variance(self, features: Floats) -> Floats:
        rows = _add_intercept(features)
        return np.asarray(((rows @ self.effect_covariance) * rows).sum(axis=-1).T)


def compute_effective_weights(design: Design, y: Floats, arm: Codes) -> Floats:
    """Return each row's effective sample size for a difference in means, under `design`."""
    weight, treated = design.weights, (arm > 0) - np.mean(arm > 0)
    scores = treated * (y - (np.bincount(arm, weight * y) / np.bincount(arm, weight))[arm])
    variance = np.square(design.sum_by_unit((weight * scores)[:, None])).sum()
    return weight * min(weight @ scores**2 / (variance or 1) or 1, weight.sum() / (weight @ weight))


def _add_intercept(features: Floats) -> Floats:
    return np.column_stack([np.ones(len(features)), features])
