import json
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import partial_dependence

from lite_ext import LITEDose, OverlapWarning, analyze, evaluation
from lite_ext.cli import main

ROLES = {"outcome": "sales", "dose": "discount", "covariates": ["loyal", "size"]}


def simulate_shops(n_rows=800, *, heterogeneous=True):
    """At a unit cost of 0.2, the optimal discount is 15 where `loyal` is true, and otherwise 5."""
    rng = np.random.default_rng(0)
    loyal, size = rng.random(n_rows) < 0.5, rng.uniform(-2, 2, n_rows)
    discount = 5 * np.round(2 + 0.4 * size + 1.3 * rng.normal(size=n_rows)).clip(0, 4)
    sales = size + discount * (0.5 + 0.6 * loyal * heterogeneous) - 0.03 * discount**2
    sales += rng.normal(size=n_rows)
    return pd.DataFrame({"loyal": loyal, "size": size, "discount": discount, "sales": sales})


def analyze_doses(table, **options):
    return analyze(table, **ROLES, estimator=LITEDose(max_steps=100), **options)


@pytest.fixture(scope="module")
def analysis():
    return analyze_doses(simulate_shops(), cost=0.2, by="loyal")


def test_analyze_finds_optimal_doses_and_covers_policy_gain(analysis):
    table, summary = simulate_shops(), json.loads(json.dumps(analysis.summary(), allow_nan=False))
    best = np.where(table["loyal"], 15, 5)
    assert np.mean(analysis.policy.assignments == best) > 0.95
    np.testing.assert_array_equal(analysis.recommend(table), analysis.policy.assignments)

    def compute_profit(dose):
        return np.sum(dose * (0.3 + 0.6 * table["loyal"]) - 0.03 * dose**2)

    for key, baseline_dose in (
        ("total_gain", table["discount"]),
        ("over_lowest", 0),
        ("over_one_dose", 10),
    ):
        gain = summary["policy"][key]
        assert 0 < gain["low"] < compute_profit(best) - compute_profit(baseline_dose) < gain["high"]
    for row, slope in zip(summary["by"][0]["effects"], (-0.1, 0.5), strict=True):
        assert row["estimate"] == pytest.approx(slope, abs=0.04)
    assert "Slopes differ" in analysis.verdict()
    assert "The curve bends" in analysis.verdict()
    assert "where loyal is True" in " ".join(analysis.verdict().split())


def test_analyze_finds_no_heterogeneity_when_slopes_are_equal():
    assert (
        "No evidence that slopes differ"
        in analyze_doses(simulate_shops(heterogeneous=False)).verdict()
    )


def test_analyze_gives_one_dose_to_all_when_slopes_are_equal():
    analysis = analyze_doses(simulate_shops(heterogeneous=False), cost=0.2)
    assert not analysis.summary()["policy"]["targeted"]
    assert np.mean(analysis.policy.assignments == 5) > 0.95


def test_analyze_spreads_a_budget_evenly_over_tied_rows():
    doses = analyze_doses(
        simulate_shops(heterogeneous=False), cost=0.2, budget=400
    ).policy.assignments
    assert doses.sum() == 2000
    assert abs(doses[:400].sum() - 1000) < 100


def test_analyze_flags_a_by_column_that_depends_on_the_dose(analysis):
    table = simulate_shops()
    table["returned"] = table["discount"] + np.random.default_rng(1).normal(0, 5, 800) > 10
    assert analyze_doses(table, by="returned").summary()["by"][0]["needs_adjusting"]
    assert not analysis.summary()["by"][0]["needs_adjusting"]


def test_explain_sums_to_predicted_slope(analysis):
    X = simulate_shops()[["loyal", "size"]]
    contributions = analysis.model.explain(X[:50])
    np.testing.assert_allclose(contributions.sum(axis=1), analysis.model.predict(X[:50]), atol=1e-6)
    assert contributions["loyal"].abs().mean() > 5 * contributions["size"].abs().mean()
    slopes = partial_dependence(analysis.model, X.astype(float), ["loyal"]).average[0]
    np.testing.assert_allclose(slopes, [-0.1, 0.5], atol=0.06)


