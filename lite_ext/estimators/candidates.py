"""A candidate network's hyperparameters, and the default candidates for a given row count."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lite_ext.nn.effect_network import Regularization


@dataclass(frozen=True)
class NetworkConfig:
    """A candidate's hyperparameters. `LITE` documents the fields that a user can set.

    `view` selects the input basis. "plain" is the features alone, "steps" adds ramps between
    quantiles, and "N topics" reduces word counts to N latent topics.
    """

    trunk: tuple[int, ...] = (16, 16)
    head: tuple[int, ...] = (16,)
    alpha: float = 0.0
    scale: float = 0.3
    sparsity: float = 0.0
    tie: float = 0.0
    weight_decay: float = 0.0
    learning_rate: float = 2e-2
    batch_size: int = 128
    max_steps: int = 10_000
    patience: int = 2_000
    validate_every: int = 25
    view: Literal["plain", "steps", "96 topics", "160 topics"] = "plain"
    growth: bool = False  # selects the "growth" link function; see `Link`

    @property
    def priors(self) -> Regularization:
        return Regularization(self.alpha, self.scale, self.sparsity, self.tie, self.weight_decay)

    @property
    def schedule_parameters(self) -> tuple[float, int, int, int, int]:
        """The positional arguments of `Schedule`."""
        steps = self.max_steps, self.patience, self.validate_every
        return self.learning_rate, self.batch_size, *steps


# `python -m bench.ablation` measures the contribution of each type of candidate.
_DENSE_CONFIGS = (
    NetworkConfig((1,), sparsity=1, weight_decay=8, growth=True),  # a single index
    NetworkConfig(sparsity=3, weight_decay=5, tie=10, growth=True),
    NetworkConfig((16,) * 3, (16,) * 2, sparsity=2, weight_decay=3, tie=30),
    NetworkConfig((32, 16), sparsity=3, weight_decay=3, tie=10, growth=True),
    NetworkConfig(sparsity=2, weight_decay=3, tie=30, learning_rate=1e-2, view="steps"),
    NetworkConfig(sparsity=1.2, weight_decay=15, tie=100, learning_rate=1e-2, view="steps"),
    NetworkConfig(sparsity=2, weight_decay=3, tie=10, growth=True, view="steps"),
    NetworkConfig(
        (32, 16), sparsity=1.8, weight_decay=1, tie=3000, learning_rate=1e-2, view="steps"
    ),
)
_WIDE = NetworkConfig((32, 32), (32,), learning_rate=1e-2)
_DEEP = NetworkConfig(
    (32,) * 3, (32,) * 2, sparsity=1.2, weight_decay=10, tie=30, learning_rate=1e-2
)
_COUNT_CONFIGS = (
    replace(_DEEP, view="160 topics"),
    replace(_DEEP, growth=True, view="96 topics"),
    replace(_DEEP, sparsity=0.8, weight_decay=15, growth=True, view="160 topics"),
    replace(_WIDE, sparsity=2, weight_decay=5, tie=3000, view="96 topics"),
    replace(_WIDE, sparsity=3, weight_decay=5, tie=10, growth=True),
)


def list_candidate_configs(n_rows: int, has_counts: bool) -> list[NetworkConfig]:
    """Return the default candidates, with the training budget scaled to `n_rows`."""
    steps, batch_size, width_factor = get_training_budget(n_rows)
    return [
        replace(
            config,
            trunk=tuple(size * width_factor if size > 1 else 1 for size in config.trunk),
            learning_rate=config.learning_rate / width_factor,
            batch_size=batch_size,
            max_steps=steps,
            patience=steps,
            validate_every=100 * max(1, round(steps / 1500)),
        )
        for config in (_COUNT_CONFIGS if has_counts else _DENSE_CONFIGS)
    ]


def get_training_budget(n_rows: int) -> tuple[int, int, int]:
    """Return the step count, the batch size and the multiplier of the trunk's widths.

    The product of step count and batch size grows sublinearly in `n_rows`.
    """
    sizes = np.log([200, 700, 5_000, 50_000, 1_000_000, 10_000_000])
    steps = np.interp(np.log(n_rows), sizes, [500, 1000, 2000, 2500, 5000, 20_000])
    batch_size = 128 if n_rows < 20_000 else 256 if n_rows < 300_000 else 512
    return 100 * round(steps / 100), batch_size, 1 if n_rows < 300_000 else 2


def get_finalist_count(n_rows: int) -> int:
    """Return how many candidates train to completion. Screening is more reliable on more rows."""
    return 4 if n_rows < 2000 else 5 if n_rows < 20_000 else 3 if n_rows < 300_000 else 2


def get_member_count(n_rows: int) -> int:
    """Return the number of folds per candidate. Small samples hold out a smaller fraction."""
    return 6 if n_rows < 2000 else 4
