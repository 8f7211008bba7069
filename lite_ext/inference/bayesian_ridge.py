"""Ridge regression, averaged over a grid of Gaussian priors by marginal likelihood.

In units of the noise variance, the coefficients have the prior covariance

    fixed_root @ fixed_root.T + variance * root @ root.T.

One eigendecomposition per pair of roots diagonalises the posterior for every `variance`, so each
further grid point costs only matrix-vector products.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from lite_ext.utils.arrays import Floats


class Spectrum(NamedTuple):
    """A basis in which the posterior covariance is diagonal for every prior variance."""

    basis: Floats  # (p, fixed + scaled): the fixed directions have posterior variance 1
    eigenvalues: Floats  # (scaled,): of the Gram matrix, with the fixed directions integrated out
    fixed_log_determinant: float = 0.0  # of their posterior precision over their prior precision

    @classmethod
    def from_gram(cls, gram: Floats) -> Self:
        """Decompose `gram` for an isotropic prior: `root` is the identity, and nothing is fixed."""
        eigenvalues, basis = np.linalg.eigh(gram)
        return cls(basis, eigenvalues.clip(0))

    @classmethod
    def from_roots(cls, gram: Floats, fixed_root: Floats, root: Floats) -> Self:
        """Decompose `gram` for the prior with the given roots, each of shape (p, any)."""
        factor = np.linalg.cholesky(np.eye(fixed_root.shape[1]) + fixed_root.T @ gram @ fixed_root)
        fixed = np.linalg.solve(factor, fixed_root.T).T
        residualised = root - fixed @ (fixed.T @ gram @ root)
        basis, eigenvalues, _ = cls.from_gram(root.T @ gram @ residualised)
        log_determinant = 2 * np.log(factor.diagonal()).sum()
        return cls(np.c_[fixed, residualised @ basis], eigenvalues, log_determinant)


class BayesianRidge:
    """The posterior, as a mixture over each pair of a spectrum and a prior variance.

    Args:
        spectra: Decompositions of X'X, one per prior structure.
        variances: The grid of prior variances.
        moment: X'y.
        log_prior: The unnormalised log prior, broadcastable to (spectra, variances).
        total_squares: y'y, to integrate the noise variance out. None if it is known to be 1.
        degrees_of_freedom: Of the residuals; required with `total_squares`.

    Attributes:
        probabilities: (spectra, variances), the posterior probability of each prior.
        mean: (p,), the posterior mean of the coefficients.
    """

    def __init__(
        self,
        spectra: Sequence[Spectrum],
        variances: Floats,
        moment: Floats,
        log_prior: Floats | float = 0.0,
        total_squares: float | None = None,
        degrees_of_freedom: float = 0.0,
    ) -> None:
        self._diagonalised, means, log_determinants = [], [], []
        for basis, eigenvalues, fixed_log_determinant in spectra:
            ratios = np.outer(variances, eigenvalues)
            diagonals = np.ones((len(variances), basis.shape[1]))
            diagonals[:, basis.shape[1] - len(eigenvalues) :] = variances[:, None] / (1 + ratios)
            self._diagonalised.append((basis, diagonals))
            means.append(diagonals * (moment @ basis) @ basis.T)
            log_determinants.append(fixed_log_determinant + np.log1p(ratios).sum(axis=1))
        self._means = np.array(means)
        deviance, self._noise_variances = -self._means @ moment, 1.0
        if total_squares is not None:
            residual_squares = np.maximum(total_squares + deviance, 1e-12)
            deviance = degrees_of_freedom * np.log(residual_squares)
            self._noise_variances = residual_squares / max(degrees_of_freedom - 2, 1)
        self.probabilities: Floats = special.softmax(log_prior - (deviance + log_determinants) / 2)
        self.mean: Floats = np.tensordot(self.probabilities, self._means)

    def compute_covariance(self) -> Floats:
        """Return the posterior covariance (p, p): between the priors plus within each."""
        deviations = (self._means - self.mean).reshape(self.probabilities.size, -1)
        covariance = deviations.T * self.probabilities.ravel() @ deviations
        weights = self.probabilities * self._noise_variances
        for weight, (basis, diagonals) in zip(weights, self._diagonalised, strict=True):
            covariance += basis * (weight @ diagonals) @ basis.T
        return np.asarray(covariance)
