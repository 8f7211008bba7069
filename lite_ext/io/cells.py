"""Parsing of a file's cells as numbers, dates, durations, booleans or labels.

A column's notation is inferred from a sample. A later cell that does not match it is an error, as
is an ambiguous notation, because a misparsed covariate would silently bias the estimates.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from lite_ext.data import column_types
from lite_ext.data.column_types import BINARY_LABELS, BOOLEAN_WORDS, YES_NO_WORDS, Kind
from lite_ext.data.columns import normalize_label
from lite_ext.io.arrow_types import decode_dictionary, format_with_pandas, has_pandas_format
from lite_ext.io.formulas import has_character

# The type requested for a column. None infers it from the cells. "arms" does too, but keeps doses
# such as 10% as labels. "outcome" is numeric, and maps the value labels yes and no to 1 and 0.
type ExpectedColumnType = Kind | Literal["arms", "outcome"] | None

# Missing-value markers of R, pandas, databases, Stata, Weka and spreadsheets, in lowercase.
MISSING_MARKERS = (
    "",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "\\n",
    ".",
    "?",
    "-",
)

_NUMBER_REWRITES = (
    ("\N{MINUS SIGN}", "-"),
    (r"\s*[$€£¥]\s*", ""),
    (r"^\((.+)\)$", r"-\1"),
    (r"^(.+)-$", r"-\1"),
    (r"\s*%$", "e-2"),
)
# From the text of a quarterly or weekly pandas period to its first day.
_PERIOD_REWRITES = (
    *((rf"^(\d{{4}})Q{quarter + 1}$", rf"\1-{3 * quarter + 1:02}-01") for quarter in range(4)),
    (r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1"),
)
# `pd.to_timedelta` alone would also accept "5" as nanoseconds, and "P1M" as a minute.
_ISO_DURATION = r"^-?P(-?\d+D|(-?\d+D)?T([\d.]+[HMS])+)$"
_DURATION = rf"{_ISO_DURATION}|^-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?$"
_CLOCK_DURATION = r"^-?\d+:\d\d:\d\d(\.\d+)?$"
_THOUSANDS_SEPARATORS = {".": "[,' ]", ",": "[.' ]", None: "[' ]"}
_DOSE_LABEL = r"[%$€£¥]|^\s*none\s*$"
_SAMPLE_VALUE_COUNT = 2000  # distinct values per column; bounds the cost of inference
_MAX_DECIMAL_VOTES = 50  # columns that settle the decimal mark, so that wide files stop early
_DATE_GUESS_COUNT = 20  # cells that propose date formats, each then tested on the whole sample
_TEXT_TYPES = (pa.string(), pa.large_string())
_NUMERIC_TESTS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)


@dataclass(frozen=True)
class CellSample:
    """The first batch of a column's cells, from which its notation is inferred."""

    name: str
    cells: pa.Array
    is_typed: bool  # whether the file format has numeric types
    codes: Mapping[str, float]  # value label to numeric code

    @property
    def is_text(self) -> bool:
        return self.cells.type in _TEXT_TYPES

    @property
    def is_blank(self) -> bool:
        return self.is_text and not len(self.distinct)

    @property
    def distinct(self) -> pa.Array:
        """An evenly spaced sample of the distinct non-missing cells, as trimmed text."""
        return self._value_counts[0]

    @property
    def counts(self) -> NDArray[np.int64]:
        """The row count of each value in `distinct`."""
        return self._value_counts[1]

    @cached_property
    def _value_counts(self) -> tuple[pa.Array, NDArray[np.int64]]:
        values, counts = _normalize_cells(_as_text(self.cells)).drop_null().value_counts().flatten()
        step = len(values) // _SAMPLE_VALUE_COUNT + 1
        return values[::step], counts.to_numpy()[::step]


