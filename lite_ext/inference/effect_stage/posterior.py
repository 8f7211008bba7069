"""The posterior of the effect's coefficients.

Two components are fitted: a sparse sum of dictionary terms, and the first stage's effect plus such
a sum. The former is better for an effect that is small relative to the noise, and the latter for a
strong and complex one. They are mixed by their estimated risks. Both also correct E[y | x] with
nuisance terms in the baseline, the expected treatment and each column, as the Bayesian causal
forest does (Hahn, Murray and Carvalho 2020).

A short pilot fit comes first. Its residuals give the noise model and a second search for terms.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lite_ext.inference.effect_stage.dictionary import CoefficientPosterior, TermDictionary
from lite_ext.inference.effect_stage.noise import ClusterEffects, NoiseModel
from lite_ext.inference.effect_stage.priors import EffectPriors
from lite_ext.inference.effect_stage.regression import ERROR_TO_ENSEMBLE_VARIANCE, RegressionData
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.effect_stage.sampler import GaussianBlock, SamplerPrior, sample_posterior
from lite_ext.inference.estimates import compute_normal_log_density
from lite_ext.inference.ramps import FIRST_STAGE, INTERCEPT, TERM_OFFSET, EffectTerms, Floats32
from lite_ext.utils.arrays import Floats, iter_chunks, subsample_rows
from lite_ext.utils.threads import map_in_threads

_MAX_SEARCH_ROWS = 12_000  # bounds the time of the search; the selected terms use all rows
_MAX_ERROR_ROWS = 2000  # enough for the mean of the posterior variance
_PILOT_SWEEPS, _SWEEPS = 4, 16  # of the Gibbs sampler, trading time against Monte Carlo error
_CHUNK_DIVISOR = 16  # on the usual chunk size, so that a chunk of terms fits in a core's cache
_FLAT_VARIANCE = 1e6  # an uninformative prior
_MIN_DF_FRACTION = 0.5  # that of pairs; a level of one row has no part in the noise's estimate
_JITTER = 1e-5  # relative to the Gram matrix's diagonal; exceeds float32 rounding error
_WEIGHT_GRID = np.linspace(0, 1, 21)  # quadrature points for the first stage's weight


class _MixtureComponents(NamedTuple):
    means: Floats  # (components, coefficients)
    roots: Floats  # (components, draws, coefficients): square roots of their covariances
    residual_gram: Floats  # (components, components)
    degrees_of_freedom: Floats  # (components,): effective numbers of parameters


class PosteriorFit(NamedTuple):
    noise: NoiseModel
    posterior: CoefficientPosterior
    effect: Floats  # (n,), without the winsorised excess
    terms_effect: Floats  # (n,): of the component without the first stage
    degrees_of_freedom: float


class PosteriorFitter:
    """Fits the effect. The pilot fit and the final fit share the dictionary and cluster variance.

    `ensemble_variance` is the mean variance of the first stage's members' effects, in the units of
    `rows`, which are `data.rows` or a transformation of them.
    """

    def __init__(
        self, data: RegressionData, rows: Residuals, priors: EffectPriors, ensemble_variance: float
    ) -> None:
        self.rows, self.columns, self.nuisance = rows, data.values, data.nuisance
        self.feature_count, self.ensemble_variance = data.feature_count, ensemble_variance
        self.search_rows = slice(None, None, -(-len(rows) // _MAX_SEARCH_ROWS))
        feature_prior = (1 - priors.baseline_probability) / max(data.feature_count, 1)
        column_prior = np.append([feature_prior] * len(data.columns), priors.baseline_probability)
        searched = data.values[:, self.search_rows].copy()
        self.priors, self.dictionary = priors, TermDictionary(searched, column_prior, priors)
        slopes = self.dictionary.ramps[self.dictionary.slopes]
        weights = self.dictionary.slope_prior * np.append(data.is_diffuse, False)[slopes.column]
        self.diffuse_weights = weights / (weights.sum() or 1)
        self.clusters: ClusterEffects | None = None

    def fit(self, budget: float, rng: np.random.Generator) -> PosteriorFit:
        """Run the pilot fit and the final fit, whose sweep count is scaled by `budget`."""
        effect = self.rows.first + self.rows.estimate_effect_offset()
        pilot = self._fit_mixture(effect, np.full(len(effect), effect.mean()), _PILOT_SWEEPS, rng)
        sweeps = max(_PILOT_SWEEPS, round(budget * _SWEEPS))
        fit = self._fit_mixture(pilot.effect, pilot.terms_effect, sweeps, rng)
        terms, mean, root = self._restore_excess(fit)
        extra = self._compute_undetected_std(fit.noise) * np.eye(1, len(mean), INTERCEPT)
        return fit._replace(posterior=CoefficientPosterior(terms, mean, np.vstack([root, extra])))

    def _fit_mixture(
        self, effect: Floats, terms_effect: Floats, sweeps: int, rng: np.random.Generator
    ) -> PosteriorFit:
        """Refit, from the previous `effect` and `terms_effect` (see `PosteriorFit`)."""
        rows, noise = self.rows, NoiseModel.fit(self.rows, effect, self.nuisance)
        treatment, subset = noise.treatment, self.search_rows
        if self.clusters is None:  # Only the initial residuals are out of fold.
            residuals = noise.outcome - noise.sqrt_weight * rows.to_outcome(effect)
            self.clusters = ClusterEffects.fit(rows.cluster, treatment, residuals)
        residuals = noise.outcome - noise.sqrt_weight * rows.to_outcome(terms_effect)
        scores = treatment * residuals * noise.std
        self.dictionary.search_terms((treatment * noise.std)[subset] ** 2, scores[subset])
        terms, log_prior = self.dictionary.get_terms()
        design = terms.build_design(self.columns[:, subset], rows.first[subset])
        stds, concentration = _describe_terms(design, treatment[subset])
        log_prior -= self.priors.small_support_rows * concentration[TERM_OFFSET:]
        prior = self._build_sampler_prior(log_prior, effect.std() / noise.std)
        components = self._fit_components(noise, terms, stds, prior, sweeps, rng)

        weights, (means, roots, _, degrees_of_freedom) = np.ones(1), components
        if rows.first_effect is not None:
            weight = self._estimate_mixture_weight(components, design)
            weights = np.array([1 - weight, weight])
        mean = weights @ means
        roots = np.concatenate([roots, (means - mean)[:, None]], axis=1)
        root = np.concatenate(roots * np.sqrt(weights)[:, None, None])
        posterior, stacked = CoefficientPosterior(terms, mean, root), np.array([mean, means[0]])
        effect, terms_effect = terms.multiply_design(stacked, self.columns, rows.first)
        return PosteriorFit(noise, posterior, effect, terms_effect, weights @ degrees_of_freedom)

    def _fit_components(
        self,
        noise: NoiseModel,
        terms: EffectTerms,
        stds: Floats32,
        prior: SamplerPrior,
        sweeps: int,
        rng: np.random.Generator,
    ) -> _MixtureComponents:
        """Fit the terms to the residuals of an intercept and, in component 1, the first stage."""
        treatment, n_components = noise.treatment, 1 if self.rows.first_effect is None else 2
        means = np.zeros((n_components, len(stds)))
        means[1:, FIRST_STAGE] = 1
        first, constant = (
            noise.sqrt_weight * self.rows.to_outcome(x) for x in (self.rows.first, 1)
        )
        targets = noise.outcome - np.outer(means[:, FIRST_STAGE], first)
        means[:, INTERCEPT] = targets @ treatment / (treatment @ treatment or 1)
        gram = self._compute_gram(noise, terms, targets - np.outer(means[:, INTERCEPT], constant))
        # The sampler's coefficients are in units of the noise per standard deviation of a term.
        units = noise.std / np.append([1, 1], stds[TERM_OFFSET:].clip(self.priors.min_term_std))
        scales = np.append(units, np.ones(n_components))
        gram *= np.outer(scales, scales)

        mean, deviations = sample_posterior(gram, prior, sweeps, rng)
        roots = deviations / np.sqrt(deviations.shape[1])
        degrees_of_freedom = np.sum(roots @ gram[: len(units), : len(units)] * roots, axis=(1, 2))
        residuals = np.hstack([-mean, np.eye(n_components)])
        means[:, INTERCEPT:] += mean * units
        roots = np.pad(roots * units, ((0, 0), (0, 0), (INTERCEPT, 0)))
        return _MixtureComponents(means, roots, residuals @ gram @ residuals.T, degrees_of_freedom)

    def _build_sampler_prior(self, log_term_prior: Floats, effect_scale: float) -> SamplerPrior:
        """Return the prior on the intercept, the baseline and the terms, in that order."""
        priors = self.priors
        slabs, diffuse = (np.array(x, float) for x in (priors.slab_scales, priors.diffuse_scales))
        slabs[-1], diffuse[-1] = max(slabs[-1], effect_scale), max(diffuse[-1], effect_scale)
        log_prior = np.r_[-np.inf, np.log(priors.proportional_probability), log_term_prior]
        variances = np.outer(diffuse**2, np.r_[0, 0, self.diffuse_weights])
        variances[:, 0] = _FLAT_VARIANCE
        return SamplerPrior(log_prior, slabs**2, variances, priors)

    def _compute_gram(self, noise: NoiseModel, terms: EffectTerms, targets: Floats) -> Floats:
        """Return the Gram matrix of `design[INTERCEPT:]` and `targets`.

        The nuisance terms and the cluster random effects are integrated out.
        """
        assert self.clusters is not None
        n_nuisance = 1 + len(self.nuisance)
        size = n_nuisance + TERM_OFFSET - INTERCEPT + len(terms) + len(targets)
        rows, scale = self.rows, noise.sqrt_weight.astype(np.float32)
        treatment, chunks = (
            rows.raw_treatment.astype(np.float32),
            list(iter_chunks(len(rows), 2 * size)),
        )

        def build_regressors(chunk: slice) -> Floats32:
            design = terms.build_design(self.columns[:, chunk], rows.first[chunk])[INTERCEPT:]
            return np.concatenate([self.nuisance[:, chunk], design * treatment[chunk]])

        if rows.level is not None:
            means: Any = sum(rows.compute_level_means(build_regressors(x), x) for x in chunks)

        def build_block(chunk: slice) -> Floats32:
            regressors = build_regressors(chunk)
            if rows.level is not None:
                regressors -= means[:, rows.level[chunk]]
            regressors *= scale[chunk]
            parts = scale[None, chunk], regressors, targets[:, chunk]
            return np.concatenate(parts, dtype=np.float32)

        gram = np.zeros((size, size))
        grams = map_in_threads(lambda chunk: (block := build_block(chunk)) @ block.T, chunks)
        correction = self.clusters.create_correction(noise.treatment, size)
        for chunk, chunk_gram in zip(chunks, grams, strict=True):
            gram += chunk_gram
            if self.clusters.variance:
                correction.add_block(build_block(chunk), chunk)
        gram += _JITTER * np.diag(gram.diagonal()) - correction.gram
        if rows.level is not None:  # Each level's mean took a degree of freedom from the noise.
            gram *= max(1 - len(np.unique(rows.level)) / len(rows), _MIN_DF_FRACTION)
        variances = np.append(_FLAT_VARIANCE, np.full(len(self.nuisance), noise.nuisance_variance))
        return GaussianBlock.fit(gram, variances).marginalise_gram(gram)[n_nuisance:, n_nuisance:]

    def _estimate_mixture_weight(self, components: _MixtureComponents, design: Floats32) -> float:
        """Return the posterior mean of component 1's weight in the minimum-risk mixture.

        The likelihood comes from Mallows' Cp. It is weak, so the prior matters: it favours the
        component with the smaller expected squared error.
        """
        priors, (_, roots, gram, degrees_of_freedom) = self.priors, components
        sample = design[:, subsample_rows(design.shape[1], _MAX_ERROR_ROWS)]
        terms_error = np.square(roots[0].astype(np.float32) @ sample).sum(axis=0).mean()
        terms_error += priors.approximation_error_fraction**2 * self.rows.first.var()
        first_stage_error = ERROR_TO_ENSEMBLE_VARIANCE * self.ensemble_variance
        log_odds = np.log(terms_error + 1e-300) - np.log(first_stage_error + 1e-300)
        distance = _WEIGHT_GRID - special.expit(priors.first_stage_odds_exponent * log_odds)
        kernel = np.exp(-np.square(distance / priors.first_stage_weight_std) / 2)
        log_prior = np.log(kernel + priors.first_stage_weight_floor)
        slope = gram[0, 0] - gram[0, 1] + degrees_of_freedom[0] - degrees_of_freedom[1]
        curvature = gram[0, 0] - 2 * gram[0, 1] + gram[1, 1]
        log_posterior = log_prior + slope * _WEIGHT_GRID - curvature * _WEIGHT_GRID**2 / 2
        return float(special.softmax(log_posterior) @ _WEIGHT_GRID)

    def _restore_excess(self, fit: PosteriorFit) -> CoefficientPosterior:
        """Add back the part of the effect that winsorising removed.

        Its mean is restored in full. It may also be proportional to the fitted effect, as when the
        treatment multiplies a skewed outcome or makes a rare event more frequent.
        """
        assert self.clusters is not None
        treatment, excess = fit.noise.treatment, fit.noise.excess
        if not excess.any():
            return fit.posterior
        terms, mean, root = fit.posterior
        fitted = fit.noise.sqrt_weight * self.rows.to_outcome(fit.effect)
        squared_norm, information = fitted @ fitted + 1e-12, treatment @ treatment + 1e-12
        # The fit includes the clipped outliers, so it correlates with their excess (Stein's lemma).
        optimism = fit.degrees_of_freedom * np.mean((fit.noise.outcome - fitted) * excess)
        estimate = (fitted @ excess - optimism) / squared_norm
        variance = self.clusters.compute_sum_variance(fitted * excess) / squared_norm**2 + 1e-12
        gain, gain_variance = _shrink_estimate(float(estimate), float(variance), excess.var())
        gain = max(gain, -1)

        intercept = np.eye(1, len(mean), INTERCEPT)[0]
        variation = mean - intercept * (treatment @ fitted / information)
        shift = treatment @ excess / information
        shift_error = np.sqrt(self.clusters.compute_sum_variance(treatment * excess)) / information
        extra_roots = [np.sqrt(gain_variance) * variation, shift_error * intercept]
        root = np.vstack([np.sqrt(max(1 + gain, 1) ** 2 + gain_variance) * root, extra_roots])
        return CoefficientPosterior(terms, mean + gain * variation + shift * intercept, root)

    def _compute_undetected_std(self, noise: NoiseModel) -> float:
        """Return the standard deviation of heterogeneity that the study is too small to detect.

        The search keeps only the most probable terms, so the posterior lacks the variance of all
        the others. That matters once the minimum detectable effect approaches a plausible one.
        """
        plausible = (self.priors.plausible_effect_scale * noise.std) ** 2
        threshold = self.priors.plausible_term_count * 2 * np.log(self.feature_count + 1)
        detectable = threshold / (noise.treatment @ noise.treatment + 1e-12)
        return float(np.sqrt(plausible * (detectable / (detectable + plausible)) ** 2))


def _describe_terms(design: Floats32, treatment: Floats) -> Floats32:
    """Each term's standard deviation, and 1 / (its effective row count) less the sample's."""
    weights = (treatment**2 / (treatment @ treatment or 1)).astype(np.float32)

    def describe_chunk(chunk: slice) -> Any:
        squares = np.square(design[chunk] - (design[chunk] @ weights)[:, None])
        ratio = (np.square(squares) @ weights**2 + 1e-30) / (np.square(squares @ weights) + 1e-30)
        return design[chunk].std(axis=1), (ratio - weights @ weights).clip(0)

    chunks = list(iter_chunks(len(design), _CHUNK_DIVISOR * len(weights)))
    return np.hstack(map_in_threads(describe_chunk, chunks))


def _shrink_estimate(estimate: float, variance: float, slab: float) -> tuple[float, float]:
    """Return the posterior mean and variance under an even mixture of 0 and N(0, `slab`)."""
    log_likelihood = compute_normal_log_density(estimate, np.array([variance, variance + slab]))
    probability, shrinkage = special.softmax(log_likelihood)[1], slab / (variance + slab)
    mean = probability * shrinkage * estimate
    return mean, probability * (shrinkage * variance + (shrinkage * estimate) ** 2) - mean**2
