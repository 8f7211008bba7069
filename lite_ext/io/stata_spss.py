"""Reader of Stata and SPSS files, with their value labels and date formats."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lite_ext.data.column_types import MAX_EXACT_INTEGER
from lite_ext.data.columns import normalize_label
from lite_ext.io.source import FileFormat, FileSource, import_extra, make_source

_STATA_EPOCH, _SPSS_EPOCH = "1960-01-01", "1582-10-14"
# A pattern of display formats -> the epoch (None for a duration), a NumPy time unit, and the count
# of those in one stored unit. pyreadstat's own conversion wraps durations at 24 hours, and knows
# only six of Stata's formats.
_TEMPORAL_FORMATS = {
    r"%tcHH:MM(:SS)?$": (None, "us", 1e3),
    r"%-?t[cC]": (_STATA_EPOCH, "us", 1e3),
    r"%-?t?d": (_STATA_EPOCH, "D", 1),
    r"%-?tw": (_STATA_EPOCH, "W", 1),
    r"%-?tm": (_STATA_EPOCH, "M", 1),
    r"%-?tq": (_STATA_EPOCH, "M", 3),
    r"%-?th": (_STATA_EPOCH, "M", 6),
    r"D?TIME": (None, "us", 1e6),
    r"DATETIME|YMDHMS": (_SPSS_EPOCH, "us", 1e6),
    r"[AEJS]?DATE|MOYR|QYR|WKYR": (_SPSS_EPOCH, "D", 1 / 86_400),
}
_STATA_WEEKS_PER_YEAR = 52  # the last week has 8 or 9 days


def open_stata_or_spss(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    """Open a Stata or SPSS file. User-defined missing values are read as missing."""
    is_stata = path.suffix.lower() == ".dta"
    readstat = import_extra("pyreadstat", "stata" if is_stata else "spss", path)
    read = readstat.read_dta if is_stata else readstat.read_sav
    encoding = None if options.encoding == "utf-8" else options.encoding
    try:
        frame, metadata = read(path, encoding=encoding, disable_datetime_conversion=True)
    except (readstat.ReadstatError, readstat.PyreadstatError) as error:
        raise OSError(error) from None
    columns, codes = {}, {}
    for name in list(frame):
        stored, display_format = frame.pop(name).to_numpy(), metadata.original_variable_types[name]
        if (temporal := _convert_temporal(stored, display_format or "")) is not None:
            columns[name] = pa.array(temporal, from_pandas=True)
            continue
        values = pa.array(stored, from_pandas=True)
        if pa.types.is_floating(values.type) and _are_integers(values):
            values = values.cast(pa.int64())
        elif metadata.readstat_variable_types[name] == "float":
            values = values.cast(pa.float32())
        labels = metadata.variable_value_labels.get(name, {})
        columns[name], codes[name] = _apply_labels(values, labels)
    return make_source(list(columns), pa.table(columns).to_batches, codes=codes)


def _convert_temporal(stored: NDArray[Any], display_format: str) -> NDArray[Any] | None:
    """Return dates, timestamps or durations, or None if `display_format` is none of those."""
    pattern = next((x for x in _TEMPORAL_FORMATS if re.match(x, display_format)), None)
    if pattern is None:
        return None
    epoch, unit, scale = _TEMPORAL_FORMATS[pattern]
    counts = np.floor((stored.astype(np.float64) * scale).round(0 if unit == "us" else 6))
    if epoch is None:
        return counts.astype(f"m8[{unit}]")
    if unit == "W":
        years, weeks = np.divmod(counts, _STATA_WEEKS_PER_YEAR)
        new_years = (np.array(epoch, "M8[Y]") + years.astype("m8[Y]")).astype("M8[D]")
        dates = new_years + weeks.astype("m8[W]")
    else:
        dates = np.array(epoch, f"M8[{unit}]") + counts.astype(f"m8[{unit}]")
    return np.asarray(dates, "M8[us]" if unit == "us" else "M8[D]")


def _are_integers(values: pa.Array) -> bool:
    exact = pc.less_equal(pc.abs(values), float(MAX_EXACT_INTEGER))
    return bool(pc.all(pc.and_(exact, pc.equal(values, pc.round(values)))).as_py())


def _apply_labels(values: pa.Array, labels: Mapping[Any, str]) -> tuple[pa.Array, dict[str, Any]]:
    """Return the column and a mapping from its value labels to their codes.

    If most distinct values have a label, the column becomes a category ordered by code. Otherwise
    it is a measurement with a few annotated values, such as "90 or older", and stays numeric.
    """
    if not labels:
        return values, {}
    distinct = values.unique().drop_null().sort()
    labelled = {x: labels[x] for x in distinct.to_pylist() if labels.get(x, "").strip()}
    if 2 * len(labelled) <= len(distinct):
        return values, {label: code for code, label in labelled.items()}
    levels = {x: labelled.get(x, normalize_label(x) or "") for x in distinct.to_pylist()}
    label_counts = Counter(levels.values())
    codes = {x if label_counts[x] == 1 else f"{x} ({code})": code for code, x in levels.items()}
    indices = pc.index_in(values, distinct)
    return pa.DictionaryArray.from_arrays(indices, list(codes), ordered=True), codes
