"""Right-censored times to an event, validated and grouped into periods up to a horizon."""

from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from lite_ext.data import columns
from lite_ext.data.columns import Label
from lite_ext.utils.arrays import Codes, Floats, Mask

_MAX_PERIODS = 32  # bounds the memory; the error of grouping falls with its square
# A horizon is refused if less than this fraction of an arm's survivors are followed to it, or
# fewer than this many rows although most were censored.
MIN_FOLLOWED_FRACTION, _MIN_FOLLOWED_ROWS = 0.05, 5
_NEGLIGIBLE_SURVIVAL = 0.02  # With fewer survivors, their follow-up hardly affects a mean.


class RiskSets(NamedTuple):
    """A counting process: each row is at risk in its first `counts` periods."""

    counts: Codes
    is_hit: Mask  # whether the row has the event in the last of those

    def expand(self, rows: Any, period_count: int) -> tuple[Mask, Mask]:
        """Return the masks (rows, periods) of being at risk, and of having the event."""
        remaining = self.counts[rows, None] - np.arange(period_count)
        return remaining > 0, (remaining == 1) & self.is_hit[rows, None]

    def compute_hazards(self, rows: Any, period_count: int) -> Floats:
        """Return the fraction of the `rows` at risk that have the event, in each period."""
        counts = self.counts[rows]
        at_risk = np.bincount(counts, minlength=period_count + 1)[::-1].cumsum()[::-1]
        return (np.bincount(counts, self.is_hit[rows], period_count + 1) / at_risk.clip(1))[1:]


@dataclass(frozen=True, eq=False)
class Times:
    edges: Floats  # (periods + 1,), from 0 to the horizon
    time: Floats  # at most the horizon
    events: RiskSets
    censorings: RiskSets  # Its period j is the moment at which the events' period j starts.

    @classmethod
    def from_inputs(cls, time: Any, event: Any, horizon: Any, table: Any) -> Self:
        """The arguments are those of `LITE` and `LITE.fit`."""
        if event is None or horizon is None:
            raise ValueError(
                "a censored time needs both `event`, which is 1 where the event was observed, and "
                "`horizon`, the time up to which effects are measured"
            )
        is_number = isinstance(horizon, Real) and not isinstance(horizon, bool)
        if not (is_number and 0 < horizon < np.inf):
            raise ValueError(f"horizon must be a positive number, got {horizon!r}")
        values = columns.as_numbers(time, "time", table=table)
        columns.reject_rows(values < 0, columns.describe_column("time", time), "negative")
        is_event = _check_event(event, table) & (values <= (limit := float(horizon)))
        values = values.clip(max=limit)
        edges = _choose_edges(values, is_event, limit)
        # A censoring time moves to the nearest edge, so that the errors cancel as in a life table.
        rounded = np.searchsorted((edges[:-1] + edges[1:]) / 2, values, "right")
        counts = np.where(is_event, np.searchsorted(edges, values).clip(1), rounded)
        is_censored = ~is_event & (counts < len(edges) - 1)
        return cls(
            edges, values, RiskSets(counts, is_event), RiskSets(counts + is_censored, is_censored)
        )

    @property
    def period_count(self) -> int:
        return len(self.edges) - 1

    def require_follow_up(self, arms: tuple[Label, ...], arm: Codes) -> None:
        """Raise ValueError if an arm has no event, or was hardly followed to the horizon."""
        for k, label in enumerate(arms):
            time, is_event, horizon = (
                self.time[arm == k],
                self.events.is_hit[arm == k],
                self.edges[-1],
            )
            if not is_event.any():
                raise ValueError(f"the arm {label!r} has no event up to the horizon {horizon:g}")
            followed, survival = _estimate_follow_up(time, is_event, horizon)
            count = np.count_nonzero(time == horizon)
            is_scarce = count < _MIN_FOLLOWED_ROWS and followed < 0.5
            if (is_scarce or followed < MIN_FOLLOWED_FRACTION) and survival > _NEGLIGIBLE_SURVIVAL:
                advised = Context(3, ROUND_DOWN).create_decimal(
                    np.quantile(time, 0.85, method="lower")
                )
                raise ValueError(
                    f"only {count:,} of the {len(time):,} rows in the arm {label!r} were followed "
                    f"to the horizon {horizon:g}, so survival up to it is unknown; the data "
                    f"supports an earlier one, such as {advised:f}"
                )


def _choose_edges(time: Floats, is_event: Mask, horizon: float) -> Floats:
    """A time at which many events are tied, or any at 0, gets a period of its own."""
    tied, counts = np.unique(time[is_event], return_counts=True)
    is_isolated = tied == 0
    if len(edges := np.unique(time)) > _MAX_PERIODS:
        quantiles = np.arange(1, _MAX_PERIODS) / _MAX_PERIODS
        is_isolated |= counts > max(len(time) / _MAX_PERIODS, 1)
        edges = np.r_[
            np.quantile(time[time < horizon], quantiles, method="lower"), tied[is_isolated]
        ]
    return np.sort(np.r_[np.unique(np.r_[0, edges, horizon]), np.nextafter(tied[is_isolated], 0)])


def _estimate_follow_up(time: Floats, is_event: Mask, horizon: float) -> tuple[float, float]:
    """Return the Kaplan-Meier probabilities of no censoring, and of no event, by the horizon.

    The second is an upper bound: an event among the last few rows counts only for its own row,
    and not for the censored rows too.
    """
    order, at_risk = np.lexsort((~is_event, time)), np.arange(len(time), 0, -1)
    is_censored, is_event = (~is_event & (time < horizon))[order], is_event[order]
    is_last = at_risk <= _MIN_FOLLOWED_ROWS
    survival = np.prod(1 - (is_event / at_risk)[~is_last]) - is_event[is_last].sum() / len(time)
    return float(np.prod(1 - is_censored / at_risk)), float(survival)


def _check_event(event: Any, table: Any) -> Mask:
    values = columns.as_numbers(event, "event", table=table)
    if len(others := pd.unique(values[(values != 0) & (values != 1)])):
        hint = " R's coding of 1 and 2 is ambiguous, so recode it, as in `status == 2`."
        raise ValueError(
            f"{columns.describe_column('event', event)} must be 1 or yes where the event was "
            f"observed, and 0 or no where the time is censored, but it has {others[0]:g}."
            + (hint if set(values) <= {1, 2} else "")
        )
    return np.asarray(values == 1)
