"""Estimates with their sampling error. Every interval comes from the rows' influence values."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from lite_ext.data.design import Design
from lite_ext.utils.arrays import Floats, Mask


class Interval(NamedTuple):
    """An estimate with its confidence interval: floats for two arms, else one per treated arm."""

    estimate: Any
    low: Any
    high: Any


@dataclass(frozen=True)
class Estimates:
    """A vector of estimates with standard errors and degrees of freedom for t intervals."""

    estimate: Floats
    standard_error: Floats
    degrees_of_freedom: Floats

    @classmethod
    def from_influence(cls, estimate: Floats, influence: Floats, design: Design) -> Self:
        """`influence` (n, m) is each row's contribution to the error, including its weight.

        The variance is cluster-robust. A unit with a fraction h of the weight has leverage h, so
        its squared influence is divided by 1 - h (the CR2 correction).
        """
        weights = design.unit_weights
        if (unit_count := np.count_nonzero(weights)) < 2:
            return cls(estimate, np.full_like(estimate, np.inf), np.ones_like(estimate))
        squares = np.square(design.sum_by_unit(influence))
        squares /= 1 - weights[:, None].clip(max=1 - 1e-12)
        variance = squares.sum(axis=0)
        squares /= np.where(variance > 0, variance, 1)
        # Satterthwaite: few degrees of freedom if a few units dominate, as in a rare arm.
        inverse_df = (np.einsum("ij,ij->j", squares, squares) - 1 / unit_count) / 2
        max_df = max(1 / float(weights @ weights) - 1, 1)
        return cls(estimate, np.sqrt(variance), 1 / inverse_df.clip(1 / max_df))

    @classmethod
    def mean(cls, values: Floats, design: Design) -> Self:
        """The weighted mean of each column of `values` (n, m)."""
        influence = values - (estimate := design.mean(values))
        influence *= design.weights[:, None] / design.n_rows
        result = cls.from_influence(estimate, influence, design)
        if design.weight is None:
            return result
        # A row with most of the weight has a residual near 0, so the others give its variance.
        floor = np.sum((design.weight / design.n_rows) ** 3) * values[design.weight > 0].var(axis=0)
        return result.apply_variance_floor(floor)

    @classmethod
    def concatenate(cls, parts: Iterable["Estimates"]) -> Self:
        return cls(*np.hstack([list(vars(part).values()) for part in parts]))

    def __getitem__(self, index: int | slice) -> Self:
        return type(self)(*(np.atleast_1d(values[index]) for values in vars(self).values()))

    def compute_interval(self, level: float = 0.95, limit: float = np.inf) -> Interval:
        """`limit` is the largest absolute value that the estimand can have."""
        check_level(level)
        margin = special.stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.standard_error
        parts = self.estimate + np.array([np.zeros_like(margin), -margin, margin])
        return Interval(*(x.item() if x.size == 1 else x for x in parts.clip(-limit, limit)))

    def to_columns(self, level: float, limit: float = np.inf) -> dict[str, Any]:
        """The columns that an estimate has in every data frame. One estimate gives scalars."""
        estimate, low, high = self.compute_interval(level, limit)
        error = self.standard_error.squeeze()[()]
        return {"estimate": estimate, "low": low, "high": high, "standard_error": error}

    def apply_variance_floor(self, variance: Any) -> Self:
        return replace(self, standard_error=np.maximum(self.standard_error, np.sqrt(variance)))

    def add_variance(self, variance: Floats | float, degrees_of_freedom: float = np.inf) -> Self:
        """Add an independent error, with the Welch-Satterthwaite degrees of freedom."""
        total = self.standard_error**2 + variance
        added = variance / np.where(total > 0, total, 1)
        inverse_df = (1 - added) ** 2 / self.degrees_of_freedom + added**2 / degrees_of_freedom
        return type(self)(self.estimate, np.sqrt(total), 1 / inverse_df.clip(1e-12))

    def compute_p_value(self) -> Floats:
        """One-sided, against the hypothesis that the estimand is at most zero."""
        known = self.standard_error > 0
        t = np.divide(self.estimate, self.standard_error, np.zeros_like(self.estimate), where=known)
        return np.asarray(special.stdtr(self.degrees_of_freedom, -t))

    def compute_equality_p_value(self, tested: Mask, correlation: Floats) -> float:
        """Hotelling's test that the `tested` estimates, with that `correlation`, are all equal."""
        rank = int(tested.sum()) - 1
        if rank < 1 or (df := float(np.median(self.degrees_of_freedom[tested]))) <= rank:
            return 1.0
        errors, contrast = self.standard_error[tested], np.diff(np.eye(rank + 1), axis=0)
        differences = contrast @ self.estimate[tested]
        covariance = contrast @ (correlation * np.outer(errors, errors)) @ contrast.T
        statistic = differences @ np.linalg.pinv(covariance, hermitian=True) @ differences
        return float(special.fdtrc(rank, df - rank + 1, statistic * (df - rank + 1) / (rank * df)))


def compute_correlation(influence: Floats, design: Design) -> Floats:
    """The cluster-robust correlation (m, m) of the estimates that have this `influence` (n, m)."""
    sums = design.sum_by_unit(influence)
    sums = sums / np.linalg.norm(sums, axis=0).clip(1e-300)
    return np.where(np.eye(sums.shape[1]), 1, sums.T @ sums)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}")


def compute_normal_log_density(value: Any, variance: Any) -> Any:
    """At mean zero. Importing `scipy.stats` for this would take a second."""
    return -(value**2 / variance + np.log(2 * np.pi * variance)) / 2
