"""The forest plot: the average effect and each named group's, on one axis."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import special

from lite_ext.report.formatting import format_arm, format_p_value, split_interval
from lite_ext.report.paragraphs import get_averages, is_blocked, name_population
from lite_ext.report.plots import COLOURS, GREY, INK, create_axes, escape_label
from lite_ext.report.schema import Row, Summary

_LINE_INCHES, _MAX_LINES = 0.27, 60  # Past that many lines, the tables have the other groups.


class _Line(NamedTuple):
    label: str
    note: str = ""  # a p-value
    row: Row | None = None  # None for a heading
    colour: str = INK


def draw_forest(summary: Summary, arms: list[Any], *, is_narrow: bool = False) -> Figure:
    """Only `arms` get colours and groups. A narrow plot has its figures under the labels."""
    lines = _list_lines(summary, arms)
    height = 0.75 + _LINE_INCHES * sum(1.55 if is_narrow else 1 for _ in lines)
    figure = Figure((4.2 if is_narrow else 8, height), layout="constrained")
    outcome, unit = escape_label(summary["outcome"]), get_averages(summary)[0].get("unit")
    xlabel = f"Effect on {outcome}" + (f"\n({unit})" if unit else "")
    ax = create_axes(figure.add_subplot(), height, xlabel)
    ax.axvline(0, color=GREY, linewidth=1)
    left, right = [], []
    for position, (label, note, row, colour) in enumerate(lines):
        figures = "{} ({})".format(*split_interval(row)) if row else ""
        size = f" (n = {row['rows']:,})" if row else ""
        right.append(", ".join(filter(None, [figures, note])))
        left.append(label + size + f"\n{right[-1]}" * (is_narrow and bool(right[-1])))
        if row:
            is_bounded = row["low"] is not None
            if is_bounded:
                ax.hlines(position, row["low"], row["high"], colour, linewidth=2, capstyle="round")
            marker, face = "s" if "group" in row else "D", colour if is_bounded else "white"
            ax.plot(row["estimate"], position, marker, color=colour, markerfacecolor=face)
    ax.set_yticks(np.arange(len(lines)), left, fontsize=8.5 if is_narrow else None)
    ax.set_ylim(len(lines) - 0.4, -0.6)
    ax.yaxis.grid(False)
    for text, line in zip(ax.get_yticklabels(), lines, strict=True):
        is_arm = not (line.row or line.note)
        text.set(
            fontweight="bold" if is_arm else "normal",
            fontstyle="normal" if line.row or is_arm else "italic",
        )
    if not is_narrow:
        figures_axis = ax.secondary_yaxis("right")
        figures_axis.set_yticks(np.arange(len(lines)), right)
        figures_axis.spines[:].set_visible(False)
        figures_axis.tick_params(length=0, labelcolor=INK, pad=8)
    return figure


def count_estimates(summary: Summary, arms: list[Any]) -> int:
    return sum(line.row is not None for line in _list_lines(summary, arms))


def _list_lines(summary: Summary, arms: list[Any]) -> list[_Line]:
    """The `arms` that have groups come first, each under its own heading."""
    grouped, others = list[_Line](), list[_Line]()
    for average in get_averages(summary):
        arm, label = average["arm"], escape_label(format_arm(summary, average["arm"]), 30)
        colour = COLOURS[arms.index(arm)] if arm in arms else GREY
        note = _describe_test(summary, _compute_p_value(average, summary["level"]))
        if arm not in arms or not (groups := _list_group_lines(summary, arm, colour)):
            others.append(_Line(label, note, average, colour))
            continue
        everybody = _Line(f"All {name_population(summary)}", note, average, colour)
        grouped += [_Line(label), everybody, *groups]
    return grouped[:_MAX_LINES] + [_Line("Other arms")] * bool(grouped and others) + others


def _list_group_lines(summary: Summary, arm: Any, colour: str) -> list[_Line]:
    """The named groups or, if there are none, those of the covariate that matters most."""
    lines = []
    found = [x for x in summary["heterogeneity"]["groups"] if x["arm"] == arm][:1]
    for groups in summary["by"] or found:
        rows = [row for row in groups["effects"] if row["arm"] == arm]
        is_tested = sum(row["low"] is not None for row in rows) > 1
        test = _describe_test(summary, rows[0]["equality_p_value"] if is_tested else None)
        note = (test and f"equal effects: {test}") if summary["by"] else "chosen by the model"
        lines.append(
            _Line(f"By {escape_label(groups.get('column', groups.get('covariate')))}", note)
        )
        lines += [_Line(escape_label(row["group"]), "", row, colour) for row in rows]
    return lines


def _describe_test(summary: Summary, p_value: float | None) -> str:
    return "" if p_value is None or is_blocked(summary) else format_p_value(p_value)


def _compute_p_value(row: Row, level: float) -> float | None:
    """Two-sided, under the t distribution that gave the row's interval."""
    if not row["standard_error"] or row["low"] is None:
        return None
    quantile = (
        max(row["high"] - row["estimate"], row["estimate"] - row["low"]) / row["standard_error"]
    )
    df = special.stdtridf((1 + level) / 2, quantile)
    return float(
        2 * special.stdtr(np.nan_to_num(df, nan=1e9), -abs(row["estimate"]) / row["standard_error"])
    )
