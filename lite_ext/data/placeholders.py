"""Detection of missing-value sentinels such as -999, which would distort a column's scale."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# Common survey codes: 99, -9, 999, 9998, -77, 888 and so on.
_SENTINELS = [
    sign * int(digit * length + last)
    for sign in (1, -1)
    for digit, last in ("99", "98", "97", "88", "77")
    for length in range(0 if (sign, last) == (-1, "9") else 1, 9)
]
# Minimum distance of a sentinel from the other values, in multiples of their median spacing. It
# keeps 999 as a real price after 199, 249 and 349.
_MIN_GAP_STEPS = 20


@dataclass(frozen=True, eq=False)
class Placeholders:
    """Replaces each sentinel with its column's median, and appends an indicator column.

    The transform is lossless, so a false positive is harmless.
    """

    columns: NDArray[np.int64]
    values: NDArray[np.float64]
    medians: NDArray[np.float64]

    @classmethod
    def fit(cls, sample: NDArray[Any]) -> Self:
        has_sentinel = np.isin([sample.min(axis=0), sample.max(axis=0)], _SENTINELS).any(axis=0)
        found = []
        for column in np.flatnonzero(has_sentinel):
            values = sample[:, column]
            codes = find_placeholders(np.unique(values))
            found += [(column, code, np.median(values[~np.isin(values, codes)])) for code in codes]
        columns, values, medians = np.array(found, np.float64).reshape(-1, 3).T
        return cls(columns.astype(np.int64), values, medians)

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        if not len(self.columns):
            return values
        indicators = values[:, self.columns] == self.values
        result = np.hstack([values, indicators])
        for column, mask, median in zip(self.columns, indicators.T, self.medians, strict=True):
            result[mask, column] = median
        return result


def find_placeholders(distinct: NDArray[Any]) -> list[float]:
    """Return the sentinels among a column's sorted `distinct` values.

    A sentinel's distance from the other values must exceed both their range and `_MIN_GAP_STEPS`
    times their median spacing. A negative sentinel also qualifies if all others are non-negative.
    """
    is_code = np.isin(distinct, _SENTINELS)
    if not is_code.any() or len(rest := distinct[~is_code]) < 2:
        return []
    gap = max(rest[-1] - rest[0], _MIN_GAP_STEPS * np.median(np.diff(rest)))
    lowest = 0 if rest[0] >= 0 else rest[0] - gap
    return list(distinct[is_code & ((distinct < lowest) | (distinct > rest[-1] + gap))].tolist())
