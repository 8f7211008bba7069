"""The next questions: how large in relative terms, on compliers, in named groups, on what else?"""

from collections.abc import Iterator
from typing import Any

from lite_ext.report.formatting import (
    format_arm,
    format_interval,
    format_label,
    format_p_value,
    format_percent,
    split_interval,
)
from lite_ext.report.paragraphs import (
    MAX_NAMED_ARMS,
    Paragraph,
    excludes_zero,
    get_averages,
    is_blocked,
    name_action,
    name_population,
)
from lite_ext.report.schema import Row, Summary

_MAX_NAMED_GROUPS = 6  # in a paragraph; the page's tables have them all


def list_answers(summary: Summary) -> list[Paragraph]:
    return [
        *_describe_means(summary),
        *_describe_uptake(summary),
        *_describe_groups(summary),
        *_describe_other_outcomes(summary),
    ]


def list_assumptions(summary: Summary) -> Iterator[str]:
    """The assumptions of these answers, beyond those of the average effect."""
    missing = [
        f"{name} is missing for {_format_missing(summary, results['missing_outcomes'])}"
        for name, results in list_measured(summary)
        if results["missing_outcomes"]
    ]
    if missing:
        yield (
            "Among rows with the same covariates and arm, those that lack an outcome are like "
            f"those that have it: {'; '.join(missing)}."
        )
    if summary["uptake"]:
        yield (
            "For the effect on compliers: the offer changes the outcome only by changing "
            f"{format_label(summary['took'])} (exclusion), and deters nobody who would "
            "otherwise have taken the treatment."
        )


def list_outcomes(summary: Summary) -> list[tuple[str, Any]]:
    """Each outcome's name with its answers, the deciding one first."""
    return [(format_label(x["outcome"]), x) for x in [summary, *summary["other_outcomes"]]]


def list_measured(summary: Summary) -> list[tuple[str, Any]]:
    """As `list_outcomes`, and then uptake."""
    uptake = summary["uptake"]
    return list_outcomes(summary) + ([(format_label(summary["took"]), uptake)] if uptake else [])


def split_percent(row: Row) -> tuple[str, str]:
    """As `split_interval`, for a relative effect."""
    if row["low"] is None:
        return "unknown", "no bounded range"
    estimate, ends = split_interval({key: 100 * row[key] for key in ("estimate", "low", "high")})
    return f"{estimate}%", ends.replace(" to", "% to") + "%"


def split_mean(row: Row) -> tuple[str, str]:
    """As `split_interval`, for a level, which needs no plus sign."""
    estimate, ends = split_interval(row)
    return estimate.removeprefix("+"), ends.removeprefix("+").replace(" +", " ")


def split_ratio(row: Row) -> tuple[str, str]:
    """As `split_interval`. A ratio with no bounded interval is not quoted."""
    if row["low"] is None:
        return "unknown", "no bounded range"
    estimate, ends = split_interval(row)
    return estimate + " points" * ("unit" in row), ends


def describe_group_test(summary: Summary, rows: list[Row]) -> str:
    """The test that one arm's effect is the same in all its groups."""
    if is_blocked(summary):
        return "no difference can be tested until the warning above is settled"
    if sum(row["low"] is not None for row in rows) < 2:
        return "too few groups have a range to test a difference"
    p_value = rows[0]["equality_p_value"]
    found = "differ" if p_value < 1 - summary["level"] else "are not shown to differ"
    return f"the groups {found} (test of equal effects: {format_p_value(p_value)})"


def _describe_means(summary: Summary) -> Iterator[Paragraph]:
    if not summary["relative_effect"] or summary["relative_effect"][MAX_NAMED_ARMS:]:
        return
    control, *treated = summary["adjusted_means"]
    baseline, outcome = split_mean(control)[0], format_label(summary["outcome"])
    lines = [
        f"{format_arm(summary, row['arm'])}: {split_mean(row)[0]} against {baseline}, a change of "
        + "{} ({})".format(*split_percent(relative))
        for row, relative in zip(treated, summary["relative_effect"], strict=True)
    ]
    title = f"Mean {outcome} if all {name_population(summary)} got the same arm"
    yield Paragraph(title, lines)


