"""Effects on a 0/1 outcome, in percentage points."""

from typing import Any

from lite_ext.report.schema import Row, Summary

POINTS = "percentage points"

# The keys whose rows are effects on the outcome, and the keys below which such rows lie.
_EFFECT_KEYS = {
    "average_effect",
    "effect_on_comparable",
    "effect_on_treated",
    "effect_on_compliers",
}
_EFFECT_KEYS |= {"over_others", "effects", "calibration", "best_linear_projection", "doses"}
_PARENT_KEYS = {"arm_comparison", "heterogeneity", "groups", "by"}
_FIGURES = ("estimate", "low", "high", "standard_error", "predicted")


def convert_to_points(summary: Summary) -> Summary:
    """A copy for display, in which the rows that were converted have a `unit`."""
    result: Any = _convert_outcome(summary)
    result["uptake"] = summary["uptake"] and _convert_outcome(summary["uptake"])
    result["other_outcomes"] = list(map(_convert_outcome, summary["other_outcomes"]))
    if survival := summary["survival"]:
        rows = list(map(_convert_row, survival["effect_at_horizon"]))
        result["survival"] = survival | {"effect_at_horizon": rows}
    return result  # type: ignore[no-any-return]


def _convert_outcome(outcome: Any) -> Row:
    return dict(_convert_node(outcome) if outcome["binary_outcome"] else outcome)


def _convert_node(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_convert_node, node))
    converted = dict(node)
    for key, value in node.items():
        if value and key in _PARENT_KEYS:
            converted[key] = _convert_node(value)
        elif value and key in _EFFECT_KEYS:
            converted[key] = list(map(_convert_row, value))
    return converted


def _convert_row(row: Row) -> Row:
    return row | {key: 100 * row[key] for key in _FIGURES if row.get(key)} | {"unit": POINTS}
