"""Batched reading of a tabular file in any supported format, through Arrow.

Only the columns that a model uses are parsed. The others pass through unchanged.
"""

import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lite_ext.data.columns import RECODE_HINT, require_columns
from lite_ext.io import cells
from lite_ext.io.cells import CellSample, ExpectedColumnType, Notation
from lite_ext.io.delimited import open_delimited
from lite_ext.io.formats import READ_ERRORS, select_reader
from lite_ext.io.source import FileFormat, normalize_name

__all__ = ["FileFormat", "TableFile"]

MAX_FILE_COLUMNS = 100_000

_BLOCK_BYTES = 2**22  # text per batch, and the maximum row length
_MAX_FLOAT64_CELLS = 2**24  # larger tables store covariates as float32, halving their memory
_MAX_FLOAT32_MAGNITUDE = 1e30  # leaves headroom below float32 overflow
_MAX_MAGNITUDE_TO_RANGE = 1e3  # beyond this ratio, float32 resolves a column's range too coarsely
_PARSE_HINTS: dict[ExpectedColumnType, str] = {
    None: " (leave a missing value blank; for labels, see --categorical; dates, --date-format)",
    "outcome": f"; {RECODE_HINT}",
}


class TableFile:
    """A tabular file. `expected` lists some of its column names, to locate the header row."""

    def __init__(
        self,
        path: Path,
        expected: Collection[str],
        options: FileFormat | None = None,
        *,
        skip_blank_rows: bool = False,
    ) -> None:
        options = options or FileFormat()
        self.path, self._options, self._skip_blank_rows = path, options, skip_blank_rows
        if not path.is_file() and not path.is_dir():
            reason = "is not a regular file" if path.exists() else "does not exist"
            raise OSError(f"{path} {reason}")
        reader, names = select_reader(path), set(map(normalize_name, expected))
        with self._translate_errors():
            if reader:
                self._source = reader(path, names, options)
            else:
                self._source = open_delimited(path, names, options, _BLOCK_BYTES)
        self.columns = self._source.columns
        if (count := len(self.columns)) > MAX_FILE_COLUMNS:
            raise ValueError(f"{path} has {count:,} columns; the limit is {MAX_FILE_COLUMNS:,}")
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.columns):
            self._positions.setdefault(normalize_name(name), []).append(position)

    def __contains__(self, name: object) -> bool:
        return normalize_name(str(name)) in self._positions

    def get_position(self, name: str) -> int:
        """Return a column's index. Case is ignored, except to choose among several matches."""
        if name not in self:
            require_columns([name], self.columns, str(self.path))
        matches = self._positions[normalize_name(name)]
        matches = [j for j in matches if self.columns[j] == name] or matches
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}")
        return matches[0]

    def name(self, name: str) -> str:
        """Return the column name as spelled in the file."""
        return self.columns[self.get_position(name)]

    def codes(self, name: str) -> Mapping[str, float]:
        """Return a mapping from the column's value labels to their codes, empty if it has none."""
        return self._source.codes.get(self.name(name), {})

    def iter_batches(self) -> Generator[pa.RecordBatch]:
        """Yield batches of all columns, unparsed."""
        row_count = 0
        with self._translate_errors():
            for batch in self._source.iter_batches():
                if self._skip_blank_rows and all(column.null_count for column in batch.columns):
                    batch = batch.filter(reduce(pc.or_, map(pc.is_valid, batch.columns)))
                if batch.num_rows:
                    row_count += batch.num_rows
                    yield batch
        if not row_count:
            raise ValueError(f"{self.path} has a header, but no rows")

    def iter_typed_batches(
        self, kinds: Mapping[str, ExpectedColumnType]
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Yield each raw batch together with a batch of the parsed columns in `kinds`."""
        positions = {name: self.get_position(name) for name in kinds}
        for name, position in positions.items():
            if problem := self._source.column_errors.get(position):
                raise ValueError(f"{self.path}: column {name!r} {problem}")
        notations = self._infer_notations(kinds, positions)
        row_count = 0
        for batch in self.iter_batches():
            columns = {}
            for name, notation in notations.items():
                column = batch.column(positions[name])
                columns[name], invalid = notation.parse_cells(column)
                if invalid is not None:
                    raise ValueError(
                        f"{self.path}, data row {row_count + invalid + 1:,}: column {name!r} has "
                        f"{column[invalid].as_py()!r:.60}, which can't be read as a {notation.kind}"
                        + _PARSE_HINTS.get(kinds[name], "")
                    )
            row_count += batch.num_rows
            yield batch, pa.record_batch(columns)

    def read(
        self,
        kinds: Mapping[str, ExpectedColumnType],
        compact: Collection[str] = (),
        progress: Callable[[int], None] = lambda row_count: None,
    ) -> pd.DataFrame:
        """Read the columns in `kinds`. In a large table, those in `compact` become float32."""
        columns = {name: _ColumnBuilder() for name in kinds}
        row_count = 0
        for _, batch in self.iter_typed_batches(kinds):
            for column, values in zip(columns.values(), batch.columns, strict=True):
                column.extend(values)
            row_count += batch.num_rows
            if row_count * len(kinds) > _MAX_FLOAT64_CELLS:
                for name in compact:
                    columns[name].downcast()
                compact = ()
            progress(row_count)
        table = pd.DataFrame({name: columns.pop(name).build_array() for name in kinds}, copy=False)
        pa.default_memory_pool().release_unused()
        return table

    def _infer_notations(
        self, kinds: Mapping[str, ExpectedColumnType], positions: Mapping[str, int]
    ) -> dict[str, Notation]:
        """Infer each column's notation from the first batch in which it has values."""
        samples: dict[str, CellSample] = {}
        undecided, is_typed = list(kinds), self._source.is_typed
        with closing(self.iter_batches()) as iterator:
            for batch in iterator:
                for name in undecided:
                    column = batch.column(positions[name])
                    samples[name] = CellSample(name, column, is_typed, self.codes(name))
                undecided = [x for x in undecided if samples[x].is_blank and kinds[x] != "category"]
                if not undecided:
                    break
        numeric = [x for name, x in samples.items() if kinds[name] not in ("category", "date")]
        decimal = self._options.decimal or cells.infer_decimal_mark(numeric, self._source.delimiter)
        notations = {
            name: cells.infer_notation(sample, kinds[name], decimal, self._options.date_format)
            for name, sample in samples.items()
        }
        for name, notation in notations.items():
            if notation.kind == "number" and not notation.binary_words:
                _warn_about_value_labels(name, self.codes(name))
        return notations

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise library errors as a ValueError that includes the path."""
        try:
            yield
        except READ_ERRORS as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise ValueError(
                    f"{self.path} is not {self._options.encoding} text; specify its encoding, "
                    "as in --encoding cp1252 or --encoding utf-16"
                ) from None
            raise ValueError(f"{self.path} can't be read: {error}") from None


class _ColumnBuilder:
    """Accumulates a column. Numbers are appended in place, to avoid a second copy in memory."""

    def __init__(self) -> None:
        self._numbers = bytearray()
        self._dtype: type[np.floating] = np.float64
        self._chunks: list[pa.Array] = []

    def extend(self, values: pa.Array) -> None:
        if values.type == pa.float64():
            self._numbers += values.to_numpy(zero_copy_only=False).astype(self._dtype).data
        else:
            self._chunks.append(values)

    def downcast(self) -> None:
        """Switch to float32, unless that loses precision, as it does for Unix timestamps."""
        values = np.frombuffer(self._numbers)
        finite = values[np.isfinite(values)]
        magnitude = np.abs(finite).max(initial=0)
        is_safe = len(finite) and magnitude <= max(_MAX_MAGNITUDE_TO_RANGE * np.ptp(finite), 1)
        if is_safe and magnitude < _MAX_FLOAT32_MAGNITUDE:
            self._numbers, self._dtype = bytearray(values.astype(np.float32).data), np.float32

    def build_array(self) -> Any:
        if self._chunks:
            return pa.chunked_array(self._chunks).to_pandas(date_as_object=False)
        return np.frombuffer(self._numbers, self._dtype)


def _warn_about_value_labels(name: str, codes: Mapping[str, float]) -> None:
    """Warn that labelled codes other than 0 and 1 may be sentinels, such as 99 for "refused"."""
    if set(codes.values()) - {0, 1}:
        examples = ", ".join(f"{code} = {label!r:.60}" for label, code in list(codes.items())[:5])
        warnings.warn(
            f"column {name!r} is read as numbers, including those with a label ({examples}); "
            "declare any nonresponse codes as missing values in the file",
            stacklevel=2,
        )
