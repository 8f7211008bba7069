"""Simulated historical and trial data, in which a few latent factors drive all outcomes.

X ~ N(0, I), of which the first 20 columns are informative
U = X W     or     0.7 tanh(2 X W) + 1.2 (|X V| - 0.8)         5 factors
S = U L + T (U G + g) + 0.5 noise                              10 secondary outcomes
Y = S w + 2 noise
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

from lite_ext.datasets.dataset import Dataset

Assumption = Literal["overlap", "range", "sufficiency", "surrogacy", "comparability"]

_N_INFORMATIVE, _N_FACTORS, _N_SECONDARY, _NOISE_SD = 20, 5, 10, 0.5
_BINARY, _COUNTS = slice(6, 8), slice(8, 10)  # secondary outcome columns, if `mixed`


@dataclass(frozen=True)
class SurrogateSample:
    """Simulated rows with short-term and long-term outcomes.

    Attributes:
        data: The covariates, treatment and ground truth. `data.y` is the long-term outcome.
        secondary: The secondary (surrogate) outcomes, shape (n, 10).
    """

    data: Dataset
    secondary: NDArray[np.float64]


@dataclass(frozen=True)
class SurrogateWorld:
    """A data-generating process with fixed coefficients, for sampling histories and trials.

    Args:
        n_columns: The number of covariates. The first 20 are informative.
        nonlinear: Whether the latent factors are nonlinear in the covariates.
        mixed: Whether two secondary outcomes are binary and two are counts.
        broken: The assumption that trials violate. "overlap": column 0 nearly determines the arm;
            "range": covariate shift; "sufficiency": column 20 is an effect modifier and nothing
            else; "surrogacy": treatment has a direct effect on Y; "comparability": the regression
            of Y on S has a larger slope and intercept than in the history.
        random_state: The seed of the coefficients.

    Raises:
        ValueError: If `n_columns` <= 20 or `broken` is unknown.
    """

    n_columns: int = 200
    nonlinear: bool = False
    mixed: bool = False
    broken: Assumption | None = None
    random_state: int = 0

    def __post_init__(self) -> None:
        if self.n_columns <= _N_INFORMATIVE:
            raise ValueError(f"n_columns must be more than {_N_INFORMATIVE}, not {self.n_columns}.")
        if self.broken not in (None, *get_args(Assumption)):
            raise ValueError(f"broken must be one of {get_args(Assumption)}, not {self.broken!r}.")

    def history(self, n_rows: int = 10_000, random_state: int = 0) -> SurrogateSample:
        """Sample historical data, in which no row is treated.

        Args:
            n_rows: The sample size.
            random_state: The seed of the sample.

        Returns:
            The rows and their secondary outcomes.
        """
        return self._draw_sample(n_rows, random_state, is_trial=False)

    def trial(self, n_rows: int = 250, random_state: int = 0) -> SurrogateSample:
        """Sample a trial with treatment probability 0.5, unless `broken` is "overlap".

        Args:
            n_rows: The sample size.
            random_state: The seed of the sample.

        Returns:
            The rows and their secondary outcomes.
        """
        return self._draw_sample(n_rows, random_state, is_trial=True)

    def _draw_sample(self, n_rows: int, seed: int, *, is_trial: bool) -> SurrogateSample:
        coefficient_rng = np.random.default_rng(self.random_state)
        W, V = coefficient_rng.normal(0, _N_INFORMATIVE**-0.5, (2, _N_INFORMATIVE, _N_FACTORS))
        L, G = (coefficient_rng.normal(0, sd, (_N_FACTORS, _N_SECONDARY)) for sd in (1, 0.3))
        g, w = (coefficient_rng.normal(0, sd, _N_SECONDARY) for sd in (0.5, 1))
        rng = np.random.default_rng([self.random_state, is_trial, seed, n_rows])
        broken = self.broken if is_trial else None

        X = rng.standard_normal((n_rows, self.n_columns), dtype=np.float32)
        if broken == "range":
            X[:, :_N_INFORMATIVE] += 3
        x = X[:, :_N_INFORMATIVE]
        U = 0.7 * np.tanh(2 * x @ W) + 1.2 * (np.abs(x @ V) - 0.8) if self.nonlinear else x @ W
        shift = U @ G + g
        if broken == "sufficiency":
            shift += 2 * X[:, _N_INFORMATIVE, None] * w / (w @ w)
        p = expit(8 * x[:, 0].astype(float)) if broken == "overlap" else np.full(n_rows, 0.5)
        treatment = rng.binomial(1, p * is_trial)

        means = np.stack([U @ L, U @ L + shift], axis=1)
        secondary = rng.normal(means[np.arange(n_rows), treatment], _NOISE_SD)
        if self.mixed:
            secondary[:, _BINARY] = secondary[:, _BINARY] > 0
            secondary[:, _COUNTS] = rng.poisson(np.exp(secondary[:, _COUNTS] / 4))
            means[..., _BINARY] = ndtr(means[..., _BINARY] / _NOISE_SD)
            means[..., _COUNTS] = np.exp(means[..., _COUNTS] / 4 + (_NOISE_SD / 4) ** 2 / 2)
        intercept, w = (2, 1.5 * w) if broken == "comparability" else (0, w)
        direct = 2 * (broken == "surrogacy")
        y = rng.normal(intercept + secondary @ w + direct * treatment, 2)
        outcomes = intercept + means @ w + [0, direct]
        propensity = np.column_stack([1 - p, p]) if is_trial else None
        return SurrogateSample(Dataset(X, y, treatment, outcomes, propensity), secondary)
