"""Reader of a Parquet file, or of a directory of them with Hive partitions."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from lite_ext.data.columns import format_values
from lite_ext.io.arrow_types import cast_batch, normalize_schema
from lite_ext.io.source import FileFormat, FileSource, get_batch_size, make_source

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # fits int64, and prints as it is written


def open_parquet(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    def iter_batches() -> Iterator[pa.RecordBatch]:
        return (cast_batch(batch, schema) for batch in _iter_file_batches(path))

    schema = _read_schema(path)
    return FileSource(schema.names, iter_batches)


def open_parquet_directory(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    """Open a directory of Parquet files. Hive partitions such as year=2024 become columns."""
    files = _list_files(path)
    schemas = list(map(_read_schema, files))
    for file, schema in zip(files, schemas, strict=True):
        if diff := set(schema.names) ^ set(schemas[0].names):
            raise ValueError(f"only one of {files[0]} and {file} has {format_values(sorted(diff))}")
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    partitions = _parse_partitions([file.relative_to(path) for file in files], schemas[0])

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for index, file in enumerate(files):
            for batch in _iter_file_batches(file):
                batch = cast_batch(batch.select(schema.names), schema)
                for name, values in partitions.items():
                    batch = batch.append_column(name, values.take(pa.repeat(index, len(batch))))
                yield batch

    return make_source([*schema.names, *partitions], iter_batches)


def _open_file(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    # In the default unit, nanoseconds, Spark's INT96 timestamps overflow after the year 2262.
    return ParquetFile(path, pre_buffer=False, buffer_size=2**16, coerce_int96_timestamp_unit="us")


def _iter_file_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with _open_file(path) as file:
        yield from file.iter_batches(get_batch_size(file.schema_arrow.names), use_threads=False)


def _read_schema(path: Path) -> pa.Schema:
    """Return the normalized schema. Arrow restores only dictionaries of text, so add the others."""
    with _open_file(path) as file:
        schema, metadata = file.schema_arrow, file.metadata.metadata or {}
    if serialized := metadata.get(b"ARROW:schema"):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized)))
        categories = {field.name for field in written if pa.types.is_dictionary(field.type)}
        for index, field in enumerate(schema):
            if field.name in categories and pa.types.is_primitive(field.type):
                schema = schema.set(index, field.with_type(pa.dictionary(pa.int32(), field.type)))
    return normalize_schema(schema).with_metadata(schema.metadata or {})


def _list_files(path: Path) -> list[Path]:
    """Return the Parquet files under the directory `path`, in natural sort order."""
    from pyarrow import dataset

    if (path / "_delta_log").exists():  # its Parquet files include deleted rows
        raise ValueError(f"{path} is a Delta Lake table; export it as plain Parquet")
    names = dataset.dataset(path, schema=pa.schema([])).files  # skips _SUCCESS and hidden files
    names.sort(key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    files = list(map(Path, names))
    other_files = [x for x in files if x.suffix.lower() not in (*PARQUET_SUFFIXES, "")]
    if other_files or not files:
        raise ValueError(
            f"{path} is a directory, so it must contain only Parquet files, but contains "
            f"{format_values(x.name for x in other_files) or 'no files'}"
        )
    return files


def _parse_partitions(files: list[Path], schema: pa.Schema) -> dict[str, pa.Array]:
    """Return each partition key's value for each of `files`, unless `schema` has that column.

    Arrow's own inference would read zip=02134 as the integer 2134.
    """
    segments = ([part.partition("=") for part in file.parent.parts] for file in files)
    keys = [{unquote(k): unquote(v) for k, equals, v in parts if equals} for parts in segments]
    described = (schema.pandas_metadata or {}).get("columns", ())
    pandas_types = {column["name"]: column["pandas_type"] for column in described}
    partitions = {}
    for name in dict.fromkeys(name for key in keys for name in key if name not in schema.names):
        texts = [None if key.get(name) == _NULL_PARTITION else key.get(name) for key in keys]
        values = pa.array(texts, pa.string())
        is_integer = all(text is None or _CANONICAL_INTEGER.fullmatch(text) for text in texts)
        if is_integer and pandas_types.get(name) not in ("object", "unicode"):
            values = values.cast(pa.int64())
        is_category = pandas_types.get(name) == "categorical"
        partitions[name] = values.dictionary_encode() if is_category else values
    return partitions
