"""Inputs that invite biased estimates or too narrow intervals, analysed with default settings."""

import warnings

import numpy as np
import pandas as pd
import pytest

from bench.confounded import (
    EFFECT,
    SHAPES,
    list_covariates,
    simulate_clustered,
    simulate_confounded,
)
from lite_ext import LITE, OverlapWarning, analyze, evaluation
from lite_ext.data.outliers import clip_outliers
from lite_ext.data.sample import Sample
from lite_ext.datasets import simulate
from lite_ext.report.wording import format_verdict
from lite_ext.utils import arrays

NO_EVIDENCE = "no evidence that effects differ"


def analyze_table(table, **options):
    names = [name for name in list_covariates(table) if name != options.get("weights")]
    return analyze(table, outcome="y", treatment="t", covariates=names, **options)


def fit_model(table, **options):
    return LITE().fit(table[list_covariates(table)], table.y, table.t, **options)


def fit_study(table, **options):
    return evaluation.Study.fit(table[list_covariates(table)], table.y, table.t, **options)


def simulate_trial(n_rows=800, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n_rows, 4))).add_prefix("x")
    table["t"] = rng.random(n_rows) < 0.5
    return table.assign(y=table.x0 + EFFECT * table.t + rng.normal(size=n_rows))


def is_covering(row):
    return row["low"] < EFFECT < row["high"]


@pytest.mark.parametrize("shape", SHAPES)
def test_study_adjusts_for_confounder_of_any_shape(shape):
    """The bias without adjustment is about 0.7."""
    errors = [
        fit_study(simulate_confounded(shape, 1000, seed)).average.estimate - EFFECT
        for seed in range(4)
    ]
    assert abs(np.mean(errors)) < 0.1


def test_analyze_adjusts_for_small_strata():
    table = simulate_confounded("stores of 5", 1500, 0)
    analysis = analyze_table(table)
    assert is_covering(analysis.summary()["average_effect"][0])
    assert analysis.effects.mean() == pytest.approx(EFFECT, abs=0.2)
    assert analysis.summary()["concerns"][0]["facts"] == {"columns": ["site"]}


def test_arm_means_are_unbiased_with_small_strata():
    rng, errors = np.random.default_rng(0), []
    for seed in range(3):
        store, table = rng.integers(300, size=1500), simulate_trial(1500, seed)
        quality = 2 * rng.normal(size=300)[store]
        untreated = table.y - EFFECT * table.t + quality
        table["t"] = rng.logistic(size=1500) < quality / 2
        study = fit_study(table.assign(y=untreated + EFFECT * table.t, store=store))
        errors.append(study.means.estimate[0] - untreated.mean())
    assert abs(np.mean(errors)) < 0.06


@pytest.fixture(scope="module")
def schools():
    return simulate_clustered(40, 25, seed=0)


def test_clusters_widen_interval_and_stay_intact_in_holdout(schools):
    analysis = analyze_table(schools, clusters="group", propensity=0.5)
    (average,) = analysis.summary()["average_effect"]
    assert is_covering(average)
    assert average["standard_error"] > 0.13  # about 0.07 if the rows were independent
    assert analysis.summary()["heterogeneity"]["verdict"] == NO_EVIDENCE
    assert "The 40 clusters in group are independent" in analysis.verdict()
    held_out = schools.loc[analysis.held_out.study.covariates.table.index, "group"]
    assert len(held_out) == schools.group.isin(held_out).sum()


def test_analyze_warns_when_covariates_contradict_randomization(schools):
    with pytest.warns(UserWarning, match="don't look random"):
        analysis = analyze_table(schools, propensity=0.5)
    first = analysis.verdict().split("\n\n")[0]
    assert all(word in first for word in ("don't look random", "group_x0", "clusters"))
    assert analysis.summary()["heterogeneity"]["verdict"] == NO_EVIDENCE


def test_study_warns_about_post_treatment_covariate():
    table = simulate_trial().assign(
        later=lambda table: table.t + table.x1 / 2 + table.x3.to_numpy()[::-1]
    )
    with pytest.warns(UserWarning, match="'later' can predict the arm"):
        fit_study(table, propensity=0.5)


def test_study_does_not_warn_for_randomized_trial():
    with warnings.catch_warnings(action="error"):
        for seed in range(5):
            fit_study(simulate_trial(300, seed).round(1), propensity=0.5)


def test_overlap_error_suggests_undeclared_clusters(schools):
    with pytest.raises(ValueError, match=r"do not overlap.*'group_x0'.*clusters"):
        analyze_table(schools)
    with pytest.warns(OverlapWarning, match="clusters"):
        fit_study(schools)


def test_study_rejects_too_few_clusters():
    with pytest.raises(ValueError, match="there are 6 clusters"):
        fit_study(simulate_trial(), clusters=np.arange(800) % 6)


