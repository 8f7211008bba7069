"""The Jinja environment, in which users' text stays text."""

import importlib
import re
from functools import cache

import jinja2
from markupsafe import Markup, escape

from lite_ext.report import formatting
from lite_ext.report.formatting import format_label
from lite_ext.report.paragraphs import Paragraph
from lite_ext.report.schema import Summary

_ESTIMATE = re.compile(
    r"([+-]?\d[\d.,e+-]*)( percentage points| fewer|) (\([\d.,e+-]+ to [\d.,e+-]+\))"
)
_MAX_TITLE_LENGTH = 200


@cache
def create_environment() -> jinja2.Environment:
    """In a template, `section(name)` is that module of `report.sections`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lite_ext", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["section"] = lambda x: importlib.import_module(
        f"{__package__}.sections.{x}"
    )
    environment.filters |= {
        "label": format_label,
        "interval": formatting.split_interval,
        "estimate": formatting.format_interval,
        "percent": formatting.format_percent,
        "amount": formatting.format_amount,
        "dose": formatting.format_dose,
        "emphasize": _emphasize_estimates,
        "count": "{:,}".format,
        "arm": jinja2.pass_context(lambda names, arm: formatting.format_arm(names["summary"], arm)),
    }
    return environment


def format_heading(summary: Summary) -> str:
    if title := summary["title"]:
        return format_label(title, _MAX_TITLE_LENGTH)
    return (
        f"The effect of {format_label(summary['treatment'])} on {format_label(summary['outcome'])}"
    )


def render_notebook(summary: Summary, paragraphs: list[Paragraph]) -> str:
    """A fragment without plots, which takes its colours and fonts from the notebook."""
    template, heading = create_environment().get_template("notebook.html"), format_heading(summary)
    return template.render(heading=heading, paragraphs=paragraphs, level=summary["level"])


def _emphasize_estimates(line: str) -> Markup:
    """Escape a sentence, set its estimates large, and make its `parameters` plain words."""
    return Markup(
        _ESTIMATE.sub(r"<b>\1</b>\2 <small>\3</small>", str(escape(line.replace("`", ""))))
    )
