"""The ratio of two estimates, with an interval that holds however near zero the divisor is.

The interval is Fieller's, which for an instrument is known as Anderson and Rubin's: all r for which
numerator - r * denominator does not differ significantly from zero. It is bounded only if the
denominator does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from lite_ext.data.design import Design
from lite_ext.inference.estimates import Estimates, check_level
from lite_ext.utils.arrays import Floats


@dataclass(frozen=True)
class Ratio:
    numerator: Estimates
    denominator: Estimates
    covariance: Floats  # of their errors

    def to_columns(self, level: float) -> dict[str, Any]:
        """As `Estimates.to_columns`. An unbounded interval has an infinite standard error."""
        check_level(level)
        numerator, denominator = self.numerator.estimate, self.denominator.estimate
        t = special.stdtrit(self.numerator.degrees_of_freedom, (1 + level) / 2)
        with np.errstate(invalid="ignore", divide="ignore"):
            ratio = numerator / denominator
            # Var(numerator - (ratio + d) denominator) = variance - 2 slope d + curvature d^2.
            bound = self.numerator.standard_error * self.denominator.standard_error
            curvature, covariance = (
                self.denominator.standard_error**2,
                self.covariance.clip(-bound, bound),
            )
            slope = covariance - ratio * curvature
            variance = (self.numerator.standard_error**2 - ratio * (covariance + slope)).clip(0)
            margin = (denominator / t) ** 2 - curvature
            bounded = (margin > 0) & np.isfinite(variance)
            radius = np.sqrt(slope**2 + margin * variance)
            return {
                "estimate": ratio,
                "low": np.where(bounded, ratio - (slope + radius) / margin, -np.inf),
                "high": np.where(bounded, ratio - (slope - radius) / margin, np.inf),
                "standard_error": np.where(
                    bounded, np.sqrt(variance) / np.abs(denominator), np.inf
                ),
            }


def compute_mean_covariance(first: Floats, second: Floats, design: Design) -> Floats:
    """Between the errors of the means of each column of two (n, m) arrays."""
    # They are brought to one scale, so that neither is lost in the rounding of the other.
    a, b = (np.where(x.std(axis=0) > 0, x.std(axis=0), 1) for x in (first, second))
    plus, minus = (Estimates.mean(first / a + sign * second / b, design) for sign in (1, -1))
    with np.errstate(invalid="ignore"):  # A single unit has infinite errors.
        return np.asarray(a * b * (plus.standard_error**2 - minus.standard_error**2) / 4)
