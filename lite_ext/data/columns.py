"""Validation of user-supplied tables, outcomes and arms, and conversion to canonical types."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from lite_ext.data.column_types import BINARY_LABELS, BOOLEAN_WORDS, MAX_EXACT_INTEGER
from lite_ext.data.column_types import NUMERIC as NUMERIC
from lite_ext.data.column_types import Kind as Kind

type Table = NDArray[Any] | sparse.csr_array | pd.DataFrame
type Label = str | int | float | bool

MAX_ARMS = 100
RECODE_HINT = "recode it as numbers, or use only 1/0, yes/no, y/n or true/false"
_MAX_NUMERIC_ARMS = 12  # with more distinct numbers, the error message suggests a dose
_DOSE_HINT = "pass it as `dose` (`--dose` on the command line), or fit LITEDose"

_INTEGER_WITH_ZEROS = re.compile(r"^(-?\d+)\.0+$")
_PROBE_ROW_COUNT = 16  # nonzero rows that prefilter columns in the search for a duplicate
_SAMPLE_ROW_COUNT = 1000  # rows checked first, which usually avoids a full pass


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """An aligned table that keeps each `Encoding.split`, so that its cells are converted once."""

    source: Table
    splits: dict[Any, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "ParsedTable":
        is_whole = isinstance(rows, slice) and rows.indices(n := self.shape[0]) == (0, n, 1)
        return self if is_whole else ParsedTable(take_rows(self.source, rows))


def as_table(X: Any) -> Table:
    """Convert `X` to a 2-D numeric array, CSR array or DataFrame, without copying if possible."""
    if isinstance(X, ParsedTable):
        return X
    table = X if sparse.issparse(X) else _to_numpy_or_pandas(X)
    if table.ndim != 2:
        raise ValueError(
            f"X must have a row per unit and a column per covariate, got shape {table.shape}; "
            "reshape one covariate to (n, 1), or one row to (1, d)"
        )
    if isinstance(table, pd.DataFrame):
        if not table.columns.is_unique:
            repeated = table.columns[table.columns.duplicated()].unique()
            raise ValueError(f"X has duplicate column names: {format_values(repeated)}")
        return table
    if table.dtype.kind == "c":
        raise TypeError("X contains complex numbers; covariates must be real")
    if sparse.issparse(table):
        return sparse.csr_array(table)
    return table if table.dtype.kind in NUMERIC else pd.DataFrame(table)


def take_rows(table: Any, rows: slice | NDArray[Any]) -> Any:
    """Select rows of a table or column by position."""
    return table.iloc[rows] if isinstance(table, pd.DataFrame | pd.Series) else table[rows]


def get_column_names(table: Table) -> tuple[str, ...] | None:
    """Return a DataFrame's column names, or None for an array or the default 0, 1, ... names."""
    if not isinstance(table, pd.DataFrame):
        return None
    names = table.columns.tolist()
    return None if names == list(range(len(names))) else tuple(map(str, names))


def require_columns(
    expected: Iterable[Any], present: Iterable[Any], table_name: str = "the table"
) -> None:
    """Raise ValueError if `present` lacks a name in `expected`, suggesting the closest match."""
    names = dict.fromkeys(present)
    absent = [name for name in expected if name not in names]
    if not absent:
        return
    by_casefold = {str(name).casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(absent[0]).casefold(), by_casefold, n=1)
    hint = f"it has {format_values(names, 12)}."
    if nearest:
        hint = f"did you mean {by_casefold[nearest[0]]!r}?"
    others = f" It also lacks {format_values(absent[1:])}." if absent[1:] else ""
    raise ValueError(f"{table_name} has no column {absent[0]!r}; {hint}{others}")


def as_numbers(
    values: Any, role: str, *, table: Any = None, allow_missing: bool = False
) -> NDArray[np.float64]:
    """Convert a column to float64 of shape (n,), mapping yes and no to 1 and 0.

    `role`, such as "outcome", names the column in errors. If `table` is given, the column's length
    and index order are checked against it.
    """
    column = map_binary_labels(as_column(values, role, table))
    result = as_floats(column, subject := describe_column(role, column))
    if not allow_missing:
        reject_rows(np.isnan(result), subject, "missing")
    reject_rows(np.isinf(result), subject, "infinite")
    return result


