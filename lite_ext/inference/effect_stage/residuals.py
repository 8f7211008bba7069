"""The training data of the effect regression."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from lite_ext.utils.arrays import Codes, Floats

_MAX_WEIGHT_RATIO = 10  # of a subsampled row's weight to that under uniform sampling


@dataclass(frozen=True, eq=False)
class Residuals:
    """Arrays with one entry per row. Every model prediction in them is out of fold.

    The priors assume that a treatment difference of 1 is large, as between two arms. A dose should
    therefore be in units of two standard deviations.
    """

    row: Codes  # the index in the feature matrix
    outcome: Floats  # y - E[y | x]
    treatment: Floats  # t - E[t | x]
    expected_treatment: Floats  # E[t | x]
    baseline: Floats  # the untreated outcome, from a first stage that can also predict new rows
    first_effect: Floats | None = None  # the first stage's effect, if it has one
    weight: Floats | None = None  # sampling weights
    cluster: Codes | None = None
    variance: Floats | None = None  # of the noise, up to a factor, if the outcome is bounded
    is_zero_bounded: bool = False  # as `Sample.is_zero_bounded`
    # With fixed effects for small levels: each row's level, and the mean that `treatment` lacks.
    level: Codes | None = None
    level_treatment: Floats | None = None

    def __len__(self) -> int:
        return len(self.row)

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def first(self) -> Floats:
        return np.zeros(len(self)) if self.first_effect is None else self.first_effect

    @property
    def raw_treatment(self) -> Floats:
        return self.treatment + (0 if self.level_treatment is None else self.level_treatment)

    def add_levels(self, level: Codes | None, uncentred: Floats, mask: Any = True) -> Self:
        """`uncentred` is the treatment before its centring by `level`, among the rows in `mask`."""
        if level is None:
            return self
        means = replace(self, level=level, weight=self.weights * mask).compute_level_means(
            uncentred
        )
        return replace(self, level=level, level_treatment=means[level])

    def compute_level_means(self, values: Any, rows: slice = slice(None)) -> Any:
        """Return (..., levels): what the `values` of `rows` add to the weighted level means."""
        assert self.level is not None
        totals, level = np.bincount(self.level, self.weights).clip(1e-300), self.level[rows]
        entries = (
            (self.weights[rows] / totals[level]).astype(values.dtype),
            (np.arange(len(level)), level),
        )
        return values @ sparse.csr_array(entries, shape=(len(level), len(totals)))

    def center(self, values: Floats) -> Floats:
        return (
            values if self.level is None else values - self.compute_level_means(values)[self.level]
        )

    def to_outcome(self, effect: Floats | float) -> Floats:
        """Return the part of `outcome` that is due to `effect`.

        Within a small level it includes the other rows' effects. Omitting those would shrink the
        differences between rows by half in a study of pairs.
        """
        return self.center(self.raw_treatment * effect)

    def take(self, rows: Codes) -> Self:
        return replace(self, **{name: x[rows] for name, x in vars(self).items() if np.ndim(x)})

    def to_unit(self, unit: float) -> Self:
        """Divide the outcome, the baseline and the first stage's effect by `unit`."""
        effect = None if self.first_effect is None else self.first_effect / unit
        outcome, baseline = self.outcome / unit, self.baseline / unit
        return replace(self, outcome=outcome, baseline=baseline, first_effect=effect)

    def estimate_effect_offset(self) -> float:
        """Return the least-squares constant to add to the first stage's effect."""
        weighted = self.weights * self.treatment
        residuals = self.outcome - self.to_outcome(self.first)
        return float(weighted @ residuals / (weighted @ self.treatment or 1))

    def subsample_rows(self, max_rows: int, rng: np.random.Generator) -> Self:
        """Return an importance sample of about `max_rows` rows, sorted by cluster.

        A row is drawn in proportion to its influence on the effect, so a small arm is kept whole.
        The sample is shifted to the mean effect of all rows, so that estimate loses no precision.
        """
        rows = self.take(np.flatnonzero(self.weights))
        if len(rows) > max_rows:
            influence = rows.weights * np.abs(rows.treatment)
            floor = max_rows / len(rows) / _MAX_WEIGHT_RATIO
            probability = (influence * max_rows / (influence.sum() or 1)).clip(floor, 1)
            drawn = np.flatnonzero(rng.random(len(rows)) < probability)
            rows = replace(rows, weight=rows.weights / probability).take(drawn)
            if rows.level is not None:  # The drawn rows have other level means.
                outcome, treatment = rows.center(rows.outcome), rows.to_outcome(1)
                means = rows.raw_treatment - treatment
                rows = replace(rows, outcome=outcome, treatment=treatment, level_treatment=means)
            shift = self.estimate_effect_offset() - rows.estimate_effect_offset()
            rows = replace(rows, outcome=rows.outcome + shift * rows.treatment)
        return rows if rows.cluster is None else rows.take(rows.cluster.argsort(kind="stable"))
