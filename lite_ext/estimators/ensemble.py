"""A fitted LITE: the stacked candidates, and the second stage that estimates effects from them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from lite_ext.data.sample import Sample
from lite_ext.inference.stacking import fit_stacking_weights
from lite_ext.utils.arrays import Floats, Matrix, select_own_arm, subsample_rows, subtract_control

_MAX_STACKING_ROWS = 200_000  # bounds the cost of fitting the stacking weights
_MAX_VARIANCE_ROWS = 1000  # bounds the cost of averaging the ensemble variance
# The ensemble variance mixes the stacking weights with this fraction of uniform weights, because
# the disagreement of a candidate with zero weight still indicates uncertainty.
_UNIFORM_WEIGHT = 0.25


class OutcomeModel(Protocol):
    """A model of the potential outcomes, with one or more ensemble members."""

    def __call__(self, matrix: Matrix, /) -> Floats:
        """Each member's outcomes (members, n, K), in the units of y."""


class Stage(Protocol):
    """The second stage. Its methods take the features and the blended outcomes (n, K)."""

    def predict_outcomes(self, matrix: Matrix, blended: Floats, /) -> Floats: ...

    def predict_effect_variance(
        self, matrix: Matrix, blended: Floats, ensemble_variance: Floats, /
    ) -> Floats:
        """Return the effects' error variance (n, K-1), given their variance across members."""


@dataclass(frozen=True, eq=False)
class Blend:
    """A convex combination of outcome models."""

    candidates: tuple[OutcomeModel, ...]
    shares: Floats  # the stacking weights, which sum to 1

    @classmethod
    def fit(
        cls,
        candidates: Sequence[OutcomeModel],
        out_of_fold: Sequence[Floats],
        sample: Sample,
        rng: np.random.Generator,
    ) -> "Blend":
        """Fit the stacking weights on the rows for which every `out_of_fold` array is finite."""
        rows = np.flatnonzero(np.all([np.isfinite(y[:, 0]) for y in out_of_fold], axis=0))
        rows = rows[subsample_rows(len(rows), _MAX_STACKING_ROWS)]
        factual = np.column_stack([select_own_arm(y[rows], sample.arm[rows]) for y in out_of_fold])
        errors = factual - sample.fitting_y[rows, None]
        return cls(tuple(candidates), fit_stacking_weights(errors, sample.design.take(rows), rng))

    def __call__(
        self, matrix: Matrix, *, ensemble_variance: bool = False
    ) -> tuple[Floats, Floats | None]:
        """Return the outcomes (n, K) and, optionally, the effects' ensemble variance (n, K-1)."""
        members = [candidate(matrix) for candidate in self.candidates]
        outcomes = np.einsum("c,cik->ik", self.shares, [y.mean(axis=0) for y in members])
        if not ensemble_variance:
            return outcomes, None
        squares = [np.square(subtract_control(y - outcomes)).mean(axis=0) for y in members]
        weights = (1 - _UNIFORM_WEIGHT) * self.shares + _UNIFORM_WEIGHT / len(self.shares)
        return outcomes, np.einsum("c,cik->ik", weights, squares)

    def combine_in_place(self, outcomes: Sequence[Floats]) -> Floats:
        """Return the blend of the candidates' `outcomes`, which are overwritten to save memory."""
        for share, values in zip(self.shares, outcomes, strict=True):
            values *= share
        return reduce(operator.iadd, outcomes)

    def compute_mean_ensemble_variance(self, matrix: Matrix) -> Floats:
        """Return the ensemble variance (K-1,), averaged over a subsample of `matrix`."""
        rows = subsample_rows(matrix.shape[0], _MAX_VARIANCE_ROWS)
        _, ensemble_variance = self(matrix[rows], ensemble_variance=True)
        assert ensemble_variance is not None
        return np.asarray(ensemble_variance.mean(axis=0))


@dataclass(frozen=True, eq=False)
class Ensemble:
    blend: Blend
    stage: Stage
    binary: bool

    def __call__(self, matrix: Matrix, *, variance: bool) -> tuple[Floats, Floats | None]:
        """Return the outcomes (n, K) and, if `variance`, the effects' error variance (n, K-1)."""
        blended, effect_variance = self.blend(matrix, ensemble_variance=variance)
        outcomes = self.stage.predict_outcomes(matrix, blended)
        if effect_variance is not None:
            effect_variance = self.stage.predict_effect_variance(matrix, blended, effect_variance)
        return outcomes.clip(0, 1) if self.binary else outcomes, effect_variance
