"""The effect of one treatment as a function of the features, with its posterior variance."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from lite_ext.inference.effect_stage import priors
from lite_ext.inference.effect_stage.dictionary import CoefficientPosterior, build_ramps
from lite_ext.inference.effect_stage.noise import fit_log_scale
from lite_ext.inference.effect_stage.priors import FULL_RANGE
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.ramps import (
    FIRST_STAGE,
    INTERCEPT,
    TERM_OFFSET,
    EffectTerms,
    Floats32,
    Ramps,
)
from lite_ext.utils.arrays import Codes, Floats, Mask, Matrix, iter_chunks, subsample_rows, to_dense

# The first stage's squared error over its members' variance. It exceeds 1 because the members share
# their training rows and their bias.
ERROR_TO_ENSEMBLE_VARIANCE = 2.0

_MAX_COLUMNS, _MAX_QUANTILE_ROWS = 96, 12_000  # bound the time and memory of a fit
_RELATIVE_EPSILON = 1e-14  # bounds the residuals of a constant outcome, relative to the baseline
# A model keeps this many terms and this rank of their covariance, which bounds the prediction time.
_MAX_TERMS, _MAX_COVARIANCE_RANK = 160, 32
_COMPRESSION_ROWS = 1000  # on which the terms and directions are ranked
# The noise variance and E[y | x] are piecewise linear in this many columns, with knots at the
# quantiles below. More of either enlarge every Gram matrix.
_MAX_SPLINES = 8
_SPLINE_SHAPES = tuple((ends, 1.0) for ends in pairwise((0.005, 0.1, 0.3, 0.5, 0.7, 0.9, 0.995)))


@dataclass(frozen=True, eq=False)
class EffectRegression:
    """effect / unit = coefficients . (first effect / unit, 1, standardised baseline, terms)."""

    columns: Codes  # of the feature matrix; the terms read these and then the baseline
    terms: EffectTerms
    unit: float  # the signed scale of the outcome residuals
    baseline_centre: float
    baseline_unit: float
    coefficients: Floats
    directions: Floats  # (rank, coefficients): a low-rank square root of their covariance
    other_variance: float  # the variance that `directions` omits, averaged over the rows

    @property
    def first_stage_weight(self) -> float:
        return float(self.coefficients[FIRST_STAGE])

    def predict_effect(
        self, matrix: Matrix, baseline: Floats, first_effect: Floats | float = 0
    ) -> Floats:
        """Return the posterior mean of each row's effect."""
        terms_effect = self._multiply_design(self.coefficients[None], matrix, baseline, 0)[0]
        return np.asarray(self.unit * terms_effect + self.first_stage_weight * first_effect)

    def predict_variance(
        self,
        matrix: Matrix,
        baseline: Floats,
        first_effect: Floats | float = 0,
        ensemble_variance: Floats | float = 0,
    ) -> Floats:
        """Return each row's error variance, given that of the first stage's members' effects."""
        root = self._multiply_design(self.directions, matrix, baseline, first_effect)
        variance = self.unit**2 * (np.einsum("ij,ij->j", root, root) + self.other_variance)
        variance += self.first_stage_weight * ERROR_TO_ENSEMBLE_VARIANCE * ensemble_variance
        return np.asarray(priors.DEFAULT_PRIORS.variance_inflation * variance)

    def _multiply_design(
        self, weights: Any, matrix: Matrix, baseline: Floats, first_effect: Floats | float
    ) -> Floats:
        standardised = (baseline - self.baseline_centre) / self.baseline_unit
        values = _get_columns(matrix, None, self.columns, standardised)
        scaled_effect = np.broadcast_to(first_effect / self.unit, len(baseline))
        return self.terms.multiply_design(weights, values, scaled_effect)


