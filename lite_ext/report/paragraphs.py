"""The paragraphs of a report, which the terminal, the notebook and the page all show."""

import textwrap
from collections.abc import Iterable
from typing import Literal, NamedTuple

from lite_ext.report.schema import Row, Summary

MAX_NAMED_ARMS = 3  # in a paragraph, so that the verdict fits a screen; the page has them all

_TERMINAL_WIDTH = 96


class Paragraph(NamedTuple):
    """Plain text throughout. Users' labels must have passed through `format_label`."""

    title: str
    lines: list[str]
    tone: Literal["plain", "good", "warning", "grave"] = "plain"
    is_plotted: bool = False  # whether the page's forest plot says the same

    @property
    def is_decision(self) -> bool:
        return self.title.startswith("Decision: ")


def is_blocked(summary: Summary) -> bool:
    """Whether a critical diagnostic forbids confirming a finding or giving an instruction."""
    return any(concern["gravity"] == "grave" for concern in summary["concerns"])


def is_positive(bound: float | None) -> bool:
    return bound is not None and bound > 0


def excludes_zero(row: Row) -> bool:
    return row["low"] is not None and (row["low"] > 0 or row["high"] < 0)


def get_averages(outcome: Summary | Row) -> list[Row]:
    """An outcome's headline estimates, on all rows or, under poor overlap, the comparable ones."""
    return outcome["average_effect"] or outcome["effect_on_comparable"] or []


def name_population(summary: Summary) -> str:
    return "comparable rows" if summary["effect_on_comparable"] else "rows"


def name_action(summary: Summary) -> str:
    return "dose" if "doses" in summary else "arm"


def format_paragraphs(paragraphs: Iterable[Paragraph], level: float) -> str:
    """For a terminal."""
    wrapper = textwrap.TextWrapper(
        _TERMINAL_WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False
    )
    blocks = ["\n".join([each.title, *map(wrapper.fill, each.lines)]) for each in paragraphs]
    return "\n\n".join([*blocks, f"Brackets hold {level:.0%} confidence intervals."])
