"""Labels and numbers as a reader should see them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lite_ext.report.schema import Summary

_MAX_LABEL_LENGTH = 60


def format_label(value: Any, limit: int = _MAX_LABEL_LENGTH) -> str:
    """A user's label on one line, with nothing in it that a terminal or an SVG would act on."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def format_arm(summary: Summary, arm: Any) -> str:
    """An action or an estimand. A number or a boolean needs the name of its column."""
    treatment = format_label(summary["treatment"])
    if "doses" in summary:
        return (
            f"One more unit of {treatment}"
            if arm == "slope"
            else f"{treatment} = {format_dose(arm)}"
        )
    return format_label(arm) if isinstance(arm, str) else f"{treatment} = {arm}"


def split_interval(row: Mapping[str, Any], key: str = "") -> tuple[str, str]:
    """An estimate and its interval, rounded to two digits of the interval's half-width."""
    estimate = row[key or "estimate"]
    low, high = (row[f"{key}_{end}" if key else end] for end in ("low", "high"))
    if low is None or high is None:
        return f"{estimate:+.3g}", "too few rows for a range"
    size = (high - low) / 2 or abs(estimate) or 10
    if not 1e-6 < size < 1e7:
        return f"{estimate:+z.2e}", f"{low:+z.2e} to {high:+z.2e}"
    decimals = max(1 - math.floor(math.log10(size)), 0)

    def format_number(value: float) -> str:
        """A value that would round to zero keeps its sign and one digit."""
        needed = -math.floor(math.log10(abs(value))) if abs(value) > 1e-9 * size else 0
        return f"{value:+z,.{needed if round(value, decimals) == 0 < needed else decimals}f}"

    return format_number(estimate), f"{format_number(low)} to {format_number(high)}"


def format_interval(row: Mapping[str, Any], key: str = "") -> str:
    """With any `unit` of the row."""
    estimate, ends = split_interval(row, key)
    return f"{estimate}{' ' + row['unit'] if 'unit' in row else ''} ({ends})"


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:#.2g}"


def format_percent(value: float) -> str:
    """A percentage that never rounds to all or nothing."""
    return "under 1%" if 0 < value < 0.01 else "over 99%" if 0.99 < value < 1 else f"{value:.0%}"


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def format_dose(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"


def join_phrases(parts: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
