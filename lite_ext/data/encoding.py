"""Imputation and one-hot encoding of covariates, applied identically at fit and prediction.

The output has one column per numeric or date column, then a missingness indicator for each of those
that had missing values at fit, then an indicator for each level of each category.
"""

import re
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

from lite_ext.data import column_types
from lite_ext.data.column_types import BINARY_LABELS, MIN_LEVEL_ROWS, NUMERIC, Kind
from lite_ext.data.columns import (
    ParsedTable,
    Table,
    as_floats,
    factorize,
    format_values,
    get_column_names,
    map_binary_labels,
    normalize_label,
    reject_rows,
    require_columns,
)
from lite_ext.utils.arrays import iter_chunks

MAX_COLUMNS = 1_000_000  # before and after encoding
MAX_LEVELS = 200_000  # in one column

_MAX_DENSE_LEVELS = 1000  # with more indicator columns, the output is sparse
_MAX_DENSE_CELLS = 2**26  # likewise with more indicator cells, if indicators are the majority
_MEDIAN_SAMPLE_CELLS = 2**20  # bounds the cost of computing the imputation medians
_RARE_FRACTION_TOLERANCE = 0.05  # tolerated excess of unlisted values, as a fraction of rows
_SIGNIFICANCE_LEVEL = 1e-3  # of the binomial test that prevents false alarms on small batches
# Up to this size, plain Python is faster than pandas.
_MAX_FAST_PATH_ROWS, _MAX_FAST_PATH_CELLS = 16, 2000
_DAY = pd.Timedelta(days=1)
# A duration as pandas or Python prints it, or a time of day: "0 days 01:00:00", "1:00:00".
_DURATION_LABEL = re.compile(r"(?:0 days |(-?\d+) days?,? \+?)?0?(\d+:\d\d:\d\d(?:\.\d+)?)")


