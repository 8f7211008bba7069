import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lite_ext import evaluation

METRICS = [evaluation.qini, evaluation.rate, evaluation.qini_curve]


def get_intervals(frame):
    return frame[["estimate", "low", "high"]].to_numpy()


def test_areas_match_their_definitions(study_from_scores):
    rng = np.random.default_rng(0)
    predicted = rng.normal(size=2000)
    scores = predicted + rng.normal(size=2000)
    gain = np.cumsum(scores[np.argsort(-predicted)] - scores.mean()) / 2000
    fraction, study = np.arange(1, 2001) / 2000, study_from_scores(scores)
    assert evaluation.qini(study, predicted)["estimate"][0] == pytest.approx(gain.mean())
    assert evaluation.rate(study, predicted)["estimate"][0] == pytest.approx(
        (gain / fraction).mean(), rel=0.01
    )
    np.testing.assert_allclose(
        evaluation.qini_curve(study, predicted)["estimate"][1:], gain[49::50], atol=1e-12
    )


@pytest.mark.parametrize("metric", METRICS)
@given(n_values=st.integers(1, 6), seed=st.integers(0, 99))
def test_metrics_are_invariant_to_order_of_ties(study_from_scores, metric, n_values, seed):
    rng = np.random.default_rng(seed)
    scores, predicted = np.sort(rng.normal(size=60)), rng.integers(n_values, size=60)
    order = rng.permutation(60)
    np.testing.assert_allclose(
        get_intervals(metric(study_from_scores(scores[order]), predicted[order])),
        get_intervals(metric(study_from_scores(scores), predicted)),
        atol=1e-7,
        equal_nan=False,
    )


@pytest.mark.parametrize("metric", METRICS)
def test_metrics_are_zero_for_constant_prediction(study_from_scores, metric):
    result = metric(study_from_scores(np.arange(50.0)), np.ones(50))
    np.testing.assert_allclose(result["estimate"], 0, atol=1e-12)


@pytest.mark.parametrize("metric", METRICS[:2])
def test_areas_are_invariant_to_sign_of_average_effect(study_from_scores, metric):
    rng = np.random.default_rng(0)
    truth, noise = rng.normal(size=(2, 500))
    values = [
        [
            metric(study_from_scores(truth + average), model)["estimate"][0]
            for model in (truth, truth + noise, -truth)
        ]
        for average in (2, -2)
    ]
    assert values[1] == pytest.approx(values[0])
    assert values[1][0] > values[1][1] > 0 > values[1][2]


@pytest.mark.parametrize("metric", METRICS)
def test_lower_is_better_equals_negated_outcome(study_from_scores, metric):
    scores, predicted = np.random.default_rng(0).normal(size=(2, 100))
    np.testing.assert_allclose(
        get_intervals(metric(study_from_scores(-scores), -predicted, higher_is_better=False)),
        get_intervals(metric(study_from_scores(scores), predicted)),
    )


@pytest.mark.parametrize("metric", METRICS[:2])
@pytest.mark.parametrize("noise", [0.1, 3])
@pytest.mark.parametrize("tied", [False, True])
def test_standard_errors_match_monte_carlo_standard_deviation(
    study_from_scores, metric, noise, tied
):
    rng = np.random.default_rng(0)
    predicted = rng.normal(size=(500, 400))
    scores = predicted + noise * rng.normal(size=predicted.shape)
    result = metric(study_from_scores(scores), predicted.round() if tied else predicted)
    assert result["standard_error"].mean() == pytest.approx(result["estimate"].std(), rel=0.1)
