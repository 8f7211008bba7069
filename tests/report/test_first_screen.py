"""The forest plot, the units of effects, and what the page leaves out."""

import re

import pytest

from lite_ext.report.forest import draw_forest
from lite_ext.report.formatting import format_interval
from lite_ext.report.units import convert_to_points
from tests.analysis.test_deployment import analyze_customers, draw_customers


@pytest.fixture(scope="module")
def analysis():
    table = draw_customers().assign(y=lambda x: 1 * (x.noise - x.effect * x.t / 3 > 2))
    return analyze_customers(table, by=["member", "city"], higher_is_better=False)


def test_forest_plot_has_average_and_every_group_with_sizes_and_tests(analysis):
    summary = convert_to_points(analysis.summary())
    (ax,) = draw_forest(summary, [1]).axes
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels[1] == "All rows (n = 1,500)"
    assert [x.split(" (n = ")[0] for x in labels[2:]] == [
        *("By member", "no", "yes", "By city", "Lima", "Oslo", "Pune")
    ]
    figures = [text.get_text() for text in ax.child_axes[0].get_yticklabels()]
    assert figures[2] == "equal effects: p < 0.001"
    expected = 100 * analysis.summary()["by"][0]["effects"][1]["estimate"]
    assert ax.lines[3].get_xdata()[0] == pytest.approx(expected)


@pytest.mark.parametrize(("name", "start"), [("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_save_forest_plot_follows_suffix(analysis, tmp_path, name, start):
    analysis.save_forest_plot(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_verdict_has_percentage_points_and_says_fewer(analysis):
    verdict = " ".join(analysis.verdict().split())
    points = 100 * analysis.summary()["average_effect"][0]["estimate"]
    assert f"{points:+.1f} percentage points" in verdict
    assert re.search(r"Gain: \d+ fewer \(\d+ to \d+\) in total y", verdict)


def test_page_opens_with_decision_and_plot_and_names_no_parameter(analysis, tmp_path):
    analysis.report(tmp_path / "page.html")
    body = (tmp_path / "page.html").read_text().split("<body>")[1].split("<footer>")[0]
    first_screen = body.split('id="details"')[0]
    assert (first_screen.count("<img"), first_screen.count('class="card')) == (1, 1)
    assert not re.search(
        r"higher_is_better|--lower|`|those who got it", re.sub('"data:.*?"', "", body)
    )


def test_format_interval_keeps_sign_and_digit_of_small_bound():
    assert format_interval({"estimate": 0.02, "low": -0.0003, "high": 0.04}).endswith(
        "(-0.0003 to +0.040)"
    )
