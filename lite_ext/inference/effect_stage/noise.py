"""The noise model of the effect regression: heteroscedasticity, outliers and clusters.

Three measures keep noise from being fitted as an effect. Rows are weighted by their inverse
modelled variance. Outlying residuals are winsorised, and the excess is modelled separately. The
rows of a cluster share a random effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from lite_ext.inference.bayesian_ridge import BayesianRidge, Spectrum
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.ramps import Floats32
from lite_ext.utils.arrays import Codes, Floats, iter_chunks
from lite_ext.utils.threads import map_in_threads

_SIGNAL_TO_NOISE_GRID = np.geomspace(1e-3, 10, 13)  # the variance ratios that a ridge averages over
_FISHER_SCORING_STEPS = 3  # each costs one ridge fit
_MAX_RESIDUAL_RATIO = 6.0  # of |residual| to its expectation; bounds an outlier's influence on it
_VARIANCE_FLOOR = 0.05  # as a fraction of the typical variance, so that no row gets all the weight
_MIN_NOISE_STD = 1e-3  # in units of the residuals; noiseless data would get infinite weight
# Residuals are winsorised at `_CLIP_STDS` standard deviations. Above `_CLIP_ROWS` rows the
# threshold grows as a power of the row count, so that its bias falls with the standard error.
_CLIP_STDS, _CLIP_ROWS, _CLIP_EXPONENT = 4.0, 4000, 0.25
_CLIP_ITERATIONS = 3  # each reduces the outliers' influence on the threshold


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The regression `outcome = treatment * effect + noise`, whitened to noise variance 1."""

    sqrt_weight: Floats  # of each row; the next three are multiplied by it
    treatment: Floats
    outcome: Floats  # winsorised
    excess: Floats  # the part of the outcome that winsorising removed
    std: float  # of the noise before whitening, over all rows
    nuisance_variance: float  # the prior variance of each term that corrects E[y | x]

    @classmethod
    def fit(cls, rows: Residuals, effect: Floats, nuisance: Floats32) -> Self:
        """Fit at the current `effect`. The variance and E[y | x] may depend on `nuisance`."""
        residuals = rows.outcome - rows.to_outcome(effect)
        variance, threshold = rows.variance, np.inf  # A bounded outcome has no outliers.
        if variance is None:
            variance = np.exp(2 * fit_log_scale(nuisance, residuals).fitted)
            threshold = compute_clip_threshold(len(rows))
        variance = variance + 1e-12
        std = np.sqrt(variance + _VARIANCE_FLOOR * np.sqrt(variance).mean() ** 2)
        weights = rows.weights / rows.weights.mean()
        target = std * winsorise_values(residuals / std, threshold)
        correction, _, prior_variance = _prepare_ridge(nuisance, weights / std**2)(target)
        standardised = (residuals - correction) / std
        clipped = winsorise_values(standardised, threshold)
        excess = (standardised - clipped) * std
        excess -= np.average(excess, weights=weights / std**2)

        # Sampling weights add no information, so `scale` matches the model-based variance of the
        # score to its empirical variance.
        information = weights * np.square(rows.treatment / std) + 1e-300
        squares = np.square(clipped - np.average(clipped, weights=weights)) + _MIN_NOISE_STD**2
        scale = (information * weights) @ squares / (information * weights @ (variance / std**2))
        sqrt_weight = np.sqrt(weights / np.average(weights, weights=information) / scale) / std
        whitened = (sqrt_weight * x for x in (rows.treatment, rows.outcome - excess, excess))
        treatment, outcome, excess = whitened
        pooled_std = float(np.sqrt(scale * np.average(std**2, weights=weights)))
        return cls(sqrt_weight, treatment, outcome, excess, pooled_std, prior_variance * scale)


class RidgeFit(NamedTuple):
    fitted: Floats
    slopes: Floats
    # Of a slope: the posterior geometric mean, over the noise variance of a row with weight 1.
    prior_variance: float


