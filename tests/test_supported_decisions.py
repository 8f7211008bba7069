"""Default decisions follow the evidence, and stay within what the data supports."""

import numpy as np
import pandas as pd
import pytest

from bench.calibration import measure_study
from bench.studies import FACTORS, simulate_study
from lite_ext import LITE, LITEDose, SurrogateEncoder, analyze
from tests import cases
from tests.studies import COVARIATES, run_quick_analysis, simulate_table


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_dose_stays_below_limit_of_similar_rows():
    case = cases.make_dose_limit(11)
    doses, is_limited = analyze(case.table, **case.options).policy.assignments, case.table.x0 < 0
    assert np.mean(doses[is_limited] > 5) < 0.02
    assert np.mean(doses[~is_limited] > 7) > 0.9


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_extrapolated_rows_with_clear_gain_are_treated():
    case = cases.make_near_instrument(11)
    analysis = analyze(case.table, **case.options)
    assert analysis.policy.assignments.mean() > 0.97
    assert np.mean(~analysis.comparable) > 0.2
    gain = analysis.summary()["policy"]["total_gain"]
    assert gain["low"] < 0.8 * analysis.policy.assignments.sum() < gain["high"]


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_treated_only_covariate_is_named():
    table = simulate_table(selection=0)
    table["opened"] = table.arm * (np.random.default_rng(0).random(len(table)) < 0.4)
    with pytest.warns(UserWarning, match="probably measured after the treatment. 'opened' varies"):
        run_quick_analysis(table, covariates=[*COVARIATES, "opened"])


def test_treated_only_level_is_poor_overlap_and_no_mediator():
    table = simulate_table(selection=0)
    table["site"] = np.where(table.arm & (table.x0 > 0), "c", np.where(table.x1 > 0, "a", "b"))
    with pytest.warns(UserWarning, match="Poor overlap") as caught:
        run_quick_analysis(table, covariates=[*COVARIATES, "site"])
    assert not any("measured after" in str(warning.message) for warning in caught)


def test_by_column_that_dose_affects_is_flagged():
    table = cases.make_toxic_dose(0, n=600).table.assign(y=lambda x: x.x0 + x.t)
    table["late"] = table.t + np.random.default_rng(0).normal(size=600) > 5
    options = {"outcome": "y", "dose": "t", "covariates": ["x1"], "by": ["late", "x2"]}
    summary = analyze(table, estimator=LITEDose(max_steps=50), **options).summary()
    assert [column["needs_adjusting"] for column in summary["by"]] == [True, False]


def analyze_surrogates(secondary):
    """The effect on y is 2, and all of it goes through `early`."""
    rng = np.random.default_rng(0)

    def draw_rows(t):
        table = cases.draw_covariates(rng, len(t)).assign(t=t, noise=rng.normal(size=len(t)))
        table["early"] = table.x0 + t + rng.normal(size=len(t))
        return table.assign(y=2 * table.early + table.x1 + rng.normal(size=len(t)))

    return analyze(
        draw_rows(np.arange(400) % 2).drop(columns="y"),
        outcome="y",
        treatment="t",
        covariates=["x0", "x1"],
        history=draw_rows(np.zeros(2000)),
        secondary=secondary,
        estimator=SurrogateEncoder(max_steps=300),
    )


def test_uninformative_surrogates_give_no_effect_and_no_decision():
    with pytest.raises(ValueError, match=r"explain only 0\.\d%.*no effect.*'noise' in the arm 1"):
        analyze_surrogates(["noise"])


def test_surrogate_summary_has_explained_fraction_and_early_effects(tmp_path):
    analysis = analyze_surrogates(["early", "noise"])
    surrogate = analysis.summary()["surrogate"]
    assert surrogate["explained_fraction"] == pytest.approx(0.8, abs=0.05)
    early, noise = surrogate["secondary_effects"]
    assert early["low"] < 1 < early["high"]
    assert noise["low"] < 0 < noise["high"]
    analysis.report(page := tmp_path / "report.html")
    assert "Mean as predicted" in page.read_text()
    assert "Mean as observed" not in page.read_text()


def test_heterogeneity_test_hardly_depends_on_seed():
    table = simulate_table(800, effect="linear", noise=5, selection=0)
    summaries = (run_quick_analysis(table, random_state=seed).summary() for seed in range(4))
    slopes = pd.DataFrame(x["heterogeneity"]["calibration_slope"][0] for x in summaries)
    # Between single splits, the standard deviation would be about 0.8.
    assert np.std(slopes.estimate / slopes.standard_error) < 0.4


@pytest.mark.parametrize("seed", range(4))
def test_instruction_never_has_negative_estimated_gain(seed):
    table = simulate_table(300, effect="constant", noise=8, selection=0, random_state=seed)
    difference = np.diff(table.groupby("arm").y.mean()).item()
    table["y"] += table.arm * (0.4 - difference)  # The halves then disagree on the sign.
    analysis = run_quick_analysis(table, estimator=LITE(max_steps=1), propensity=0.5)
    gain = analysis.summary()["policy"]["total_gain"]["estimate"]
    assert gain > 0 if analysis.policy.assignments.any() else gain == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_generated_studies_are_calibrated():
    """Each level of each factor occurs at least once."""
    results = []
    for seed in range(7):
        levels = {
            name: values[(seed + (name == "structure") * 3) % len(values)]
            for name, values in FACTORS.items()
        }
        results.append(measure_study(simulate_study(seed, **levels | {"rows": 1000}), seed))
    figures = pd.DataFrame(results)
    assert not figures[["refused", "claims lead and loses", "negative instruction"]].any(axis=None)
    assert figures[["average", "gain", "rows", "rows agree"]].mean().min() > 0.8
