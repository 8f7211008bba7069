"""The second stage of models saved in format 1 and, as an identity map, of the paper's presets."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats, Matrix, to_dense

# An effect's error variance is a weighted sum of the ensemble variance, the squared shrinkage and
# the variance of the average effect. These weights were tuned on IHDP and ACIC 2016.
_ENSEMBLE_FACTOR, _SHRINKAGE_FACTOR, _ATE_FACTOR = 2.75, 0.5, 2.0


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """Shrinks each effect towards its linear trend, and then towards its mean.

    Arrays have one column per arm. The control's column is zero in `trend` and `mean`.
    """

    columns: Codes  # the feature columns of the linear trend
    trend: Floats  # (1 + columns, K): its intercept and slopes
    mean: Floats
    curve_factor: Floats  # multiplies the deviation from the trend
    factor: Floats  # then multiplies the deviation from `mean`
    arm_weights: Floats
    noise: Floats  # (K-1,): the variance of the average effect

    @classmethod
    def create_identity(cls, study: Study) -> Self:
        """Create a stage that leaves the effects unchanged."""
        zeros, ones = np.zeros(len(study.arms)), np.ones(len(study.arms))
        noise = study.average.standard_error**2
        return cls(np.empty(0, np.int64), zeros[None], zeros, ones, ones, ones / len(ones), noise)

    def predict_outcomes(self, matrix: Matrix, blended: Floats) -> Floats:
        """Shrink the effects in `blended`, preserving each row's weighted mean over the arms."""
        shrinkage = self._compute_shrinkage(matrix, blended)
        return np.asarray(blended - shrinkage + (shrinkage @ self.arm_weights)[:, None])

    def predict_effect_variance(
        self, matrix: Matrix, blended: Floats, ensemble_variance: Floats
    ) -> Floats:
        shrinkage = self._compute_shrinkage(matrix, blended)[:, 1:]
        variance = _ENSEMBLE_FACTOR * ensemble_variance + _SHRINKAGE_FACTOR * shrinkage**2
        return np.asarray(variance + _ATE_FACTOR * self.noise)

    def _compute_shrinkage(self, matrix: Matrix, blended: Floats) -> Floats:
        effects = blended - blended[:, :1]
        trend = self.trend[0] + to_dense(matrix[:, self.columns]) @ self.trend[1:]
        shrunk = trend + self.curve_factor * (effects - trend)
        return np.asarray(effects - self.mean - self.factor * (shrunk - self.mean))
