"""The fitted parts of a dose study that a model keeps: the doses' support and the average curve."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lite_ext.data.doses import Bands, DoseSample
from lite_ext.inference.estimates import Estimates
from lite_ext.utils.arrays import Floats, Mask

# A knot is supported for a row if its band's propensity is at least this fraction of the band's
# mean, and at most the tail fraction of all rows got a dose further from their expected one.
_MIN_RELATIVE_PROPENSITY, _TAIL_FRACTION = 0.2, 0.005
# Tolerances for the error in an expected dose, as fractions of the knots' range. A band of a single
# dose gets the larger one, because its propensity already applies to exactly that dose.
_TOLERANCE, _SINGLE_DOSE_TOLERANCE = 0.02, 0.08
_LIMIT_QUANTILE = 0.02  # allows for a few rows whose expected dose is wrong; see `_find_limit`
_MIN_SUPPORTED_FRACTION = 0.5  # of the rows; the tails of any smooth selection exclude some


@dataclass(frozen=True, eq=False)
class DoseSupport:
    """Which knots' doses were given to rows with a similar propensity."""

    knots: Floats
    band_fractions: Floats
    below: Floats  # the bounds on a knot less the row's expected dose
    above: Floats

    @classmethod
    def fit(cls, sample: DoseSample, propensity: Floats) -> Self:
        """A row supports a knot only if its own dose was at least as far from its expected one."""
        knots, is_single = sample.bands.knots, sample.bands.low == sample.bands.high
        tolerance = np.where(is_single, _SINGLE_DOSE_TOLERANCE, _TOLERANCE) * np.ptp(knots)
        expected, dose = propensity @ knots, sample.dose
        rounded_up = knots.take(np.searchsorted(knots, dose), mode="clip")
        rounded_down = knots.take(np.searchsorted(knots, dose, "right") - 1, mode="clip")
        below = np.quantile(rounded_up - expected, _TAIL_FRACTION)
        above = np.quantile(rounded_down - expected, 1 - _TAIL_FRACTION)
        below = np.maximum(below, [-_find_limit(-knot, -dose, -expected) for knot in knots])
        above = np.minimum(above, [_find_limit(knot, dose, expected) for knot in knots])
        return cls(knots, propensity.mean(axis=0), below - tolerance, above + tolerance)

    def __call__(self, propensity: Floats) -> Mask:
        """(n, K). Each row's most probable band is always supported."""
        offsets = self.knots - (propensity @ self.knots)[:, None]
        supported = propensity >= _MIN_RELATIVE_PROPENSITY * self.band_fractions
        supported &= (offsets >= self.below) & (offsets <= self.above)
        return np.asarray(supported | (propensity == propensity.max(axis=1, keepdims=True)))


def _find_limit(knot: float, dose: Floats, expected: Floats) -> float:
    """Return by how much `knot` may exceed a row's expected dose, if some rows never reach it.

    A band's propensity can't show that, because their doses may end inside the band.
    """
    lowest = np.quantile(expected[dose >= knot], _LIMIT_QUANTILE)
    is_limited = np.mean(expected < lowest) * _MIN_RELATIVE_PROPENSITY > _LIMIT_QUANTILE
    return max(float(knot - lowest), 0) if is_limited else np.inf


def has_majority_support(supported: Mask) -> Mask:
    """The rows for which more than half of the knots are supported."""
    return np.asarray(supported.mean(axis=1) > 0.5)


@dataclass(frozen=True, eq=False)
class AverageCurve:
    """The average dose-response function: the mean outcome, had all rows got a dose."""

    bands: Bands
    at_knots: Estimates
    correlation: Floats  # (K, K), of their errors
    supported_fraction: Floats  # of the rows, for each knot

    def __call__(self, doses: Floats, reference: float | None = None) -> Estimates:
        """Less its value at any `reference` dose. The error is infinite outside the doses given."""
        basis = self.bands.evaluate_basis(doses)
        if reference is not None:
            basis = basis - self.bands.evaluate_basis(np.array([reference]))
        loadings = basis * self.at_knots.standard_error
        variance = np.einsum("ij,jk,ik->i", loadings, self.correlation, loadings).clip(0)
        weights = loadings**2 / np.square(loadings).sum(axis=1, keepdims=True).clip(1e-300)
        return Estimates(
            basis @ self.at_knots.estimate,
            np.where(self.bands.is_within_range(doses), np.sqrt(variance), np.inf),
            1 / (weights @ (1 / self.at_knots.degrees_of_freedom)).clip(1e-12),
        )

    def is_extrapolated(self, doses: Floats) -> Mask:
        return self.supported_fraction[self.bands.find_band(doses)] < _MIN_SUPPORTED_FRACTION

    def compute_linearity_p_value(self) -> float:
        """Of equal slopes between all neighbouring knots."""
        knots, at_knots = self.bands.knots, self.at_knots
        contrast = np.diff(np.eye(len(knots)), axis=0) / np.diff(knots)[:, None]
        loadings = contrast * at_knots.standard_error.clip(1e-100)
        covariance = loadings @ self.correlation @ loadings.T
        errors = np.sqrt(np.diag(covariance))
        slopes = Estimates(contrast @ at_knots.estimate, errors, at_knots.degrees_of_freedom[1:])
        return slopes.compute_equality_p_value(errors > 0, covariance / np.outer(errors, errors))
