"""A benchmark problem's training data and ground truth, and the error metrics."""

import zlib
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from lite_ext.utils.arrays import Codes, Floats, Mask

TEST_ROWS = 1000
HORIZON = 1.5  # of every survival problem


class Problem(NamedTuple):
    x: Floats
    y: Floats
    treatment: Codes
    x_test: Floats
    effect_test: Floats
    sample_effect: float  # the mean true effect of the training rows

    @classmethod
    def split(cls, x: Floats, y: Floats, treated: Mask, effect: Floats, n: int) -> Self:
        """The first `n` rows are for training."""
        return cls(x[:n], y[:n], treated[:n].astype(int), x[n:], effect[n:], effect[:n].mean())


class SurvivalProblem(NamedTuple):
    """A `Problem` whose `y` is a time."""

    x: Floats
    y: Floats
    treatment: Codes
    x_test: Floats
    effect_test: Floats
    sample_effect: float
    event: Mask  # False where the time is censored


class DoseProblem(NamedTuple):
    x: Floats
    y: Floats
    dose: Floats
    x_test: Floats
    grid: Floats  # nine quantiles of the dose, 10% to 90%
    effect_test: Floats  # (rows, 9): of each dose in the grid against the median


# Problem factories by name. A name has the form "family/problem".
Suite = dict[str, Callable[[], Problem | SurvivalProblem | DoseProblem]]


def make_rng(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def compute_errors(truth: Floats, effect: Floats, *bounds: Floats) -> dict[str, float]:
    """Root PEHE and, given the bounds of 95% intervals, their coverage and interval score."""
    result = {"error": float(np.sqrt(np.mean((effect - truth) ** 2)))}
    if bounds:
        low, high = bounds
        violation = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
        result["covered"] = float(np.mean(violation == 0))
        result["interval_score"] = float(np.mean(high - low + 2 / 0.05 * violation))
    return result
