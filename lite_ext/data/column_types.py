"""Rules that infer a column's type, shared by file readers and by the DataFrame encoder.

Text is judged by its distinct values (`labels`) and their row counts (`counts`). The rules differ
in one respect: a typed source, such as a DataFrame or a Parquet file, could have stored digits as
numbers, so storing them as text is evidence of a categorical code. In a CSV file it is not.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

type Kind = Literal["number", "boolean", "date", "category"]

NUMERIC = "biuf"  # NumPy dtype kinds: boolean, signed integer, unsigned integer, float
MIN_LEVEL_ROWS = 5  # rarer levels are pooled, since a separate indicator would only overfit
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude
RELATIVE_DATE_WORDS = ("now", "today")  # pandas parses these as the current time, in any format

# Lowercase spellings of 1 and 0. A file's numeric covariate may mix YES_NO_WORDS with numbers.
# BINARY_LABELS apply only if they cover every value of a column.
BOOLEAN_WORDS = {"true": "1", "false": "0"}
YES_NO_WORDS = BOOLEAN_WORDS | {"yes": "1", "no": "0"}
BINARY_LABELS = YES_NO_WORDS | {"y": "1", "n": "0", "1": "1", "0": "0"}

_MAX_SCALE_LEVELS = 20  # up to this many distinct values may be a rating scale
_SAMPLE_LABEL_COUNT = 1000  # bounds the regex matching on a high-cardinality column
_MAX_INVALID_FRACTION = 0.05  # of rows; non-numeric values that are more frequent are levels
_NUMERIC_OBJECT_TYPES = (
    "integer",
    "floating",
    "mixed-integer-float",
    "decimal",
    "boolean",
    "timedelta",
    "empty",
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER_OR_DATE = re.compile(  # digits with punctuation, or a date with a month name
    r"\W*\d[\d\W]*(e[-+]?\d+|[ap]m)?|[\d\W]*(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
    r"[a-z]{0,6}\W+\d[\d\W]*",
    re.IGNORECASE,
)
_RANGE = re.compile(r"[<>≤≥+]|\d\s*(-|\N{EN DASH}|to|or|and)\s*\w|(over|under|than)\s*\d", re.I)
_NONRESPONSE = re.compile(
    r"unk(nown)?|missing|n\.[ad]\.?|not (known|available|stated)|don.?t know|refused|#.+|\W+", re.I
)


def infer_kind_from_dtype(column: pd.Series) -> Kind | None:
    """Return the kind implied by the dtype or the Python types, or None for text or mixed types."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if column.dtype.kind in NUMERIC + "mc":
        return "number"
    inferred = "date" if column.dtype.kind == "M" else pd.api.types.infer_dtype(column)
    if inferred in _NUMERIC_OBJECT_TYPES:
        return "number"
    return "date" if inferred in ("date", "datetime", "datetime64", "period") else None


def infer_kind_from_labels(codes: NDArray[Any], labels: Sequence[str]) -> Kind:
    """Return the kind of a DataFrame's text column. `codes` index `labels`, with -1 for missing."""
    if labels and all(map(_ISO_DATE.match, labels)):
        return "date"
    is_number = are_measurements(labels) and not are_codes(labels, np.bincount(codes[codes >= 0]))
    return "number" if is_number else "category"


def are_numbers(labels: Sequence[str], counts: NDArray[Any], is_word: NDArray[np.bool_]) -> bool:
    """Whether a file's text column is numeric. `is_word` marks the labels that do not parse.

    Among few distinct numbers, such labels are data-entry errors if they are rare or denote
    nonresponse. Ranges such as "3+" are always levels of a category.
    """
    if not is_word.any() or are_measurements(labels):
        return True
    words = [labels[j] for j in np.flatnonzero(is_word).tolist()]
    if 2 * len(words) >= len(labels) or any(map(_RANGE.search, words)):
        return False
    is_rare = counts[is_word].sum() <= _MAX_INVALID_FRACTION * counts.sum()
    return bool(is_rare or all(map(_NONRESPONSE.fullmatch, words)))


def are_measurements(labels: Sequence[str]) -> bool:
    """Whether `labels` are mostly numbers or dates, and too many for a rating scale.

    As levels, most would be pooled as rare, which would silently drop a confounder.
    """
    sample = labels[:: len(labels) // _SAMPLE_LABEL_COUNT + 1]
    matches = (bool(_NUMBER_OR_DATE.fullmatch(label)) for label in sample)
    return len(labels) > _MAX_SCALE_LEVELS and sum(matches) > len(sample) / 2


def are_codes(labels: Sequence[str], counts: NDArray[Any] | None) -> bool:
    """Whether `labels` are categorical codes made of digits, such as postcodes.

    Zero-padded digits are codes. In a typed source, so are other digits stored as text, unless
    they have many distinct values that are mostly rare. `counts` is None for an untyped source.
    """
    if not labels or not all(map(str.isdecimal, labels)):
        return False
    are_many = are_measurements(labels)
    # Among many values, a single "00" is a typo: a padded code has at least the median length.
    length = max(2.0, np.median([len(x) for x in labels]) if are_many else 0)
    if any(x[0] == "0" and len(x) >= length for x in labels):
        return True
    return counts is not None and (not are_many or has_frequent_levels(counts))


def has_frequent_levels(counts: NDArray[Any]) -> bool:
    """Whether at least half of the rows have a value that occurs `MIN_LEVEL_ROWS` times or more."""
    return bool(2 * counts[counts >= MIN_LEVEL_ROWS].sum() >= counts.sum())