@dataclass(frozen=True)
class Notation:
    """How to parse one column. If `kind` is None, the cells keep their Arrow type."""

    kind: Kind | Literal["duration"] | None
    decimal: str | None = None  # None if no cell has a decimal mark
    date_format: str | None = None
    binary_words: tuple[str, ...] = ()  # the keys of BINARY_LABELS to parse as 1 and 0
    codes: tuple[float, ...] = ()  # the numeric code of each value label

    def parse_cells(self, cells: pa.Array) -> tuple[pa.Array, int | None]:
        """Return the parsed values and the index of the first unparsable cell, or None."""
        if self.kind is None:
            return decode_dictionary(cells), None
        if self.kind == "category":
            if cells.type in _TEXT_TYPES or has_pandas_format(cells.type):
                cells = _as_text(cells)
            return cells.dictionary_encode(), None
        if self.codes:
            return pa.array(self.codes, pa.float64()).take(cells.indices), None
        cells = decode_dictionary(cells)
        if self.kind == "number" and _is_numeric(cells):
            return cells.cast(pa.float64(), safe=False), None
        cells = _as_text(cells)
        if self.kind == "number" and (plain := _cast_numbers(cells, self.decimal)) is not None:
            return plain, None
        levels = cells.dictionary_encode()  # so that each distinct cell is parsed once
        text = _normalize_cells(levels.dictionary)
        if self.kind == "date":
            dates = _rewrite_cells(text, _PERIOD_REWRITES) if self.date_format is None else text
            values = _parse_dates(dates, self.date_format or "ISO8601")
        elif self.kind == "duration":
            values = _parse_durations(text)
        elif self.kind == "boolean":
            values = pc.index_in(pc.utf8_lower(text), pa.array(["false", "true"])).cast(pa.bool_())
        else:
            values = _parse_numbers(text, self.decimal, self.binary_words)
        unparsed = pc.and_(text.is_valid(), values.is_null()).take(levels.indices)
        first = pc.index(unparsed, True).as_py()
        return values.take(levels.indices), None if first < 0 else first


def infer_decimal_mark(samples: Iterable[CellSample], delimiter: str) -> str | None:
    """Return the decimal mark that most columns require, or None if there is no evidence."""
    votes: Counter[str] = Counter()
    ambiguous = None
    for text in (sample.distinct for sample in samples if sample.is_text):
        if votes.total() > _MAX_DECIMAL_VOTES:
            break
        marked = text.filter(pc.match_substring_regex(text, "[.,]"))
        marks = [x for x in ".," if len(marked) and not _parse_numbers(marked, x).null_count]
        if len(marks) == 1:
            votes.update(marks)
        elif marks and (delimiter == ";" or "," in marked[0].as_py()):
            ambiguous = marked[0].as_py()
    if votes:
        return max(".,", key=votes.__getitem__)
    if ambiguous and delimiter != ",":
        raise ValueError(
            f"{ambiguous!r} may have a decimal mark or a thousands separator; "
            "pass --decimal . or --decimal ,"
        )
    return "." if delimiter == "," else None


def infer_notation(
    sample: CellSample, expected: ExpectedColumnType, decimal: str | None, date_format: str | None
) -> Notation:
    """Infer the notation of a column that is requested as the type `expected`."""
    is_category = pa.types.is_dictionary(sample.cells.type)
    if expected == "category" or (is_category and expected in (None, "arms")):
        return Notation("category")
    sample = replace(sample, cells=decode_dictionary(sample.cells)) if is_category else sample
    cells = sample.cells
    if expected in ("number", "outcome"):
        return _infer_number_notation(sample, expected, decimal)
    if _is_numeric(cells):
        maybe_date = expected is None and date_format and _count_date_digits(date_format)
        if expected != "date" and not (maybe_date and _is_parsable(sample.distinct, date_format)):
            return Notation("number")
    elif not sample.is_text:
        return Notation(None)
    elif expected != "date" and not _is_parsable(sample.distinct, date_format):
        return _infer_text_notation(sample, expected, decimal)
    return _infer_date_notation(sample, date_format) or Notation("date", date_format=date_format)


