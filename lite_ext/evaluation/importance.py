"""Which covariates a model's predicted effects depend on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from lite_ext.data.columns import Table
from lite_ext.data.sample import Covariates
from lite_ext.inference.study import Study, as_effects
from lite_ext.utils.arrays import Codes, Floats

_MAX_ROWS = 2000  # Each covariate costs one prediction of this many rows.
_MAX_COLUMNS = 64  # bounds the number of those predictions


def drivers(
    study: Study, predict: Callable[[Any], ArrayLike], *, random_state: int | None = 0
) -> pd.DataFrame:
    """Permutation importance: each covariate's `share` of the change in `predict(X)`.

    This describes the model, not the cause of the differences. Of a wide table, only the covariates
    that are most correlated with the predictions are tried.

    Args:
        study: The evaluation data.
        predict: Maps a table of covariates to predicted effects, (n,) or (n, K-1).
        random_state: The seed of the row sample and the permutation.

    Returns:
        One row per treated `arm` and `covariate`, in descending order of `share` within each arm.
    """
    rng, covariates = np.random.default_rng(random_state), study.covariates
    rows = np.sort(rng.choice(len(study), min(len(study), _MAX_ROWS), replace=False))
    sample = covariates.get_table_rows(rows)
    effects = as_effects(predict(sample), len(study.estimands) + 1)
    candidates = _screen_columns(covariates, rows, effects)
    order, design = rng.permutation(len(rows)), study.design.take(rows)
    changes = np.zeros((len(candidates), effects.shape[1]))
    for change, j in zip(changes, candidates, strict=True):
        shuffled = as_effects(predict(_permute_column(sample, j, order)), len(study.estimands) + 1)
        change[:] = design.mean(np.square(shuffled - effects))
    frames = [
        pd.DataFrame(
            {
                "arm": arm,
                "covariate": covariates.features.names[candidates],
                "share": change / (change.sum() or 1),
            }
        ).sort_values("share", ascending=False, kind="stable")
        for arm, change in zip(study.estimands, changes.T, strict=True)
    ]
    return pd.concat(frames, ignore_index=True)


def _screen_columns(covariates: Covariates, rows: Codes, effects: Floats) -> Sequence[int]:
    values = covariates[rows]
    deviation = np.sqrt(((values * values).mean(axis=0) - values.mean(axis=0) ** 2).clip(1e-6))
    covariance = np.abs(values.T @ (effects - effects.mean(axis=0))).max(axis=1)
    strength = covariates.reduce_max_by_column(covariance / deviation)
    return sorted(np.argsort(-strength, kind="stable")[:_MAX_COLUMNS].tolist())


def _permute_column(table: Table, column: int, order: Codes) -> Table:
    if isinstance(table, pd.DataFrame):
        result = table.copy(deep=False)
        result.isetitem(column, table.iloc[order, column].array)
        return result
    if isinstance(table, np.ndarray):
        result = table.copy()
        result[:, column] = table[order, column]
        return result
    parts = [table[:, :column], table[:, [column]][order], table[:, column + 1 :]]
    return sparse.hstack(parts, format="csr")