@dataclass(frozen=True, eq=False)
class RegressionData:
    """The standardised rows and columns that the regressions of one effect share."""

    rows: Residuals  # in units of `unit`
    columns: Codes
    values: Floats32  # (columns + 1, n): those of the feature matrix, then the baseline
    is_diffuse: Mask  # which of `columns` enter the diffuse component
    feature_count: int
    unit: float
    baseline_centre: float
    baseline_unit: float

    @classmethod
    def from_rows(cls, matrix: Matrix, rows: Residuals) -> Self:
        # `unit` has the sign of the skewness, so that -y gives exactly the opposite effect.
        scale = max(rows.outcome.std(), _RELATIVE_EPSILON * np.abs(rows.baseline).max(), 1e-100)
        unit = float(np.copysign(scale, np.sum(rows.outcome**3)))
        centre = float(rows.baseline.mean())
        baseline_unit = float(np.copysign(max(rows.baseline.std(), 1e-6 * abs(unit)), unit))
        baseline, rows = (rows.baseline - centre) / baseline_unit, rows.to_unit(unit)
        columns, is_diffuse = _select_columns(matrix, rows)
        values = _get_columns(matrix, rows.row, columns, baseline)
        return cls(rows, columns, values, is_diffuse, matrix.shape[1], unit, centre, baseline_unit)

    @cached_property
    def nuisance_ramps(self) -> Ramps:
        """Each column's slope, and splines of the baseline and the most heteroscedastic columns."""
        rows, features = self.rows, self.values[:-1]
        scale = np.sqrt(np.abs(rows.outcome - rows.treatment * rows.first), dtype=np.float32)
        association = np.abs(features @ (scale - scale.mean())) / (features.std(axis=1) + 1e-6)
        curved = np.append(np.argsort(-association, kind="stable")[:_MAX_SPLINES], len(features))
        sample = self.values[:, subsample_rows(len(rows), _MAX_QUANTILE_ROWS)]
        splines = build_ramps(sample[curved], _SPLINE_SHAPES)[0]
        slopes = build_ramps(sample, ((FULL_RANGE, 1),))[0]
        return Ramps.concatenate([slopes, replace(splines, column=curved[splines.column])])

    @cached_property
    def nuisance(self) -> Floats32:
        """(terms, n): `nuisance_ramps`, then a spline of the expected treatment."""
        expected = self.rows.expected_treatment[None].astype(np.float32)
        spline = build_ramps(expected, _SPLINE_SHAPES)[0]
        ramps = [self.nuisance_ramps, replace(spline, column=spline.column + len(self.values))]
        return Ramps.concatenate(ramps)(np.vstack([self.values, expected]))

    def fit_noise_scale(
        self, residuals: Floats, exponent: float
    ) -> tuple[EffectRegression, Floats]:
        """Return the log of E|residual| ** `exponent` as a model, and that scale with mean 1."""
        ramps = self.nuisance_ramps
        terms = self.nuisance[: len(ramps)]
        slopes = exponent * fit_log_scale(terms, residuals).slopes
        scale = np.exp(slopes.astype(np.float32) @ terms, dtype=float)
        mean = np.average(scale, weights=self.rows.weights)
        coefficients = np.r_[-np.log(mean) * np.eye(TERM_OFFSET)[INTERCEPT], slopes]
        scaling = 1.0, self.baseline_centre, self.baseline_unit
        moments = coefficients, np.zeros((0, len(coefficients))), 0.0
        model = EffectRegression(self.columns, EffectTerms(ramps, ramps[:0]), *scaling, *moments)
        return model, scale / mean

    def to_regression(self, posterior: CoefficientPosterior) -> EffectRegression:
        subset = slice(None, None, -(-len(self.rows) // _COMPRESSION_ROWS))
        design = posterior.terms.build_design(self.values[:, subset], self.rows.first[subset])
        terms, mean, root, omitted = _compress_posterior(posterior, design)
        scaling = self.unit, self.baseline_centre, self.baseline_unit
        return EffectRegression(self.columns, terms, *scaling, mean, root, omitted)


def _get_columns(matrix: Matrix, rows: Codes | None, columns: Codes, baseline: Floats) -> Floats32:
    """Return `matrix[rows, columns]` dense and transposed, with `baseline` as the last row."""
    values = np.empty((len(columns) + 1, len(baseline)), np.float32)
    for chunk in iter_chunks(len(baseline), _estimate_cells_per_row(matrix)):
        values[:-1, chunk] = to_dense(matrix[chunk if rows is None else rows[chunk]][:, columns]).T
    values[-1] = baseline
    return values


def _estimate_cells_per_row(matrix: Matrix) -> int:
    return _MAX_COLUMNS if sparse.issparse(matrix) else int(matrix.shape[1])


def _compress_posterior(
    posterior: CoefficientPosterior, design: Floats32
) -> tuple[EffectTerms, Floats, Floats, float]:
    """Return the main terms, their mean, a low-rank covariance root, and the omitted variance."""
    total_variance = np.square(posterior.root.astype(np.float32) @ design).sum(dtype=float)
    values = design.astype(float)
    importance = (posterior.mean**2 + np.square(posterior.root).sum(axis=0)) * values.var(axis=1)
    kept = np.isin(np.arange(len(design)), np.argsort(-importance, kind="stable")[:_MAX_TERMS])
    kept &= importance > 0
    kept[:TERM_OFFSET] = True
    stacked = np.vstack([posterior.mean, posterior.root])
    stacked[:, INTERCEPT] += stacked[:, ~kept] @ values[~kept].mean(axis=1)
    mean, root = stacked[0, kept], np.linalg.qr(stacked[1:, kept], mode="r")  # with fewer rows
    deviations = root @ values[kept]
    eigenvalues, eigenvectors = np.linalg.eigh(deviations @ deviations.T)
    omitted = total_variance - eigenvalues[-_MAX_COVARIANCE_RANK:].sum()
    root = eigenvectors[:, -_MAX_COVARIANCE_RANK:].T @ root
    return posterior.terms[kept[TERM_OFFSET:]], mean, root, max(omitted, 0) / design.shape[1]


def _select_columns(matrix: Matrix, rows: Residuals) -> tuple[Codes, Mask]:
    """Return the columns that the terms read, and which of them enter the diffuse component.

    Above `_MAX_COLUMNS`, half are selected by association with the baseline and half with the
    effect. The latter were selected on the noise too, so they would inflate a diffuse effect.
    """
    width = matrix.shape[1]
    if width <= _MAX_COLUMNS:
        return np.arange(width), np.ones(width, bool)
    scores = rows.weights * rows.treatment * (rows.outcome - rows.treatment * rows.first.mean())
    targets = np.column_stack([rows.baseline - rows.baseline.mean(), scores - scores.mean()])
    products, variances = np.zeros((width, 2)), np.full((width, 2), 1e-12)
    for chunk in iter_chunks(len(rows), _estimate_cells_per_row(matrix)):
        block = matrix[rows.row[chunk]].astype(np.float32)
        products += block.T @ targets[chunk]
        variances += (block * block).T @ targets[chunk] ** 2
    ranking = np.argsort(-(products**2) / variances, axis=0, kind="stable")
    prognostic, modifiers = ranking[: _MAX_COLUMNS // 2].T
    columns = np.union1d(prognostic, modifiers)
    return columns, np.isin(columns, prognostic)