def _infer_number_notation(
    sample: CellSample, expected: ExpectedColumnType, decimal: str | None
) -> Notation:
    if not sample.is_text:
        return Notation("number" if _is_numeric(sample.cells) else None)
    # SPSS files often code yes as 1 and no as 2, which would reverse the sign of the effect.
    is_yes_or_no = expected == "outcome" and _are_binary(sample.codes)
    codes = tuple(sample.codes.values())
    if codes and not is_yes_or_no and not isinstance(codes[0], str):
        return Notation("number", codes=codes)
    if _are_durations(sample, f"{_DURATION}|{_CLOCK_DURATION}"):
        return Notation("duration")
    labels = sample.distinct.to_pylist()
    if _are_binary(labels):
        return Notation("number", decimal, binary_words=tuple(filter(str.isalpha, BINARY_LABELS)))
    may_mix = expected == "number" and not column_types.are_measurements(labels)
    return Notation("number", decimal, binary_words=tuple(YES_NO_WORDS) if may_mix else ())


def _are_binary(labels: Iterable[str]) -> bool:
    """Whether all `labels` denote 1 or 0, by the rule of `columns.map_binary_labels`."""
    return all((normalize_label(label) or "").lower() in BINARY_LABELS for label in labels)


def _are_durations(sample: CellSample, pattern: str) -> bool:
    """Whether most labels match `pattern`, and the others are errors as `are_numbers` defines."""
    if not any(has_character(sample.distinct, x) for x in ":dP"):  # fast path for numbers
        return False
    matches = pc.match_substring_regex(sample.distinct, pattern).to_numpy(zero_copy_only=False)
    return bool(2 * matches.sum() > len(matches)) and column_types.are_numbers(
        sample.distinct.to_pylist(), sample.counts, ~matches
    )


def _infer_text_notation(
    sample: CellSample, expected: ExpectedColumnType, decimal: str | None
) -> Notation:
    """Infer the notation of a text column whose kind was not specified."""
    labels: list[str] = sample.distinct.to_pylist()
    if labels and {label.lower() for label in labels} <= set(BOOLEAN_WORDS):
        return Notation("boolean")
    if column_types.are_codes(labels, sample.counts if sample.is_typed else None):
        return Notation("category")
    is_word = _parse_numbers(sample.distinct, decimal).is_null().to_numpy(zero_copy_only=False)
    if expected == "arms":
        is_dose = pc.match_substring_regex(_as_text(sample.cells), _DOSE_LABEL, ignore_case=True)
        is_label = is_word.any() or pc.any(is_dose).as_py()
        return Notation("category" if is_label else "number", decimal)
    # A typed format could have stored "7 days" as a duration, so there it is a label.
    if _are_durations(sample, _ISO_DURATION if sample.is_typed else _DURATION):
        return Notation("duration")
    if is_word.any() and (as_date := _infer_date_notation(sample, None)):
        return as_date
    # Any non-numeric cell then fails in `parse_cells`, and the error reports its row.
    is_number = column_types.are_numbers(labels, sample.counts, is_word)
    return Notation("number", decimal) if is_number else Notation("category")


def _infer_date_notation(sample: CellSample, date_format: str | None) -> Notation | None:
    formats = _guess_date_formats(sample.distinct, date_format)
    if len(formats) > 1:
        raise ValueError(
            f"column {sample.name!r} has dates such as {sample.distinct[0].as_py()!r} with an "
            f"ambiguous day and month order; pass --date-format {formats[0]!r} or {formats[1]!r}"
        )
    return Notation("date", date_format=formats[0]) if formats else None


def _is_numeric(cells: pa.Array) -> bool:
    return any(test(cells.type) for test in _NUMERIC_TESTS)


def _as_text(cells: pa.Array) -> pa.Array:
    if has_pandas_format(cells.type):
        return format_with_pandas(cells)
    if pa.types.is_floating(cells.type):
        with suppress(pa.ArrowInvalid):  # avoids scientific notation for large integers
            cells = cells.cast(pa.int64())
    return cells.cast(pa.string())