def test_dose_model_score_rewards_true_heterogeneity_only(analysis):
    def compute_score(table):
        return analysis.model.score(table[["loyal", "size"]], table["sales"], table["discount"])

    # The slopes differ by 0.3 from their mean, and the dose's residual variance is about 30.
    assert compute_score(simulate_shops(3000)) == pytest.approx(0.3**2 * 30, rel=0.3)
    assert compute_score(simulate_shops(3000, heterogeneous=False)) < -1


def test_dose_policy_allocates_budget_to_steepest_curves(analysis):
    table = simulate_shops()
    policy = evaluation.DosePolicy.fit(analysis.model, table, budget=1500)
    assert 1490 < policy.assignments.sum() <= 1500
    assert policy.assignments[~table["loyal"]].mean() < 0.5
    assert analysis.recommend(table, budget=100).sum() == 500
    minimizing = evaluation.DosePolicy.fit(analysis.model, table, higher_is_better=False)
    assert np.mean(minimizing.assignments == np.where(table["loyal"], 0, 20)) > 0.9


def test_analyze_recommends_only_doses_within_support():
    table = simulate_shops()
    table["discount"] = np.where(table["loyal"], table["discount"] / 4, table["discount"] + 6)
    table["sales"] = table["discount"] + np.random.default_rng(1).normal(size=len(table))
    with pytest.warns(OverlapWarning):
        analysis = analyze_doses(table)
    assert analysis.policy.assignments[table["loyal"]].max() == 5
    assert analysis.policy.assignments[~table["loyal"]].min() > 20
    assert "Poor overlap" in analysis.verdict()
    assert np.isnan(analysis.recommend(table[:1].assign(size=99))).all()
    with pytest.raises(ValueError, match="even the lowest doses"):
        analysis.recommend(table, budget=100)


def test_dose_policy_stops_at_support_limit_of_increasing_curve():
    rng = np.random.default_rng(0)
    X = rng.random((800, 2))
    dose, max_dose = 6 * X[:, 0] + 8 * rng.random(800), 6 * X[:, 0] + 8
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):
        model = LITEDose(max_steps=1).fit(X, dose + rng.normal(size=800), dose)
    slack = max_dose - evaluation.DosePolicy.fit(model, X).assignments
    assert slack.min() > -0.5
    assert slack.mean() < 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treatment": "loyal"}, "either treatment .* or dose .*, not both"),
        ({"dose": None}, "either treatment .* or dose"),
        ({"dose": "sales"}, "both outcome and dose"),
        ({"covariates": ["size", "discount"]}, "the dose 'discount' is among the covariates"),
        ({"control": 0}, "control is for a treatment with arms"),
        ({"took": "loyal"}, "can't be used with a dose"),
        ({"cost": -1}, "cost must be finite and at least 0"),
    ],
)
def test_analyze_rejects_invalid_dose_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        analyze(simulate_shops(), **ROLES | options)


def test_fit_and_predict_commands_support_doses(tmp_path, capsys):
    table = simulate_shops(300).rename(columns={"discount": "<i>off"})
    data, directory, scored = (
        str(tmp_path / name) for name in ("data.csv", "results", "scored.csv")
    )
    table.to_csv(data, index=False)
    options = ["--outcome", "sales", "--dose", "<i>off", "--covariates", "loyal,size"]
    assert main(["fit", data, *options, "--cost", "0.2", "--out", directory]) == 0
    page = (tmp_path / "results" / "report.html").read_text()
    assert "The average curve" in page
    assert "<i>off" not in page
    fitted = pd.read_csv(tmp_path / "results" / "effects.csv")
    assert (fitted["slope_low"] < fitted["slope"]).all()
    assert fitted.groupby("loyal")["recommended_dose"].median().tolist() == [5, 15]

    table.loc[0, "size"] = 99
    table.to_csv(data, index=False)
    assert main(["predict", directory, data, "--out", scored, "--budget", "100"]) == 0
    result = pd.read_csv(scored)
    np.testing.assert_allclose(result["slope"][1:], fitted["slope"][1:], atol=1e-5)
    assert result["recommended_dose"].sum() == 500
    assert result["recommended_dose"].notna().all()  # The decision doesn't depend on size.
    assert result["extrapolated"][0]
    assert "Cost: 100 of the budget of 100" in capsys.readouterr().out
