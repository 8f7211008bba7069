"""Designs from the literature, with ten covariates, and noise and baseline of unit variance.

The sources are Wager and Athey (2018), Athey, Tibshirani and Wager (2019), Athey and Imbens (2016),
Kuenzel et al. (2019), Nie and Wager (2021) and Hahn, Murray and Carvalho (2020).
"""

from functools import partial

import numpy as np
from scipy import special, stats

from bench.league.problem import TEST_ROWS, Problem, Suite, make_rng
from lite_ext.utils.arrays import Floats

_UNIFORM = ("wager-null", "wager-peaks", "athey-peaks", "athey-valleys", "nie-a")
_NORMAL = ("imbens-linear", "imbens-hinges", "kuenzel-rare", "nie-b", "nie-c", "nie-d", "hahn")
_STRENGTHS = {"weak": 0.2, "strong": 1.0}  # the effect's standard deviation
_ROWS = 1600


def build_suite(draw: int = 0) -> Suite:
    return {
        f"{family}/{design}": partial(make_problem, design, _ROWS, strength, draw)
        for family, strength in _STRENGTHS.items()
        for design in _UNIFORM + _NORMAL
    }


def make_problem(design: str, n: int, strength: float, draw: int) -> Problem:
    rng, rows = make_rng(f"{design} {n} {strength} {draw}"), n + TEST_ROWS
    x = rng.random((rows, 10)) if design in _UNIFORM else rng.normal(size=(rows, 10))
    if design == "hahn":
        x[:, 3], x[:, 4] = rng.integers(2, size=rows), rng.integers(3, size=rows)
    baseline, effect, propensity = _compute_designs(x, rng)[design]
    effect = effect * strength / (effect.std() or 1)
    treated = rng.random(rows) < propensity
    y = baseline / baseline.std() + (treated - propensity) * effect + rng.normal(size=rows)
    return Problem.split(x, y, treated, effect, n)


def _compute_designs(
    x: Floats, rng: np.random.Generator
) -> dict[str, tuple[Floats, Floats, Floats]]:
    """Return each design's baseline, effect and propensity."""
    a, b, c, d, e, f = x[:, :6].T

    def relu(values: Floats) -> Floats:
        return np.maximum(values, 0)

    def sum_peaks(k: float) -> Floats:
        return (1 + special.expit(k * (a - 1 / 3))) * (1 + special.expit(k * (b - 1 / 3)))

    half, bump = np.full(len(x), 0.5), (1 + stats.beta.pdf(a, 2, 4)) / 4
    wave = np.sin(np.pi * a * b)
    prognosis = np.choose(e.astype(int) % 3, [2, -1, -4]) + 6 * np.abs(c - 1) - 6
    return {
        "wager-null": (2 * a - 1, 0 * a, bump),
        "wager-peaks": (sum_peaks(20) / 2, sum_peaks(20), half),
        "athey-peaks": (2 * a - 1 + bump * sum_peaks(20), sum_peaks(20), bump),
        "athey-valleys": (2 * a - 1 + bump * sum_peaks(-20), sum_peaks(-20), bump),
        "imbens-linear": (0.625 * a + b, a, half),
        "imbens-hinges": (
            (a + b) / 2 + c + d + e + f + (relu(a) + relu(b)) / 4,
            relu(a) + relu(b),
            half,
        ),
        "kuenzel-rare": (x @ rng.uniform(-5, 5, 10) + 5 * (a > 0.5), 1.0 * (b > 0.1), half / 12),
        "nie-a": (wave + 2 * (c - 0.5) ** 2 + d + e / 2, a + b, wave.clip(0.1, 0.9)),
        "nie-b": (np.maximum(relu(a + b), c) + relu(d + e), a + np.logaddexp(0, b), half),
        "nie-c": (2 * np.logaddexp(0, a + b + c), 1 + 0 * a, special.expit(-b - c)),
        "nie-d": (
            (relu(a + b + c) + relu(d + e)) / 2,
            relu(a + b + c) - relu(d + e),
            1 / (1 + np.exp(-a) + np.exp(-b)),
        ),
        "hahn": (
            prognosis,
            1 + 2 * b * d,
            0.1 + 0.8 * stats.norm.cdf(3 * prognosis / prognosis.std() - a / 2),
        ),
    }
