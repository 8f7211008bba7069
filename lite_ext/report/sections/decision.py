"""What should be done, and what is that worth?"""

from typing import Any

from lite_ext.report.formatting import (
    format_amount,
    format_arm,
    format_interval,
    format_label,
    format_percent,
    join_phrases,
    split_interval,
)
from lite_ext.report.paragraphs import (
    MAX_NAMED_ARMS,
    Paragraph,
    format_paragraphs,
    is_blocked,
    is_positive,
    name_action,
)
from lite_ext.report.schema import Row, Summary

_RELATIONS = {  # if the condition holds, and if it doesn't
    "above": ("is over", "is at most"),
    "is": ("is", "is not"),
    "missing": ("is missing", "is known"),
}


def describe_decision(summary: Summary) -> list[Paragraph]:
    if is_blocked(summary):
        line = "Until then no arm is recommended, and no gain can be promised."
        return [Paragraph("Decision: settle the warning above first", [line])]
    policy, outcome = summary["policy"], format_label(summary["outcome"])
    is_confirmed = is_positive(policy["total_gain"]["low"])
    if treated := [row for row in _list_treatments(summary, policy["arms"]) if row["rows"]]:
        title = f"Decision: {_format_instruction(summary, treated)}"
        title += "" if is_confirmed else ", as a best guess"
        if "doses" in summary and policy["total_gain"]["estimate"] < 0:
            title = "Decision: no rule is estimated to beat the doses as they were given"
        lines = [*_describe_gain(summary), _describe_cost(summary), *_describe_targeting(summary)]
    else:
        title = f"Decision: treat none of the {summary['rows']:,} rows"
        lines = [_explain_no_treatment(summary)]
    if count := policy["undecided_rows"]:
        cheapest = format_arm(summary, min(policy["arms"], key=lambda row: row["cost"])["arm"])
        lines.append(
            f"The data can't advise on {count:,} rows whose effects are extrapolated. They are "
            f"left with {'no advice' if 'doses' in summary else cheapest}, and add no gain."
        )
    if count := policy["extrapolated_rows"]:
        line = f"Of the {count:,} extrapolated rows, only those with a clear gain are treated."
        if policy["tested_gain"] != policy["total_gain"]:
            tested = format_interval(policy["tested_gain"])
            line += f" Their gain is a prediction. Without them, the total is {tested}."
        lines.append(line)
    lines.append(
        f"{'Higher' if policy['higher_is_better'] else 'Lower'} {outcome} is taken as better."
    )
    return [Paragraph(title, lines, "good" if is_confirmed else "plain"), *_describe_tree(summary)]


def describe_evaluation(
    evaluation: Any, outcome: Any, higher_is_better: bool, is_dose: bool
) -> str:
    """A `PolicyEvaluation`, for a terminal."""
    gain, lead = evaluation._asdict(), evaluation.lead._asdict()
    baseline = "the doses as they were given" if is_dose else "treating nobody"
    lines = [f"The policy: {_format_gain(gain, higher_is_better)}"]
    if evaluation.promised:
        lines.append(
            f"As promised: {_format_gain(evaluation.promised._asdict(), higher_is_better)}"
        )
    lines.append(
        f"The best simple rule: {_format_gain(evaluation.simple_rule._asdict(), higher_is_better)}"
    )
    if lead["low"] != lead["high"]:
        lines.append(f"The policy's lead over that rule: {format_interval(lead)}")
    title = (
        f"Gain in {format_label(outcome)} per row over {baseline}, after costs, on "
        f"{evaluation.rows:,} rows"
    )
    return format_paragraphs([Paragraph(title, lines)], 0.95)


