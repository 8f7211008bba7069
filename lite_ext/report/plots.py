"""Matplotlib plots of the frames that `lite_ext.evaluation` returns.

Each function draws on `ax`, or on a new figure that pyplot does not track, and returns the axes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from lite_ext.report.formatting import format_amount, format_dose, format_label

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY, INK, _GRID = "#8a94a0", "#334155", "#e8ecf0"
_WIDTH = 4.6  # inches; the text is still legible when a phone shrinks it


def plot_effects(effects: pd.DataFrame, ax: Axes | None = None, colour: str | None = None) -> Axes:
    """Estimates and intervals from `average_effect`, `effect_on_treated` or `effects_by_group`.

    Args:
        effects: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.
        colour: A Matplotlib colour. By default, one per arm.

    Returns:
        The axes.
    """
    names = [escape_label(arm) for arm in effects["arm"]]
    if "group" in effects:
        prefixes = [f"{name}: " if effects["arm"].nunique() > 1 else "" for name in names]
        names = [
            prefix + escape_label(group)
            for prefix, group in zip(prefixes, effects["group"], strict=True)
        ]
    colours = [colour or COLOURS[code % len(COLOURS)] for code in pd.factorize(effects["arm"])[0]]
    return _plot_intervals(effects, names, colours, "Effect" + _name_unit(effects), ax)


def plot_means(means: pd.DataFrame, ax: Axes | None = None, is_rate: bool = False) -> Axes:
    """The arms' means from `arm_means`, as percentages if `is_rate`."""
    ax = _plot_intervals(
        means, [*map(escape_label, means["arm"])], [GREY, *COLOURS][: len(means)], "", ax
    )
    if is_rate:
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_policy(value: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The gains from `policy_value`.

    Args:
        value: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    names = [
        (f"All: {escape_label(row.arm)}" if row.rule == "everybody" else row.rule.capitalize())
        + ("" if row.affordable else "\n(over budget)")
        for row in value.itertuples()
    ]
    colours = [COLOURS[2] if rule == "policy" else GREY for rule in value["rule"]]
    return _plot_intervals(value, names, colours, "Gain per row", ax)


def plot_gain_curve(
    curve: pd.DataFrame, ax: Axes | None = None, budget: float | None = None, unit: str = "Budget"
) -> Axes:
    """The total gain at each budget, from a summary's `["policy"]["gain_curve"]`."""
    ax = create_axes(ax, 3.2, unit, "Total gain")
    low, high = curve["low"].astype(float), curve["high"].astype(float)
    ax.fill_between(curve["budget"], low, high, color=COLOURS[2], alpha=0.15, linewidth=0)
    handles = ax.plot(curve["budget"], curve["estimate"], color=COLOURS[2], linewidth=2)
    names = ["The recommendation"]
    if "simple_rule" in curve:
        handles += ax.plot(curve["budget"], curve["simple_rule"], "--", color=GREY)
        names.append("Best simple rule")
    if budget is not None and budget < curve["budget"].max():
        handles.append(ax.axvline(budget, color=INK, linestyle=":", linewidth=1.2))
        names.append("Your budget")
    ax.axhline(0, color=GREY, linewidth=1)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(FuncFormatter(lambda value, _: format_amount(value)))
    return _add_legend(ax, handles, names)


def plot_calibration(calibration: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Observed against predicted effects, from `calibration`.

    Args:
        calibration: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax = create_axes(ax, 3.2, "Predicted effect" + _name_unit(calibration), "Observed effect")
    handles = []
    for part, colour in _iter_arms(calibration):
        low, high = part["low"].astype(float), part["high"].astype(float)
        ax.vlines(part["predicted"], low, high, color=colour, alpha=0.6)
        handles += ax.plot(part["predicted"], part["estimate"], "o", color=colour)
    centre = float(calibration["predicted"].mean())
    ax.axline((centre, centre), slope=1, color=GREY, linestyle="--", linewidth=1, zorder=1)
    return _add_legend(ax, handles, calibration["arm"].unique())


def plot_qini(curve: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The gain of targeting over treating at random, from `qini_curve`.

    Args:
        curve: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax, handles = create_axes(ax, 3.2, "Share treated, best first", "Gain per row over random"), []
    for part, colour in _iter_arms(curve):
        ax.fill_between(part["share"], part["low"], part["high"], color=colour, alpha=0.15, lw=0)
        handles += ax.plot(part["share"], part["estimate"], color=colour, linewidth=2)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return _add_legend(ax, handles, curve["arm"].unique())


def plot_drivers(drivers: pd.DataFrame, ax: Axes | None = None, colour: str = COLOURS[0]) -> Axes:
    """The strongest covariates from `drivers`, averaged over its arms.

    Args:
        drivers: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.
        colour: A Matplotlib colour.

    Returns:
        The axes.
    """
    importance = drivers.groupby("covariate", sort=False)["share"].mean().nlargest(6)
    ax = _create_row_axes(
        ax, [escape_label(name) for name in importance.index], "Share of the model's variation"
    )
    ax.barh(range(len(importance)), importance, height=0.6, color=colour)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return ax


def plot_overlap(histogram: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Each arm's propensities above the axis and the control's below, from `overlap`.

    Args:
        histogram: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax = create_axes(
        ax, 3.2, "Probability of the arm rather than the control", "Rows, on a log scale"
    )
    handles = []
    for part, colour in _iter_arms(histogram):
        edges = [*part["low"], 1]
        handles.append(ax.stairs(part["treated"], edges, fill=True, color=colour, alpha=0.6))
        below = ax.stairs(-part["control"], edges, fill=True, color=GREY, alpha=0.6)
    ax.axhline(0, color=INK, linewidth=0.8)
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_yscale("symlog", linthresh=10)  # a few controls must show beside thousands
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{abs(value):,.0f}"))
    return _add_legend(ax, [*handles, below], [*histogram["arm"].unique(), "Control"])


def plot_balance(balance: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The largest gaps between the arms before and after weighting, from `balance`.

    Args:
        balance: The frame to plot.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    shown = balance.head(10)
    ax = _create_row_axes(
        ax, [escape_label(name) for name in shown["covariate"]], "Gap, in standard deviations"
    )
    rows = np.arange(len(shown))
    ax.axvspan(0, 0.1, color=COLOURS[2], alpha=0.1, linewidth=0)
    ax.hlines(rows, shown["before"], shown["after"], color=_GRID, linewidth=3)
    handles = ax.plot(shown["before"], rows, "o", color=GREY, clip_on=False)
    handles += ax.plot(shown["after"], rows, "o", color=COLOURS[0], clip_on=False)
    ax.set_xlim(left=0)
    return _add_legend(ax, handles, ["As observed", "After weighting"])


def plot_curve(
    curve: pd.DataFrame,
    bands: list[dict[str, Any]],
    dose: str,
    outcome: str,
    ax: Axes | None = None,
) -> Axes:
    """A summary's `average_curve`, with the plain means of its `doses`."""
    ax, means = (
        create_axes(ax, 3.2, escape_label(dose), escape_label(outcome)),
        pd.DataFrame(bands),
    )
    low, high = curve["low"].astype(float), curve["high"].astype(float)
    ax.fill_between(curve["dose"], low, high, color=COLOURS[0], alpha=0.15, lw=0)
    handles = ax.plot(curve["dose"], curve["estimate"], color=COLOURS[0], linewidth=2)
    handles += ax.plot(means["dose"], means["mean_outcome"], "o", color=GREY)
    return _add_legend(ax, handles, ["If all rows got it", "As observed"])


def plot_survival(curves: pd.DataFrame, time: str, ax: Axes | None = None) -> Axes:
    """A summary's survival `curves`, the control first. `time` names their axis."""
    ax, handles = create_axes(ax, 3.2, escape_label(time), "Without the event"), []
    for (_, part), colour in zip(curves.groupby("arm", sort=False), (GREY, *COLOURS), strict=False):
        times = [0, *part["time"]]
        estimate, low, high = (
            np.r_[1, part[key].astype(float)] for key in ("estimate", "low", "high")
        )
        ax.fill_between(times, low, high, color=colour, alpha=0.15, lw=0)
        handles += ax.plot(times, estimate, color=colour, linewidth=2)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _add_legend(ax, handles, curves["arm"].unique())


def plot_doses(
    chosen: pd.DataFrame, bands: list[dict[str, Any]], dose: str, ax: Axes | None = None
) -> Axes:
    """The rows at each dose under a summary's policy, beside those in its `doses`."""
    ax, positions = create_axes(ax, 3.2, "Rows", escape_label(dose)), np.arange(len(chosen))
    ax.set_yticks(positions, [format_dose(value) for value in chosen["dose"]])
    ax.yaxis.grid(False)
    given = ax.barh(positions + 0.19, [band["rows"] for band in bands], 0.38, color=GREY)
    decided = ax.barh(positions - 0.19, chosen["rows"], 0.38, color=COLOURS[2])
    return _add_legend(ax, [given, decided], ["In the study", "In the decision"])


def _name_unit(frame: pd.DataFrame) -> str:
    return f" ({frame['unit'].iloc[0]})" if "unit" in frame else ""


def escape_label(value: Any, limit: int = 26) -> str:
    """Matplotlib would typeset what lies between dollar signs, and hide a legend's _label."""
    text = format_label(value, limit).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def create_axes(ax: Axes | None, height: float, xlabel: str, ylabel: str = "") -> Axes:
    ax = ax or Figure((_WIDTH, height), layout="constrained").add_subplot()
    ax.set_xlabel(xlabel, color=INK)
    ax.set_ylabel(ylabel, color=INK)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labelcolor=INK, pad=5)
    ax.grid(color=_GRID)
    ax.set_axisbelow(True)
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return ax


def _create_row_axes(ax: Axes | None, names: list[str], xlabel: str) -> Axes:
    """Axes with one named row for each item, the first on top."""
    ax = create_axes(ax, 0.9 + max(0.36 * np.clip(len(names), 3, 10), 0.22 * len(names)), xlabel)
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.yaxis.grid(False)
    return ax


def _plot_intervals(
    frame: pd.DataFrame, names: list[str], colours: list[str], xlabel: str, ax: Axes | None
) -> Axes:
    ax = _create_row_axes(ax, names, xlabel)
    if xlabel:  # A mean, unlike an effect or a gain, isn't compared with zero.
        ax.axvline(0, color=GREY, linewidth=1)
    rows = np.arange(len(frame))
    low, high = frame["low"].astype(float), frame["high"].astype(float)
    ax.hlines(rows, low, high, colors=colours, linewidth=2.5, capstyle="round")
    # An estimate that has no interval is drawn hollow.
    faces = np.where(np.isfinite(low), colours, "white").tolist()
    ax.scatter(frame["estimate"], rows, s=55, facecolors=faces, edgecolors=colours, zorder=3)
    return ax


def _iter_arms(frame: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, str]]:
    for index, (_, part) in enumerate(frame.groupby("arm", sort=False)):
        yield part, COLOURS[index % len(COLOURS)]


def _add_legend(ax: Axes, handles: Sequence[Any], names: Any) -> Axes:
    if len(handles) > 1:
        ax.legend(
            handles,
            [escape_label(name) for name in names],
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=2,
            frameon=False,
            labelcolor=INK,
            borderaxespad=0,
            handlelength=1,
            columnspacing=1,
        )
    return ax
