"""A summary as one HTML page that needs no other file, no script and no network."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from importlib.metadata import distributions
from typing import Any

import matplotlib as mpl
import pandas as pd

from lite_ext.report import plots
from lite_ext.report.forest import count_estimates, draw_forest
from lite_ext.report.formatting import format_arm
from lite_ext.report.paragraphs import MAX_NAMED_ARMS, get_averages, name_action, name_population
from lite_ext.report.schema import Row, Summary
from lite_ext.report.templates import create_environment, format_heading
from lite_ext.report.units import convert_to_points
from lite_ext.report.wording import list_answers
from lite_ext.utils.atomic import atomic_write

# The browser renders the plots' text, since it has fonts for every script.
_SVG_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lite-ext",
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10.5,
    "pdf.fonttype": 42,  # TrueType, which journals require
    "text.usetex": False,
    "text.parse_math": True,
}
_OVERLAID_PLOTS = ("calibration", "qini", "overlap", "survival")  # They draw all arms together.


def write_page(summary: Summary, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    with atomic_write(path, overwrite=overwrite) as temporary:
        temporary.write_text(render_page(summary), encoding="utf-8")


def write_forest_plot(summary: Summary, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    summary = convert_to_points(summary)
    with atomic_write(path, overwrite=overwrite) as temporary, _apply_plot_settings():
        draw_forest(summary, _select_featured_arms(summary)).savefig(temporary, dpi=200)


def render_page(summary: Summary) -> str:
    """The templates see the summary's keys, and the names below."""
    summary = convert_to_points(summary)
    colours = dict(zip(_select_featured_arms(summary), plots.COLOURS, strict=False))
    n_treated = len(averages := get_averages(summary))

    def draw_plot(kind: str, rows: list[Row], **options: Any) -> str:
        if kind in _OVERLAID_PLOTS:
            rows = [row for row in rows if row["arm"] in [*colours, summary["arms"][0]["arm"]]]
        if kind == "effects" and len(colours) < n_treated:
            options.setdefault("colour", plots.COLOURS[0])
            if "group" not in rows[0]:
                rows = sorted(rows, key=lambda row: -row["estimate"])
        rows = [x | {"arm": format_arm(summary, x["arm"])} if "arm" in x else x for x in rows]
        return _encode_figure(getattr(plots, f"plot_{kind}")(pd.DataFrame(rows), **options).figure)

    omission = f"It shows {len(colours)} of the {n_treated} treated arms."
    names = {
        "summary": summary,
        "heading": format_heading(summary),
        "answers": list_answers(summary),
        "has_forest": count_estimates(summary, [*colours]) > 1,
        "forest": lambda **options: _encode_figure(draw_forest(summary, [*colours], **options)),
        "averages": averages,
        "action": name_action(summary),
        "population": name_population(summary),
        "plot": draw_plot,
        "colours": colours,
        "omission": omission * (len(colours) < n_treated),
        "version": next((x.version for x in distributions(name="lite-ext")), "(not installed)"),
        "today": date.today(),
    }
    with _apply_plot_settings():
        return create_environment().get_template("page.html").render({**summary, **names})


@contextmanager
def _apply_plot_settings() -> Iterator[None]:
    with mpl.rc_context(_SVG_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _encode_figure(figure: Any) -> str:
    """An image's source. As an image, an SVG can't run scripts or clash with the page's ids."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _select_featured_arms(summary: Summary) -> list[Any]:
    """The estimands that get a colour and plots of their own. Tables hold them all."""
    arms = [row["arm"] for row in get_averages(summary)]
    if len(arms) <= len(plots.COLOURS):
        return arms
    differing, treated = summary["heterogeneity"]["differing_arms"], summary["policy"]["arms"][1:]
    ranked = sorted(treated, key=lambda row: (row["arm"] not in differing, -row["rows"]))
    return [row["arm"] for row in treated if row in ranked[:MAX_NAMED_ARMS]]
