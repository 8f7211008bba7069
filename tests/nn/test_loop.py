import math

import numpy as np
import pytest

from lite_ext.data.folds import Split
from lite_ext.estimators.presets import PaperSchedule
from lite_ext.nn.loop import Candidate
from lite_ext.nn.schedule import Schedule


def replay_losses(history, schedule_class):
    splits = [Split(np.arange(3), np.arange(3, 5))] * 2
    candidate = Candidate(None, None, schedule_class(1, 1, 100, 2, 1), splits, np.zeros((2, 1)))
    for step, losses in enumerate(history, 1):
        candidate.update_best(step, np.array(losses), [np.full((2, 1), float(step))])
    return candidate


def test_update_best_is_per_member_under_paper_schedule():
    candidate = replay_losses([[1.0, 5.0], [2.0, 3.0], [math.nan, 4.0]], PaperSchedule)
    assert candidate.best.ravel().tolist() == [1, 2]
    assert not candidate.is_finished


def test_update_best_shares_best_step_by_default():
    candidate = replay_losses([[1.0, 5.0], [2.0, 3.0], [1.0, 4.5], [3.0, 3.0]], Schedule)
    assert candidate.best.ravel().tolist() == [2, 2]
    assert candidate.is_finished


def test_update_best_ignores_diverged_member():
    candidate = replay_losses([[1.0, 5.0], [math.nan, 3.0]], Schedule)
    assert candidate.losses.tolist() == [math.inf, 3]
    assert candidate.loss == 3


def test_paper_schedule_decays_5_percent_every_50_steps():
    rates = PaperSchedule(0.1, 1, 1000, 1, 1).compute_learning_rates(np.array([49, 50, 100]))
    assert rates == pytest.approx([0.1, 0.095, 0.09025])
