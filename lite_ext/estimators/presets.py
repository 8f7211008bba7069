"""The paper's method without extensions: one network, trained on unscaled data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lite_ext.estimators.candidates import NetworkConfig
from lite_ext.estimators.networks import NetworkFit, ScaledData, TrainingData
from lite_ext.nn.dense import DenseStack
from lite_ext.nn.effect_network import EffectData, EffectLoss, EffectNetwork, Link
from lite_ext.nn.input_bases import PlainBasis
from lite_ext.nn.optimizer import Adam
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.screening import Screening, show_progress
from lite_ext.nn.weights import Weights, draw_initial_weights
from lite_ext.utils.devices import Array, Device

PRESETS = {
    "ihdp": NetworkConfig((25,) * 9, (25,) * 9, 9.6, 0.1, learning_rate=1e-3, batch_size=100),
    "news": NetworkConfig((150,) * 2, (100,) * 5, 1.9, 0.35, learning_rate=1e-2, batch_size=500),
    "simulation": NetworkConfig((25,) * 4, (25,) * 4, 0.1, 1.0, learning_rate=1e-2, batch_size=100),
}
VALIDATION_FRACTION = 0.3  # the validation fraction: 27 / 90 in the paper's 63/27/10 split
# The paper omits its initial weights, and its IHDP result needs small ones. Chosen on replications
# 1-100, where gains from 0.05 to 0.1 are equally accurate, and 0.03 and torch's default are not.
INITIAL_GAIN = 0.07
_DECAY_FACTOR, _DECAY_STEPS = 0.95, 50  # the paper's step decay of the learning rate


class PaperSchedule(Schedule):
    """Each member keeps its own best weights, unaveraged, and validates on all held-out rows."""

    shared_best_step = False

    @property
    def adam(self) -> Adam:
        return Adam(beta2=0.999, averaging_rate=1)

    @property
    def max_validation_rows(self) -> None:
        return None

    def compute_learning_rates(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(self.learning_rate * _DECAY_FACTOR ** (steps // _DECAY_STEPS))


class PaperLoss(EffectLoss):
    """Heads are initialised independently, alpha is fixed, and validation includes the penalty."""

    penalty_in_held_out_loss = True

    def draw_initial_weights(self, members: int, rng: np.random.RandomState) -> Weights:
        stacks = self.network.trunk, self.network.heads
        return draw_initial_weights(stacks, members, rng, gain=INITIAL_GAIN)

    def compute_null_loss(self, data: EffectData, rows: Array) -> None:
        return None


def fit_preset(
    name: str,
    data: TrainingData,
    settings: Mapping[str, Any],
    device: Device,
    rng: np.random.Generator,
) -> NetworkFit:
    """Train `PRESETS[name]` as the only finalist. The other arguments are as in `fit_networks`."""
    config = replace(PRESETS[name], **settings)
    n_inputs, unscaled = data.matrix.shape[1], ScaledData(data)
    trunk = DenseStack((n_inputs, *config.trunk), "unit")
    heads = DenseStack((config.trunk[-1], *config.head, 1), copies=data.n_heads)
    objective = PaperLoss(EffectNetwork(trunk, heads, Link()), config.priors)
    schedule = PaperSchedule(*config.schedule_parameters)
    with show_progress("Training", schedule, len(data.splits), 1, 1) as advance:
        screening = Screening(unscaled, device, rng, advance)
        candidate = screening.create_candidate(objective, PlainBasis(n_inputs), schedule)
        return unscaled.collect_results(
            {candidate: config}, screening.train_finalists([candidate], 1)
        )
