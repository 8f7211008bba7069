"""Grouping factors among the covariates, and a test of association with them.

A model learns little about a level with five rows, yet such levels can jointly confound a study.
The test pools all levels: it checks for a positive intraclass correlation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from lite_ext.data.columns import Table, factorize
from lite_ext.data.encoding import Encoding, coerce_dtype
from lite_ext.utils.arrays import Codes, Floats, subsample_rows, sum_by_group

_SAMPLE_ROW_COUNT = 20_000  # rows used to decide whether a numeric column has repeated values
_MAX_NUMERIC_COLUMNS = 500  # with more numeric columns, all are treated as continuous, for speed
# With fewer levels than this, a row subsample leaves enough rows per level for the test.
_MAX_TEST_ROWS, _MAX_SUBSAMPLED_LEVELS = 200_000, 1000


CLUSTERS, BLOCKS = -1, -2  # in place of a column, for the factors of the design


@dataclass(frozen=True, eq=False)
class Factor:
    column: int  # index in the table
    is_category: bool  # False for a discrete numeric column, a date or a date component
    codes: Codes  # each row's level; rare levels are not pooled

    def equals(self, other: "Factor") -> bool:
        """Whether both group the rows in the same way."""
        return np.array_equal(*(pd.factorize(factor.codes)[0] for factor in (self, other)))

    def test_association(self, values: Floats, cluster: Codes | None = None) -> tuple[float, float]:
        """Test for intraclass correlation in any column of the centred (n, m) array `values`.

        Returns a Bonferroni-adjusted p-value and the largest correlation. Pairs of rows within one
        `cluster` are excluded.
        """
        level = self.codes
        if cluster is not None:
            cell, cells = pd.factorize(cluster.astype(np.int64) * (level.max() + 1) + level)
            level = cells % (level.max() + 1)
            values = sum_by_group(cell, values)
        elif level.max() < _MAX_SUBSAMPLED_LEVELS:
            rows = subsample_rows(len(level), _MAX_TEST_ROWS)
            level, values = level[rows], values[rows]
        partners = (np.bincount(level, values.any(axis=1)) - 1).clip(0)  # Rows of zeros are absent.
        p_value, correlation = 1.0, 0.0
        for column in values.T:
            squares = column * column
            sums, sum_sq, sum_4th = (np.bincount(level, x) for x in (column, squares, squares**2))
            products, variance = (sums**2 - sum_sq).sum(), 2 * (sum_sq**2 - sum_4th).sum()
            if variance > 1e-9 * sum_4th.sum() and partners @ sum_sq > 0:
                # With few levels the statistic is skewed, so use a chi-squared approximation.
                df = sum_sq[partners > 0].sum() ** 2 / np.square(sum_sq[partners > 0]).sum()
                statistic = max(df + products * np.sqrt(2 * df / variance), 0)
                p_value = min(p_value, values.shape[1] * special.chdtrc(df, statistic))
                correlation = max(correlation, products / (partners @ sum_sq))
        return p_value, correlation


def find_factors(table: Table, encoding: Encoding) -> Iterator[Factor]:
    """Yield the factors with at least three levels and a minority of rows in singleton levels."""
    if sparse.issparse(table):
        return
    frame = pd.DataFrame(table, copy=False)
    sample_rows = subsample_rows(len(frame), _SAMPLE_ROW_COUNT)
    for column, kind in enumerate(encoding.kinds):
        if kind == "number" and len(encoding.numeric) > _MAX_NUMERIC_COLUMNS:
            continue
        for codes in _iter_level_codes(frame.iloc[:, column], kind, sample_rows):
            counts = np.bincount(codes)
            if np.count_nonzero(counts) > 2 and 2 * np.count_nonzero(counts == 1) < len(codes):
                yield Factor(column, kind == "category", codes)


def _iter_level_codes(column: pd.Series, kind: str, sample_rows: Any) -> Iterator[Codes]:
    def encode_levels(values: Any) -> Codes:
        return np.asarray(pd.factorize(values, use_na_sentinel=False)[0])

    if kind == "category":
        yield factorize(column)[0] + 1
    elif kind == "date":
        dates = coerce_dtype(column, "a date").dt
        yield from map(encode_levels, (dates.day_of_week, dates.month, dates.normalize()))
    else:
        sample = column.iloc[sample_rows].to_numpy()
        distinct = pd.unique(sample)
        # In a long table, the integer IDs of small groups may not repeat within the sample.
        is_integer = distinct.dtype.kind in "iuf" and not np.any(distinct > np.floor(distinct))
        if len(distinct) > 2 and (is_integer or 4 * len(distinct) < 3 * len(sample)):
            yield encode_levels(column)
