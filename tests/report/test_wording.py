import pytest
from hypothesis import given
from hypothesis import strategies as st

from lite_ext.report import formatting, wording
from tests.studies import run_quick_analysis, simulate_table


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ((0.07612, 0.06951, 0.08273), "+0.0761 (+0.0695 to +0.0827)"),
        ((1794.3, -20.2, 3608.8), "+1,794 (-20 to +3,609)"),
        ((2e-9, 1e-9, 3e-9), "+2.00e-09 (+1.00e-09 to +3.00e-09)"),
        ((0, 0, 0), "+0 (+0 to +0)"),
        ((1.234, None, None), "+1.23 (too few rows for a range)"),
    ],
)
def test_format_interval_rounds_to_interval_width(values, text):
    assert (
        formatting.format_interval(dict(zip(("estimate", "low", "high"), values, strict=True)))
        == text
    )


@given(st.text())
def test_format_label_returns_short_printable_line(text):
    assert formatting.format_label(text).isprintable()
    assert len(formatting.format_label(text)) <= 60


@pytest.mark.parametrize(
    ("effect", "cost", "decision"),
    [
        ("constant", 0, "give arm = 1 to all 1,500 rows"),
        ("constant", 5, "treat none of the 1,500 rows"),
        ("stepped", 0.5, "targeting pays"),
    ],
)
def test_verdict_starts_with_decision(effect, cost, decision):
    verdict = run_quick_analysis(simulate_table(effect=effect), cost=cost).verdict()
    assert verdict.startswith("Decision: ")
    assert decision in " ".join(verdict.partition("\n\n")[0].split())


def test_format_verdict_mentions_balance_only_if_it_fails():
    summary = run_quick_analysis(simulate_table(500)).summary()
    assert "weighting" not in wording.format_verdict(summary)
    summary["overlap"]["balance"]["worst"]["after"] = 0.8
    assert "still differ after weighting" in wording.format_verdict(summary)
