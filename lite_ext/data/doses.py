"""A continuous treatment, discretized into bands with a spline through them.

Each band is a bin of doses, and its median dose is a spline knot. The bands serve as the sample's
arms, so folds, propensities, overlap and budgets work as for discrete treatments. A dose-response
curve is parameterized by its values at the knots: the outcome at a dose is basis(dose) @ values.
"""

__lazy_modules__ = ["scipy.interpolate"]

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline
from scipy.special import rel_entr

from lite_ext.data import columns
from lite_ext.data.design import Design
from lite_ext.data.outliers import clip_outliers
from lite_ext.data.sample import MIN_UNITS_PER_ARM, Sample, check_outcome, require_units
from lite_ext.utils.arrays import Codes, Floats, Mask

_MAX_DISCRETE_DOSES = 12  # up to this many distinct doses each get a band, given enough rows
_MAX_BANDS = 8  # trades the curve's flexibility against rows per band
_BAND_COUNT_EXPONENT = 0.28  # below that limit, the band count is n_rows to this power
_MIN_BAND_UNITS, _MIN_BAND_FRACTION = 12, 0.03  # smaller bands are merged
_MIN_POINT_MASS = 0.05  # a minimum dose (often 0) with this fraction of rows gets its own band
# Bands are evenly spaced in a weighted mean of dose rank and dose value. Rank alone would leave a
# long tail without knots.
_RANK_WEIGHT = 0.7
_EXTREME_RANGES = 3  # An extreme outcome lies this many ranges of the central 60% beyond them.
_MIN_ONSET_EVIDENCE = 10  # a log likelihood ratio that chance exceeds in under 1 study in 1,000
_RELATIVE_TOLERANCE = 0.06  # fraction of the knot range within which doses count as equal


