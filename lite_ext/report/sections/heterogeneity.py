"""For whom does it work? The test of heterogeneity, and the groups that differ most."""

from typing import Any

from lite_ext.report.formatting import format_arm, format_interval, format_label
from lite_ext.report.paragraphs import MAX_NAMED_ARMS, Paragraph, is_blocked, name_population
from lite_ext.report.schema import Summary


def describe_heterogeneity(summary: Summary) -> Paragraph:
    effects = "slopes" if "doses" in summary else "effects"
    if not summary["covariates"] or is_blocked(summary):
        reason = "See the warning above." if summary["covariates"] else "There are no covariates."
        return Paragraph(f"Whether {effects} differ can't be tested", [reason])
    tested = f"{summary['cross_fitted_rows']:,} {name_population(summary)}, each held out in turn"
    if not (differing := summary["heterogeneity"]["differing_arms"]):
        lines = [
            f"On {tested}, the predictions did not clearly tell large {effects} from small ones. "
            "Differences may exist, but this test does not show them."
        ]
        if summary["policy"]["simple_rule"]:
            lines.append(
                "The predictions still did at least as well as a simple rule, so they decide."
            )
        return Paragraph(f"No evidence that {effects} differ", lines)
    rows = summary["heterogeneity"]["calibration_slope"]
    if has_many := len(rows) > MAX_NAMED_ARMS:
        significant = [row for row in rows if row["arm"] in differing]
        rows = sorted(significant, key=lambda row: row["p_value"])[: MAX_NAMED_ARMS - 1]
    lines = [f"{format_arm(summary, x['arm'])}: {_describe_arm(summary, x['arm'])}." for x in rows]
    if has_many:
        lines.append(f"That is shown for {len(differing)} of {len(summary['arms']) - 1} arms.")
    return Paragraph(f"{effects.capitalize()} differ, as confirmed on {tested}", lines)


def _describe_arm(summary: Summary, arm: Any) -> str:
    """Names the groups with the highest lower bound and the lowest upper bound."""
    if arm not in summary["heterogeneity"]["differing_arms"]:
        return "no clear difference between rows"
    if not (groups := [x for x in summary["heterogeneity"]["groups"] if x["arm"] == arm]):
        return "differs, though no single covariate clearly shows how"
    bounded = [row for row in groups[0]["effects"] if row["low"] is not None]
    top, covariate = max(bounded, key=lambda row: row["low"]), format_label(groups[0]["covariate"])
    bottom = min((row for row in bounded if row is not top), key=lambda row: row["high"])
    return ", but ".join(
        f"{format_interval(row)} where {covariate} is {format_label(row['group'])}"
        for row in sorted([top, bottom], key=lambda row: -abs(row["estimate"]))
    )
