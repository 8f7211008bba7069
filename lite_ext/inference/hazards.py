"""Discrete-time hazards, of the event or of censoring, given the covariates and the arm.

The outcome learners cross-fit each process's martingale residuals, which gives a risk index. Each
arm's hazard is then logistic in a few terms of the indices, with a free intercept in each period.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from lite_ext.data.sample import Sample
from lite_ext.data.times import RiskSets
from lite_ext.inference.outcomes import cross_fit_outcomes
from lite_ext.inference.study import FOLD_COUNT
from lite_ext.utils.arrays import Codes, Floats, select_own_arm, subsample_rows

_MAX_ROWS = 20_000  # of an arm; bounds the time and memory of a fit with so few parameters
_NEWTON_STEPS, _MAX_STEP = 12, 2.0
# The prior precisions. The first keeps finite the intercept of a period without events.
_INTERCEPT_PRECISION, _SLOPE_PRECISION = 0.01, 10.0
_INDEX_BOUND = 3.0  # in standard deviations; limits the extrapolation of a squared index


def fit_risk_index(
    sample: Sample, process: RiskSets, period_count: int, rng: np.random.Generator
) -> Floats:
    """Return each row's out-of-fold risk under each arm (n, K), standardised."""
    if not process.is_hit.any():
        return np.zeros((len(sample), len(sample.arms)))
    expected = np.empty(len(sample))
    for rows in sample.arm == np.arange(len(sample.arms))[:, None]:
        cumulative = np.r_[0, process.compute_hazards(rows, period_count).cumsum()]
        expected[rows] = cumulative[process.counts[rows]]
    residuals = replace(sample, y=process.is_hit - expected, is_predicted=True)
    index = cross_fit_outcomes(residuals, sample.make_splits(FOLD_COUNT, rng), rng)
    for groups in (x for x in (sample.design.block, sample.design.cluster) if x is not None):
        index += _predict_group_effects(residuals.y - select_own_arm(index, sample.arm), groups)[
            :, None
        ]
    index /= select_own_arm(index, sample.arm).std() or 1
    return index.clip(-_INDEX_BOUND, _INDEX_BOUND)


def _predict_group_effects(residuals: Floats, groups: Codes) -> Floats:
    """Each row's random effect of its group, from the group's other rows."""
    residuals = residuals - residuals.mean()
    counts = np.bincount(groups)[groups] - 1
    sums = np.bincount(groups, residuals)[groups] - residuals
    variance = max(residuals @ sums / max(counts.sum(), 1), 0)
    return np.asarray(variance * sums / (variance * counts + (residuals.var() or 1)))


@dataclass(frozen=True, eq=False)
class HazardModel:
    """The hazards in one arm, from the process's `own` index and the `other` process's."""

    coefficients: Floats  # of `_build_terms`, after an intercept for each period

    @classmethod
    def fit(
        cls, process: RiskSets, own: Floats, other: Floats, weights: Floats, period_count: int
    ) -> Self:
        """Fit by Newton's method to the rows with positive `weights`."""
        rows = np.flatnonzero(weights)
        rows = rows[subsample_rows(len(rows), _MAX_ROWS)]
        at_risk, is_hit = process.expand(rows, period_count)
        exposure = at_risk * weights[rows, None]
        terms = _build_terms(own[rows], other[rows], period_count)
        rate = np.clip((exposure * is_hit).sum() / exposure.sum(), 1e-12, 0.5)
        sizes = period_count, len(terms)
        prior = np.repeat([special.logit(rate), 0], sizes)
        precision, model = np.repeat([_INTERCEPT_PRECISION, _SLOPE_PRECISION], sizes), cls(prior)
        for _ in range(_NEWTON_STEPS):
            hazards = model._apply_coefficients(terms)
            errors, variances = exposure * (is_hit - hazards), exposure * hazards * (1 - hazards)
            gradient = np.r_[errors.sum(axis=0), np.tensordot(terms, errors)]
            weighted = terms * variances
            cross, slopes = weighted.sum(axis=1), np.tensordot(weighted, terms, ((1, 2), (1, 2)))
            hessian = np.block([[np.diag(variances.sum(axis=0)), cross.T], [cross, slopes]])
            gradient -= precision * (model.coefficients - prior)
            step = np.linalg.solve(hessian + np.diag(precision), gradient)
            model = cls(model.coefficients + step.clip(-_MAX_STEP, _MAX_STEP))
        return model

    def __call__(self, own: Floats, other: Floats, period_count: int) -> Floats:
        """(n, periods)."""
        return self._apply_coefficients(_build_terms(own, other, period_count))

    def _apply_coefficients(self, terms: Floats) -> Floats:
        intercepts, slopes = np.split(self.coefficients, [terms.shape[2]])
        return np.asarray(special.expit(intercepts + np.tensordot(slopes, terms, 1)))


def _build_terms(own: Floats, other: Floats, period_count: int) -> Floats:
    """(terms, n, periods). The last lets the hazard ratio change over time."""
    trend = np.linspace(-1, 1, period_count)
    terms = own[:, None], (own[:, None] ** 2 - 1) / 2, other[:, None], own[:, None] * trend
    return np.stack(np.broadcast_arrays(*terms))