def map_binary_labels(column: pd.Series) -> pd.Series:
    """Convert a column of words for yes and no to 1 and 0. Return any other unchanged."""
    if column.dtype.kind in NUMERIC + "mMc":
        return column
    codes, labels = factorize(column)
    if None in (digits := [BINARY_LABELS.get(label.lower()) for label in labels]):
        return column
    return pd.Series(np.array([*digits, np.nan], float)[codes], name=column.name)


def as_floats(column: pd.Series, subject: str) -> NDArray[np.float64]:
    """Convert a column to float64, with NaN for missing or blank values."""
    if column.dtype.kind in "mMc":
        raise TypeError(f"{subject} must contain real numbers, not {column.dtype}")
    if column.dtype.kind not in NUMERIC:
        raw = column.astype(object)
        column = pd.to_numeric(raw, errors="coerce")
        invalid = column.isna().to_numpy(copy=True)
        invalid[invalid] = [normalize_label(value) is not None for value in raw[invalid]]
        if invalid.any():
            detail = f", such as {raw[invalid].iloc[0]!r}; {RECODE_HINT}"
            reject_rows(invalid, subject, "not a number", detail)
    return np.asarray(column.to_numpy(np.float64, na_value=np.nan))


def encode_arms(
    values: Any, control: Any, *, table: Any = None
) -> tuple[tuple[Label, ...], NDArray[np.int32]]:
    """Return the arm labels (control first, then sorted) and each row's index into them."""
    column = as_column(values, "treatment", table)
    subject = describe_column("treatment", column)
    for part in (column.iloc[:_SAMPLE_ROW_COUNT], column):
        if part.nunique() > MAX_ARMS:
            raise ValueError(
                f"{subject} has more than {MAX_ARMS} distinct values, the limit for arms; "
                f"if it is an amount, {_DOSE_HINT}"
            )
    by_text = {normalize_label(value): _to_label(value) for value in column.dropna().unique()}
    by_text.pop(None, None)
    labels = sorted(by_text.values(), key=lambda label: (isinstance(label, str), label))
    listing = format_values(labels, 12)
    if len(labels) < 2:
        look_up_arms(column, labels)  # reports missing values first, as the likelier cause
        raise ValueError(f"{subject} needs at least two arms, but has {listing or 'none'}")
    if control is None:
        if set(by_text) != {str(code) for code in range(len(labels))}:
            if len(labels) > _MAX_NUMERIC_ARMS and column.dtype.kind in NUMERIC:
                raise ValueError(
                    f"{subject} has {len(labels)} distinct numbers, so it looks like an amount: "
                    f"{_DOSE_HINT}. If they are arm codes, specify `control`"
                )
            is_number = column.dtype.kind in NUMERIC and len(labels) > 2
            raise ValueError(
                f"{subject} has the arms {listing}; specify the control"
                + f". If they are amounts, you can instead {_DOSE_HINT}" * is_number
            )
        control = 0
    if normalize_label(control) not in by_text:
        raise ValueError(f"the control {control!r} is not an arm of {subject}: {listing}")
    labels.sort(key=lambda label: normalize_label(label) != normalize_label(control))
    return tuple(labels), look_up_arms(column, labels)


def look_up_arms(values: Any, labels: Sequence[Label], *, table: Any = None) -> NDArray[np.int32]:
    """Return each row's index into `labels`, raising ValueError for a missing or unknown arm."""
    column = as_column(values, "treatment", table)
    subject = describe_column("treatment", column)
    codes, texts = factorize(column)
    reject_rows(codes < 0, subject, "missing")
    index = {normalize_label(label): code for code, label in enumerate(labels)}
    unknown = [text for text in texts if text not in index]
    if unknown:
        raise ValueError(
            f"{subject} has {format_values(unknown)}, but the arms are {format_values(labels, 12)}"
        )
    return np.array([index[text] for text in texts], np.int32)[codes]


