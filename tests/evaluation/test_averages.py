from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lite_ext import evaluation
from lite_ext.datasets import simulate
from lite_ext.evaluation import Study
from tests.studies import replace_propensity


def is_covering(frame, truth):
    return ((frame["low"] <= truth) & (truth <= frame["high"])).to_numpy()


def test_average_intervals_have_nominal_coverage_under_confounding():
    population = simulate(400_000, effect="linear")
    on_treated, covered = population.effect[population.treatment == 1].mean(), []
    for seed in range(1, 121):
        data = simulate(400, effect="linear", n_columns=5, random_state=seed)
        study = Study.fit(data.X, data.y, data.treatment, random_state=seed)
        covered += [*is_covering(evaluation.average_effect(study), 1)]
        covered += [*is_covering(evaluation.effect_on_treated(study), on_treated)]
    assert 0.91 <= np.mean(covered) <= 0.985


def test_effect_on_treated_covers_att_but_not_ate(data, study):
    on_treated = evaluation.effect_on_treated(study, level=0.99)
    assert is_covering(on_treated, data.effect[data.treatment == 1].mean()).all()
    assert not is_covering(on_treated, data.effect.mean()).any()


def test_average_effect_contrasts_each_named_arm_with_control():
    data = simulate(3000, n_arms=3, effect="constant")
    labels = np.array(["none", "b", "a"])[data.treatment]
    study = Study.fit(data.X, data.y + 2 * (labels == "a"), labels, control="none")
    for frame in evaluation.average_effect(study), evaluation.effect_on_treated(study):
        assert frame["arm"].tolist() == ["a", "b"]
        np.testing.assert_allclose(frame["estimate"], [3, 1], atol=0.2)


def test_study_uses_known_propensity(data):
    study = Study.fit(data.X, data.y, data.treatment, propensity=data.propensity[:, 1])
    np.testing.assert_allclose(study.propensity, data.propensity)


def test_effects_by_group_bins_numbers_into_quartiles(data, study):
    groups = evaluation.effects_by_group(study, data.X[:, 0], level=0.999)
    truth = pd.Series(data.effect).groupby(pd.qcut(data.X[:, 0], 4)).mean().to_numpy()
    assert groups["rows"].tolist() == [1000] * 4
    assert is_covering(groups, truth).all()
    assert (
        groups["equality_p_value"][0]
        < 1e-6
        < 0.01
        < evaluation.effects_by_group(study, data.X[:, 7])["equality_p_value"][0]
    )


def test_effects_by_group_pools_rare_labels_and_keeps_missing(study_from_scores):
    labels = ["b"] * 40 + ["a"] * 30 + [None] * 20 + list("cdefghijkl")
    groups = evaluation.effects_by_group(study_from_scores(np.arange(100.0)), labels, max_groups=2)
    assert groups["group"].tolist() == ["a", "b", "(other)", "(missing)"]
    assert groups["estimate"].tolist() == [54.5, 19.5, 94.5, 79.5]


def test_effects_by_group_bins_dates(study_from_scores):
    days = pd.date_range("2020-01-01", periods=40)
    groups = evaluation.effects_by_group(study_from_scores(np.arange(40.0)), days)
    assert groups["group"][0] == "2020-01-01 to 2020-01-10"


def test_effects_by_group_is_unbounded_for_single_arm_group(data, study):
    treated_only = (data.treatment == 1) & (data.X[:, 0] > 1)
    groups = evaluation.effects_by_group(study, treated_only)
    assert np.isfinite(groups["high"]).tolist() == [True, False]


def test_average_effect_is_zero_for_constant_outcome(data):
    study = Study.fit(data.X[:200], np.ones(200), data.treatment[:200])
    assert evaluation.average_effect(study).loc[0, ["low", "high"]].tolist() == [0, 0]


def test_comparable_excludes_marginal_rows_under_poor_overlap(study):
    propensity = np.repeat([1e-5, 0.01, 0.3], [3000, 600, 400])
    skewed = replace_propensity(study, np.column_stack([1 - propensity, propensity]))
    np.testing.assert_array_equal(skewed.comparable, propensity == 0.3)


def test_nested_take_keeps_covariates_aligned(study):
    subset = study.take(slice(100, None)).take(np.arange(50, 80))
    np.testing.assert_array_equal(subset.covariates[:], study.covariates[150:180])
    np.testing.assert_array_equal(subset.outcomes, study.outcomes[150:180])


def test_evaluation_rejects_mismatched_inputs(study):
    with pytest.raises(ValueError, match="none of the chosen rows got the arm 1"):
        study.take(study.arm == 0)
    with pytest.raises(ValueError, match="3 rows, but the study has 4,000"):
        evaluation.effects_by_group(study, [1, 2, 3])
    with pytest.raises(ValueError, match="effects for 3 rows"):
        evaluation.qini(study, [1, 2, 3])
    with pytest.raises(ValueError, match="missing or infinite in 4,000"):
        evaluation.calibration(study, np.full(4000, np.nan))
    with pytest.raises(ValueError, match="each of the 2 treated arms"):
        evaluation.rate(
            replace(study, sample=replace(study.sample, arms=(0, 1, 2))), np.zeros(4000)
        )


def test_intervals_cover_zero_for_small_arm_without_events():
    rows = np.arange(600)
    study = Study.fit(np.sin(rows)[:, None], rows % 50 == 49, rows < 40, propensity=40 / 600)
    assert is_covering(evaluation.average_effect(study), 0).all()
    assert is_covering(evaluation.effect_on_treated(study), 0).all()


def test_average_effect_interval_is_clipped_for_binary_outcome():
    rows = np.arange(60)
    study = Study.fit(np.sin(rows)[:, None], (rows % 2 == 1) & (rows > 1), rows % 2)
    assert evaluation.average_effect(study)["high"].item() == 1


@pytest.mark.parametrize(
    "convert", [lambda x: x.astype(str), lambda x: x.dt.date, lambda x: x.astype("date32[pyarrow]")]
)
def test_effects_by_group_bins_dates_of_any_dtype(convert):
    data, days = simulate(200), pd.Series(pd.date_range("2020-01-01", periods=200))
    groups = evaluation.effects_by_group(Study.fit(data.X, data.y, data.treatment), convert(days))
    assert groups["rows"].tolist() == [50] * 4
    assert groups["group"][0] == "2020-01-01 to 2020-02-19"
