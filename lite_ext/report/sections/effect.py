"""Does it work? The average effect of each arm, or the average curve of a dose."""

from lite_ext.report.formatting import (
    format_arm,
    format_dose,
    format_interval,
    format_label,
    split_interval,
)
from lite_ext.report.paragraphs import (
    MAX_NAMED_ARMS,
    Paragraph,
    excludes_zero,
    get_averages,
    is_blocked,
)
from lite_ext.report.schema import Row, Summary


def describe_effects(summary: Summary) -> Paragraph:
    outcome, control = (
        format_label(summary["outcome"]),
        format_arm(summary, summary["arms"][0]["arm"]),
    )
    averages, others = get_averages(summary), []
    shown = list(range(len(averages)))
    if averages[MAX_NAMED_ARMS:]:
        sign = 1 if summary["policy"]["higher_is_better"] else -1
        shown.sort(key=lambda k: -sign * averages[k]["estimate"])
        shown, others = shown[: MAX_NAMED_ARMS - 1], shown[MAX_NAMED_ARMS - 1 :]

    title, lines, scope = f"Average effect on {outcome}, against {control}", [], ""
    if summary["effect_on_comparable"]:
        title = f"Effect on {outcome} where rows can be compared, against {control}"
        lines = [_describe_effect_on_treated(summary, k) for k in shown]
        scope = f", on the {averages[0]['rows']:,} comparable rows of all arms"
    lines += [_describe_effect(summary, averages[k], scope) for k in shown]
    if others:
        first, last = (split_interval(averages[others[k]])[0] for k in (0, -1))
        lines.append(
            f"The other {len(others)} arms range from {first} to {last}. The best of so many tends "
            "to look better than it is."
        )
    return Paragraph(title, lines + _describe_best_arm(summary))


def describe_curve(summary: Summary) -> Paragraph:
    reference = summary["reference_dose"]
    lines = [_describe_effect(summary, get_averages(summary)[0], ", on average") + "."]
    if summary["doses"][2:]:
        lines.append(
            "The curve bends, so no one slope holds at all doses."
            if summary["straight_p_value"] < 1 - summary["level"]
            else "The data show no clear bend in the curve."
        )
    others = [row for row in summary["doses"] if row["dose"] != reference]
    for row in (others[k] for k in sorted({0, len(others) // 2, len(others) - 1})):
        caveat = ", extrapolated for most rows" * row["extrapolated"]
        contrast = f"{format_dose(row['dose'])} against {format_dose(reference)}"
        lines.append(f"{contrast}: {format_interval(row)}{caveat}.")
    treatment, outcome = format_label(summary["treatment"]), format_label(summary["outcome"])
    return Paragraph(f"Average effect of {treatment} on {outcome}", lines)


def _describe_effect(summary: Summary, row: Row, scope: str) -> str:
    caveat = "" if excludes_zero(row) else ", which could be no effect"
    return f"{format_arm(summary, row['arm'])}{scope}: {format_interval(row)}{caveat}"


def _describe_effect_on_treated(summary: Summary, index: int) -> str:
    row, total = summary["effect_on_treated"][index], summary["arms"][index + 1]["rows"]
    of_total = f" of {total:,}" if row["rows"] < total else ""
    return _describe_effect(summary, row, f", on {row['rows']:,}{of_total} treated rows")


def _describe_best_arm(summary: Summary) -> list[str]:
    if not (comparison := summary["arm_comparison"]) or is_blocked(summary):
        return []
    best, rivals = format_arm(summary, comparison["arm"]), comparison["over_others"]
    if len(rivals) >= MAX_NAMED_ARMS:
        count = sum(map(excludes_zero, rivals))
        lead = f"clearly ahead of {count}" if count else "not clearly ahead of any"
        return [f"{best} is {lead} of the other {len(rivals)} treated arms."]
    return [
        f"{best} against {format_arm(summary, row['arm'])}: {format_interval(row)}"
        + ("" if excludes_zero(row) else ", which could be no difference")
        for row in rivals
    ]
