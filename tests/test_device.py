"""Every fit, on a mock GPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import lite_ext
from lite_ext import LITE, LITEDose, SurrogateCATE, SurrogateEncoder
from lite_ext.datasets import simulate
from lite_ext.nn import dense, steps
from tests.device import DEVICE, MockDeviceMode

DATA = simulate(240, n_columns=5)
SECONDARY = np.column_stack([DATA.y + DATA.X[:, 0], DATA.y > 0, np.round(DATA.y**2)])
SHORT_TRAINING = {"n_members": 2, "max_steps": 3}
WORD_COUNTS = (
    sparse.random_array((240, 3000), density=0.01, random_state=np.random.default_rng(0))
    .tocsr()
    .ceil()
)


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """A dispatch mode applies only to the thread that enters it."""
    set_threads(1)


def fit_default(device):
    clusters, weights = np.arange(240) ** 2 // 2000, 1 + np.arange(240) % 3
    model = LITE(device=device, **SHORT_TRAINING)
    model.fit(DATA.X, DATA.y, DATA.treatment, sample_weight=weights, clusters=clusters)
    return model.effect_interval(DATA.X)


def fit_binary(device):
    return (
        LITE(device=device, **SHORT_TRAINING)
        .fit(DATA.X, DATA.y > 0, DATA.treatment)
        .predict(DATA.X)
    )


def fit_sparse(device):
    return (
        LITE(device=device, **SHORT_TRAINING)
        .fit(WORD_COUNTS, DATA.y, DATA.treatment)
        .predict(WORD_COUNTS)
    )


def fit_doses(device):
    dose = DATA.treatment + np.arange(240) % 5
    return LITEDose(device=device, max_steps=3).fit(DATA.X, DATA.y, dose).predict(DATA.X)


def fit_preset(device):
    model = LITE.from_paper("simulation", device=device, **SHORT_TRAINING)
    return model.fit(DATA.X, DATA.y, DATA.treatment).predict(DATA.X)


def fit_surrogates(device):
    encoder = SurrogateEncoder(device=device, **SHORT_TRAINING).fit(DATA.X, DATA.y, SECONDARY)
    model = SurrogateCATE(encoder, final_stage=LITE(**SHORT_TRAINING), device=device)
    return model.fit(DATA.X, treatment=DATA.treatment, secondary=SECONDARY).predict(DATA.X)


def run_analysis(device):
    table = pd.DataFrame(DATA.X).add_prefix("x").assign(t=DATA.treatment, y=DATA.y)
    roles = {"outcome": "y", "treatment": "t", "covariates": list(table)[:5]}
    return lite_ext.analyze(
        table, **roles, estimator=LITE(device=device, **SHORT_TRAINING)
    ).held_out.effects


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "fit",
    [fit_default, fit_binary, fit_sparse, fit_doses, fit_preset, fit_surrogates, run_analysis],
)
def test_fit_trains_on_device_and_matches_cpu(fit):
    with MockDeviceMode() as device, torch.inference_mode():
        actual = fit(DEVICE)
    assert device.launches["_fused_adam_"] > 0
    np.testing.assert_allclose(actual, fit("cpu"), atol=0.02, equal_nan=False)


def test_fit_densifies_sparse_rows_in_chunks(monkeypatch):
    for module in (dense, steps):
        monkeypatch.setattr(module, "MAX_GATHERED_ELEMENTS", 50_000)
    small = {"trunk": (4,), "head": (), "batch_size": 8, "max_steps": 20}
    with MockDeviceMode() as device:
        model = LITE.from_paper("news", device=DEVICE, **small).fit(
            WORD_COUNTS, DATA.y, DATA.treatment
        )
        model.predict(WORD_COUNTS)
    assert device.max_bytes <= 4 * 50_000


def test_training_step_has_few_launches_and_no_sync():
    counts = []
    for max_steps in (5, 15):
        with MockDeviceMode() as device:
            model = LITE(device=DEVICE, max_steps=max_steps, n_members=2)
            model.fit(DATA.X, DATA.y, DATA.treatment)
        counts.append((model.candidates_.steps.sum(), device.launches.total(), device.sync_count))
    extra_steps, extra_launches, extra_syncs = np.diff(counts, axis=0)[0]
    assert extra_launches < 48 * extra_steps
    assert extra_syncs < extra_steps / 4  # Another step feature may need another transfer.
