"""Tables written batch by batch, as CSV, TSV or Parquet."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from lite_ext.io.arrow_types import decode_dictionary, format_with_pandas, has_pandas_format
from lite_ext.io.formulas import escape_formulas
from lite_ext.io.parquet import PARQUET_SUFFIXES
from lite_ext.utils.atomic import atomic_write

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SAMPLE_ROW_COUNT = 2000  # rows used to estimate a column's cardinality


def write_table(path: Path, batches: Iterable[pa.RecordBatch], *, overwrite: bool) -> None:
    """Write `batches`, which must not be empty, in the format given by the suffix of `path`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _DELIMITERS and path.suffix.lower() not in PARQUET_SUFFIXES:
        raise ValueError(f"{path} must end in .csv, .tsv, .csv.gz or .parquet")
    codec = "gzip" if path.suffix.lower() == ".gz" else None
    with (
        atomic_write(path, overwrite=overwrite) as temporary,
        pa.output_stream(temporary, codec) as sink,
    ):
        remaining = map(_escape_batch, batches) if suffix in _DELIMITERS else iter(batches)
        first = next(remaining)
        if suffix in _DELIMITERS:
            options = pa.csv.WriteOptions(delimiter=_DELIMITERS[suffix])
            writer = pa.csv.CSVWriter(sink, first.schema, write_options=options)
        else:
            from pyarrow.parquet import ParquetWriter

            writer = ParquetWriter(sink, first.schema, use_dictionary=_find_low_cardinality(first))
        # Overlap writing a batch with computing the next one.
        with writer, ThreadPoolExecutor(1) as executor:
            future = executor.submit(writer.write_batch, first)
            for batch in remaining:
                future.result()
                future = executor.submit(writer.write_batch, batch)
            future.result()


def _find_low_cardinality(batch: pa.RecordBatch) -> list[str]:
    """Return the low-cardinality columns; dictionary encoding slows and enlarges the others."""
    head = batch.slice(0, _SAMPLE_ROW_COUNT)
    return [
        name
        for name, column in zip(head.column_names, head.columns, strict=True)
        if (pa.types.is_primitive(column.type) or column.type in (pa.string(), pa.large_string()))
        and 2 * len(column.unique()) <= len(column)
    ] + [field.name for field in head.schema if pa.types.is_dictionary(field.type)]


def _escape_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = escape_formulas(pa.array(batch.column_names)).to_pylist()
    return pa.record_batch([_escape_column(column) for column in batch.columns], names=names)


def _escape_column(column: pa.Array) -> pa.Array:
    column = decode_dictionary(column)
    if has_pandas_format(column.type):
        column = format_with_pandas(column)
    elif pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    try:
        text = column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, structs and bytes
        text = pa.array([None if x is None else str(x) for x in column.to_pylist()], pa.string())
    return escape_formulas(text)