def _normalize_cells(cells: pa.Array) -> pa.Array:
    """Trim whitespace and replace missing-value markers with null."""
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING_MARKERS)), None, text)


def _cast_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | None:
    """Fast path for a column of unformatted numbers and nulls. Return None for any other."""
    if decimal == ",":
        if has_character(cells, "."):
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _rewrite_cells(text: pa.Array, rewrites: Iterable[tuple[str, str]]) -> pa.Array:
    for pattern, replacement in rewrites:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _parse_numbers(
    text: pa.Array, decimal: str | None, binary_words: Iterable[str] = ()
) -> pa.Array:
    """Parse normalized cells as float64, with null for each cell that is not a number."""
    if (plain := _cast_numbers(text, decimal)) is not None:
        return plain
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
    spellings = tuple((f"^{word}$", BINARY_LABELS[word]) for word in binary_words)
    text = _rewrite_cells(text, _NUMBER_REWRITES + spellings)
    point, group = f"[{decimal or '.'}]", _THOUSANDS_SEPARATORS[decimal]
    integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = rf"^[-+]?(({integer}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)$"
    text = pc.if_else(pc.match_substring_regex(text, number), text, None)
    text = pc.replace_substring(pc.replace_substring_regex(text, group, ""), ",", ".")
    return text.cast(pa.float64())


def _parse_durations(text: pa.Array) -> pa.Array:
    is_valid = pc.match_substring_regex(text, f"{_DURATION}|{_CLOCK_DURATION}")
    durations = pd.to_timedelta(pc.if_else(is_valid, text, None).to_pandas(), errors="coerce")
    return pa.array(durations.to_numpy("timedelta64[us]"), from_pandas=True)


def _parse_dates(text: pa.Array, date_format: str) -> pa.Array:
    text = pc.if_else(pc.is_in(text, pa.array(column_types.RELATIVE_DATE_WORDS)), None, text)
    if width := _count_date_digits(date_format):
        # A date stored as a number may gain ".0" or lose one leading zero.
        text = pc.replace_substring_regex(text, r"\.0$", "")
        min_width = width if date_format.startswith("%Y") else width - 1
        is_valid = pc.match_substring_regex(text, rf"^\d{{{min_width},{width}}}$")
        text = pc.if_else(is_valid, pc.utf8_lpad(text, width, "0"), None)
    timestamps = pd.to_datetime(text.to_pandas(), format=date_format, utc=True, errors="coerce")
    return pa.array(timestamps.dt.tz_localize(None).to_numpy("datetime64[ms]"), from_pandas=True)


def _count_date_digits(date_format: str) -> int:
    """Return the length of a digits-only date such as 20230126, or 0 for any other format."""
    example = datetime(2000, 1, 1).strftime(date_format)
    return len(example) if example.isdecimal() else 0


def _is_parsable(sample: pa.Array, date_format: str | None) -> bool:
    """Whether `date_format` parses more than half of `sample`."""
    if date_format is None:
        return False
    # A year alone is not a date.
    candidates = pc.if_else(pc.greater(pc.utf8_length(sample), 4), sample, None)
    return bool(_parse_dates(candidates, date_format).null_count < len(sample) / 2)


def _guess_date_formats(sample: pa.Array, date_format: str | None) -> list[str]:
    """Return the formats that parse the most cells, provided that they parse more than half."""
    for candidate in filter(None, (date_format, "ISO8601")):
        if _is_parsable(sample, candidate):
            return [candidate]
    with warnings.catch_warnings(action="ignore"):  # pandas warns when it overrides `dayfirst`
        guesses = {
            guess_datetime_format(cell, dayfirst=first)
            for cell in sample[:_DATE_GUESS_COUNT].to_pylist()
            for first in (True, False)
        }
    formats = sorted(x for x in guesses if x and "%Y" in x and ("%d" in x or "%b" in x.lower()))
    errors = np.array([_parse_dates(sample, x).null_count for x in formats])
    return [x for x, n in zip(formats, errors, strict=True) if n == errors.min() < len(sample) / 2]
