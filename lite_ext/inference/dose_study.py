"""A `Study` whose actions are the knots of a dose, and whose headline estimand is the slope.

Each row's outcome is moved along a first-stage curve to the knot of its band. The bands are then
arms, whose outcome models are curves and whose propensities describe who got which dose.

The score for a knot is the row's modelled outcome there plus the inverse-propensity-weighted
residuals of its band, so it is right if either the curves or the propensities are. The average
curve and a policy's value are means of those scores. The average slope is that of the partially
linear model (Robinson 1988): it weights rows by the residual variance of their dose, so it needs no
overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from scipy import linalg

from lite_ext.data.columns import Label, format_values
from lite_ext.data.doses import DoseSample
from lite_ext.data.folds import Split
from lite_ext.inference.diagnostics import Diagnostic, describe_influential_rows
from lite_ext.inference.dose_curve import AverageCurve, DoseSupport, has_majority_support
from lite_ext.inference.estimates import Estimates, compute_correlation
from lite_ext.inference.groups import find_present_groups
from lite_ext.inference.learners import prepare_folds
from lite_ext.inference.outcomes import cross_fit_learners, cross_fit_outcomes, stack_outcomes
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.regression import LinearFit
from lite_ext.inference.study import FOLD_COUNT, Study
from lite_ext.utils.arrays import (
    Codes,
    Floats,
    Mask,
    select_own_arm,
    subtract_control,
    sum_by_group,
)
from lite_ext.utils.threads import run_concurrently

# Fractions of the dose's variance that the covariates leave. Below the first the residual is the
# models' error, and below the second it may be.
_DETERMINED, _NEARLY_DETERMINED = 0.02, 0.1
_MIN_RESIDUAL_VARIANCE = 1e-6  # of a curve, so that only a constant has none
_MAX_LEVERAGE = 0.75  # bounds the HC2 correction at a factor of 2
_RANGE_GAPS = 3  # A block's range exceeds its observed doses by fewer mean gaps, 95% of the time.
_MIN_GROUP_UNITS = 10  # for a group's slope to get an interval


@dataclass(frozen=True, eq=False)
class DosePropensityFit(PropensityFit):
    """The propensities of the bands, and the expected dose. Both are out of fold."""

    expected_dose: Floats

    @classmethod
    def from_doses(
        cls, sample: DoseSample, splits: Sequence[Split], rng: np.random.Generator
    ) -> Self:
        as_outcome = replace(sample, y=sample.dose, arms=(0,), arm=np.zeros_like(sample.arm))
        bands, learned = run_concurrently(
            lambda: PropensityFit.fit(sample, splits, rng),
            lambda: cross_fit_learners(as_outcome, splits, prepare_folds(as_outcome, splits)),
        )
        from_bands = bands.propensity @ _compute_band_means(sample) @ sample.bands.knots
        expected = stack_outcomes(as_outcome, learned, rng, from_bands[:, None])[:, 0]
        return cls(bands.propensity, bands.model, bands.overlap, expected)

    def take(self, rows: Codes) -> Self:
        return replace(super().take(rows), expected_dose=self.expected_dose[rows])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DoseStudy(Study):
    sample: DoseSample
    propensity_fit: DosePropensityFit
    support: DoseSupport

    is_dose: ClassVar = True

    @classmethod
    def from_curves(
        cls,
        sample: DoseSample,
        rng: np.random.Generator,
        splits: Sequence[Split],
        curves: Floats,
        propensity_fit: DosePropensityFit,
    ) -> Self:
        """`curves` (n, K) are a first stage's, out of fold."""
        shift = select_own_arm(curves, sample.arm) - sample.evaluate_at_dose(curves)
        at_knots = replace(sample, y=sample.fitting_y + shift)
        bands = Study.cross_fit(at_knots, rng, splits, curves, propensity_fit)
        support = DoseSupport.fit(sample, bands.propensity)
        return cls(**vars(replace(bands, sample=sample)), support=support)

    @classmethod
    def from_learners(cls, sample: DoseSample, rng: np.random.Generator) -> Self:
        """Without networks, as for evaluating a model that was fitted elsewhere."""
        splits = sample.make_splits(FOLD_COUNT, rng)
        curves, propensity_fit = run_concurrently(
            lambda: cross_fit_outcomes(sample, splits, rng),
            partial(DosePropensityFit.from_doses, sample, splits, rng.spawn(1)[0]),
        )
        return cls.from_curves(sample, rng, splits, curves, propensity_fit)

    def __repr__(self) -> str:
        bands = self.sample.bands
        return f"<DoseStudy: {len(self):,} rows, doses {bands.low[0]:g} to {bands.high[-1]:g}>"

    @property
    def actions(self) -> tuple[Label, ...]:
        return tuple(self.sample.bands.knots.tolist())

    @cached_property
    def supported(self) -> Mask:
        supported, block = self.support(self.propensity), self.design.block
        if block is None:
            return supported
        # The propensity doesn't know the blocks, each of which may have its own range of doses.
        by_block, bands = pd.Series(self.sample.dose).groupby(block), self.sample.bands
        low, high, count = (
            by_block.transform(x).to_numpy()[:, None] for x in ("min", "max", "size")
        )
        margin = _RANGE_GAPS * np.ptp(bands.knots) / count
        supported &= (low - margin <= bands.knots) & (bands.knots <= high + margin)
        return supported | np.eye(len(bands), dtype=bool)[self.arm] & ~supported.any(
            1, keepdims=True
        )

    @property
    def has_overlap(self) -> Mask:
        return has_majority_support(self.supported)

    @cached_property
    def comparable(self) -> Mask:
        """All rows, since a slope needs no overlap and a policy keeps to the `supported` doses."""
        return np.ones(len(self), bool)

    @property
    def estimands(self) -> tuple[Label, ...]:
        return ("slope",)

    @cached_property
    def headline(self) -> Estimates:
        return self._regress_outcome(self.treatment_residuals)[0]

    @property
    def headline_limit(self) -> float:
        return np.inf

    @property
    def treatment_residuals(self) -> Floats:
        return np.asarray(self.basis_residuals @ self.sample.bands.knots[:, None])

    def project_effects(self, effects: Floats) -> Floats:
        return np.asarray(effects @ self.slope_weights[1:, None])

    def _select_outcomes(self, sample: DoseSample) -> Floats:
        return sample.evaluate_at_dose(self.outcomes)

    def estimate_by_group(self, index: int, codes: Codes) -> tuple[Estimates, float]:
        present = find_present_groups(codes, self.design)
        terms = (codes[:, None] == present) * self.treatment_residuals
        slopes, correlation = self._regress_outcome(np.c_[terms, self._curvature_residuals])
        tested = (
            self.design.count_units_per_arm(codes, codes.max() + 1)[present] >= _MIN_GROUP_UNITS
        )
        slopes = slopes[: len(present)].apply_variance_floor(np.where(tested, 0, np.inf))
        correlation = correlation[np.ix_(*[np.flatnonzero(tested)] * 2)]
        return slopes, slopes.compute_equality_p_value(tested, correlation)

    def estimate_calibration_slope(self, effects: Floats) -> Estimates:
        """The coefficient of the rows' predicted departures from the mean curve."""
        departures = effects - self.design.mean(effects)
        predicted = np.einsum("ik,ik->i", self.basis_residuals[:, 1:], departures)
        terms = np.c_[predicted, self.treatment_residuals, self._curvature_residuals]
        return self._regress_outcome(terms)[0][0]

    @cached_property
    def average(self) -> Estimates:
        knots = self.sample.bands.knots
        return self.average_curve(knots[1:], reference=knots[0])

    @cached_property
    def scores(self) -> Floats:
        return subtract_control(self._knot_scores)

    @property
    def control_scores(self) -> Floats:
        return self._knot_scores[:, 0]

    @cached_property
    def average_curve(self) -> AverageCurve:
        scores, design, weights = self._knot_scores, self.design, self.design.weights / len(self)
        floor = weights**2 @ self.compute_score_variance_floor()
        at_knots = Estimates.mean(scores, design).apply_variance_floor(floor)
        correlation = compute_correlation((scores - at_knots.estimate) * weights[:, None], design)
        return AverageCurve(self.sample.bands, at_knots, correlation, design.mean(self.supported))

    @cached_property
    def _knot_scores(self) -> Floats:
        """(n, K): each row's score for its outcome at each knot."""
        design, knots = self.design, self.sample.bands.knots
        bands, weights = np.eye(len(knots))[self.arm], design.weights[:, None] / len(self)
        weighted = bands * design.mean(bands) / self.propensity
        instruments = (self._center(weighted) + design.mean(weighted)) * weights
        # Constant within each band, since a spline would overshoot at a step, but exact for a line.
        terms = bands + np.outer(self.sample.dose - knots[self.arm], self.slope_weights)
        fit = LinearFit.fit(self.compute_residuals(), terms, instruments)
        errors = fit.compute_influence(0.5, _MAX_LEVERAGE) / weights.clip(1e-300)
        return np.asarray(self.outcomes + fit.coefficients + errors - design.mean(errors))

    @cached_property
    def basis_residuals(self) -> Floats:
        """(n, K): each row's spline basis less its expectation given the covariates."""
        return self._center(self.uncentred_basis_residuals)

    @property
    def uncentred_basis_residuals(self) -> Floats:
        expected = self.propensity @ _compute_band_means(self.sample)
        # Bands are coarse, so the expected basis is shifted to agree with the expected dose.
        shift = self.propensity_fit.expected_dose - expected @ self.sample.bands.knots
        return np.asarray(self.sample.basis - expected - np.outer(shift, self.slope_weights))

    @cached_property
    def metric(self) -> Floats:
        """(K, K): the bilinear form that gives the covariance of two curves' residuals."""
        centring = np.eye(len(self.arms)) - self.design.mean(self.sample.basis)
        weighted = self.basis_residuals * self.design.weights[:, None] / len(self)
        ridge = _MIN_RESIDUAL_VARIANCE * centring.T @ centring
        return np.asarray(self.basis_residuals.T @ weighted + ridge)

    @cached_property
    def slope_weights(self) -> Floats:
        """(K,): times a curve, its least-squares slope over the doses given."""
        centred = self.sample.dose - self.design.mean(self.sample.dose)
        weighted = self.design.weights * centred
        return np.asarray(weighted @ self.sample.basis / (weighted @ centred))

    @property
    def unexplained_fraction(self) -> float:
        """Of the dose's variance, by the covariates."""
        dose, mean = self.sample.dose, self.design.mean
        return float(mean(self.treatment_residuals[:, 0] ** 2) / mean((dose - mean(dose)) ** 2))

    def subtract_expected_outcome(self, y: Floats) -> Floats:
        """y - E[y | x]."""
        expected_basis = self.sample.basis - self.basis_residuals
        return np.asarray(y - np.einsum("ik,ik->i", expected_basis, self.outcomes))

    def compute_r_loss_reduction(self, curves: Floats) -> float:
        """The residual variance under the best shared curve, less that under `curves` (n, K)."""
        target, terms = self.subtract_expected_outcome(self.sample.y), self.basis_residuals
        shared = LinearFit.fit(target, terms, terms * self.design.weights[:, None]).residuals
        own = target - np.einsum("ik,ik->i", terms, curves)
        return float(self.design.mean(shared**2 - own**2))

    def diagnose(self) -> list[Diagnostic]:
        found = super().diagnose()
        if (rows := self.sample.dose_outliers).any():
            found.append(describe_influential_rows("extreme_doses", self, rows))
        if (fraction := self.unexplained_fraction) < _NEARLY_DETERMINED:
            found.append(Diagnostic.create("nearly_determined", explained=1 - fraction))
        return found

    def reject_determined_dose(self) -> None:
        if columns := list(self.strata.determining_columns):
            raise ValueError(
                "the covariates determine the dose: rows with the same "
                f"{format_values(self.name_columns(columns))} nearly always got the "
                "same one. If whole groups got one dose, name the column that identifies them as "
                "`clusters`, and leave it out of the covariates"
            )
        if (fraction := self.unexplained_fraction) < _DETERMINED:
            raise ValueError(
                f"the covariates determine the dose: they explain {1 - fraction:.1%} of its "
                "variance, so no similar rows got different doses. Leave out any covariate that "
                "the dose affects; if a fixed rule set the dose, its effect is not identified"
            )

    @cached_property
    def _curvature_residuals(self) -> Floats:
        """Controls for a shared nonlinear curve, whose slope differs between rows' doses."""
        knots = self.sample.bands.knots
        nonlinear = linalg.null_space([knots @ self.metric / np.ptp(knots), np.ones(len(knots))])
        return np.asarray(self.basis_residuals @ nonlinear)

    def _regress_outcome(self, terms: Floats) -> tuple[Estimates, Floats]:
        """The coefficients of y - E[y | x] on `terms` (n, m), and their correlation."""
        design, target = self.design, self.subtract_expected_outcome(self.sample.y)
        fit = LinearFit.fit(target - design.mean(target), terms, terms * design.weights[:, None])
        influence = fit.compute_influence(0.5, _MAX_LEVERAGE)
        estimates = Estimates.from_influence(fit.coefficients, influence, design)
        return estimates, compute_correlation(influence, design)

    def _center(self, values: Floats) -> Floats:
        """Each column less its mean, within any strata."""
        values, rows = values - self.design.mean(values), np.ones(len(self), bool)
        weight = self.design.fitting_weight
        return np.column_stack([self.strata.center(column, rows, weight) for column in values.T])


def _compute_band_means(sample: DoseSample) -> Floats:
    """(K, K): the mean basis of the rows in each band."""
    return np.asarray(sum_by_group(sample.arm, sample.basis) / np.bincount(sample.arm)[:, None])
