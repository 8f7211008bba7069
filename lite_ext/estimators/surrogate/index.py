"""A fitted surrogate encoder: the representation phi(X) and the index h(phi, S).

The members' latent spaces are not aligned, but their predictions are. So phi is made of the
principal components of what they predict, on average, from X alone: the means of S and Y.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lite_ext.data.design import Design
from lite_ext.inference.regression import LinearFit
from lite_ext.nn.inputs import as_input
from lite_ext.nn.surrogate_network import SurrogateNetwork
from lite_ext.utils.arrays import Floats, iter_chunks
from lite_ext.utils.devices import Array, to_device, to_numpy
from lite_ext.utils.threads import map_in_threads

_MIN_Z_SCORE = 3.5  # of the variance that a component explains, for it to be kept
_MAX_LEVERAGE = 0.99  # keeps the HC3 correction finite


@dataclass(frozen=True, eq=False)
class Members:
    """Networks that predict standardised outcomes: (value - centre) / spread, S then Y."""

    network: SurrogateNetwork
    weights: Array
    gain: Floats  # a standardised mean is gain * the likelihood's mean + shift
    shift: Floats

    def __call__(self, matrix: Any, secondary: Floats | None = None) -> Floats:
        """(members, n, q + 1): the means of S, and of Y given `secondary` or else those means."""
        n_rows, width = matrix.shape[0], len(self.gain)
        means = np.empty((len(self.weights), n_rows, width))

        def fill_chunk(rows: slice) -> None:
            phi = self.network.encode(self.weights, as_input(matrix[rows], self.weights.device))
            if secondary is None:
                given = self._predict_means(phi, np.zeros(width - 1))[..., :-1]
            else:
                given = secondary[rows]
            means[:, rows] = self._predict_means(phi, given)

        map_in_threads(fill_chunk, list(iter_chunks(n_rows, 256)))
        return means

    def _predict_means(self, phi: Array, secondary: Floats) -> Floats:
        output = self.network.compute_outputs(
            self.weights, phi, to_device(secondary, np.float32, phi.device)
        )
        return np.asarray(to_numpy(self.network.likelihoods.mean(output)) * self.gain + self.shift)


@dataclass(frozen=True, eq=False)
class SurrogateIndex:
    members: Members
    centre: Floats  # (q + 1,)
    spread: Floats
    binary: bool  # whether Y is
    origin: Floats  # phi = (the members' mean prediction - origin) @ components
    components: Floats
    # A linear correction of the members' index, fitted to its held-out residuals on (1, phi, S).
    # It undoes the shrinkage of training, and its covariance is the index's sampling error.
    correction: Floats
    covariance: Floats
    limits: Floats  # (2, columns): the history's range in phi, S and the features if dense
    explained_fraction: (
        float | None
    )  # the partial R-squared of S for Y; None if saved before format 3

    def standardize(self, secondary: Floats) -> Floats:
        return (secondary - self.centre[:-1]) / self.spread[:-1]

    def encode(self, matrix: Any) -> tuple[Floats, Floats]:
        """phi, and the index that is predicted from the features alone."""
        means = self.members(matrix).mean(axis=0)
        phi = (means - self.origin) @ self.components
        return phi, self._apply_correction(means[:, -1], phi, means[:, :-1])

    def predict_by_member(self, matrix: Any, phi: Floats, secondary: Floats) -> Floats:
        """Each member's index (n, members) in the units of Y, for standardised `secondary`."""
        return self._apply_correction(self.members(matrix, secondary)[..., -1], phi, secondary).T

    def _apply_correction(self, index: Floats, phi: Floats, secondary: Floats) -> Floats:
        index = self.centre[-1] + self.spread[-1] * (
            index + build_index_terms(phi, secondary) @ self.correction
        )
        return np.asarray(index.clip(0, 1) if self.binary else index)

    def compute_contrast_variance(self, mean_terms: Floats, mean_index: Floats) -> Floats:
        """The variance of contrasts of the index that is due to the finite history.

        Args:
            mean_terms: (contrasts, columns), each contrast applied to `build_index_terms`.
            mean_index: (contrasts, members), each applied to `predict_by_member`.
        """
        linear = np.einsum("ij,jk,ik->i", mean_terms, self.covariance, mean_terms)
        return np.asarray(self.spread[-1] ** 2 * linear + mean_index.var(axis=1))


def build_index_terms(phi: Floats, secondary: Floats) -> Floats:
    return np.column_stack([np.ones(len(phi)), phi, secondary])


def fit_principal_components(predicted: Floats, residuals: Floats) -> Floats:
    """Directions (q + 1, size) of held-out predictions with significant signal, at least one.

    They are scaled to unit variance. `residuals` are NaN where an outcome is missing.
    """
    centred = predicted - predicted.mean(axis=0)
    variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))
    variances, directions = variances[::-1].clip(1e-12), directions[:, ::-1]
    scores, noise = centred @ directions, np.nan_to_num(residuals) @ directions
    explained = np.sum(scores * (scores + noise), axis=0)
    keep = explained > _MIN_Z_SCORE * np.sqrt(np.sum((scores * noise) ** 2, axis=0)) + 1e-6
    keep[0] = True
    return np.asarray(directions[:, keep] / np.sqrt(variances[keep]))


def fit_correction(columns: Floats, y: Floats, design: Design) -> tuple[Floats, Floats]:
    """Coefficients and their cluster-robust HC3 covariance."""
    fit = LinearFit.fit(y, columns, columns)
    influence = design.sum_by_unit(fit.compute_influence(1, _MAX_LEVERAGE))
    return fit.coefficients, influence.T @ influence
