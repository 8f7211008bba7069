"""Secondary outcomes: validation, type inference and imputation of missing values."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from lite_ext.data.columns import (
    Table,
    as_numbers,
    as_table,
    check_row_order,
    get_column_names,
    require_columns,
)
from lite_ext.utils.arrays import Floats, iter_chunks, subsample_rows

OutcomeType = Literal["continuous", "binary", "count"]

_MAX_SECONDARY = 200  # imputation inverts a (q, q) matrix per incomplete row
_MAX_COUNT = 1000  # a column with larger integers is continuous, such as an amount in dollars
# Expectation-maximisation (EM) of the covariance. The sample has a (q, q) matrix per row.
_EM_ITERATIONS, _MIN_EM_ROWS, _EM_CELLS = 25, 2000, 10**6  # trade accuracy against time
_EM_RIDGE = 1e-6  # keeps the covariance invertible


def as_frame(secondary: Any, table: Table) -> pd.DataFrame:
    """Convert `secondary` to a data frame, and validate its shape against `table`."""
    check_row_order(secondary, table, "secondary")
    if np.ndim(secondary) == 1:
        secondary = pd.DataFrame(pd.Series(secondary, name=getattr(secondary, "name", None)))
    frame = pd.DataFrame(as_table(secondary), copy=False)
    if len(frame) != (n_rows := table.shape[0]):
        raise ValueError(f"`secondary` has {len(frame):,} rows, but `X` has {n_rows:,}")
    if not 0 < frame.shape[1] <= _MAX_SECONDARY:
        raise ValueError(
            f"`secondary` has {frame.shape[1]} columns; expected 1 to {_MAX_SECONDARY}"
        )
    return frame


def as_values(frame: pd.DataFrame, *, allow_missing: bool = False) -> Floats:
    values = np.empty(frame.shape, order="F")
    for j, (_, column) in enumerate(frame.items()):
        values[:, j] = as_numbers(column, "secondary outcome", allow_missing=allow_missing)
    return values


def align_columns(frame: pd.DataFrame, names: tuple[str, ...] | None, width: int) -> pd.DataFrame:
    """Match `frame` to the history's columns: by name if both have names, otherwise by position."""
    if names and (actual_names := get_column_names(frame)):
        require_columns(names, actual_names, "secondary")
        return frame.take([actual_names.index(name) for name in names], axis=1)
    if frame.shape[1] != width:
        raise ValueError(f"`secondary` has {frame.shape[1]} columns, but the history had {width}")
    return frame


def infer_outcome_type(values: Floats) -> OutcomeType:
    observed = values[~np.isnan(values)]
    if observed.min() < 0 or observed.max() > _MAX_COUNT or (observed % 1).any():
        return "continuous"
    return "binary" if observed.max() == 1 else "count"


def impute_missing(values: Any) -> None:
    """Replace each NaN, in place, by its Gaussian conditional mean given the rest of its row.

    `values` must have standardised columns. Unlike mean imputation, this leaves the slopes of a
    regression on the columns unbiased.
    """
    if not np.isnan(values).any():
        return
    width = values.shape[1]
    sample = values[subsample_rows(len(values), max(_MIN_EM_ROWS, _EM_CELLS // width**2))]
    covariance = np.eye(width)
    for _ in range(_EM_ITERATIONS):
        imputed, missing_cov = _impute_rows(sample, covariance)
        covariance = (imputed.T @ imputed + missing_cov) / len(sample) + _EM_RIDGE * np.eye(width)
    for rows in iter_chunks(len(values), width**2):
        values[rows] = _impute_rows(values[rows], covariance)[0]


def _impute_rows(values: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    """Return the imputed rows, and the sum of their missing values' conditional covariances."""
    imputed, precision = np.nan_to_num(values).astype(float), np.linalg.inv(covariance)
    rows = np.isnan(values).any(axis=1)
    missing = np.isnan(values[rows])
    block = missing[:, :, None] & missing[:, None, :]
    missing_cov = np.linalg.inv(np.where(block, precision, np.eye(len(precision)))) * block
    imputed[rows] -= np.einsum("nij,nj->ni", missing_cov, imputed[rows] @ precision)
    return imputed, missing_cov.sum(axis=0)
