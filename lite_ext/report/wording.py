"""A summary in plain words, the most important paragraph first."""

from lite_ext.report.paragraphs import Paragraph, format_paragraphs
from lite_ext.report.schema import Summary
from lite_ext.report.sections import checks, decision, effect, heterogeneity, questions, survival
from lite_ext.report.units import convert_to_points


def list_answers(summary: Summary) -> list[Paragraph]:
    return [
        *checks.list_warnings(summary),
        *decision.describe_decision(summary),
        effect.describe_curve(summary) if "doses" in summary else effect.describe_effects(summary),
        *survival.list_answers(summary),
        *questions.list_answers(summary),
        heterogeneity.describe_heterogeneity(summary),
    ]


def list_essentials(summary: Summary) -> list[Paragraph]:
    """The answers, any other check that failed, and the assumptions."""
    summary = convert_to_points(summary)
    failed = [check for check in checks.list_other_checks(summary) if check.tone == "warning"]
    return [*list_answers(summary), *failed, checks.describe_assumptions(summary)]


def format_verdict(summary: Summary) -> str:
    text = format_paragraphs(list_essentials(summary), summary["level"])
    hint = "\nIf a lower outcome is better, use higher_is_better=False or --lower-is-better."
    return text + hint * summary["policy"]["higher_is_better"]
