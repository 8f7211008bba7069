"""Can the answers be trusted? The diagnostics and the assumptions."""

from scipy import special

from lite_ext.report.formatting import format_arm, format_label, format_percent
from lite_ext.report.paragraphs import MAX_NAMED_ARMS, Paragraph, name_action
from lite_ext.report.schema import Row, Summary
from lite_ext.report.sections import questions, survival

_BALANCED, _UNBALANCED = 0.1, 0.25  # the customary limits for a standardised mean difference
_BALANCE_SIGNIFICANCE = 0.01  # for the imbalance that randomisation leaves by chance
_MAX_MESSAGE_LENGTH = 2000
_HANDLED_CHECKS = ("sufficiency", "surrogacy", "comparability")  # The estimates correct for these.


def list_warnings(summary: Summary) -> list[Paragraph]:
    """What must be read before any answer."""
    found = [Paragraph(*x, "grave") for x in _list_diagnostics(summary, "grave")]
    found += [_describe_overlap(summary)] * summary["overlap"]["poor"]
    found += [Paragraph(*x, "warning") for x in _list_diagnostics(summary, "warning")]
    if summary["surrogate"] and not summary["surrogate"]["rows_with_outcome"]:
        line = (
            f"The trial has no {format_label(summary['outcome'])} yet. If the treatment also acts "
            "on it in ways that the early outcomes do not show, even the sign can be wrong. They "
            f"explain {format_percent(summary['surrogate']['explained_fraction'])} of its variance "
            "beyond the covariates."
        )
        found.append(Paragraph("These effects are predicted, not measured", [line], "warning"))
    return found + [x for x in _list_surrogate_checks(summary) if x.tone == "warning"]


def list_other_checks(summary: Summary) -> list[Paragraph]:
    found = [] if summary["overlap"]["poor"] else [_describe_overlap(summary)]
    if (balance := summary["overlap"]["balance"]) and balance["worst"]:
        found.append(_describe_balance(summary, balance))
    found += [Paragraph(*x) for x in _list_diagnostics(summary, "note")]
    return found + [x for x in _list_surrogate_checks(summary) if x.tone != "warning"]


def describe_assumptions(summary: Summary) -> Paragraph:
    """What has to be true for the answers to hold, and can't be tested."""
    if strata := summary["strata"]:
        blocks = f"{strata['count']:,} strata in {format_label(strata['column'])}"
        lines = [f"The {name_action(summary)}s were drawn at random within the {blocks}."]
    elif summary["randomised"]:
        lines = ["The arms were drawn at random, with the probabilities that were given."]
    else:
        action, rows = name_action(summary), summary["sensitivity"]
        lines = [f"Nothing beyond the covariates affected both the {action} and the outcome."]
        if "explained_share" in summary:
            explained = format_percent(round(summary["explained_share"], 2))
            lines[0] += f" They explain {explained} of the dose's variance."
        if rows[MAX_NAMED_ARMS:]:  # Of many, the arm whose effect is the most robust.
            rows = [max(rows, key=lambda row: row["to_doubt"])]
        lines += [_describe_sensitivity(summary, row) for row in rows]
    lines.append(_describe_independence(summary))
    if surrogate := summary["surrogate"]:
        outcome, known = format_label(summary["outcome"]), surrogate["rows_with_outcome"]
        if not known:
            early = format_label(", ".join(map(format_label, surrogate["secondary"])), limit=200)
            lines += [
                f"The treatment affects {outcome} only through {early}.",
                f"Those early outcomes predict {outcome} in the trial as they did in the history.",
            ]
        elif known < summary["rows"]:
            lines.append(
                f"Among rows with the same covariates, arm and early outcomes, the {known:,} whose "
                f"{outcome} is known are like the rest."
            )
    return Paragraph(
        "This assumes",
        [*lines, *survival.list_assumptions(summary), *questions.list_assumptions(summary)],
    )


def _list_diagnostics(summary: Summary, gravity: str) -> list[tuple[str, list[str]]]:
    chosen = [concern for concern in summary["concerns"] if concern["gravity"] == gravity]
    return [(x["title"], [format_label(x["message"], _MAX_MESSAGE_LENGTH)]) for x in chosen]


