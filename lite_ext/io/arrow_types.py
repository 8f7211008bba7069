"""Conversions of the Arrow types that Arrow's own kernels reject or print as raw integers."""

import json
from typing import Any

import pandas as pd
import pyarrow as pa

_PERIOD_EXTENSION = "pandas.period"


def normalize_schema(schema: pa.Schema) -> pa.Schema:
    """Return `schema` with types that can be filtered, concatenated and written to Parquet."""
    return pa.schema(map(_normalize_field, schema))


def cast_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast the columns of `batch`, by position, to the types of a normalized `schema`."""
    if batch.schema == schema:
        return batch
    return pa.record_batch(list(map(_cast_column, batch.columns, schema.types)), schema=schema)


def has_pandas_format(data_type: pa.DataType) -> bool:
    """Whether values of `data_type` need `format_with_pandas` to become text."""
    is_period = getattr(data_type, "extension_name", None) == _PERIOD_EXTENSION
    return is_period or pa.types.is_duration(data_type)


def format_with_pandas(cells: pa.Array) -> pa.Array:
    """Return each value as pandas prints it, such as "0 days 01:00:00" or "2020-02"."""
    text = cells.to_pandas().astype(object).map(str, na_action="ignore")
    return pa.array(text.to_numpy(object), pa.string(), from_pandas=True)


def decode_dictionary(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _normalize_field(field: pa.Field) -> pa.Field:
    metadata = field.metadata or {}
    is_period = metadata.get(b"ARROW:extension:name") == _PERIOD_EXTENSION.encode()
    if is_period and field.type == pa.int64():
        # This conversion registers pandas' extension types, so later reads return periods too.
        # Registering them for every file would break Feather files with a `pd.cut` column.
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
        return pa.field(field.name, pa.array(pd.array([], pd.PeriodDtype(frequency))).type)
    return field.with_type(_normalize_type(field.type))


def _normalize_type(data_type: Any) -> pa.DataType:
    if pa.types.is_dictionary(data_type):
        # Each chunk's index type fits only its own levels, and concatenation unites the levels.
        values = _normalize_type(data_type.value_type)
        is_text = values == pa.large_string()
        return pa.dictionary(pa.int32(), pa.string() if is_text else values, data_type.ordered)
    if pa.types.is_large_list(data_type):
        return pa.large_list(_normalize_field(data_type.value_field))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(_normalize_field(data_type.value_field), data_type.list_size)
    if pa.types.is_struct(data_type):
        return pa.struct(map(_normalize_field, data_type))
    if data_type == pa.string_view():
        return pa.large_string()
    return pa.large_binary() if data_type == pa.binary_view() else data_type


def _cast_column(cells: pa.Array, data_type: Any) -> pa.Array:
    if cells.type == data_type:
        return cells
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), data_type)
    if pa.types.is_dictionary(data_type):
        cells = cells.dictionary_encode()
    return cells.cast(data_type)
