"""Feature selection for the propensity and outcome models: columns, products and splines.

A term is selected if it predicts either the arm or the outcome, and both models then use it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse, special

from lite_ext.inference.ramps import EffectTerms, Floats32, Ramps
from lite_ext.utils.arrays import Codes, Floats, Matrix, subsample_rows, to_dense

# These limits bound the time of the search and the width of the learners' design matrices.
_MAX_COLUMNS, _MAX_LINEAR_COLUMNS, _MAX_SPLINES = 48, 32, 8
# A column is rare if its squared mean deviation is below this fraction of its variance, as for an
# indicator of under 5% of the rows. More rare columns than the limit rank below all others.
_RARE_DEVIATION_RATIO, _MAX_RARE_COLUMNS = 0.2, 16
_MAX_SEARCH_ROWS = 10_000
_MAX_SCREENED_ARMS = 4  # whose indicators are targets of the search
_MIN_ROWS_PER_COLUMN = 10  # keeps the linear fit from absorbing the nonlinear signal
_MIN_KNOTS, _MAX_KNOTS = 4, 24  # per spline; the count grows with the cube root of the row count
_FALSE_POSITIVE_COUNT = 0.3  # the expected number of splines, or of pairs, selected on pure noise
_MAX_STEPS, _MIN_STEP_STATISTIC = 6, 12.0  # steps per spline, and the squared z that each needs
_STEP_HEIGHT = 3.0  # against 1 for other ramps, so that a ridge shrinks a significant step less


@dataclass(frozen=True, eq=False)
class NuisanceTerms:
    columns: Codes  # of the features, the strongest first
    pairs: Codes  # (2, pairs): indices into `columns`
    pivots: Floats32  # (2, pairs): the values at which the factors of each product are centred
    curved: Codes  # (ramps,): the index of the input that each ramp reads
    knots: Floats32  # (3, ramps): each ramp's low knot, high knot and height

    @classmethod
    def fit(cls, matrix: Matrix, y: Floats, arm: Codes) -> Self:
        rows = subsample_rows(len(y), _MAX_SEARCH_ROWS)
        matrix, y, arm, counts = matrix[rows], y[rows], arm[rows], np.bincount(arm[rows])
        screened = np.arange(len(counts) == 2, min(len(counts), _MAX_SCREENED_ARMS))
        within_arm = y - (np.bincount(arm, y) / counts.clip(1))[arm]
        targets = _standardise_columns(np.c_[within_arm, arm[:, None] == screened])
        n_knots = int(np.clip(2 * len(targets) ** (1 / 3), _MIN_KNOTS, _MAX_KNOTS))
        columns = _screen_columns(matrix, targets)
        x = to_dense(matrix[:, columns])
        n_linear = min(_MAX_LINEAR_COLUMNS, len(x) // _MIN_ROWS_PER_COLUMN)
        linear = _standardise_columns(x[:, :n_linear])
        fitted = linear @ np.linalg.lstsq(linear, targets, 1e-4)[0]
        residuals = _standardise_columns(targets - fitted)

        pairs, pivots = _find_products(x, residuals)
        inputs, ramps = _append_products(x, pairs, pivots), []
        edges = [_choose_knots(column, n_knots) for column in inputs.T]
        p_values = [_test_bin_means(*pair, residuals) for pair in zip(inputs.T, edges, strict=True)]
        for j in _select_significant(np.array(p_values), _MAX_SPLINES):
            steps = _find_steps(inputs[:, j], residuals, _MAX_STEPS)
            ramps += [(j, *ends, 1.0) for ends in pairwise(edges[j])]
            ramps += [(j, *ends, _STEP_HEIGHT) for ends in steps]
        curved, *knots = np.array(ramps, np.float32).reshape(-1, 4).T
        return cls(columns, pairs, pivots, curved.astype(np.int64), np.array(knots))

    def build_inputs(self, matrix: Matrix) -> Floats32:
        """Return the selected columns, then their products."""
        return _append_products(to_dense(matrix[:, self.columns]), self.pairs, self.pivots)

    def expand_inputs(self, inputs: Floats32, n_linear: int = _MAX_LINEAR_COLUMNS) -> Floats32:
        """Return the `n_linear` strongest columns, then the products and the ramps."""
        n_columns, columns = len(self.columns), np.ascontiguousarray(inputs.T)
        linear = [*range(min(n_linear, n_columns)), *range(n_columns, len(columns))]
        expanded = self._ramp_terms.evaluate(columns, len(linear))
        expanded[: len(linear)] = columns[linear]
        expanded[len(linear) :] *= self.knots[2, :, None]
        return expanded.T

    @cached_property
    def _ramp_terms(self) -> EffectTerms:
        low, high, _ = np.ascontiguousarray(self.knots)
        return EffectTerms(ramps := Ramps(self.curved, low, high, low), ramps[:0])


def _standardise_columns(values: Floats) -> Floats:
    centred = values - values.mean(axis=0, dtype=np.float64)
    return np.asarray(centred / centred.std(axis=0).clip(1e-9))


def _screen_columns(matrix: Matrix, targets: Floats) -> Codes:
    """Return the columns with the strongest linear or U-shaped association with any target."""
    targets, mean = targets.astype(np.float32), matrix.mean(axis=0)
    variance = ((matrix * matrix).mean(axis=0) - mean**2).clip(1e-6)
    distance = abs(matrix if sparse.issparse(matrix) else matrix - mean)
    strength = np.square(matrix.T @ targets) + 2 * np.square(distance.T @ targets)
    ranking = np.argsort(-strength.max(axis=1) / variance, kind="stable")
    # A category's many levels must not displace a column whose association is periodic or joint.
    is_rare = (distance.mean(axis=0) ** 2 < _RARE_DEVIATION_RATIO * variance)[ranking]
    is_surplus = is_rare & (is_rare.cumsum() > _MAX_RARE_COLUMNS)
    return np.asarray(ranking[is_surplus.argsort(kind="stable")][:_MAX_COLUMNS])


def _choose_knots(column: Floats32, count: int) -> Floats32:
    """Return the distinct values if they are few, else the mean of quantile and uniform grids."""
    ordered = np.sort(column)
    distinct = ordered[np.r_[True, ordered[1:] > ordered[:-1]]]
    if len(distinct) <= 2 * count:
        return distinct
    quantiles = ordered[(np.linspace(0.005, 0.995, count + 1) * len(ordered)).astype(int)]
    grid = np.linspace(quantiles[0], quantiles[-1], count + 1, dtype=np.float32)
    return np.asarray(np.unique((quantiles + grid) / 2))


def _find_steps(column: Floats32, residuals: Floats, max_steps: int) -> list[tuple[float, float]]:
    """Return the values on both sides of each change point in the mean, by binary segmentation."""
    order = column.argsort()
    values, totals = column[order], np.zeros((residuals.shape[1], len(order) + 1))
    np.cumsum(residuals.T[:, order], axis=1, out=totals[:, 1:])

    def find_best_split(start: int, stop: int) -> tuple[float, int, int, int]:
        """The largest statistic between those indices, its index, and the segment's ends."""
        fraction = np.arange(1, stop - start) / (stop - start)
        sums = totals[:, start + 1 : stop + 1] - totals[:, start, None]
        cusum = sums[:, :-1] - fraction * sums[:, -1:]
        statistic = np.einsum("ki,ki->i", cusum, cusum) / (fraction * (1 - fraction))
        statistic = np.append(0, statistic * (np.diff(values[start:stop]) > 0))
        return statistic.max() / (stop - start), start + int(statistic.argmax()), start, stop

    segments, splits = [find_best_split(0, len(values))], list[int]()
    while (best := max(segments))[0] >= _MIN_STEP_STATISTIC:
        _, split, start, stop = best
        splits.append(split)
        if len(splits) == max_steps:
            break
        segments.remove(best)
        segments += [find_best_split(start, split), find_best_split(split, stop)]
    return [(values[split - 1], values[split]) for split in sorted(splits)]