@pytest.mark.parametrize("noise_scale", [0, 0.5])
def test_analyze_clusters_duplicate_rows(noise_scale):
    table = simulate_trial(400).loc[np.arange(400).repeat(3)].reset_index(drop=True)
    table["y"] += noise_scale * np.random.default_rng(1).normal(size=1200)
    with pytest.warns(UserWarning, match="1,200 rows count as 400 clusters"):
        analysis = analyze_table(table)
    assert analysis.summary()["heterogeneity"]["verdict"] == NO_EVIDENCE
    assert np.abs(analysis.effects - analysis.model.average_effect().estimate).mean() < 0.1


@pytest.mark.parametrize("shape", ["linear", "curved"])
def test_study_does_not_cluster_coarse_covariates(shape):
    table = simulate_confounded(shape, 2000, 0).drop(columns=["x4", "x5"]).round()
    assert fit_study(table).design.cluster is None


def test_study_does_not_cluster_never_treated_rows():
    table = simulate_trial(3000)[["t", "y"]].assign(age=np.arange(3000) % 100)
    assert fit_study(table.assign(t=table.t & (table.age > 70))).design.cluster is None


@pytest.mark.parametrize("levels", [150, 2000])
def test_sample_drops_uninformative_category(levels):
    table = simulate_trial(10 * levels)
    shop = np.random.default_rng(1).integers(levels, size=len(table)).astype(str)
    X = table[list_covariates(table)]
    plain, with_shop = (
        Sample.from_inputs(frame, table.y, table.t)
        for frame in (X, X.assign(shop=pd.Categorical(shop)))
    )
    assert np.array_equal(with_shop.covariates.matrix, plain.covariates.matrix)


def test_study_keeps_large_category_that_only_modifies_effect():
    table, rng = simulate_trial(2000), np.random.default_rng(1)
    shop = rng.integers(40, size=2000)
    table["y"] += (table.t - 0.5) * rng.normal(size=40)[shop]
    features = fit_study(table.assign(shop=pd.Categorical(shop))).covariates.features
    assert (features.width, features.has_counts) == (44, False)


@pytest.mark.parametrize("value", [1e6, -999])
def test_analyze_warns_about_outlier_and_reports_estimate_without_it(value):
    table = simulate_trial()
    table.loc[7, "y"] = value
    with pytest.warns(UserWarning, match=r"one row \(counted from 0: 7\)"):
        analysis = analyze_table(table)
    assert analysis.verdict().startswith("A few extreme outcomes")
    (without,) = analysis.summary()["concerns"][0]["facts"]["average_effect_without"]
    assert without["estimate"] == pytest.approx(
        fit_study(simulate_trial()).average.estimate[0], abs=0.04
    )
    assert np.abs(analysis.effects - EFFECT).max() < 0.5


