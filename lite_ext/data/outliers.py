"""Detection and winsorization of extreme values that may be data-entry errors."""

import numpy as np

from lite_ext.data.placeholders import find_placeholders
from lite_ext.utils.arrays import Floats, Mask, subsample_rows

# Distance of an outlier from the other values, in multiples of their range. It is large so that
# ordinary heavy tails are not clipped.
_OUTLIER_RANGE_RATIO = 10
_TAIL_FRACTION = 0.05  # a value in more rows than this, such as zero spend, is no outlier
_MIN_TAIL_EVENTS = 6  # Fewer could all fall in one of two equal arms by chance.
_MAX_QUANTILE_ROWS = 100_000  # bounds the cost of the quantiles


def clip_outliers(values: Floats) -> tuple[Floats, Mask]:
    """Return `values` clipped to the range of the inliers, and the outlier mask."""
    distinct = np.unique(values)
    kept = distinct[~np.isin(distinct, find_placeholders(distinct))]
    sample = values[subsample_rows(len(values), _MAX_QUANTILE_ROWS)].clip(kept[0], kept[-1])
    lower, upper = np.quantile(sample, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], method="nearest")
    # Trim a few distinct values at each end, so that outliers cannot mask each other.
    n_trimmed = min(max(len(kept) // 200, 3), len(kept) // 4)
    low, high = min(kept[n_trimmed], lower), max(kept[-1 - n_trimmed], upper)
    margin = _OUTLIER_RANGE_RATIO * (high - low)
    kept = kept[(kept >= low - margin) & (kept <= high + margin)]
    lowest = -_find_upper_limit(-kept[::-1], -upper, -lower)
    highest = _find_upper_limit(kept, lower, upper)
    outliers = (values < lowest) | (values > highest)
    return values.clip(lowest, highest) if outliers.any() else values, outliers


def clip_isolated_outliers(values: Floats) -> Floats:
    """Clip only the outliers that are missing-value codes, or too few to be a tail."""
    clipped = clip_outliers(values)[0].copy()
    is_code = np.isin(values, find_placeholders(np.unique(values)))
    for is_beyond in values < clipped, values > clipped:
        if np.count_nonzero(rows := is_beyond & ~is_code) >= _MIN_TAIL_EVENTS:
            clipped[rows] = clip_outliers(values[rows])[0]
    return clipped


def _find_upper_limit(distinct: Floats, lower: float, upper: float) -> float:
    """Return the last value before a large gap in the top tenth of `distinct`, or the maximum."""
    first = max(len(distinct) - 1 - max(len(distinct) // 10, 1), 0)
    top = distinct[first:][distinct[first:] >= upper]
    ranges = top[:-1] - lower
    gaps = np.flatnonzero((ranges > 0) & (np.diff(top) > _OUTLIER_RANGE_RATIO * ranges))
    return float(top[gaps[0]] if len(gaps) else distinct[-1])
