from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

from lite_ext import LITE
from lite_ext.data import scaling
from lite_ext.datasets import load_ihdp, simulate
from lite_ext.nn.effect_network import EffectLoss
from lite_ext.utils import arrays

DATA, TEST = simulate(1500), simulate(1000, random_state=1)
FAST_SETTINGS = {"n_members": 2, "max_steps": 400}


def fit_lite(data=DATA, sample_weight=None, **settings):
    return LITE(**settings).fit(data.X, data.y, data.treatment, sample_weight)


@pytest.fixture(scope="module")
def model():
    return fit_lite()


def test_default_fit_is_accurate_and_intervals_cover(model):
    assert TEST.root_pehe(model.predict(TEST.X)) < 0.65 * TEST.effect.std()
    low, high = model.effect_interval(TEST.X)
    assert np.mean((low < TEST.effect) & (TEST.effect < high)) > 0.85
    assert np.mean(high - low) < 2.5 * TEST.effect.std()
    _, low, high = model.average_effect()
    assert low < DATA.effect.mean() < high < low + 0.5


def test_candidates_reports_stacking_weights_and_early_stops(model):
    table = model.candidates_
    assert table.share.sum() == pytest.approx(1)
    assert (table.steps < table.max_steps / 2).any()


def test_predict_is_independent_of_batch_size(model):
    batch = np.tile(TEST.X, (20, 1))
    assert model.predict(batch)[-1] == pytest.approx(model.predict(batch[-1:])[0], abs=1e-5)
    assert model.predict(batch[:0]).shape == (0,)


def test_predict_recovers_constant_effect():
    effects = fit_lite(simulate(1500, effect="constant")).predict(TEST.X)
    assert effects.std() < 0.1
    assert effects.mean() == pytest.approx(1, abs=0.15)


def test_fit_is_equivariant_to_affine_rescaling():
    shift, scale = np.full(10, 1e3), np.logspace(-6, 6, 10)
    rescaled = replace(DATA, X=(DATA.X + shift) * scale, y=5 - 1e7 * DATA.y)
    actual = fit_lite(rescaled, **FAST_SETTINGS).predict((TEST.X + shift) * scale) / -1e7
    expected = fit_lite(**FAST_SETTINGS).predict(TEST.X)
    assert np.abs(actual - expected).mean() < 0.03


def test_fit_ignores_rows_with_zero_weight():
    ignored = np.arange(1500) % 2 == 0
    data = replace(DATA, y=np.where(ignored, DATA.y - 4 * DATA.treatment, DATA.y))
    model = fit_lite(data, ~ignored * 3.0, **FAST_SETTINGS)
    assert model.predict(TEST.X).mean() == pytest.approx(TEST.effect.mean(), abs=0.3)


def test_explicit_settings_override_every_candidate():
    table = fit_lite(alpha=0.5, trunk=[7], max_steps=20).candidates_
    assert set(zip(table.alpha, table.trunk, table.steps <= 20, strict=True)) == {(0.5, (7,), True)}


def test_fit_keeps_wide_features_sparse():
    rng = np.random.default_rng(0)
    words = sparse.random_array((1500, 20_000), density=0.001, random_state=rng)
    X = sparse.hstack([sparse.csr_array(DATA.X + 2000), words], format="csr")
    model = fit_lite(replace(DATA, X=X), n_members=1, max_steps=300)
    assert sparse.issparse(model.features_.transform(X))
    assert DATA.root_pehe(model.predict(X)) < 0.9 * DATA.effect.std()


def test_fit_keeps_accuracy_with_float16_features(monkeypatch):
    expected = fit_lite(**FAST_SETTINGS).predict(TEST.X)
    monkeypatch.setattr(arrays, "CHUNK_CELLS", 10_000)
    monkeypatch.setattr(scaling, "_COMPACT_CELLS", 0)
    model = fit_lite(**FAST_SETTINGS)
    assert model.features_.transform(DATA.X, compact=True).dtype == np.float16
    assert TEST.root_pehe(model.predict(TEST.X)) < 1.1 * TEST.root_pehe(expected)


def test_predict_outcomes_reproduces_constant_outcome():
    model = fit_lite(replace(DATA, y=np.full(1500, 7.0)), max_steps=20)
    assert np.abs(model.predict_outcomes(TEST.X) - 7).max() < 1e-12


@pytest.mark.parametrize("preset", ["ihdp", "news", "simulation"])
def test_preset_fits_one_network_on_unscaled_data(preset):
    model = LITE.from_paper(preset, max_steps=30).fit(DATA.X, DATA.y, DATA.treatment)
    (networks,) = model.ensemble_.blend.candidates
    assert len(networks.weights) == 1
    np.testing.assert_allclose(model.predict_outcomes(TEST.X), networks(TEST.X)[0], atol=1e-6)


def test_ihdp_preset_starts_from_small_weights_and_zero_biases():
    # One step at this learning rate leaves the weights at their initial values.
    model = fit_lite(preset="ihdp", max_steps=1, learning_rate=1e-12)
    (networks,) = model.ensemble_.blend.candidates
    stacks = networks.network.trunk, networks.network.heads
    stack_weights = np.hsplit(networks.weights, [stacks[0].size])
    for stack, weights in zip(stacks, stack_weights, strict=True):
        for layer in stack.split_layers(weights):
            matrix, bias = layer[:, :, :-1], layer[:, :, -1]
            gain = matrix.std() * matrix.shape[2] ** 0.5
            assert 0.05 < gain < 0.1  # the range that is accurate on IHDP; torch's default is 0.58
            assert np.abs(bias).max() < 1e-9


def test_preset_and_default_are_accurate_on_ihdp(data_directory):
    train, test = load_ihdp(1)
    assert test.root_pehe(fit_lite(train, preset="ihdp").predict(test.X)) < 0.6
    assert test.root_pehe(fit_lite(train).predict(test.X)) < 0.3


def test_fit_is_independent_of_thread_count(set_threads):
    effects = []
    for threads in (1, 2):
        set_threads(threads)
        effects.append(fit_lite(max_steps=60).predict(TEST.X))
    np.testing.assert_allclose(*effects, atol=1e-5)


def test_fit_drops_diverged_member(monkeypatch):
    draw_weights = EffectLoss.draw_initial_weights

    def draw_with_nan_member(*arguments):
        weights = draw_weights(*arguments)
        weights[1] = np.nan
        return weights

    monkeypatch.setattr(EffectLoss, "draw_initial_weights", draw_with_nan_member)
    model = fit_lite(n_members=3, max_steps=400)
    assert {len(networks.weights) for networks in model.ensemble_.blend.candidates} == {2}
    assert TEST.root_pehe(model.predict(TEST.X)) < 0.8 * TEST.effect.std()
    assert np.isfinite(model.average_effect()).all()


def test_fit_raises_if_all_members_diverge():
    with pytest.raises(ValueError, match="Every member diverged"):
        fit_lite(learning_rate=1e30, max_steps=100)


@pytest.mark.parametrize(
    "setting",
    [
        {"alpha": -1},
        {"trunk": 5},
        {"head": [0]},
        {"max_steps": 1.5},
        {"n_members": 0},
        {"preset": "x"},
    ],
)
def test_fit_error_names_invalid_setting(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fit_lite(**setting)


def test_predict_raises_before_fit():
    with pytest.raises(NotFittedError):
        LITE().predict(TEST.X)


@pytest.mark.gpu
def test_fit_is_accurate_on_cuda():
    model = fit_lite(device="cuda", **FAST_SETTINGS)
    assert TEST.root_pehe(model.predict(TEST.X)) < 0.8 * TEST.effect.std()