def _prepare_ridge(terms: Floats32, weight: Floats) -> Callable[[Floats], RidgeFit]:
    """Return a function that fits any target, with one factorisation for all of them."""
    sqrt_weight = np.sqrt(weight).astype(np.float32)
    means = terms @ (weight / weight.sum()).astype(np.float32)

    def compute_gram(rows: slice) -> Floats:
        x = terms[:, rows] - means[:, None]
        x *= sqrt_weight[rows]
        return np.asarray(x @ x.T, float)

    grams = map_in_threads(compute_gram, list(iter_chunks(len(weight), 4 * len(terms))))
    spectrum = Spectrum.from_gram(np.sum(grams, axis=0))
    variances = _SIGNAL_TO_NOISE_GRID * len(weight) / (spectrum.eigenvalues.sum() or 1)

    def fit_target(target: Floats) -> RidgeFit:
        y = target - (mean := np.average(target, weights=weight))
        moment = terms @ (weight * y).astype(np.float32)
        ridge = BayesianRidge([spectrum], variances, moment, 0, float(weight @ y**2), len(y))
        prior_variance = float(np.exp(ridge.probabilities[0] @ np.log(variances)))
        slopes = ridge.mean.astype(np.float32)
        return RidgeFit(mean + (slopes @ terms - slopes @ means), ridge.mean, prior_variance)

    return fit_target


def fit_log_scale(terms: Floats32, residuals: Floats) -> RidgeFit:
    """Fit log E|residual| up to a constant, by a log-link gamma regression."""
    magnitudes, ones = np.abs(residuals) / (np.abs(residuals).mean() or 1), np.ones(len(residuals))
    fit, fit_ridge = RidgeFit(0 * ones, np.zeros(len(terms)), 0), _prepare_ridge(terms, ones)
    for _ in range(_FISHER_SCORING_STEPS):
        ratio = np.minimum(magnitudes * np.exp(-fit.fitted), _MAX_RESIDUAL_RATIO)
        fit = fit_ridge(fit.fitted + ratio - 1)
    return fit


def compute_clip_threshold(row_count: int) -> float:
    return float(_CLIP_STDS * max(1, row_count / _CLIP_ROWS) ** _CLIP_EXPONENT)


def winsorise_values(values: Floats, threshold: float) -> Floats:
    """Clip to `threshold` standard deviations about the mean, both estimated from the result."""
    clipped = values
    for _ in range(_CLIP_ITERATIONS * bool(threshold < np.inf)):
        mean, radius = clipped.mean(), threshold * clipped.std()
        clipped = values.clip(mean - radius, mean + radius)
    return clipped


@dataclass(frozen=True, eq=False)
class ClusterEffects:
    """A random treatment effect per cluster. The rows of a cluster must be contiguous.

    If whole clusters are assigned, it also absorbs their random intercepts. Otherwise the treatment
    residual is independent of the intercepts, so they cause no bias.
    """

    starts: Codes  # the index of each cluster's first row
    variance: float  # of the random effect

    @classmethod
    def fit(cls, cluster: Codes | None, treatment: Floats, residuals: Floats) -> Self:
        """Fit by the method of moments, from the cross products of scores within clusters."""
        if cluster is None:
            return cls(np.arange(len(treatment)), 0.0)
        starts, information = np.flatnonzero(np.diff(cluster, prepend=-1)), treatment**2
        scores = treatment * residuals
        scores -= information * scores.sum() / (information.sum() or 1)
        observed, expected = (
            np.square(np.add.reduceat(values, starts)).sum() - values @ values
            for values in (scores, information)
        )
        has_pairs = expected > 1e-9 * (information @ information)
        return cls(starts, max(observed / expected, 0) if has_pairs else 0.0)

    def create_correction(self, treatment: Floats, size: int) -> "GramCorrection":
        information = np.add.reduceat(treatment**2, self.starts)
        weights = self.variance / (1 + self.variance * information)
        return GramCorrection(self.starts, treatment, weights, np.zeros((size, size)))

    def compute_sum_variance(self, values: Floats) -> float:
        """Return the cluster-robust variance of the sum of zero-mean `values`."""
        return float(np.square(np.add.reduceat(values, self.starts)).sum())


@dataclass(eq=False)
class GramCorrection:
    """Accumulates what cluster random effects subtract from a Gram matrix (Sherman-Morrison)."""

    starts: Codes
    treatment: Floats
    weights: Floats  # of each cluster's squared score
    gram: Floats
    carry: Floats | float = 0.0  # the partial score of a cluster that continues in the next block

    def add_block(self, block: Floats32, rows: slice) -> None:
        """Add `block` (size, rows). Consecutive calls must cover consecutive `rows`."""
        first, last = self.starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
        starts = (self.starts[first : last + 1] - rows.start).clip(0)
        scores = np.add.reduceat(block * self.treatment[rows], starts, axis=1)
        scores[:, 0] += self.carry
        is_split = rows.stop < len(self.treatment) and rows.stop not in self.starts[last : last + 2]
        self.carry = scores[:, -1] * is_split
        scores[:, -1] -= self.carry
        scores *= np.sqrt(self.weights[first : last + 1])
        self.gram += scores @ scores.T
