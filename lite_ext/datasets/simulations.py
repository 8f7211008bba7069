"""Simulated studies whose true effects are known."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from lite_ext.datasets.dataset import Dataset

Column = NDArray[np.floating]

_EFFECTS: dict[str, Callable[[Column, Column], Column]] = {
    "smooth": lambda a, b: 1 + np.sin(1.5 * a) + 0.5 * a * b,
    "linear": lambda a, b: 1 + 0.8 * a - 0.5 * b,
    "stepped": lambda a, b: 2.0 * (a > 0.3) - 1.0 * (b < -0.5),
    "constant": lambda a, b: np.ones_like(a),
    "zero": lambda a, b: np.zeros_like(a),
}
_N_INFORMATIVE = 5


def simulate(
    n_rows: int = 2000,
    *,
    effect: str = "smooth",
    n_arms: int = 2,
    n_columns: int = 10,
    selection: float = 1.0,
    binary: bool = False,
    noise: float = 1.0,
    random_state: int | None = 0,
) -> Dataset:
    """Simulate a confounded study with standard normal covariates.

    Args:
        n_rows: The sample size.
        effect: The form of the CATE: "smooth", "linear", "stepped", "constant" or "zero". Arm 1's
            effect depends on columns 0 and 1, arm 2's on columns 1 and 2, and so on.
        n_arms: The number of arms, including the control.
        n_columns: The number of covariates. Only the first five are informative.
        selection: The strength of confounding. 0 gives a randomised trial.
        binary: Whether to draw a 0/1 outcome, with `effect` on the log-odds scale.
        noise: The noise standard deviation of a continuous outcome.
        random_state: The random seed.

    Returns:
        The data, with the true potential outcome means and propensity scores.

    Raises:
        ValueError: If `effect` is unknown, `n_columns` < 5 or `n_arms` < 2.
    """
    if effect not in _EFFECTS:
        raise ValueError(f"effect must be one of {', '.join(_EFFECTS)}, not {effect!r}.")
    if n_columns < _N_INFORMATIVE or n_arms < 2:
        raise ValueError(f"{n_columns=} must be >= {_N_INFORMATIVE} and {n_arms=} must be >= 2.")
    rng = np.random.default_rng(random_state)
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    x = X[:, :_N_INFORMATIVE].T.astype(np.float64)

    baseline = x[0] + 0.5 * x[2] ** 2 + np.tanh(2 * x[3]) + 0.5 * x[3] * x[4] - 0.5
    outcomes, logits = np.tile(baseline[:, None], n_arms), np.zeros((n_rows, n_arms))
    for arm in range(1, n_arms):
        a, b = x[(arm - 1) % _N_INFORMATIVE], x[arm % _N_INFORMATIVE]
        outcomes[:, arm] += _EFFECTS[effect](a, b)
        logits[:, arm] = selection * (0.6 * a + 0.6 * x[3])
    propensity = softmax(logits, axis=1)
    treatment = (rng.random((n_rows, 1)) > propensity.cumsum(1)[:, :-1]).sum(1)

    outcomes = expit(outcomes - 0.5) if binary else outcomes
    mean = outcomes[np.arange(n_rows), treatment]
    y = rng.binomial(1, mean).astype(float) if binary else rng.normal(mean, noise)
    return Dataset(X, y, treatment, outcomes, propensity)


def simulate_curves(n_rows: int = 600, *, random_state: int | None = 0) -> Dataset:
    """Simulate the LITE paper's illustration: one covariate, with poor overlap at both ends.

    The paper specifies the propensity but not the two outcome curves, so those are our own.

    Args:
        n_rows: The sample size.
        random_state: The random seed.

    Returns:
        The data, with the true potential outcome means and propensity scores.
    """
    rng = np.random.default_rng(random_state)
    x = rng.uniform(-2.5, 2.5, n_rows)
    p_treated = expit(-0.1 + 0.9 * x)
    treatment = rng.binomial(1, p_treated)
    outcomes = np.column_stack([np.sin(1.3 * x) + 0.2 * x, 1 + np.cos(1.1 * x) + 0.4 * x])
    y = rng.normal(outcomes[np.arange(n_rows), treatment], 0.5)
    return Dataset(x[:, None], y, treatment, outcomes, np.column_stack([1 - p_treated, p_treated]))
