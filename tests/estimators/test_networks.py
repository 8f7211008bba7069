from dataclasses import replace

import numpy as np
import pytest

from lite_ext.data.folds import Split
from lite_ext.estimators.networks import TrainingData, fit_networks
from lite_ext.estimators.presets import fit_preset
from lite_ext.nn.effect_network import EffectLoss

RNG, N, CPU = np.random.default_rng(0), 900, "cpu"
X, ARM = RNG.standard_normal((N, 4), np.float32), RNG.integers(2, size=N)
Y = 1e6 + 10 * (X[:, 2] + ARM * X[:, 0] + 0.3 * RNG.standard_normal(N))
FOLDS = np.split(np.arange(N), [100, 400, 800])  # of unequal size, and the last is never held out
SPLITS = [Split(RNG.permutation(np.setdiff1d(range(N), fold)), fold) for fold in FOLDS[:-1]]
DATA = TrainingData(X, 4, Y, ARM, None, SPLITS)
SINGLE_CONFIG = {
    "trunk": (16,),
    "head": (8,),
    "alpha": 0,
    "scale": 1,
    "learning_rate": 0.01,
    "sparsity": 3,
    "tie": 10,
    "weight_decay": 5,
    "view": "plain",
    "growth": False,
}


def train_networks(data=DATA, **settings):
    return fit_networks(data, {"max_steps": 300} | settings, CPU, np.random.default_rng(0))


def test_out_of_fold_uses_member_that_held_out_each_row():
    result = train_networks()
    assert set(result.ranking[:2]) == {0, 2}
    for record, networks, out_of_fold in result.finalists:
        for outcomes, fold in zip(networks(X), FOLDS[:-1], strict=True):
            np.testing.assert_allclose(out_of_fold[fold], outcomes[fold], rtol=0, atol=1e-3)
        assert np.isnan(out_of_fold[FOLDS[-1]]).all()
        error = np.nanmean((out_of_fold[range(N), ARM] - Y) ** 2)
        assert record.held_out_loss == pytest.approx(error, rel=1e-3)
        assert error < 0.2 * Y.var()


def test_out_of_fold_is_nan_for_rows_of_diverged_member(monkeypatch):
    draw_weights = EffectLoss.draw_initial_weights

    def draw_with_nan_member(*arguments):
        weights = draw_weights(*arguments)
        weights[1] = np.nan
        return weights

    monkeypatch.setattr(EffectLoss, "draw_initial_weights", draw_with_nan_member)
    ((_, networks, out_of_fold),) = train_networks(**SINGLE_CONFIG).finalists
    assert len(networks.weights) == 2
    assert np.flatnonzero(np.isnan(out_of_fold[:, 0])).tolist() == [*FOLDS[1], *FOLDS[3]]


def test_validation_interval_does_not_change_weights():
    frequent, single = (
        train_networks(**SINGLE_CONFIG, max_steps=120, validate_every=interval).finalists[0]
        for interval in (15, 120)
    )
    assert np.array_equal(frequent.networks.weights, single.networks.weights)


def test_weight_decay_applies_before_first_validation():
    unregularized, regularized = (
        train_networks(**SINGLE_CONFIG | {"weight_decay": decay}, max_steps=40).finalists[0]
        for decay in (0, 1e4)
    )
    assert np.linalg.norm(regularized.networks.weights) < 0.5 * np.linalg.norm(
        unregularized.networks.weights
    )


def test_fit_networks_is_bitwise_independent_of_thread_count(set_threads):
    fits = []
    for threads in (1, 3):
        set_threads(threads)
        fits.append(
            np.array([finalist.out_of_fold for finalist in train_networks(max_steps=100).finalists])
        )
    np.testing.assert_array_equal(*fits)


def test_fit_networks_learns_dose_response_from_basis():
    dose = np.random.default_rng(1).random(N)
    data = replace(DATA, y=5 + X[:, 2] + 2 * dose * X[:, 0], treatment=np.c_[1 - dose, dose])
    low, high = train_networks(data).finalists[0].networks(X).mean(axis=0).T
    assert np.sqrt(np.mean((high - low - 2 * X[:, 0]) ** 2)) < 0.4


def test_fit_preset_stops_early_and_uses_identity_link():
    data = replace(DATA, y=np.random.default_rng(1).integers(2, size=N) * 1.0)
    settings = {"patience": 100}
    (finalist,) = fit_preset("simulation", data, settings, CPU, np.random.default_rng(0)).finalists
    assert finalist.networks.network.link.kind == "identity"
    assert 100 < finalist.record.steps < 2000
