"""The dose-response curve that all rows share: a linear part plus a shrunken nonlinear part.

It is a Bayesian regression of the outcome's residuals on those of the dose basis. The priors on the
nonlinear part, one of which sets it to zero, are averaged by marginal likelihood.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from lite_ext.data.doses import Bands
from lite_ext.inference.bayesian_ridge import BayesianRidge, Spectrum
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.effect_stage import Residuals
from lite_ext.inference.effect_stage.noise import NoiseModel
from lite_ext.utils.arrays import Floats, subsample_rows, to_dense

_LINEAR_PROBABILITY = 0.5  # the prior probability of an exactly linear curve
# Prior variances over that of the noise: a grid for the nonlinear part, and an uninformative one.
_NONLINEAR_VARIANCES, _LINEAR_VARIANCE = np.geomspace(1e-3, 3, 8), 1e4
_LENGTH_SCALES = (0.35, 1.0)  # of the Gaussian kernels, as fractions of the knots' range
_TERM_PRIOR_STD = 0.5  # the prior standard deviation of a heterogeneity term's coefficient
_MAX_ROWS = 200_000  # bounds the time and memory of a fit
_MAX_NOISE_COLUMNS = 32  # bounds the cost of the noise variance model


class SharedCurve(NamedTuple):
    curve: Floats  # (K,), up to a constant
    covariance: Floats  # (K, K)
    linear_probability: float
    shares: Floats  # the coefficients of the heterogeneity terms

    @classmethod
    def fit(cls, study: DoseStudy, rows: Residuals, terms: Floats) -> Self:
        """`terms` (n, m) adjust for the differences between the rows' curves."""
        bands, n_knots = study.sample.bands, len(study.sample.bands)
        gram, moment, noise = _build_normal_equations(study, rows, terms)
        linear, roots = _build_prior_roots(bands, study.metric / noise**2)
        fixed = linalg.block_diag(linear, _TERM_PRIOR_STD * np.eye(terms.shape[1]))
        padding = (0, terms.shape[1]), (0, 0)
        spectra = [Spectrum.from_roots(gram, fixed, np.pad(root, padding)) for root in roots]
        prior = np.full((len(roots), 1), (1 - _LINEAR_PROBABILITY) / (len(roots) - 1 or 1))
        prior[0] = _LINEAR_PROBABILITY
        ridge = BayesianRidge(spectra, _NONLINEAR_VARIANCES, moment, np.log(prior))
        curve, coefficients = np.split(ridge.mean, [n_knots])
        covariance = ridge.compute_covariance()[:n_knots, :n_knots]
        return cls(curve, covariance, float(ridge.probabilities[0].sum()), coefficients)


def _build_normal_equations(
    study: DoseStudy, rows: Residuals, terms: Floats
) -> tuple[Floats, Floats, float]:
    """Return the whitened X'X and X'y, and the noise's standard deviation.

    Rows are weighted as in the effect stage.
    """
    indices = np.flatnonzero(rows.weights)
    indices = indices[subsample_rows(len(indices), _MAX_ROWS)]
    rows, design = rows.take(indices), study.design.take(indices)
    columns = np.c_[study.basis_residuals, terms][indices]

    def fit_least_squares(weight: Floats, target: Floats) -> Floats:
        scaled = columns * weight[:, None]
        norms = np.linalg.norm(scaled, axis=0).clip(1e-300)
        return np.asarray(columns / norms @ np.linalg.lstsq(scaled / norms, target, 1e-8)[0])

    sqrt_weight, baseline = np.sqrt(rows.weights), rows.baseline - rows.baseline.mean()
    pilot = fit_least_squares(sqrt_weight, sqrt_weight * rows.outcome)
    features = to_dense(study.covariates[indices][:, :_MAX_NOISE_COLUMNS])
    nuisance = np.c_[baseline / (baseline.std() or 1), features].T.astype(np.float32)
    unit = float(rows.outcome.std()) or 1.0
    # Every row informs the nonlinear part, so an extreme dose must not dominate the noise scale.
    residuals = replace(rows, outcome=(rows.outcome - pilot) / unit, treatment=np.ones(len(rows)))
    noise = NoiseModel.fit(residuals, np.zeros(len(rows)), nuisance)
    sqrt_weight = noise.sqrt_weight / unit
    target, scaled = noise.outcome + sqrt_weight * pilot, columns * sqrt_weight[:, None]

    # Clustering reduces the effective sample size, by the ratio of the two score variances.
    errors = target - sqrt_weight * fit_least_squares(sqrt_weight, target)
    scores = scaled[:, : len(study.sample.bands)] * errors[:, None]
    clustered, independent = (np.square(x).sum() for x in (design.sum_by_unit(scores), scores))
    efficiency = min(1, independent / clustered) if clustered else 1
    return efficiency * scaled.T @ scaled, efficiency * scaled.T @ target, unit * noise.std


def _build_prior_roots(bands: Bands, metric: Floats) -> tuple[Floats, list[Floats]]:
    """Return square roots (K, any) of the prior covariances of the linear and nonlinear parts.

    The first nonlinear root is empty. The others are smooth in the dose or in its rank, or
    independent between knots, and may include a jump after the lowest dose.
    """
    doses = (bands.knots - bands.knots[0]) / np.ptp(bands.knots)
    line = doses[:, None] / np.sqrt(doses @ metric @ doses)
    kernels = [
        np.exp(-np.square((positions[:, None] - positions) / length) / 2)
        for positions in (doses, np.linspace(0, 1, len(bands)))
        for length in _LENGTH_SCALES
    ]

    def factorise_kernel(kernel: Floats) -> Floats:
        """Return a root of `kernel` without its constant and linear parts, with unit variance."""
        values, vectors = np.linalg.eigh(kernel)
        root = vectors * np.sqrt(values.clip(0))
        root = root - root.mean(axis=0) - line @ (line.T @ metric @ root)
        return np.asarray(root / np.sqrt(np.trace(root.T @ metric @ root)))

    roots = []
    if len(bands) > 2:
        roots = [factorise_kernel(kernel) for kernel in (*kernels, np.eye(len(bands)))]
        if bands.has_jump:
            jump = factorise_kernel(np.diag(np.eye(len(bands))[0]))
            roots += [jump, *(np.c_[smooth / 2, jump] for smooth in roots[:-1:2])]
    return line * np.sqrt(_LINEAR_VARIANCE), [line[:, :0], *roots]