def _format_gain(gain: Row, higher_is_better: bool) -> str:
    """A fall in an outcome that is to be reduced is so many fewer."""
    if higher_is_better:
        return format_interval(gain)
    if is_rise := gain["estimate"] < 0:
        low, high = (gain[end] and -gain[end] for end in ("high", "low"))
        gain = gain | {"estimate": -gain["estimate"], "low": low, "high": high}
    estimate, ends = (text.replace("+", "") for text in split_interval(gain))
    return f"{estimate} {'more' if is_rise else 'fewer'} ({ends})"


def name_baseline(summary: Summary) -> str:
    return "the doses as they were given" if "doses" in summary else "treating nobody"


def name_decided_rows(summary: Summary) -> str:
    return "all comparable rows" if _count_untested_rows(summary) else "everybody"


def format_mix(summary: Summary, mix: list[Row], *, in_leaf: bool = False) -> str:
    """What some rows get, at random if there are several actions."""
    if not (treated := _list_treatments(summary, mix)):
        return "no treatment"
    if len(mix) == 1:
        scope = "" if in_leaf else f" for {name_decided_rows(summary)}"
        return format_arm(summary, treated[0]["arm"]) + scope
    if "doses" in summary and not in_leaf:
        return "dosing all rows by the average curve"
    parts = [f"{format_arm(summary, x['arm'])} for {format_percent(x['share'])}" for x in treated]
    return join_phrases(parts) + (
        " by their cost" if summary["policy"]["cost_columns"] else " at random"
    )


def format_path(leaf: Row) -> str:
    return " and ".join(map(_format_condition, leaf["conditions"]))


def list_uniform_gains(summary: Summary) -> list[Row]:
    """For each action but the first, the total gain of giving it to all decided rows."""
    rows = summary["rows"] - _count_untested_rows(summary)
    return [
        row | {key: row[key] and rows * row[key] for key in ("estimate", "low", "high")}
        for row in summary["policy"]["value"]
        if row["rule"] == "everybody"
    ]


def _count_untested_rows(summary: Summary) -> int:
    return summary["policy"]["undecided_rows"] + summary["policy"]["extrapolated_rows"]


def _list_treatments(summary: Summary, actions: list[Row]) -> list[Row]:
    """Those that are not the control. The lowest dose is a treatment too."""
    return [x for x in actions if "doses" in summary or x["arm"] != summary["arms"][0]["arm"]]


def _has_costs(summary: Summary) -> bool:
    return any(row["cost"] for row in summary["policy"]["arms"])


def _format_instruction(summary: Summary, treated: list[Row]) -> str:
    rows, treated = summary["rows"], sorted(treated, key=lambda row: -row["rows"])
    if treated[0]["rows"] == rows:
        return f"give {format_arm(summary, treated[0]['arm'])} to all {rows:,} rows"
    named = treated[: MAX_NAMED_ARMS - 1] if treated[MAX_NAMED_ARMS:] else treated
    parts = [f"{format_arm(summary, row['arm'])} to {row['rows']:,}" for row in named]
    if others := [row["rows"] for row in treated[len(named) :]]:
        parts.append(f"{len(others)} other {name_action(summary)}s to {sum(others):,}")
    return f"give {join_phrases(parts)} of {rows:,} rows"


def _describe_gain(summary: Summary) -> list[str]:
    gain, outcome = summary["policy"]["total_gain"], format_label(summary["outcome"])
    caveat = "" if is_positive(gain["low"]) else " That could be no gain."
    amount = _format_gain(gain, summary["policy"]["higher_is_better"])
    is_tested = summary["policy"]["targeted"] and gain == summary["policy"]["tested_gain"]
    lines = [
        f"Gain: {amount} in total {outcome} over {name_baseline(summary)}"
        f"{', after costs' * _has_costs(summary)}"
        f"{', as tested on held-out rows' * is_tested}.{caveat}"
    ]
    if lead := summary["policy"].get("over_lowest"):
        lines.append(
            f"Over the lowest dose that each row could get, the gain is {format_interval(lead)}."
        )
    return lines