@dataclass(frozen=True, eq=False)
class Category:
    """A categorical column. The level "" represents a missing value."""

    column: int
    levels: tuple[str, ...]
    rare_fraction: float  # fraction of training rows with a rare level

    @property
    def has_rare(self) -> bool:
        """Whether there is an extra output column, which pools rare and unseen levels."""
        return self.rare_fraction > 0

    @property
    def width(self) -> int:
        return len(self.levels) + self.has_rare

    @cached_property
    def _index(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def _folded_index(self) -> dict[str, int]:
        """The codes by `_fold_label`, of the levels that the study spelt in only one way."""
        folded = [self._fold_label(level) for level in self.levels]
        counts = Counter(folded)
        return {label: code for code, label in enumerate(folded) if counts[label] == 1}

    @cached_property
    def _is_binary(self) -> bool:
        return all(level.casefold() in BINARY_LABELS for level in self.levels if level)

    def _fold_label(self, label: str) -> str:
        """Ignore letter case, a duration's notation and, in a column of yes and no, the words."""
        if duration := _DURATION_LABEL.fullmatch(label):
            return duration.expand(r"\1 \2")
        folded = label.casefold()
        return BINARY_LABELS.get(folded, folded) if self._is_binary else folded

    def encode_values(self, values: Any) -> NDArray[np.intp]:
        """Return each value's output column, or -1 if it has none."""
        unknown = len(self.levels) if self.has_rare else -1
        rows: slice | NDArray[np.intp] = slice(None)
        if isinstance(values, pd.Series):
            rows, distinct = pd.factorize(values, use_na_sentinel=False)
            values = distinct.tolist()
        codes = [
            self._index[x]
            if x in self._index
            else self._folded_index.get(self._fold_label(x), unknown)
            for x in (normalize_label(value) or "" for value in values)
        ]
        return np.array(codes, np.intp)[rows]

    def is_unlisted(self, codes: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Whether each code is of a rare or unseen value, which is absent from `levels`."""
        return np.asarray((codes < 0) | (codes == len(self.levels)))

    def is_plausible_count(self, count: int, n_rows: int) -> bool:
        """Whether `count` unlisted values in `n_rows` are consistent with `rare_fraction`."""
        expected = 2 * self.rare_fraction + _RARE_FRACTION_TOLERANCE * self.has_rare
        p_value = special.bdtrc(count - 1, n_rows, self.rare_fraction)
        return bool(count <= expected * n_rows or p_value > _SIGNIFICANCE_LEVEL)

    def is_unfamiliar(self, values: Any) -> NDArray[np.bool_]:
        """Return the mask of unlisted values, or all False if their count is plausible."""
        unlisted = self.is_unlisted(self.encode_values(values))
        return unlisted & (not self.is_plausible_count(int(unlisted.sum()), len(unlisted)))


@dataclass(frozen=True, eq=False)
class Encoding:
    """The fitted mapping from a table's columns to a numeric matrix."""

    names: tuple[str, ...] | None
    numeric: NDArray[np.int64]  # indices of the numeric and date input columns
    fill: NDArray[np.float64]  # the imputation value for each of `numeric`
    flagged: NDArray[np.int64]  # indices into `numeric` that get a missingness indicator
    dates: tuple[int, ...]  # indices of the input columns converted to days since 1970
    categories: tuple[Category, ...]
    is_sparse: bool

    @property
    def n_columns(self) -> int:
        return len(self.numeric) + len(self.categories)

    @cached_property
    def width(self) -> int:
        return len(self.numeric) + len(self.flagged) + sum(c.width for c in self.categories)

    @property
    def sources(self) -> NDArray[np.int64]:
        """The index of the input column for each output column."""
        levels = [np.full(category.width, category.column) for category in self.categories]
        return np.concatenate([self.numeric, self.numeric[self.flagged], *levels])

    @property
    def kinds(self) -> list[Kind]:
        """The kind of each input column."""
        kinds: dict[int, Kind] = dict.fromkeys(self.dates, "date")
        kinds.update({category.column: "category" for category in self.categories})
        return [kinds.get(j, "number") for j in range(self.n_columns)]

    @classmethod
    def fit(cls, table: Table) -> Self:
        rows, n_columns = table.shape
        if not rows:
            raise ValueError(f"X needs at least one row, got shape {table.shape}")
        _check_width(n_columns, f"X has {n_columns:,} columns")
        names = get_column_names(table)
        if not n_columns:
            table = pd.DataFrame(index=range(rows))
        if not isinstance(table, pd.DataFrame):
            missing = _find_missing_columns(table, names)
            is_sparse = sparse.issparse(table)
            fill = np.zeros(n_columns) if is_sparse else _compute_medians(table)
            return cls(names, np.arange(n_columns), fill, missing, (), (), is_sparse)

        numeric: list[int] = []
        fills, flagged, dates, categories = [], [], [], []
        for j, (_, column) in enumerate(table.items()):
            subject = _describe_covariate(names, j)
            kind = _infer_kind(column, subject)
            if kind == "category":
                categories.append(_fit_category(j, column, subject))
                continue
            values = _to_days(column, subject) if kind == "date" else _to_floats(column, subject)
            reject_rows(np.isinf(values), subject, "infinite")
            if np.isnan(values).any():
                flagged.append(len(numeric))
            if kind == "date":
                dates.append(j)
            numeric.append(j)
            fills.append(_compute_medians(values[:, None], n_columns)[0])
        levels = sum(category.width for category in categories)
        _check_width(len(numeric) + levels, f"the categories of X have {levels:,} levels")
        return cls(
            names,
            np.array(numeric, np.int64),
            np.array(fills, np.float64),
            np.array(flagged, np.int64),
            tuple(dates),
            tuple(categories),
            levels > _MAX_DENSE_LEVELS
            or (levels * rows > _MAX_DENSE_CELLS and levels > len(numeric)),
        )

    def align(self, table: Table) -> Table:
        """Select the training columns in training order, by name if both tables have names."""
        positions = None if isinstance(table, ParsedTable) else self._find_columns(table)
        return table if positions is None else table.take(positions, axis=1)

    def parse(self, table: Table) -> Table:
        """As `align`, for a table that is then split several times."""
        if isinstance(table, ParsedTable):
            return table
        is_small = table.shape[0] <= _MAX_FAST_PATH_ROWS and table.size <= _MAX_FAST_PATH_CELLS
        if is_small and isinstance(table, pd.DataFrame) and self.n_columns and not self.dates:
            positions = self._find_columns(table)
            cells = table.to_numpy(object)[:, slice(None) if positions is None else positions]
            with suppress(TypeError, ValueError):  # The general path reports the error.
                codes = [c.encode_values(cells[:, c.column]) for c in self.categories]
                return ParsedTable(cells, {self: (cells[:, self.numeric].astype(float), codes)})
        return ParsedTable(self.align(table))

    def _find_columns(self, table: Table) -> list[int] | None:
        """The index of each training column in `table`, or None if it has just those in order."""
        names = get_column_names(table)
        if not self.n_columns and isinstance(table, pd.DataFrame):
            return []
        if isinstance(table, pd.DataFrame) and table.shape[1] > self.n_columns:
            names = names or tuple(map(str, table.columns))  # the default 0, 1, ...
        if names and self.names and names != self.names:
            require_columns(self.names, names, "X")
            position = {name: j for j, name in enumerate(names)}
            return [position[name] for name in self.names]
        if table.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {table.shape[1]:,} columns, but the model was fitted on {self.n_columns:,}"
            )
        return None

    def transform(self, table: Table) -> Any:
        """Return finite values (n, width): a CSR array if `is_sparse`, otherwise an ndarray."""
        values, codes = self.split(table)
        if values.dtype != np.float32:
            values = values.astype(np.float64, copy=False)
        blocks = self._fill_sparse(values) if sparse.issparse(values) else self._fill_dense(values)
        blocks += [
            _encode_one_hot(code, category.width, self.is_sparse)
            for category, code in zip(self.categories, codes, strict=True)
        ]
        if self.is_sparse:
            blocks = [sparse.csr_array(block, dtype=values.dtype) for block in blocks]
            return sparse.hstack(blocks, format="csr") if blocks[1:] else blocks[0]
        return np.concatenate(blocks, axis=1, dtype=values.dtype) if blocks[1:] else blocks[0]

    def split(self, table: Table) -> tuple[Any, list[NDArray[np.intp]]]:
        """Return the numeric columns as a matrix (NaN if missing), and each category's codes."""
        if not isinstance(table, ParsedTable):
            return self._split_cells(table)
        if self not in table.splits:
            table.splits[self] = self._split_cells(table.source)
        return cast("tuple[Any, list[NDArray[np.intp]]]", table.splits[self])

    def _split_cells(self, table: Table) -> tuple[Any, list[NDArray[np.intp]]]:
        all_numeric = not self.categories and not self.dates
        if sparse.issparse(table) and not (all_numeric and self.is_sparse):
            table = table.toarray()  # type: ignore[union-attr]
        if not isinstance(table, pd.DataFrame):
            if all_numeric and table.dtype != object:
                return table, []
            table = pd.DataFrame(table).infer_objects()
        if all_numeric and all(isinstance(t, np.dtype) and t.kind in "iuf" for t in table.dtypes):
            return table.to_numpy(), []
        columns = [column for _, column in table.items()]
        values = np.empty((len(table), len(self.numeric)), order="F")
        for position, j in enumerate(self.numeric.tolist()):
            convert = _to_days if j in self.dates else _to_floats
            values[:, position] = convert(columns[j], _describe_covariate(self.names, j))
        return values, [c.encode_values(columns[c.column]) for c in self.categories]

    def _fill_dense(self, values: NDArray[Any]) -> list[Any]:
        finite = np.isfinite(values)
        if not finite.all():
            self._reject_infinite(np.nonzero(np.isinf(values))[1])
            values = np.where(finite, values, self.fill.astype(values.dtype))
        return [values, ~finite[:, self.flagged]] if len(self.flagged) else [values]

    def _fill_sparse(self, values: sparse.csr_array) -> list[Any]:
        missing = np.isnan(values.data)
        self._reject_infinite(values.indices[np.isinf(values.data)])
        layout = values.indices, values.indptr
        if missing.any():
            data = np.where(missing, self.fill[values.indices].astype(values.dtype), values.data)
            values = sparse.csr_array((data, *layout), shape=values.shape)
        if not len(self.flagged):
            return [values]
        flags = sparse.csr_array((missing, *layout), shape=values.shape)[:, self.flagged]
        flags.eliminate_zeros()
        return [values, flags]

    def _reject_infinite(self, positions: NDArray[Any]) -> None:
        if len(positions):
            subject = _describe_covariate(self.names, int(self.numeric[positions[0]]))
            raise ValueError(f"{subject} has infinite values; values must be finite or missing")


def coerce_dtype(column: pd.Series, subject: str) -> pd.Series:
    """Convert a numeric or date column to a NumPy dtype. Return other columns unchanged."""
    kind = _infer_kind(column, subject)
    if kind == "date":
        return pd.Series(pd.to_datetime((_to_days(column, subject) * 86_400).round(), unit="s"))
    is_boolean = pd.api.types.infer_dtype(column) == "boolean"
    if kind == "number" and column.dtype.kind not in NUMERIC + "m" and not is_boolean:
        return pd.Series(_to_floats(column, subject))
    return column


def _describe_covariate(names: tuple[str, ...] | None, column: int) -> str:
    return f"covariate {names[column] if names else column!r}"


def _check_width(width: int, description: str) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(f"{description}; the limit is {MAX_COLUMNS:,} columns and levels in all")


def _infer_kind(column: pd.Series, subject: str) -> Kind:
    if kind := column_types.infer_kind_from_dtype(column):
        return kind
    try:
        codes, labels = factorize(column)
    except TypeError:
        raise TypeError(f"{subject} contains collections such as lists, not scalars") from None
    if (kind := column_types.infer_kind_from_labels(codes, labels)) != "number":
        return kind
    if (invalid := pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce").isna()).any():
        raise ValueError(
            f"{subject} contains numbers or dates as text, such as {labels[invalid.argmax()]!r}; "
            "convert the column to a numeric, datetime or category dtype"
        )
    return "number"


def _fit_category(position: int, column: pd.Series, subject: str) -> Category:
    codes, labels = factorize(column)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)
    is_frequent = counts >= MIN_LEVEL_ROWS
    if is_frequent.sum() > MAX_LEVELS:
        raise ValueError(
            f"{subject} has {is_frequent.sum():,} levels, and the limit is {MAX_LEVELS:,}; "
            "merge levels or drop the column"
        )
    rare_fraction = counts[~is_frequent].sum() / len(codes)
    if not column_types.has_frequent_levels(counts[1:]) and len(labels) > MIN_LEVEL_ROWS:
        warnings.warn(
            f"in most rows, {subject} has a value that occurs under {MIN_LEVEL_ROWS} times; such "
            "rare levels are pooled, so the column is mostly uninformative",
            stacklevel=2,
        )
    levels = tuple(level for level, keep in zip(["", *labels], is_frequent, strict=True) if keep)
    return Category(position, levels, float(rare_fraction))


def _to_floats(column: pd.Series, subject: str) -> NDArray[np.float64]:
    if column.dtype == object and pd.api.types.infer_dtype(column) == "timedelta":
        column = pd.to_timedelta(column)
    return as_floats(
        column / _DAY if column.dtype.kind == "m" else map_binary_labels(column), subject
    )


def _to_days(column: pd.Series, subject: str) -> NDArray[np.float64]:
    """Convert to days since 1970-01-01. Timezone-naive values are treated as UTC."""
    if isinstance(column.dtype, pd.CategoricalDtype):  # `to_datetime` may return a category
        column = column.astype(object).infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if column.dtype.kind in NUMERIC and column.notna().any():
        raise TypeError(f"{subject} contained dates at fit, but now contains numbers")
    if not (isinstance(column.dtype, np.dtype) and column.dtype.kind == "M"):
        timestamps = pd.to_datetime(column, utc=True, format="ISO8601", errors="coerce")
        is_unparsed = timestamps.isna()
        if column.dtype.kind != "M":
            is_unparsed |= column.astype(object).isin(column_types.RELATIVE_DATE_WORDS)
        if invalid := list(filter(normalize_label, column[is_unparsed].unique())):
            raise ValueError(
                f"{subject} must contain dates such as 2024-12-31, but has {format_values(invalid)}"
            )
        column = timestamps.dt.tz_localize(None)
    elapsed = column.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")
    return np.asarray(elapsed / np.timedelta64(1, "D"))


def _find_missing_columns(table: Any, names: tuple[str, ...] | None) -> NDArray[np.int64]:
    """Return the indices of the columns with NaN. Raise ValueError for infinite values."""
    if sparse.issparse(table):
        missing = np.unique(table.indices[np.isnan(table.data)])
        infinite = table.indices[np.isinf(table.data)][:1]
    else:

        def flag_columns(rows: slice) -> Any:
            if np.isfinite(chunk := table[rows]).all():  # much faster than by column
                return np.zeros((2, table.shape[1]), bool)
            return np.isnan(chunk).any(axis=0), np.isinf(chunk).any(axis=0)

        flags = reduce(np.logical_or, map(flag_columns, iter_chunks(*table.shape)))
        missing, infinite = map(np.flatnonzero, flags)
    for j in infinite[:1].tolist():
        column = table[:, [j]].toarray()[:, 0] if sparse.issparse(table) else table[:, j]
        reject_rows(np.isinf(column), _describe_covariate(names, j), "infinite")
    return missing.astype(np.int64)


def _compute_medians(values: NDArray[Any], n_columns: int | None = None) -> NDArray[np.float64]:
    """Return each column's median over evenly spaced rows, or 0 if all its values are missing."""
    size = max(_MEDIAN_SAMPLE_CELLS // (n_columns or values.shape[1]), 100)
    sample = values[:: -(-len(values) // size)].astype(np.float64)
    medians = np.median(sample, axis=0)
    for j in np.flatnonzero(np.isnan(medians)):
        known = values[~np.isnan(values[:, j]), j].astype(np.float64)
        medians[j] = np.median(known) if len(known) else 0.0
    return np.asarray(medians)


def _encode_one_hot(codes: NDArray[np.intp], width: int, is_sparse: bool) -> Any:
    if not is_sparse:
        return codes[:, None] == np.arange(width)
    known = codes >= 0
    starts = np.concatenate([[0], np.cumsum(known)]).astype(np.int32)
    layout = codes[known].astype(np.int32), starts
    return sparse.csr_array((np.ones(starts[-1], bool), *layout), shape=(len(codes), width))