def encode_groups(values: Any, role: str, *, table: Any = None) -> NDArray[np.integer[Any]]:
    """Return each row's index into the sorted distinct values of an identifier column."""
    column = as_column(values, role, table)
    codes = pd.factorize(column, sort=True)[0] if column.dtype.kind != "O" else factorize(column)[0]
    reject_rows(codes < 0, describe_column(role, column), "missing")
    return np.asarray(codes)


def as_column(values: Any, role: str, table: Any = None) -> pd.Series:
    """Convert `values` to a Series, and check its length and index order against `table`."""
    if values is None:
        raise TypeError(f"the {role} is required, got None")
    column = _to_numpy_or_pandas(values)
    if column.shape[1:] == (1,):
        column = column.iloc[:, 0] if isinstance(column, pd.DataFrame) else column[:, 0]
    if column.ndim != 1:
        raise ValueError(f"the {role} must be one column of values, got shape {column.shape}")
    column = pd.Series(column, copy=False)
    subject = describe_column(role, column)
    if table is not None and len(column) != table.shape[0]:
        raise ValueError(f"{subject} has {len(column):,} rows, but X has {table.shape[0]:,}")
    check_row_order(values, table, subject)
    return column


def check_row_order(values: Any, table: Any, subject: str) -> None:
    """Raise ValueError if the index of `values` is a reordering of the index of `table`.

    Rows are paired by position, which would then disagree with pandas index alignment.
    """
    if not all(isinstance(x, pd.Series | pd.DataFrame) for x in (values, table)):
        return
    actual, expected = values.index, table.index
    if not actual.equals(expected) and actual.isin(expected).all() and expected.isin(actual).all():
        raise ValueError(
            f"{subject} has the table's rows in another order. Align it with .loc[X.index], or "
            "pair the rows by position with .to_numpy()"
        )


def check_not_covariate(table: Table, **columns: Any) -> None:
    """Raise ValueError if `table` contains one of `columns`, by name or by identical values."""
    names = get_column_names(table)
    for role, values in columns.items():
        if values is None:
            continue
        for name, column in pd.DataFrame(_to_numpy_or_pandas(values), copy=False).items():
            if isinstance(name, str) and name in (names or ()):
                raise ValueError(
                    f"the {role} {name!r} is among the covariates; leave it out, or rename the "
                    f"{role} if it only inherited that column's name"
                )
            if (j := _find_identical_column(table, column)) is not None:
                raise ValueError(
                    f"covariate {names[j] if names else j!r} is identical to the {role}; "
                    "leave it out of the covariates"
                )


def normalize_label(value: Any) -> str | None:
    """Return the canonical string of a label, or None if it is missing or blank.

    1, 1.0, True, "1.0" and "true" all map to "1", so that a model recognises its arms and levels in
    a table that was loaded with different dtypes.
    """
    if isinstance(value, str):
        text = _INTEGER_WITH_ZEROS.sub(r"\1", unicodedata.normalize("NFKC", value).strip())
        return BOOLEAN_WORDS.get(text.lower(), text) or None
    if pd.isna(value) is True:
        return None
    label = _to_label(value)
    return str(int(label) if isinstance(label, bool) else label)


def factorize(column: pd.Series) -> tuple[NDArray[np.int32], list[str]]:
    """Return each row's index into the sorted labels (-1 if missing), and those labels."""
    codes, values = pd.factorize(column)
    texts = [normalize_label(value) for value in values.tolist()]
    labels = sorted({text for text in texts if text is not None})
    index: dict[str | None, int] = {text: code for code, text in enumerate(labels)}
    return np.array([index.get(text, -1) for text in [*texts, None]], np.int32)[codes], labels


def reject_rows(invalid: NDArray[np.bool_], subject: str, problem: str, detail: str = "") -> None:
    """Raise ValueError with the count and first indices of the rows in `invalid`, if any."""
    if invalid.any():
        rows = np.flatnonzero(invalid)
        raise ValueError(
            f"{subject} is {problem} in {len(rows):,} of {len(invalid):,} rows{detail} "
            f"(first rows, counted from 0: {', '.join(map(str, rows[:5]))})"
        )