@pytest.mark.parametrize(
    "typical",
    [
        np.r_[np.zeros(300), np.linspace(99.5, 102, 300)],
        np.r_[np.zeros(300), 31, 40, 44, 52, 60, 240],
        np.tile([0.0, 0, 0, 49, 99, 199, 999], 50),
        np.tile([0.0, 1], 200),
        np.linspace(-2, 2, 600),
    ],
)
def test_clip_outliers_keeps_zero_inflated_values_and_clips_extremes(typical):
    assert not clip_outliers(typical)[1].any()
    extremes = 1e6 * np.arange(1, 2 + len(np.unique(typical)) // 50)
    clipped, outliers = clip_outliers(np.r_[extremes, typical])
    assert np.flatnonzero(outliers).tolist() == list(range(len(extremes)))
    assert clipped.max() == typical.max()


def test_analyze_warns_about_dominant_weight_and_widens_interval():
    with pytest.warns(UserWarning, match=r"all weight lies in one row \(counted from 0: 0\)"):
        analysis = analyze_table(simulate_trial().assign(w=np.r_[1e6, np.ones(799)]), weights="w")
    (average,) = analysis.summary()["average_effect"]
    assert average["high"] - average["low"] > 4
    assert np.abs(analysis.effects - EFFECT).max() < 0.5


def test_weights_define_target_population():
    table = simulate_trial(2000).assign(w=lambda table: 1 + 9.0 * (table.x1 > 0))
    table["y"] += 2 * table.t * (table.x1 > 0)
    summary = analyze_table(table, weights="w").summary()
    for (row,) in summary["average_effect"], summary["effect_on_treated"]:
        assert row["low"] < EFFECT + 2 * 10 / 11 < row["high"] < row["low"] + 0.4


def test_study_treats_placeholder_code_as_missing():
    table = simulate_trial()
    is_missing = table.index % 9 == 0
    with pytest.warns(UserWarning, match="-999 in 'x0'"):
        coded = fit_study(table.assign(x0=table.x0.mask(is_missing, -999)))
    blank = fit_study(table.assign(x0=table.x0.mask(is_missing)))
    np.testing.assert_allclose(coded.covariates.matrix, blank.covariates.matrix, atol=1e-5)


def test_fit_rejects_propensity_inconsistent_with_arm_counts():
    with pytest.raises(ValueError, match="implies about 400 rows"):
        fit_model(simulate_trial().assign(t=lambda table: table.index % 20 == 0), propensity=0.5)


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
def test_format_verdict_warns_about_imbalance_of_small_arm():
    table = simulate_trial(600)
    table["t"] = table.index < 50
    table.loc[table.t, "x1"] += 2
    summary = analyze_table(table, estimator=LITE(max_steps=20)).summary()
    summary["overlap"]["balance"]["worst"]["after"] = 0.79
    assert "still differ after weighting" in format_verdict(summary)


@pytest.fixture(scope="module")
def customers():
    table = simulate_trial(1500).assign(income=lambda table: 4e4 * np.exp(table.x1 / 2))
    table["age"] = (45 + 10 * table.x2).round()
    table["t"] |= table.x3 > 1.5
    with pytest.warns(OverlapWarning):
        return table[list_covariates(table)], fit_model(table)


@pytest.mark.parametrize(
    "change", [{"income": lambda X: 100 * X.income}, {"age": -999}, {"age": np.nan}, {"x3": 2.5}]
)
def test_extrapolated_flags_out_of_distribution_rows(customers, change):
    X, model = customers
    typical = X[X.x3 < 0.5]
    assert model.extrapolated(typical).mean() < 0.02
    assert model.extrapolated(typical.assign(**change)).all()


def test_extrapolated_is_independent_of_row_order_and_count(monkeypatch):
    table = simulate_trial(600).assign(
        city=[f"c{i}" if i < 40 else "ab"[i % 2] for i in range(600)]
    )
    table.loc[:99, "x1"] = np.nan
    X, model = table[list_covariates(table)], fit_model(table, propensity=0.5)
    monkeypatch.setattr(arrays, "CHUNK_CELLS", 50 * 512)
    assert not model.predict_all(X).outside
    assert not model.extrapolated(X[:1]).any()
    assert model.extrapolated(X.assign(x1=np.nan)).all()
    assert model.extrapolated(X.assign(city=X.city + " (new)")).all()


def test_evaluation_detects_transformed_in_sample_effects():
    table = simulate_trial(400)
    analysis = analyze_table(table.assign(y=table.y + table.t * (table.x1 + table.x2)))
    study, effects = analysis.study, analysis.effects
    for values in effects, 3 * effects - 1, -effects.round(1), effects > np.median(effects):
        with pytest.raises(ValueError, match=r"analysis\.held_out"):
            evaluation.rate(study, values)
    with pytest.warns(UserWarning, match=r"analysis\.held_out"):
        evaluation.effects_by_group(study, pd.qcut(effects, 5))
    assert evaluation.rate(study, table.x1).low.item() > 0


def test_analyze_recovers_effect_of_noiseless_outcome():
    table = simulate_trial(200)
    assert analyze_table(table.assign(y=5.0 * table.t)).effects == pytest.approx(5, abs=0.01)


def test_predict_propensity_generalizes_to_new_rows():
    data, new = simulate(1500, n_arms=3), simulate(500, n_arms=3, random_state=1)
    model = LITE(max_steps=10).fit(data.X, data.y, data.treatment)
    error = model.predict_propensity(new.X) - new.propensity
    assert error.std() < 0.5 * new.propensity.std()


@pytest.mark.parametrize("role", ["y", "treatment", "sample_weight", "clusters", "propensity"])
def test_fit_rejects_misaligned_series_index(role):
    table = simulate_trial()
    arguments = {
        "y": table.y,
        "treatment": table.t,
        "sample_weight": table.x1.abs(),
        "clusters": table.x1,
        "propensity": 0.5 + 0 * table.x1,
    }
    arguments[role] = arguments[role].sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="in another order"):
        LITE().fit(table[["x0"]], **arguments)


def test_effects_by_group_rejects_misaligned_series_index():
    table = simulate_trial()
    with pytest.raises(ValueError, match="in another order"):
        evaluation.effects_by_group(fit_study(table), (table.x0 > 0).sort_values())


def test_study_reads_yes_no_outcome_as_binary():
    table = simulate_trial().assign(y=lambda table: table.y > 0)
    text_table = table.assign(y=np.where(table.y, "Yes", "no"))
    assert (
        fit_study(text_table).average.compute_interval()
        == fit_study(table).average.compute_interval()
    )


def test_analyze_without_covariates_gives_difference_in_means(tmp_path):
    table = simulate_trial()[["t", "y"]]
    analysis = analyze_table(table, propensity=0.5)
    difference = table.groupby("t").y.mean().diff().iloc[-1]
    assert analysis.summary()["average_effect"][0]["estimate"] == pytest.approx(
        difference, abs=0.01
    )
    analysis.report(tmp_path / "report.html")
    assert "Average effect" in (tmp_path / "report.html").read_text("utf-8")
