"""An inverse hyperbolic sine transform for heavy-tailed columns, such as income.

Standardization alone would compress most values of such a column to a single point.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

_QUANTILES = np.linspace(0.005, 0.995, 45)  # quantile levels; excludes the extremes
_KNEE_FRACTIONS = 4.0 ** -np.arange(1, 7)  # candidate scales, as fractions of a column's range
_MIN_GAIN = 0.1  # in normal Q-Q correlation; a lower value transforms more columns


@dataclass(frozen=True, eq=False)
class Asinh:
    """asinh((x - anchor) / knee) on some columns: linear near the anchor, then logarithmic."""

    columns: NDArray[np.int64]
    anchor: NDArray[np.float64]
    knee: NDArray[np.float64]

    @classmethod
    def fit(cls, sample: NDArray[Any]) -> Self:
        """Select the columns whose normal Q-Q correlation improves by more than `_MIN_GAIN`."""
        quantiles = np.sort(sample, axis=0)[(_QUANTILES * len(sample)).astype(int)].astype(float)
        span = np.ptp(quantiles, axis=0)
        best, anchor, knee = _score_normality(quantiles) + _MIN_GAIN, 0 * span, 0 * span
        for centre in quantiles[[0, len(_QUANTILES) // 2, -1]]:
            for width in _KNEE_FRACTIONS[:, None] * np.where(span > 0, span, 1):
                normality = _score_normality(np.arcsinh((quantiles - centre) / width))
                better = normality > best
                best[better] = normality[better]
                anchor[better], knee[better] = centre[better], width[better]
        columns = np.flatnonzero(knee)
        return cls(columns, anchor[columns], knee[columns])

    def __call__(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return a transformed float64 copy of `values`."""
        result = values.astype(np.float64)
        if len(self.columns):
            scaled = (result[:, self.columns] - self.anchor) / self.knee
            result[:, self.columns] = np.arcsinh(scaled)
        return result


def _score_normality(quantiles: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each column's correlation with the standard normal quantiles."""
    scores, centred = special.ndtri(_QUANTILES), quantiles - quantiles.mean(axis=0)
    norm = np.linalg.norm(scores) * np.linalg.norm(centred, axis=0)
    return np.asarray(scores @ centred / np.where(norm > 0, norm, 1))
