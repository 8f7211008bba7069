"""Linear regression with the influence values for a sandwich covariance."""

from typing import NamedTuple, Self

import numpy as np

from lite_ext.utils.arrays import Floats

_RANK_TOLERANCE = 1e-12  # on the normalised Gram matrix's singular values, relative to the largest


class LinearFit(NamedTuple):
    coefficients: Floats
    loadings: Floats  # (n, m): coefficients = target @ loadings
    residuals: Floats
    leverage: Floats

    @classmethod
    def fit(cls, target: Floats, terms: Floats, instruments: Floats) -> Self:
        """Make the residuals of `target` on `terms` (n, m) orthogonal to `instruments` (n, m).

        For weighted least squares, `instruments` is `terms` times the rows' weights.
        """
        norms = np.linalg.norm(terms, axis=0).clip(1e-300)
        inverse = np.linalg.pinv((terms / norms).T @ (instruments / norms), _RANK_TOLERANCE)
        loadings = instruments / norms @ inverse / norms
        coefficients, leverage = target @ loadings, np.einsum("ij,ij->i", loadings, terms)
        return cls(coefficients, loadings, target - terms @ coefficients, leverage)

    def compute_influence(self, leverage_power: float, max_leverage: float) -> Floats:
        """(n, m). A `leverage_power` of 0 gives the HC0 covariance, 0.5 HC2, and 1 HC3."""
        correction = (1 - self.leverage.clip(0, max_leverage)) ** leverage_power
        return self.loadings * (self.residuals / correction)[:, None]
