import numpy as np
import pytest

from lite_ext import evaluation


def test_calibration_accepts_true_effects(data, study):
    groups = evaluation.calibration(study, data.effect, level=0.999)
    assert groups["rows"].tolist() == [800] * 5
    assert groups["predicted"].between(groups["low"], groups["high"]).all()
    assert evaluation.gain_over_constant(study, data.effect)["low"][0] > 0


def test_calibration_slope_detects_exaggerated_effects(data, study):
    exaggerated = 3 * data.effect - 2
    slope = evaluation.calibration_slope(study, exaggerated).iloc[0]
    assert slope.estimate == pytest.approx(1 / 3, abs=0.04)
    assert slope.p_value < 1e-6
    assert evaluation.gain_over_constant(study, exaggerated)["high"][0] < 0


def test_calibration_of_constant_prediction_has_one_group_and_zero_slope(study):
    constant = np.full(len(study), 0.1)
    assert evaluation.calibration(study, constant)["rows"].tolist() == [len(study)]
    slope = evaluation.calibration_slope(study, constant).iloc[0]
    assert (slope.estimate, slope.p_value) == (0, 0.5)


@pytest.mark.parametrize("n_high", [5, 95])
def test_calibration_gives_two_groups_for_two_values(study_from_scores, n_high):
    predicted = (np.arange(100) < n_high).astype(float)
    groups = evaluation.calibration(study_from_scores(predicted), predicted)
    assert groups["estimate"].tolist() == groups["predicted"].tolist() == [0, 1]


def test_calibration_slope_keeps_nominal_size_under_heteroscedasticity(study_from_scores):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(500, 400))
    study = study_from_scores(1 + rng.normal(size=draws.shape) * np.exp(draws / 2))
    assert 0.02 < (evaluation.calibration_slope(study, draws)["p_value"] < 0.05).mean() < 0.08