def _list_surrogate_checks(summary: Summary) -> list[Paragraph]:
    """All but that of overlap, which every report states anyway."""
    found = []
    for check in summary["surrogate"]["checks"] if summary["surrogate"] else []:
        name, lines = check["name"], [format_label(check["message"], _MAX_MESSAGE_LENGTH)]
        by_result = {
            False: Paragraph(f"{name.capitalize()}: allowed for", lines)
            if name in _HANDLED_CHECKS
            else Paragraph(f"Failed check: {name}", lines, "warning"),
            True: Paragraph(f"{name.capitalize()}: passed", lines, "good"),
            None: Paragraph(f"{name.capitalize()}: could not be checked", lines),
        }
        found += [by_result[check["passed"]]] * (name != "overlap")
    return found


def _describe_independence(summary: Summary) -> str:
    column = summary["weights"]
    weights = f" Rows count by their weight in {format_label(column)}." if column else ""
    if not (clusters := summary["clusters"]):
        return f"The {summary['rows']:,} rows are independent of each other.{weights}"
    column = clusters["column"]
    groups = f"clusters in {format_label(column)}" if column else "sets of repeats"
    return (
        f"The {clusters['count']:,} {groups} are independent of each other; rows within one need "
        f"not be.{weights}"
    )


def _describe_overlap(summary: Summary) -> Paragraph:
    count, rows, action = summary["overlap"]["rows_without"], summary["rows"], name_action(summary)
    some = "half or more of the doses" if action == "dose" else "some arm"
    percent = format_percent(count / rows)
    lack = f"{count:,} of {rows:,} rows ({percent}) had a probability near zero of {some}"
    if not summary["overlap"]["poor"]:
        most = "most doses" if action == "dose" else "every arm"
        line = f"Only {lack}." if count else f"Every row had a sufficient probability of {most}."
        return Paragraph(f"The {action}s overlap", [line], "good")
    line = f"{lack}, so their curves are extrapolated there. No such dose is recommended."
    if comparable := summary["effect_on_comparable"]:
        line = (
            f"{lack}, so nothing shows how they would have fared under it. No effect is given for "
            "the whole population, and the model's predictions for those rows are guesses. Without "
            f"them and the rows on their margin, {comparable[0]['rows']:,} comparable rows remain."
        )
    return Paragraph(f"Poor overlap: the {action}s hold different kinds of rows", [line], "warning")


def _describe_balance(summary: Summary, balance: Row) -> Paragraph:
    difference, covariate = balance["worst"]["after"], format_label(balance["worst"]["covariate"])
    line = (
        f"After weighting, the largest gap between the arms is {difference:.2f} standard "
        f"deviations, in {covariate}."
    )
    if difference <= _BALANCED:
        return Paragraph("The weighted arms are alike", [line], "good")
    z = -special.ndtri(_BALANCE_SIGNIFICANCE / 2 / len(summary["covariates"]))
    if summary["randomised"] and difference <= _BALANCED + z * (2 / balance["fewest_units"]) ** 0.5:
        return Paragraph("The arms differ no more than chance explains", [line])
    line += " The estimates rely on the outcome model to correct for it."
    if difference <= _UNBALANCED:
        return Paragraph("The weighted arms differ a little", [line])
    return Paragraph("The arms still differ after weighting", [line], "warning")


def _describe_sensitivity(summary: Summary, row: Row) -> str:
    arm = format_arm(summary, row["arm"])
    if not row["to_doubt"]:
        return f"{arm}: the effect could be zero even without a hidden factor."
    keys = "to_erase", "measured_arm", "measured_outcome"
    needed, of_arm, of_outcome = (format_percent(row[key]) for key in keys)
    return (
        f"{arm}: a hidden factor could erase the effect if it explained {needed} of what is left "
        f"unexplained in both. All the covariates explain {of_arm} of the arm and {of_outcome} of "
        "the outcome."
    )
