"""The dataset type returned by the simulations and benchmark loaders."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Dataset:
    """Observed data together with the simulation's ground truth.

    Attributes:
        X: Covariates of shape (n, p): an array, a sparse array or a DataFrame.
        y: Observed outcomes, shape (n,).
        treatment: Observed arms from 0 to K-1, shape (n,).
        outcomes: Expected potential outcomes under each arm, shape (n, K).
        propensity: True propensity scores of shape (n, K), or None if unknown.
    """

    X: Any
    y: NDArray[np.float64]
    treatment: NDArray[np.int64]
    outcomes: NDArray[np.float64]
    propensity: NDArray[np.float64] | None = None

    @property
    def effect(self) -> NDArray[np.float64]:
        """The true CATE relative to arm 0: shape (n,) for two arms, otherwise (n, K-1)."""
        effect = self.outcomes[:, 1:] - self.outcomes[:, :1]
        return effect[:, 0] if effect.shape[1] == 1 else effect

    def take(self, rows: NDArray[Any] | slice) -> Self:
        """Return the subset selected by `rows`: indices, a boolean mask or a slice."""
        propensity = None if self.propensity is None else self.propensity[rows]
        X = getattr(self.X, "iloc", self.X)[rows]
        return type(self)(X, self.y[rows], self.treatment[rows], self.outcomes[rows], propensity)

    def root_pehe(self, predicted: NDArray[np.floating] | float) -> float:
        """Compute the root PEHE (precision in estimation of heterogeneous effects).

        Args:
            predicted: CATE estimates with the shape of `effect`, or a constant.

        Returns:
            The root mean squared error of `predicted` against `effect`.
        """
        return float(np.sqrt(np.mean((predicted - self.effect) ** 2)))
