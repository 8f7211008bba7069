"""The support of the training covariates, for detecting extrapolation and covariate shift."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from lite_ext.data.columns import ParsedTable, Table, take_rows
from lite_ext.data.encoding import Category
from lite_ext.data.scaling import Features
from lite_ext.utils.arrays import Floats, Mask, iter_chunks, to_dense

_MARGIN_FRACTION = 0.25  # of a column's range, tolerated beyond each end of it
_CELLS_PER_ROW = 512  # small chunks let the scan for all-missing columns stop early
_SIGNIFICANCE_LEVEL = 1e-6  # an all-missing column less probable than this is reported


@dataclass(frozen=True, eq=False)
class Support:
    """The range and missing fraction of each numeric column. Empty for a sparse table."""

    low: Floats
    high: Floats
    missing_fraction: Floats

    @classmethod
    def fit(cls, table: Table, features: Features) -> Self:
        width = 0 if sparse.issparse(table) else len(features.encoding.numeric)
        low, high, missing = np.full(width, np.nan), np.full(width, np.nan), np.zeros(width)
        for rows in iter_chunks(table.shape[0] if width else 0, width):
            values = features.encoding.split(take_rows(table, rows))[0].astype(np.float64)
            missing += np.isnan(values).sum(axis=0)
            values[_is_placeholder(values, features)] = np.nan
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
        margin = _MARGIN_FRACTION * (high - low) + 1e-6 * np.maximum(abs(low), abs(high))
        return cls(low - margin, high + margin, missing / table.shape[0])

    def find_changed_columns(self, batches: Iterable[Table], features: Features) -> set[int]:
        """Return the columns that are all missing or have implausibly many unlisted levels.

        Training rows also had missing values and rare levels, so the tests need all rows together.
        `batches` must be aligned with `Encoding.align`.
        """
        encoding, n_rows = features.encoding, 0
        is_empty = (self.missing_fraction > 0) & (self.missing_fraction < 1)
        unlisted = {c: 0 for c in _get_used_categories(features) if c.has_rare}
        for table in batches:
            n_rows += table.shape[0]
            for rows in iter_chunks(table.shape[0], _CELLS_PER_ROW):
                if is_empty.any():
                    values = to_dense(encoding.split(take_rows(table, rows))[0])
                    is_empty &= np.isnan(values).all(axis=0)
            for category in unlisted:
                source = table.source if isinstance(table, ParsedTable) else table
                column = pd.DataFrame(source, copy=False).iloc[:, category.column]
                unlisted[category] += int(
                    category.is_unlisted(category.encode_values(column)).sum()
                )
        emptied = np.flatnonzero(is_empty & (self.missing_fraction**n_rows < _SIGNIFICANCE_LEVEL))
        shifted = (c.column for c, n in unlisted.items() if not c.is_plausible_count(n, n_rows))
        return {*encoding.numeric[emptied].tolist(), *shifted}

    def find_outside_rows(
        self, table: Table, features: Features, changed: Container[int]
    ) -> dict[int, Mask]:
        """Map each column of the aligned `table` to its mask of out-of-support rows, if any."""
        encoding, found = features.encoding, {}
        values, codes = encoding.split(table)
        if len(self.low) and not sparse.issparse(values):
            outside = (values < self.low) | (values > self.high)
            outside &= ~_is_placeholder(values, features)
            if (is_missing := np.isnan(values)).any():
                emptied = np.array([column in changed for column in encoding.numeric.tolist()])
                outside |= is_missing & (emptied | (self.missing_fraction == 0))
            if outside.any():
                found = {encoding.numeric[j]: outside[:, j] for j in np.flatnonzero(outside.any(0))}
        used = _get_used_categories(features)
        for category, code in zip(encoding.categories, codes, strict=True):
            if category in used and (category.column in changed or not category.has_rare):
                found[category.column] = category.is_unlisted(code)
        return {int(column): rows for column, rows in found.items() if rows.any()}


def _get_used_categories(features: Features) -> list[Category]:
    """Return the categories that have features."""
    return [c for c in features.encoding.categories if c.column in features.sources]


def _is_placeholder(numbers: Floats, features: Features) -> Mask:
    mask, placeholders = np.zeros_like(numbers, bool), features.placeholders
    columns = features.common[placeholders.columns]
    for column, value in zip(columns, placeholders.values, strict=True):
        mask[:, column] |= numbers[:, column] == value
    return mask