def _test_bin_means(column: Floats32, edges: Floats32, residuals: Floats) -> float:
    """Return the Bonferroni-adjusted p-value for equal mean residuals in all bins of `column`."""
    if len(edges) < 3:
        return np.inf
    bins = np.searchsorted(edges, column)
    counts = np.bincount(bins).clip(1)
    statistic = max(np.sum(np.bincount(bins, r) ** 2 / counts) for r in residuals.T)
    return float(residuals.shape[1] * special.chdtrc(len(edges) - 1, statistic))


def _select_significant(p_values: Floats, max_count: int) -> Codes:
    best = np.argsort(p_values, kind="stable")[:max_count]
    return best[p_values[best] * len(p_values) < _FALSE_POSITIVE_COUNT]


# Products of two columns. The code above uses only `_find_products` and `_append_products`.

_MAX_PAIRS = 6  # each adds two inputs to every learner
_FACTOR_BOUND = 3.0  # clips each factor, which limits the extrapolation of a product


def _find_products(x: Floats32, residuals: Floats) -> tuple[Codes, Floats32]:
    """Return `pairs` and `pivots`, as in `NuisanceTerms`."""
    medians = np.median(x, axis=0)
    pairs = _select_pairs(_compute_pair_factors(x, medians), residuals)
    pivots = medians[pairs]
    for pair, pivot in zip(pairs.T, pivots.T, strict=True):
        # Alternately move each pivot to the change point in the other factor's coefficient.
        for moved, other in (0, 1), (1, 0), (0, 1):
            sign = _compute_pair_factors(x[:, pair[other]], pivot[other])[1]
            scores = residuals * (sign - sign.mean())[:, None]
            for low, _ in _find_steps(x[:, pair[moved]], scores, max_steps=1):
                pivot[moved] = low
    return pairs, pivots


def _append_products(x: Floats32, pairs: Codes, pivots: Floats32) -> Floats32:
    if not pairs.size:
        return x.astype(np.float32, copy=False)
    first, second = map(_compute_pair_factors, (x[:, side] for side in pairs), pivots)
    return np.vstack([x.T, *(first * second).swapaxes(1, 2)], dtype=np.float32).T


def _compute_pair_factors(x: Floats32, pivots: Floats32) -> Floats32:
    """Return the two forms (2, n, columns) of a factor: `x - pivots` clipped, and its sign."""
    forms = (x - pivots).clip(-_FACTOR_BOUND, _FACTOR_BOUND), np.where(x > pivots, 1, -1)
    return np.stack(forms, dtype=np.float32)


def _select_pairs(forms: Floats32, residuals: Floats) -> Codes:
    """Return the pairs of columns whose product, in either form, correlates with any residual."""
    first, second = np.triu_indices(forms.shape[2], 1)
    z = np.zeros(len(first))
    for form in forms - forms.mean(axis=1, keepdims=True):
        for residual in residuals.T.astype(np.float32):
            weighted = form * residual[:, None]
            standard_error = np.sqrt(np.square(weighted).T @ np.square(form)) + 1e-6
            z = np.maximum(z, np.abs(weighted.T @ form / standard_error)[first, second])
    best = _select_significant(2 * special.ndtr(-z) * len(forms) * residuals.shape[1], _MAX_PAIRS)
    return np.stack([first[best], second[best]])
