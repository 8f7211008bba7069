"""From the networks' curves to the model's: the effect stage, for a dose.

A curve is a baseline plus a sum of shapes, whose residuals are uncorrelated. The leading shapes are
the straight line or, if the shared curve is nonlinear, that curve and the line. Each row's
coefficient on these comes from an `EffectMixture`, as an arm's effect does. Along the other
shapes the rows follow the shared curve, plus the networks' departures from it, shrunk.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from lite_ext.estimators.ensemble import Blend, OutcomeModel
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.effect_stage import ERROR_TO_ENSEMBLE_VARIANCE, EffectMixture, Residuals
from lite_ext.inference.shared_curve import SharedCurve
from lite_ext.utils.arrays import (
    Codes,
    Floats,
    Matrix,
    iter_chunks,
    select_own_arm,
    subsample_rows,
    subtract_control,
)
from lite_ext.utils.threads import map_in_threads

_SHAPE_SCALE = 0.5  # the standard deviation of a shape's residuals, as of an arm's in a 1:1 trial
_VARIANCE_ROWS = 1000  # enough for a mean of the ensemble variance
# A leading shape is not shrunk, so a curved shape leads only if a straight line is this unlikely.
_MAX_LINEAR_PROBABILITY = 0.05
_MAX_KNOT_GAP = 2.5  # in standard errors; the largest of eight exceeds it in one study of ten
_CELLS_PER_ROW = 512  # the working memory that a prediction is assumed to need, for chunking


class Curves(NamedTuple):
    """Some rows' curves, with their variance."""

    at_knots: Floats  # (n, K)
    shapes: Floats  # (K-1, K)
    variance: Floats  # (n, K-1), of the shapes' coefficients, whose errors are independent

    def compute_contrast(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each row's sum with `weights`, (K,) or (n, K), that add up to zero; and its variance."""
        loadings = np.square(weights @ self.shapes.T)
        return (self.at_knots * weights).sum(axis=1), (self.variance * loadings).sum(axis=1)


@dataclass(frozen=True, eq=False)
class Shapes:
    typical: Floats  # (K,): times a curve, its baseline
    curves: Floats  # (K-1, K), each with a baseline of zero
    duals: Floats  # (K, K-1): times a curve, its coefficients

    @classmethod
    def from_leading(cls, leading: Floats, study: DoseStudy, covariance: Floats) -> Self:
        """After the `leading` curves come those along which `covariance` has no correlation."""
        typical, metric = study.design.mean(study.sample.basis), study.metric
        others = linalg.null_space(np.vstack([leading @ metric, typical])).T
        curves = np.vstack([leading - (leading @ typical)[:, None], others])
        curves = np.linalg.solve(np.linalg.cholesky(curves @ metric @ curves.T), curves)
        others = curves[len(leading) :]
        rotation = np.linalg.eigh(others @ metric @ covariance @ metric @ others.T)[1]
        curves[len(leading) :] = rotation.T @ others
        return cls(typical, _SHAPE_SCALE * curves, metric @ curves.T / _SHAPE_SCALE)

    def decompose_blend(self, blend: Blend, matrix: Matrix) -> tuple[Floats, Floats, Floats]:
        """The baselines, the coefficients, and the variance of those over the members."""
        as_arms = self.typical[:, None] + np.pad(self.duals, [(0, 0), (1, 0)])

        def project_model(candidate: OutcomeModel) -> OutcomeModel:
            return lambda rows: candidate(rows) @ as_arms

        mapped = replace(blend, candidates=tuple(map(project_model, blend.candidates)))
        outcomes, ensemble_variance = mapped(matrix, ensemble_variance=True)
        assert ensemble_variance is not None
        return outcomes[:, 0], subtract_control(outcomes), ensemble_variance


@dataclass(frozen=True, eq=False)
class DoseStage:
    blend: Blend
    shapes: Shapes
    regressions: tuple[EffectMixture, ...]  # for the leading shapes
    level: Floats  # the coefficients of the others are level + share * the networks'
    share: float
    level_variance: Floats
    offset: Floats | float = 0.0  # (K,): is added to every curve; see `reconcile`

    @classmethod
    def fit(
        cls, study: DoseStudy, blend: Blend, rng: np.random.Generator, budget: float = 1
    ) -> Self:
        """`study.first_stage` holds the blend's curves."""
        matrix, knots, first = study.covariates.matrix, study.sample.bands.knots, study.first_stage
        deviations, straight = first - first.mean(axis=0), knots[None]

        # Under confounding, heterogeneous slopes could be mistaken for curvature.
        shapes = Shapes.from_leading(straight, study, np.eye(len(knots)))
        own = study.basis_residuals @ shapes.curves.T * (deviations @ shapes.duals)
        rows = _build_residuals(study, first, shapes, 0)
        pilot = SharedCurve.fit(study, rows, np.c_[own[:, 0], own[:, 1:].sum(axis=1)])
        leading = (
            straight
            if pilot.linear_probability > _MAX_LINEAR_PROBABILITY
            else np.array([pilot.curve, knots])
        )

        shapes, count = Shapes.from_leading(leading, study, pilot.covariance), len(leading)
        treatments, common = study.basis_residuals @ shapes.curves.T, pilot.curve @ shapes.duals
        own = treatments * (deviations @ shapes.duals)
        parts = treatments * common + pilot.shares.clip(0, 1).mean() * own
        ensemble_variance = shapes.decompose_blend(
            blend, matrix[subsample_rows(len(study), _VARIANCE_ROWS)]
        )[2]
        regressions = []
        for j in range(count):  # Each is fitted to what the other shapes leave.
            along = _build_residuals(study, first, shapes, j)
            along = replace(along, outcome=along.outcome - parts.sum(axis=1) + parts[:, j])
            fit = EffectMixture.fit(
                matrix,
                along,
                rng,
                ensemble_variance=float(ensemble_variance[:, j].mean()),
                budget=budget,
            )
            parts[:, j] = along.treatment * fit.predict_effect(matrix, along.baseline, along.first)
            regressions.append(fit)

        differences = (parts - treatments * common)[:, :count].sum(axis=1)
        rows = replace(rows, outcome=rows.outcome - differences)
        shared = SharedCurve.fit(study, rows, own[:, count:].sum(axis=1, keepdims=True))
        share, duals = float(shared.shares[0].clip(0, 1)), shapes.duals[:, count:]
        level = (shared.curve - share * first.mean(axis=0)) @ duals
        variance = np.diag(duals.T @ shared.covariance @ duals).clip(0)
        return cls(blend, shapes, tuple(regressions), level, share, variance)

    def reconcile(self, study: DoseStudy) -> Self:
        """Shift the curves' mean towards the unbiased average curve, if they differ clearly.

        The shared curve is fitted without the extreme outcomes, and is shrunk. This limits the bias
        from both, as `EffectStage.reconcile` does for arms.
        """
        study, rows = study.cleaned, np.arange(len(study))
        mean, curve = study.design.mean(self.predict_out_of_fold(study, rows)), study.average_curve
        gaps = (curve.at_knots.estimate - mean) * ~curve.is_extrapolated(curve.bands.knots)
        z = np.max(np.abs(gaps) / curve.at_knots.standard_error.clip(1e-100), initial=_MAX_KNOT_GAP)
        return replace(self, offset=gaps * (1 - (_MAX_KNOT_GAP / z) ** 2))

    def predict_out_of_fold(self, study: DoseStudy, rows: Codes) -> Floats:
        """The curves (rows, K) of `study`'s rows, from its out-of-fold first stage."""

        def predict_chunk(chunk: slice) -> Floats:
            first, matrix = study.first_stage[rows[chunk]], study.covariates[rows[chunk]]
            return self._predict_knots(
                matrix, first @ self.shapes.typical, first @ self.shapes.duals
            )

        return np.vstack(map_in_threads(predict_chunk, [*iter_chunks(len(rows), _CELLS_PER_ROW)]))

    def __call__(self, matrix: Matrix) -> Curves:
        baseline, networks, ensemble_variance = self.shapes.decompose_blend(self.blend, matrix)
        variance = self.share * ERROR_TO_ENSEMBLE_VARIANCE * ensemble_variance
        variance[:, len(self.regressions) :] += self.level_variance
        for j, regression in enumerate(self.regressions):
            variance[:, j] = regression.predict_variance(
                matrix, baseline, networks[:, j], ensemble_variance[:, j]
            )
        variance += np.square(self.offset * np.ones(len(self.shapes.duals)) @ self.shapes.duals)
        return Curves(self._predict_knots(matrix, baseline, networks), self.shapes.curves, variance)

    def _predict_knots(self, matrix: Matrix, baseline: Floats, networks: Floats) -> Floats:
        coefficients = self.share * networks
        coefficients[:, len(self.regressions) :] += self.level
        for j, regression in enumerate(self.regressions):
            coefficients[:, j] = regression.predict_effect(matrix, baseline, networks[:, j])
        return np.asarray(baseline[:, None] + coefficients @ self.shapes.curves + self.offset)


def _build_residuals(study: DoseStudy, first: Floats, shapes: Shapes, j: int) -> Residuals:
    """With one of the shapes as the treatment."""
    sample, curve = study.sample, shapes.curves[j]
    probabilities = select_own_arm(study.outcomes, study.arm).clip(0, 1)
    rows = Residuals(
        row=np.arange(len(study)),
        outcome=study.subtract_expected_outcome(sample.effect_y),
        treatment=study.basis_residuals @ curve,
        expected_treatment=(sample.basis - study.basis_residuals) @ curve,
        baseline=first @ shapes.typical,
        first_effect=first @ shapes.duals[:, j],
        weight=study.design.fitting_weight,
        cluster=study.design.cluster,
        variance=probabilities * (1 - probabilities) if sample.binary else None,
        is_zero_bounded=sample.is_zero_bounded,
    )
    return rows.add_levels(study.strata.small_levels, study.uncentred_basis_residuals @ curve)