@dataclass(frozen=True, eq=False)
class Bands:
    """Dose bins. Each array has one entry per band, in ascending order."""

    knots: Floats
    low: Floats
    high: Floats

    @classmethod
    def fit(cls, dose: Floats, design: Design, edge: float | None = None) -> Self:
        """Bin `dose`, with a band that starts at any `edge`. A cluster's dose is counted once."""
        included = design.weights > 0
        dose = dose[included] + 0.0  # normalizes -0.0 to 0.0
        if design.cluster is not None:
            dose = pd.DataFrame([dose, design.cluster[included]]).T.drop_duplicates()[0].to_numpy()
        values, counts = np.unique(dose, return_counts=True)
        min_size = max(min(_MIN_BAND_UNITS, len(dose) // 3), _MIN_BAND_FRACTION * len(dose))
        starts = _compute_band_starts(values, counts)
        is_movable = starts > 1  # A point mass at the lowest dose keeps its own band.
        start = 0 if edge is None else np.searchsorted(values, edge)
        if 1 < start < len(values) and is_movable.any():
            starts[np.where(is_movable, np.abs(starts - start), np.inf).argmin()] = start
        starts = _merge_small_bands(starts, counts, min_size)
        stops, ends = np.r_[starts[1:], len(values)], np.r_[0, counts.cumsum()]
        medians = np.searchsorted(ends[1:], (ends[starts] + ends[stops]) / 2)
        return cls(values[medians], values[starts], values[stops - 1])

    def __len__(self) -> int:
        return len(self.knots)

    @property
    def has_jump(self) -> bool:
        """Whether the curve may be discontinuous after a point mass at the minimum dose."""
        return len(self) > 2 and self.low[0] == self.high[0] and self.low[1] < self.high[1]

    @property
    def tolerance(self) -> float:
        """The distance within which two doses count as equal."""
        return _RELATIVE_TOLERANCE * float(np.ptp(self.knots))

    def find_band(self, doses: Floats) -> Codes:
        """Return the index of the band that contains, or is nearest to, each dose."""
        return np.searchsorted((self.high[:-1] + self.low[1:]) / 2, doses).astype(np.int32)

    def is_within_range(self, doses: Floats) -> Mask:
        clipped = doses.clip(self.low[0] - self.tolerance, self.high[-1] + self.tolerance)
        return np.asarray(doses == clipped)

    def is_observed(self, doses: Floats) -> Mask:
        """Whether each dose is within `tolerance` of a band, rather than in a gap between bands."""
        band = self.find_band(doses)
        distance = np.maximum(self.low[band] - doses, doses - self.high[band])
        return np.asarray(distance <= self.tolerance)

    def evaluate_basis(self, doses: Floats) -> Floats:
        """Evaluate the natural cubic spline basis: shape (n, K), with rows that sum to 1.

        Extrapolation beyond the boundary knots is linear.
        """
        first = int(self.has_jump)
        spline = CubicSpline(self.knots[first:], np.eye(len(self))[first:], bc_type="natural")
        inside = doses.clip(self.knots[first], self.knots[-1])
        basis = spline(inside) + spline(inside, 1) * (doses - inside)[:, None]
        # The location of the jump is not identified, so interpolate linearly across the gap.
        if self.has_jump:
            below = doses < self.low[1]
            weight = ((doses[below] - self.high[0]) / (self.low[1] - self.high[0])).clip(0)[:, None]
            basis[below] = (1 - weight) * np.eye(len(self))[0] + weight * (
                spline(self.knots[1]) + spline(self.knots[1], 1) * (self.low[1] - self.knots[1])
            )
        return np.asarray(basis)


@dataclass(frozen=True, eq=False, kw_only=True)
class DoseSample(Sample):
    """A sample whose arms are the bands of its doses."""

    dose: Floats  # outliers are clipped, because they have high leverage
    dose_outliers: Mask
    bands: Bands

    @classmethod
    def from_doses(
        cls,
        X: Any,
        y: Any,
        dose: Any,
        *,
        weights: Any = None,
        clusters: Any = None,
        strata: Any = None,
        bands: Bands | None = None,
    ) -> Self:
        """The arguments are those of `LITEDose.fit`, and any `bands` to use."""
        table = columns.as_table(X)
        clipped, outliers = _clip_doses(columns.as_numbers(dose, "dose", table=table))
        design = Design.from_inputs(table, weights, clusters, strata)
        bands = bands or Bands.fit(
            clipped, design, _find_tail_onset(clipped, check_outcome(y, table=table))
        )
        if len(bands) < 2:
            rows = "every row" if bands.low[0] == bands.high[0] else "nearly every row"
            raise ValueError(f"the dose is {bands.knots[0]:g} in {rows}; it must vary")
        columns.check_not_covariate(table, dose=dose)
        band = bands.find_band(clipped)
        names = tuple(f"doses near {knot:g}" for knot in bands.knots)
        require_units(names, band, design, MIN_UNITS_PER_ARM, "each needs")
        banded = Sample.from_inputs(table, y, band, weights=weights, clusters=clusters)
        banded = replace(banded, arms=names, design=replace(banded.design, block=design.block))
        return cls(**vars(banded), dose=clipped, dose_outliers=outliers, bands=bands)

    def take(self, rows: Codes) -> Self:
        return replace(
            super().take(rows), dose=self.dose[rows], dose_outliers=self.dose_outliers[rows]
        )

    @cached_property
    def basis(self) -> Floats:
        return self.bands.evaluate_basis(self.dose)

    def evaluate_at_dose(self, curves: Floats) -> Floats:
        """Evaluate each row's curve, given as (n, K) knot values, at its observed dose."""
        return np.asarray(np.einsum("ik,ik->i", self.basis, curves))


def _clip_doses(dose: Floats) -> tuple[Floats, Mask]:
    """Apply `clip_outliers`, but keep high doses that are frequent enough to form a band."""
    clipped, outliers = clip_outliers(dose)
    if np.mean(is_high := dose > clipped) >= _MIN_BAND_FRACTION:
        return np.where(is_high, dose, clipped), outliers & ~is_high
    return clipped, outliers


def _find_tail_onset(dose: Floats, y: Floats) -> float | None:
    """Return the dose at which the rate of extreme outcomes changes most, if it clearly does.

    A band across such a threshold would mix safe doses with harmful ones.
    """
    order, (low, high) = dose.argsort(kind="stable"), np.quantile(y, [0.2, 0.8])
    is_extreme = np.abs(y[order] - np.clip(y[order], low, high)) > _EXTREME_RANGES * (high - low)
    if len(events := np.flatnonzero(is_extreme)) == 0:
        return None
    # The Poisson likelihood ratio of a change just before or just after each event.
    splits, before = np.r_[events, events + 1], np.tile(np.arange(len(events)), 2)
    before[len(events) :] += 1
    expected = len(events) * splits / len(y)
    ratios = rel_entr(before, expected) + rel_entr(len(events) - before, len(events) - expected)
    split = min(splits[ratios.argmax()], len(y) - 1)
    return float(dose[order[split]]) if ratios.max() > _MIN_ONSET_EVIDENCE else None


def _compute_band_starts(values: Floats, counts: Codes) -> Codes:
    """Return each band's start index in the sorted distinct `values`, before merging."""
    if len(values) <= _MAX_DISCRETE_DOSES:
        return np.arange(len(values))
    offset = int(counts[0] >= _MIN_POINT_MASS * counts.sum())
    values, counts = values[offset:], counts[offset:]
    ranks = (counts.cumsum() - counts / 2) / counts.sum()
    sizes = values.clip(*np.interp([0.01, 0.99], ranks, values))
    position = _RANK_WEIGHT * ranks + (1 - _RANK_WEIGHT) * (sizes - sizes[0]) / np.ptp(sizes)
    n_bands = int(np.clip(round(counts.sum() ** _BAND_COUNT_EXPONENT), 3, _MAX_BANDS - offset))
    starts = np.searchsorted(position, np.arange(n_bands) / n_bands).clip(max=len(values) - 1)
    return np.union1d(0, offset + starts)


def _merge_small_bands(starts: Codes, counts: Codes, min_size: float) -> Codes:
    """Merge the smallest band into its smaller neighbour until each has `min_size` rows."""
    while len(starts) > 1 and (sizes := np.add.reduceat(counts, starts)).min() < min_size:
        if len(starts) == 2 and sizes.min() >= _MIN_BAND_UNITS:
            break
        smallest, padded = sizes.argmin(), np.r_[np.inf, sizes, np.inf]
        starts = np.delete(starts, smallest + (padded[smallest + 2] < padded[smallest]))
    return starts
