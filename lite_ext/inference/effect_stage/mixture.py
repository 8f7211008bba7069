"""The effect of one treatment on the mean outcome, as a sum of regressions.

    effect(x) = (1 - w) * additive(x) + w * scale(x) * multiplicative(x) + tail(x) + shift(x)

A regression weights rows by their inverse variance and winsorises outliers. That is efficient if
the treatment shifts the outcome. Two further regressions cover the cases where it is biased:

- The treatment multiplies the outcome, so the effect is largest in the noisiest rows, which have
  the least weight. `scale` is the size of the noise, and `w` is the posterior probability that the
  effect is simpler as a multiple of it.
- The treatment changes the rate of extreme outcomes. `tail` is fitted to those, without weights or
  winsorising.

`shift` keeps the mean of the result close to the unbiased average effect.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from lite_ext.inference.effect_stage import priors
from lite_ext.inference.effect_stage.posterior import PosteriorFit, PosteriorFitter
from lite_ext.inference.effect_stage.regression import EffectRegression, RegressionData
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.effect_stage.tail import compute_undetected_variance, find_events, fit_tail
from lite_ext.utils.arrays import Floats, Matrix
from lite_ext.utils.threads import run_concurrently

_MAX_ROWS = 100_000  # bounds the time and memory of a fit
_MIN_SCALE_VARIATION = 0.15  # With a smaller standard deviation of `scale`, the two models agree.
# The effect's exponent in the noise's scale. It is below 1 because the scale's errors multiply the
# effect, and is uncertain because a count's noise grows more slowly than its mean.
_SCALE_EXPONENT, _SCALE_EXPONENT_STD = 0.85, 0.25
_EVIDENCE_FACTOR = 0.5  # on the log Bayes factor of two models that are both misspecified
_MIN_WEIGHT = 0.02  # A multiplicative regression with less weight isn't worth its prediction time.


@dataclass(frozen=True, eq=False)
class Multiplicative:
    """The effect `exp(log_scale) * regression`, and its posterior probability `weight`."""

    regression: EffectRegression
    log_scale: EffectRegression
    weight: float


@dataclass(frozen=True, eq=False)
class EffectMixture:
    """Its methods take each row's features, baseline and first-stage effect."""

    additive: EffectRegression
    multiplicative: Multiplicative | None = None
    tail: EffectRegression | None = None
    tail_variance: float = 0.0  # of an undetected effect on extreme outcomes
    shift: float = 0.0  # is added to `additive` and to `multiplicative.regression`

    @classmethod
    def fit(
        cls,
        matrix: Matrix,
        rows: Residuals,
        rng: np.random.Generator,
        *,
        ensemble_variance: float = 0.0,
        budget: float = 1.0,
    ) -> Self:
        """Fit the effect of one unit of treatment, under `priors.DEFAULT_PRIORS`.

        Args:
            ensemble_variance: The mean variance of the first stage's members' effects.
            budget: A factor in (0, 1] on the row limit and on the number of Gibbs sweeps.
        """
        data = RegressionData.from_rows(matrix, rows.subsample_rows(round(budget * _MAX_ROWS), rng))
        events = find_events(data)
        tail_variance = data.unit**2 * compute_undetected_variance(data.rows, events)
        tail, data = fit_tail(data, events, budget, rng)
        variance = ensemble_variance / data.unit**2
        fit = PosteriorFitter(data, data.rows, priors.DEFAULT_PRIORS, variance).fit(budget, rng)
        multiplicative, additive = run_concurrently(
            lambda: _fit_multiplicative(data, fit, budget, rng),
            lambda: data.to_regression(fit.posterior),
        )
        return cls(additive, multiplicative, tail, tail_variance)

    def predict_effect(
        self, matrix: Matrix, baseline: Floats, first_effect: Floats | float = 0
    ) -> Floats:
        """Return the posterior mean of each row's effect."""
        tail = self.tail.predict_effect(matrix, baseline) if self.tail else 0
        effect = self.additive.predict_effect(matrix, baseline, first_effect - tail) + self.shift
        if other := self.multiplicative:
            scale = np.exp(other.log_scale.predict_effect(matrix, baseline))
            scaled = scale * (other.regression.predict_effect(matrix, baseline) + self.shift)
            effect += other.weight * (scaled - effect)
        return effect + tail

    def predict_variance(
        self,
        matrix: Matrix,
        baseline: Floats,
        first_effect: Floats | float = 0,
        ensemble_variance: Floats | float = 0,
    ) -> Floats:
        """Return each row's error variance, given that of the first stage's members' effects."""
        if self.tail:
            first_effect = first_effect - self.tail.predict_effect(matrix, baseline)
        variance = self.additive.predict_variance(matrix, baseline, first_effect, ensemble_variance)
        variance += self.shift**2
        if other := self.multiplicative:
            scale = np.exp(log_scale := other.log_scale.predict_effect(matrix, baseline))
            scaled = scale * other.regression.predict_effect(matrix, baseline)
            own = scale**2 * (other.regression.predict_variance(matrix, baseline) + self.shift**2)
            own += np.square(_SCALE_EXPONENT_STD * log_scale * scaled)
            difference = scaled - self.additive.predict_effect(matrix, baseline, first_effect)
            variance += other.weight * (own - variance + (1 - other.weight) * difference**2)
        variance += self.tail_variance
        return variance + (self.tail.predict_variance(matrix, baseline) if self.tail else 0)


def _fit_multiplicative(
    data: RegressionData, additive: PosteriorFit, budget: float, rng: np.random.Generator
) -> Multiplicative | None:
    rows, prior, noise = data.rows, priors.DEFAULT_PRIORS, additive.noise
    residuals = rows.outcome - rows.to_outcome(additive.effect)
    log_scale, scale = data.fit_noise_scale(residuals, _SCALE_EXPONENT)
    if scale.std() < _MIN_SCALE_VARIATION:
        return None
    treatment = rows.to_outcome(scale)
    means = rows.raw_treatment * scale - treatment
    scaled = replace(rows, treatment=treatment, level_treatment=means, first_effect=None)
    fit = PosteriorFitter(data, scaled, prior, 0).fit(budget, rng)
    # Mallows' Cp of both fits, under one noise model.
    fitted = np.array([rows.to_outcome(additive.effect), scaled.to_outcome(fit.effect)])
    risks = np.square(noise.outcome - noise.sqrt_weight * fitted).sum(axis=1)
    risks += [2 * additive.degrees_of_freedom, 2 * fit.degrees_of_freedom]
    log_odds = special.logit(prior.multiplicative_probabilities[rows.is_zero_bounded])
    weight = float(special.expit(log_odds + _EVIDENCE_FACTOR * (risks[0] - risks[1]) / 2))
    if weight < _MIN_WEIGHT:
        return None
    return Multiplicative(data.to_regression(fit.posterior), log_scale, weight)