def _describe_uptake(summary: Summary) -> Iterator[Paragraph]:
    if not (uptake := summary["uptake"]):
        return
    took, (control, *treated), lines = format_label(summary["took"]), uptake["adjusted_means"], []
    for row, compliers in zip(
        treated[:MAX_NAMED_ARMS], summary["effect_on_compliers"] or [], strict=False
    ):
        effect = (
            "That is too slight a change to put any bound on the effect on compliers."
            if compliers["low"] is None
            else f"The effect on compliers is {_format_effect(compliers)}."
        )
        treated_uptake, control_uptake = (format_percent(x["estimate"]) for x in (row, control))
        lines.append(
            f"{format_arm(summary, row['arm'])}: uptake ({took}) is {treated_uptake}, against "
            f"{control_uptake} in the control. {effect}"
        )
        if compliers["low"] is not None and row["estimate"] < control["estimate"]:
            lines.append(f"This arm lowers uptake. Is {took} 1 for those who took the treatment?")
    lines += _mention_other_arms(summary)
    lines.append(
        "Compliers are those who take the treatment only if it is offered. Every other figure is "
        "the effect of the offer, whether or not it is taken up."
    )
    among = f", among the {name_population(summary)}" * bool(summary["effect_on_comparable"])
    yield Paragraph(
        f"Effect of taking the treatment on {format_label(summary['outcome'])}{among}", lines
    )


def _describe_groups(summary: Summary) -> Iterator[Paragraph]:
    for by in summary["by"]:
        column, lines = format_label(by["column"]), []
        if by["needs_adjusting"]:
            what = f"the {name_action(summary)}" + " or who is missing" * bool(
                summary["missing_outcomes"]
            )
            lines.append(
                f"{column} predicts {what} beyond the covariates, so these figures may be biased. "
                "If it was fixed before the treatment, make it a covariate. If not, don't use it."
            )
        for arm in get_averages(summary)[:MAX_NAMED_ARMS]:
            for scope, key in ("", "effects"), (", on compliers", "effect_on_compliers"):
                if rows := [row for row in by[key] or [] if row["arm"] == arm["arm"]]:
                    test = describe_group_test(summary, rows)
                    lines += [
                        f"{format_arm(summary, arm['arm'])}{scope}: {test}.",
                        *_list_group_effects(rows, column),
                    ]
        among = f", among the {name_population(summary)}" * bool(summary["effect_on_comparable"])
        title = f"Effect on {format_label(summary['outcome'])} by {column}{among}"
        lines += _mention_other_arms(summary)
        yield Paragraph(
            title, lines, "warning" if by["needs_adjusting"] else "plain", not by["needs_adjusting"]
        )


def _list_group_effects(rows: list[Row], column: str) -> list[str]:
    """A line with the effects of the groups that have a range. Of many, the two extremes."""
    shown = [row for row in rows if row["low"] is not None]
    prefix = f"Of {len(rows)} groups, {len(shown)} with a range: " * (len(shown) < len(rows))
    if len(shown) > _MAX_NAMED_GROUPS:
        shown.sort(key=lambda row: row["estimate"])
        shown, prefix = [shown[0], shown[-1]], f"Lowest and highest of {len(rows)} groups: "
    effects = [
        f"{format_interval(row)} where {column} is {format_label(row['group'])}" for row in shown
    ]
    return [f"{prefix}{'; '.join(effects)}."] if shown else []


def _describe_other_outcomes(summary: Summary) -> Iterator[Paragraph]:
    seen = {concern["message"] for concern in summary["concerns"]}
    for name, results in list_measured(summary)[1:]:
        for concern in results["concerns"]:
            if concern["message"] not in seen:  # Outcomes are often missing in the same rows.
                seen.add(concern["message"])
                message = format_label(concern["message"], limit=2000)
                yield Paragraph(f"{concern['title']}, for {name}", [message], "warning")
    lines = []
    for name, results in list_outcomes(summary)[1:]:
        for k, row in enumerate(get_averages(results)[:MAX_NAMED_ARMS]):
            line = f"{name}, {format_arm(summary, row['arm'])}: {_format_effect(row)}"
            if compliers := results["effect_on_compliers"]:
                line += "; on compliers, {} ({})".format(*split_ratio(compliers[k]))
            lines.append(line)
    if lines:
        title = f"Average effect on other outcomes, over all {name_population(summary)}"
        yield Paragraph(title, lines + _mention_other_arms(summary))


def _format_missing(summary: Summary, rows: list[Row]) -> str:
    if len(rows) > MAX_NAMED_ARMS + 1:
        importance = [row["share"] for row in rows]
        return f"{format_percent(min(importance))} to {format_percent(max(importance))} of each arm"
    return " and ".join(
        f"{format_percent(row['share'])} of {format_arm(summary, row['arm'])}" for row in rows
    )


def _format_effect(row: Row) -> str:
    return format_interval(row) + ", which could be no effect" * (not excludes_zero(row))


def _mention_other_arms(summary: Summary) -> list[str]:
    more = len(get_averages(summary)) - MAX_NAMED_ARMS
    return [f"The report has the other {more} of the arms."] * (more > 0)