def _describe_cost(summary: Summary) -> str:
    policy, has_costs = summary["policy"], _has_costs(summary)
    spend, budget = format_amount(policy["spend"]), policy["budget"]
    if budget is None and not has_costs:
        return "Cost: none was given, so treating counts as free."
    if budget is not None:
        unit = "" if has_costs else " units" if "doses" in summary else " rows"
        spend += f" of the budget of {format_amount(budget)}{unit}"
    if "spend_as_given" in policy:
        spend += f", beside {format_amount(policy['spend_as_given'])} for the doses as given"
    if more := policy["without_budget"]:
        return (
            f"Cost: {spend}. With no limit it would use {format_amount(more['spend'])}, and gain a "
            f"further {format_interval(more['further_gain'])}"
            f"{' on the comparable rows' * bool(policy['extrapolated_rows'])}."
        )
    return f"Cost: {spend}." + " A larger budget would buy nothing more." * (budget is not None)


def _describe_targeting(summary: Summary) -> list[str]:
    policy = summary["policy"]
    if not (simple := policy["simple_rule"]):
        if policy["cost_columns"] and not policy["targeted"]:
            return ["Whom: the rows that cost least, since none are shown to benefit more."]
        line = "Whom: rows drawn at random, since held-out rows don't support a better order."
        return [line] if policy["without_budget"] and not policy["targeted"] else []
    start, rival = (
        f"Whom: the rows predicted to gain most{' for their cost' * bool(policy['cost_columns'])}.",
        format_mix(summary, simple["arms"]),
    )
    if simple["lead_low"] == simple["lead_high"] == 0:
        return [f"{start} In the test, that came to the same as the best simple rule, {rival}."]
    conclusion = "pays" if is_positive(simple["lead_low"]) else "is not shown to pay"
    lead = format_interval(simple, "lead")
    line = f"The lead over the best simple rule, {rival}, is {lead}, so targeting {conclusion}."
    return [f"{start} {line}"]


def _explain_no_treatment(summary: Summary) -> str:
    if summary["policy"]["without_budget"]:
        return f"The budget of {format_amount(summary['policy']['budget'] or 0)} pays for no row."
    best = max(list_uniform_gains(summary), key=lambda row: row["estimate"])
    goal = "be worth its cost" if _has_costs(summary) else "help"
    caveat = " That could still be a gain." * is_positive(best["high"])
    return (
        f"No arm is estimated to {goal}. The nearest, {format_mix(summary, [best])}, would gain "
        f"{format_interval(best)} in total {format_label(summary['outcome'])}.{caveat}"
    )


def _describe_tree(summary: Summary) -> list[Paragraph]:
    if not (tree := summary["policy"]["tree"]):
        return []
    paths: dict[str, list[str]] = {}
    for leaf in tree["leaves"]:
        paths.setdefault(format_mix(summary, leaf["arms"], in_leaf=True), []).append(
            format_path(leaf)
        )
    # "Other rows" get no treatment or else the action with the most leaves.
    *named, default = sorted(paths, key=lambda mix: (mix == "no treatment", len(paths[mix])))
    gain = format_interval(summary["policy"]["tested_gain"])
    lines = [
        *(f"Where {', or where '.join(paths[mix])}: {mix}." for mix in named),
        f"Other {'comparable rows' if _count_untested_rows(summary) else 'rows'}: {default}.",
        f"Tested in the same way, such a rule gains {format_interval(tree)}, beside {gain} for the "
        "decision above.",
    ]
    return [Paragraph("If you prefer a rule that can be written down", lines)]


def _format_condition(condition: Row) -> str:
    relation = _RELATIONS[condition["relation"]][not condition["holds"]]
    words = [format_label(condition["covariate"]), relation]
    if (value := condition["value"]) is not None:
        words.append(format_label(value) if isinstance(value, str) else f"{value:z.12g}")
    return " ".join(words) + (" or missing" if condition["includes_missing"] else "")
