"""Confounded or clustered tables that stress interval coverage, with treatment `t`, outcome `y`.

The effect is constant, so the average effect is `EFFECT` in every subpopulation.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit

EFFECT = 0.5

# Adds any columns that it needs to the table, and returns the confounder computed from them.
Confounder = Callable[[pd.DataFrame, np.random.Generator], NDArray[np.float64]]


def _make_linear(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return table.x1 + table.x2 / 2


def _make_curved(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return np.tanh(table.x1) + np.abs(table.x2)


def _make_age_bands(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    table["age"] = rng.uniform(18, 90, len(table)).round(1)
    return table.age.between(30, 45) | (table.age > 72)


def _make_thresholds(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return (table.x1 > 0.4) * 1.0 - (table.x2 < -0.8)


def _make_months(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    table["month"] = rng.integers(1, 13, len(table))
    return table.month.isin([1, 4, 8, 11])


def _make_weekends(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    days = pd.to_timedelta(rng.integers(730, size=len(table)), "D")
    table["day"] = pd.Timestamp("2024-01-01") + days
    return table.day.dt.day_of_week > 4


def _make_wave(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return np.sin(4 * table.x1)


def _make_product(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return (table.x1 * table.x2).clip(-2, 2)


def _make_xor(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
    return (table.x1 > 0) ^ (table.x2 > 0)


def _build_categorical(mean_size: int, to_label: Callable[[int], object]) -> Confounder:
    def make_confounder(table: pd.DataFrame, rng: np.random.Generator) -> NDArray[np.float64]:
        level = rng.integers(len(table) // mean_size, size=len(table))
        table["site"] = list(map(to_label, level))
        return rng.normal(size=len(table))[level]

    return make_confounder


CONFOUNDER_TYPES: dict[str, dict[str, Confounder]] = {
    "smooth": {"linear": _make_linear, "curved": _make_curved},
    "stepped": {"age bands": _make_age_bands, "thresholds": _make_thresholds},
    "periodic": {"months": _make_months, "weekends": _make_weekends, "wave": _make_wave},
    "interacting": {"product": _make_product, "exclusive or": _make_xor},
    "many-level": {
        "stores of 5": _build_categorical(5, "store {}".format),
        "clinics of 30": _build_categorical(30, "clinic {}".format),
        "numbered sites of 10": _build_categorical(10, int),
    },
}
SHAPES = {name: shape for shapes in CONFOUNDER_TYPES.values() for name, shape in shapes.items()}


def simulate_confounded(shape: str, n_rows: int, seed: int) -> pd.DataFrame:
    """One standard deviation of the confounder adds 0.8 to the log odds, and 1 to the outcome."""
    rng = np.random.default_rng(seed)
    table = _draw_normal_table(rng, n_rows, 6)
    confounder = np.asarray(SHAPES[shape](table, rng), float)
    confounder = (confounder - confounder.mean()) / confounder.std()
    treated = rng.random(n_rows) < expit(0.8 * confounder - 0.2)
    return table.assign(
        t=treated, y=table.x0 + confounder + EFFECT * treated + rng.normal(size=n_rows)
    )


def simulate_clustered(
    n_clusters: int, mean_size: int, seed: int, *, by_cluster: bool = True
) -> pd.DataFrame:
    """Simulate clusters `group` of log-normal size, with cluster-level covariates and noise.

    If `by_cluster`, half of the clusters are treated. Otherwise rows are treated individually, with
    a propensity that depends on row-level and cluster-level covariates.
    """
    rng = np.random.default_rng(seed)
    sizes = np.ceil(mean_size * rng.lognormal(-0.25, 0.7, n_clusters)).astype(int)
    group = np.arange(n_clusters).repeat(sizes)
    shared = _draw_normal_table(rng, n_clusters, 2).add_prefix("group_").iloc[group]
    table = _draw_normal_table(rng, len(group), 4).join(shared.reset_index(drop=True))
    treated = (rng.permutation(n_clusters) < n_clusters / 2)[group]
    if not by_cluster:
        treated = rng.random(len(group)) < expit(table.group_x0 / 2 + table.x0 / 2).to_numpy()
    baseline = (table.x0 + table.group_x0 + rng.normal(size=n_clusters)[group]) / 2
    return table.assign(
        group=group, t=treated, y=baseline + EFFECT * treated + rng.normal(size=len(group))
    )


def list_covariates(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name not in ("t", "y", "group")]


def _draw_normal_table(rng: np.random.Generator, n_rows: int, n_columns: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix("x")
