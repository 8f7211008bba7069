"""The accuracy benchmarks' data. Public files are read from the directory LITE_EXT_DATA."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lite_ext.datasets import Dataset, load_ihdp, simulate
from lite_ext.utils.arrays import Floats

TrainTestSplit = tuple[Dataset, Dataset]


def get_data_path(*parts: str) -> Path:
    return Path(os.environ["LITE_EXT_DATA"], *parts)


def load_acic_covariates() -> Floats:
    return pd.get_dummies(pd.read_csv(get_data_path("acic2016", "x.csv"))).to_numpy(float)


def load_acic(instance: int) -> TrainTestSplit:
    table = pd.read_csv(get_data_path("acic2016", f"zymu_{instance}.csv"))
    y, means = np.where(table.z, table.y1, table.y0), table[["mu0", "mu1"]].to_numpy()
    data = Dataset(load_acic_covariates(), y, table.z.to_numpy(), means)
    return data.take(slice(-480)), data.take(slice(-480, None))


def load_news_style(draw: int) -> TrainTestSplit:
    counts = sparse.load_npz(get_data_path("news_style", "counts.npz"))
    with np.load(get_data_path("news_style", "outcomes.npz")) as file:
        y, t, *means, test = (file[key][draw - 1] for key in ("y", "t", "mu0", "mu1", "is_test"))
    data = Dataset(sparse.csr_array(counts, dtype=float), y, t.astype(int), np.column_stack(means))
    return data.take(np.flatnonzero(~test)), data.take(np.flatnonzero(test))


def load_jobs(split: int) -> TrainTestSplit:
    """No true effects are known. `propensity` is NaN for the rows outside the experiment."""

    def read_part(part: str) -> Dataset:
        with np.load(get_data_path("jobs", f"jobs_DW_bin.new.10.{part}.npz")) as file:
            x, t, y, randomised = (file[key][..., split - 1] for key in ("x", "t", "yf", "e"))
        propensity = np.where(randomised, t[randomised == 1].mean(), np.nan)
        unknown = np.full((len(y), 2), np.nan)
        return Dataset(x, y, t.astype(int), unknown, np.column_stack([1 - propensity, propensity]))

    return read_part("train"), read_part("test")


def _make_zero_inflated(data: Dataset) -> Dataset:
    """Multiply a binary outcome by Bernoulli(0.25) and by a log-normal amount with mean 1."""
    rng = np.random.default_rng(len(data.y))
    amount = rng.binomial(1, 0.25, len(data.y)) * rng.lognormal(-0.5, 1, len(data.y))
    return replace(data, y=data.y * amount, outcomes=data.outcomes * 0.25)


def _subsample_treated(data: Dataset) -> Dataset:
    return data.take((data.treatment == 0) | (np.arange(len(data.y)) % 12 == 0))


def _make_simulation(
    n_rows: int, transform: Callable[[Dataset], Dataset] = lambda data: data, **settings: Any
) -> Callable[[int], TrainTestSplit]:
    def draw_split(seed: int) -> TrainTestSplit:
        train = simulate(n_rows, random_state=seed, **settings)
        return transform(train), transform(simulate(2000, random_state=10_000 + seed, **settings))

    return draw_split


# What the league lacks: few rows, many rows, many columns, several arms, poor overlap, rare events.
SIMULATIONS = {
    "smooth-200": _make_simulation(200),
    "smooth-50000": _make_simulation(50_000),
    "300-columns-100": _make_simulation(100, n_columns=300),
    "three-arms-2000": _make_simulation(2000, n_arms=3),
    "small-arm-1000": _make_simulation(2000, _subsample_treated),
    "strong-selection-2000": _make_simulation(2000, selection=4),
    "mostly-zero-5000": _make_simulation(5000, _make_zero_inflated, binary=True),
}
SUITES = {
    "ihdp": load_ihdp,
    "acic": load_acic,
    "news-style": load_news_style,
    "jobs": load_jobs,
} | SIMULATIONS
