"""For a censored time: what the effects measure, and survival at the horizon."""

from collections.abc import Iterator

from lite_ext.report.formatting import (
    format_arm,
    format_dose,
    format_interval,
    format_label,
    format_percent,
)
from lite_ext.report.paragraphs import MAX_NAMED_ARMS, Paragraph
from lite_ext.report.schema import Summary


def list_answers(summary: Summary) -> Iterator[Paragraph]:
    if not (survival := summary["survival"]):
        return
    horizon = format_dose(survival["horizon"])
    control, *treated = (x for x in survival["curves"] if x["time"] == survival["horizon"])
    lines = [
        f"{format_arm(summary, row['arm'])}: {format_percent(row['estimate'])} against "
        f"{format_percent(control['estimate'])}, a difference of {format_interval(effect)}"
        for row, effect in zip(treated, survival["effect_at_horizon"], strict=True)
    ]
    note = (
        f"Every other effect on {format_label(summary['outcome'])} is on its mean up to {horizon}, "
        "which is the restricted mean survival time."
    ) + " The other outcomes are taken as uncensored." * bool(summary["other_outcomes"])
    yield Paragraph(f"Rows still without the event at {horizon}", [*lines[:MAX_NAMED_ARMS], note])


def list_assumptions(summary: Summary) -> Iterator[str]:
    if (survival := summary["survival"]) and any(row["rows"] for row in survival["censored"]):
        fraction = sum(row["rows"] for row in survival["censored"]) / summary["rows"]
        yield (
            f"Censoring is independent: the {format_percent(fraction)} of rows that were censored "
            "before the horizon had the same risk as those that stayed, among rows with the same "
            "covariates and arm."
        )