def format_values(values: Iterable[Any], limit: int = 5) -> str:
    """Format the first `limit` values for an error message."""
    items = list(values)
    shown = ", ".join(f"{item!r:.60}" for item in items[:limit])
    return shown + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def _to_numpy_or_pandas(values: Any) -> Any:
    if type(values) is np.ndarray and not values.dtype.names:
        return values
    if isinstance(values, pd.DataFrame | pd.Series):
        return values
    if sparse.issparse(values):
        return values.toarray()
    if hasattr(values, "to_pandas"):  # Polars and Arrow
        return _convert_to_pandas(values)
    if hasattr(values, "detach"):  # torch; NumPy has no bfloat16
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype.itemsize == 2 else tensor).numpy()
    if isinstance(values, dict) or getattr(getattr(values, "dtype", None), "names", None):
        return pd.DataFrame(values)
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    array = np.asarray(values)
    # NumPy would convert the numbers in a mixed-type list to strings.
    return np.asarray(values, dtype=object) if array.dtype.kind == "U" else array


def _convert_to_pandas(values: Any) -> Any:
    """Convert Polars or Arrow data. Integers with nulls become float64, unless that rounds them."""
    result = values.to_pandas()
    columns = [x for _, x in result.items()] if isinstance(result, pd.DataFrame) else [result]
    floats = (column.to_numpy() for column in columns if column.dtype == np.float64)
    if any((np.abs(x) >= MAX_EXACT_INTEGER).any() for x in floats):
        return values.to_pandas(integer_object_nulls=True)
    return result


def describe_column(role: str, column: Any) -> str:
    """Return a phrase such as "the outcome 'spend'" for error messages."""
    name = getattr(column, "name", None)
    return f"the {role} {name!r}" if isinstance(name, str) else f"the {role}"


def _to_label(value: Any) -> Label:
    if isinstance(value, np.bool_ | np.number):
        value = value.item()
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(f"{value:.7g}")  # float32 precision
    return value if isinstance(value, int) else str(value).strip()


def _find_identical_column(table: Table, column: pd.Series) -> int | None:
    """Return the index of a column of `table` that equals `column`, or None."""
    if len(column) != table.shape[0] or not len(column):
        return None
    candidates: Iterable[int]
    if isinstance(table, pd.DataFrame):
        head = table.iloc[:_SAMPLE_ROW_COUNT].items()
        prefix = column.iloc[:_SAMPLE_ROW_COUNT]
        candidates = [j for j, (_, x) in enumerate(head) if _are_equal(x, prefix)]
    elif column.dtype.kind not in NUMERIC:
        return None
    else:
        # Nonzero rows rule out most columns, even when the outcome is rare and the table sparse.
        values = column.to_numpy(np.float64, na_value=0)
        probe = np.flatnonzero(values)[:_PROBE_ROW_COUNT]
        cells = _to_numpy_or_pandas(table[probe])
        close = np.isclose(cells, values[probe, None], rtol=1e-3, atol=0).all(axis=0)
        candidates = np.flatnonzero(close).tolist() if len(probe) else []
    for j in candidates:
        x = table.iloc[:, j] if isinstance(table, pd.DataFrame) else table[:, [j]]
        if _are_equal(as_column(x, "covariate"), column) and column.nunique() > 1:
            return j
    return None


def _are_equal(a: pd.Series, b: pd.Series) -> bool:
    if (a.dtype.kind in NUMERIC) != (b.dtype.kind in NUMERIC):
        return False
    if a.dtype.kind not in NUMERIC:
        return np.array_equal(a.to_numpy(object, na_value=None), b.to_numpy(object, na_value=None))
    # A duplicate may have been rounded to float32.
    dtype = np.float32 if any(x.dtype == np.float32 for x in (a, b)) else np.float64
    with np.errstate(over="ignore"):
        x, y = (c.to_numpy(dtype, na_value=np.nan) for c in (a, b))
    return np.array_equal(x, y, equal_nan=True)
