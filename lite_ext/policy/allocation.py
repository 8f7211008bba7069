"""Greedy allocation of a budget: the multiple-choice knapsack problem.

Each row starts on its cheapest option and has a path of upgrades to more expensive ones. An
upgrade's price is its extra gain per unit of extra spend. The path is the upper convex hull of gain
against spend, so prices fall along it, and buying all rows' upgrades in order of price until one no
longer fits is within one upgrade of the optimum.

Equal prices are ordered by a pseudorandom key of the row itself, and equal keys by one of its
position. Price and keys make a 96-bit number, and radix selection finds the one at which the budget
runs out, in six passes over the rows. So the result is the same whether the rows are in memory or
are read in batches of any size.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lite_ext.utils.arrays import Codes, Floats, Mask, select_own_arm

BUDGET_TOLERANCE = 1 + 1e-11  # A budget of exactly n treatments pays for n, despite rounding.

_KEY_COUNT = 2**32  # of tie-break keys
_GOLDEN_STRIDE = 2654435761  # Fibonacci hashing spreads the keys evenly over any run of rows.
_DIGIT_BITS = 16

type Batches = Callable[[], Iterable["UpgradePath"]]


class Cutoff(NamedTuple):
    """Upgrades above `price` are bought, and `fraction` of those at exactly that price.

    Of the rows whose key is exactly at that fraction, `duplicate_fraction` are, by position.
    """

    price: float = 0.0
    fraction: float = 0.0
    duplicate_fraction: float = 0.0

    @classmethod
    def from_budget(cls, budget: float, batches: Batches, word_count: int = 3) -> Self:
        """The lowest cutoff at which all `batches` together keep to `budget`.

        Only the first `word_count` fields are computed.
        """
        remaining = budget * BUDGET_TOLERANCE - sum(path.min_spend for path in batches())
        digits: list[int] = []
        while len(digits) < 2 * word_count:
            spends = sum(path.sum_spend_by_digit(digits) for path in batches())
            cumulative = np.cumsum(spends)
            digit = int(np.searchsorted(cumulative, max(remaining, 0), side="right"))
            if digit == len(cumulative):
                if not digits:
                    return cls()
                digit = int(np.flatnonzero(spends)[-1])  # It fits only by a rounding error.
            remaining -= cumulative[digit - 1] if digit else 0
            digits.append(digit)
        rank, *keys = (
            high << _DIGIT_BITS | low for high, low in zip(digits[::2], digits[1::2], strict=True)
        )
        return cls(float((~np.uint32(rank)).view(np.float32)), *(key / _KEY_COUNT for key in keys))

    def move_to_midpoint(self, batches: Batches) -> Self:
        """The same choices from a price midway to the next one, which is robust to rounding."""
        lowest = min(
            float(path.prices.min(where=path.select_upgrades(self), initial=np.inf))
            for path in batches()
        )
        middle = float(np.float32((self.price + min(lowest, 2 * self.price)) / 2))
        return type(self)(middle) if self.price < middle < lowest else self


@dataclass(frozen=True, eq=False)
class UpgradePath:
    """Each row's efficient options, from the cheapest to the one with the largest gain."""

    options: Codes  # (n, upgrades + 1)
    prices: NDArray[np.float32]  # (n, upgrades); zero after a row's last upgrade
    spend: Floats  # (n, options)
    start: int = 0  # the first row's position, if these rows are one batch of many
    keys: NDArray[np.uint32] | None = None  # (n,): each row's own tie-break key

    @classmethod
    def from_gains(
        cls, gains: Floats, spend: Floats, start: int = 0, keys: NDArray[np.uint32] | None = None
    ) -> Self:
        """`gains` is (n, options), and `spend` broadcasts to that.

        Minus infinity excludes an option; each row must keep one.
        """
        max_spend = np.broadcast_to(spend.max(axis=-1), len(gains))
        spend = np.broadcast_to(spend, (len(gains), gains.shape[1]))
        min_spend = np.where(np.isfinite(gains), spend, np.inf).min(axis=1, keepdims=True)
        current: Any = np.where(spend == min_spend, gains, -np.inf).argmax(axis=1).astype(np.int16)
        rows = np.arange(len(gains))
        options, prices = [current], [np.full(len(gains), np.inf, np.float32)]
        while len(rows := rows[spend[rows, current[rows]] < max_spend[rows]]):
            extra = spend[rows] - spend[rows, current[rows], None]
            rise = gains[rows] - gains[rows, current[rows], None]
            slopes = np.divide(rise, extra, out=np.zeros_like(rise), where=extra > 0)
            price, current = np.zeros(len(gains), np.float32), current.copy()
            price[rows] = np.minimum(slopes.max(axis=1), prices[-1][rows])
            rising = price[rows] > 0
            price[rows[~rising]], rows = 0, rows[rising]
            current[rows] = slopes.argmax(axis=1)[rising]
            options.append(current)
            prices.append(price)
        return cls(np.column_stack(options), np.column_stack(prices)[:, 1:], spend, start, keys)

    @property
    def min_spend(self) -> float:
        return float(self.get_spend(self.options[:, 0]).sum())

    @property
    def max_spend(self) -> float:
        return float(self.get_spend(self.options[:, -1]).sum())

    def get_spend(self, options: Codes) -> Floats:
        """What each row spends on its entry of `options`."""
        return select_own_arm(self.spend, options)

    def select_upgrades(self, cutoff: Cutoff) -> Mask:
        """(n, upgrades): those that are bought at `cutoff`."""
        keys, positions = self._list_tie_break_keys()
        price, limit = np.float32(cutoff.price), cutoff.fraction * _KEY_COUNT
        is_earlier = positions < cutoff.duplicate_fraction * _KEY_COUNT
        wins_tie = (keys < limit) | (keys == limit) & is_earlier
        return np.asarray((self.prices > price) | (self.prices == price) & wins_tie[:, None])

    def choose_options(self, cutoff: Cutoff) -> Codes:
        return self._apply_upgrades(self.select_upgrades(cutoff))

    def to_probabilities(self, budget_per_row: float | None) -> Floats:
        """(n, options): each row's probability of each option, if ties are broken at random."""
        budget = np.inf if budget_per_row is None else budget_per_row * len(self.options)
        price = np.float32(Cutoff.from_budget(budget, lambda: [self], word_count=1).price)
        low, high = map(self._apply_upgrades, (self.prices > price, self.prices >= price))
        low_spend, high_spend = self.get_spend(low).sum(), self.get_spend(high).sum()
        fraction = (budget - low_spend) / (high_spend - low_spend) if price else 0.0
        result, rows = np.zeros(self.spend.shape), np.arange(len(low))
        result[rows, low] = 1
        tied = rows[low != high]
        result[tied, high[tied]] = np.clip(fraction, 0, 1)
        result[tied, low[tied]] -= result[tied, high[tied]]
        return result

    def sum_spend_by_digit(self, prefix: list[int]) -> Floats:
        """The spend of the upgrades whose digits start with `prefix`, by the next digit."""
        row, step = np.nonzero(self.prices > 0)
        for index in range(len(prefix) + 1):
            if index < 2:  # Positive floats have the order of their bits, so invert those.
                word = ~self.prices[row, step].view(np.uint32)
            else:
                word = self._list_tie_break_keys(row)[index // 2 - 1]
            digits = word >> _DIGIT_BITS if index % 2 == 0 else word & 2**_DIGIT_BITS - 1
            if index < len(prefix):
                row, step = row[digits == prefix[index]], step[digits == prefix[index]]
        after, before = (self.spend[row, self.options[row, x]] for x in (step + 1, step))
        return np.asarray(np.bincount(digits, after - before, 2**_DIGIT_BITS))

    def _list_tie_break_keys(self, rows: Codes | None = None) -> list[NDArray[np.uint32]]:
        """The keys of `rows` themselves, then those of their positions. The lowest wins."""
        rows = np.arange(len(self.options)) if rows is None else rows
        positions = ~((rows + self.start).astype(np.uint32) * np.uint32(_GOLDEN_STRIDE))
        return [positions if self.keys is None else self.keys[rows], positions]

    def _apply_upgrades(self, selected: Mask) -> Codes:
        return np.asarray(self.options[np.arange(len(selected)), selected.sum(axis=1)])
