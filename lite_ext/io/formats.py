"""Selection of a reader by file suffix, and the readers of Feather and JSON Lines."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lite_ext.io.arrow_types import cast_batch, normalize_schema
from lite_ext.io.parquet import PARQUET_SUFFIXES, open_parquet, open_parquet_directory
from lite_ext.io.source import COMPRESSION_CODECS, FileFormat, FileSource, make_source, open_stream
from lite_ext.io.stata_spss import open_stata_or_spss
from lite_ext.io.workbook import open_workbook

# Raised by the libraries for a corrupt file, or one whose content does not match its suffix.
READ_ERRORS = (pa.ArrowException, UnicodeError, OSError, EOFError, zipfile.BadZipFile, zlib.error)

Reader = Callable[[Path, set[str], FileFormat], FileSource]

_UNSUPPORTED_FORMATS = {
    "an R data file": (".rds", ".rda", ".rdata"),
    "a SAS file": (".sas7bdat", ".xpt"),
    "an SPSS portable file": (".por",),
    "a JSON file": (".json",),
    "an ORC file": (".orc",),
    "an Avro file": (".avro",),
    "a pickle": (".pkl", ".pickle"),
    "a NumPy file": (".npy", ".npz"),
    "an HDF5 file": (".h5", ".hdf", ".hdf5"),
    "a MATLAB file": (".mat",),
    "a database": (".db", ".sqlite", ".sqlite3", ".duckdb", ".mdb", ".accdb", ".dbf"),
    "a Numbers workbook": (".numbers",),
    "an XML file": (".xml",),
    "a web page": (".html", ".htm"),
    "a PDF file": (".pdf",),
    "a Word document": (".doc", ".docx"),
    "a tar archive": (".tar", ".tgz"),
    "a 7-Zip archive": (".7z",),
    "a RAR archive": (".rar",),
    "an xz archive": (".xz",),
}


def select_reader(path: Path) -> Reader | None:
    """Return the reader for the suffix of `path`, or None for delimited text."""
    if path.is_dir():
        return open_parquet_directory
    is_compressed = path.suffix.lower() in COMPRESSION_CODECS
    suffix = Path(path.stem if is_compressed else path.name).suffix.lower()
    for description, suffixes in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise ValueError(
                f"{path} is {description}, which lite-ext doesn't read; save the table as "
                "CSV, Parquet, Feather, JSON Lines (.jsonl), Excel, Stata or SPSS"
            )
    reader = _READERS.get(suffix)
    if is_compressed and reader not in (None, _open_json_lines):
        raise ValueError(f"{path} is a compressed {suffix} file; decompress it first")
    return reader


def _open_feather(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    def iter_batches() -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(path)) as stream, pa.ipc.open_file(stream) as file:
            for index in range(file.num_record_batches):
                yield cast_batch(file.get_batch(index), schema)

    with pa.OSFile(str(path)) as stream:
        schema = normalize_schema(pa.ipc.open_file(stream).schema)
    return make_source(schema.names, iter_batches)


def _open_json_lines(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    from pyarrow.json import ParseOptions, read_json

    def read_table(schema: pa.Schema | None) -> pa.Table:
        with open_stream(path) as stream:
            return read_json(stream, parse_options=ParseOptions(explicit_schema=schema))

    try:
        table = read_table(None)
    except pa.ArrowInvalid as error:
        raise OSError(
            f"{error} (JSON Lines needs an object on each line, one type of value for each key, "
            "and null, not NaN, for a missing one)"
        ) from None
    # Arrow infers timestamps from some strings, which would change their format on output.
    fields = [
        x.with_type(pa.string()) if pa.types.is_timestamp(x.type) else x for x in table.schema
    ]
    if pa.schema(fields) != table.schema:
        del table
        table = read_table(pa.schema(fields))
    # It infers float64 for integers past int64, which would round a 64-bit hash.
    for index, field in enumerate(fields):
        if field.type == pa.float64() and (pc.max(table[index]).as_py() or 0) >= 2**63:
            with suppress(pa.ArrowInvalid):  # the column does have floats
                table = read_table(table.schema.set(index, field.with_type(pa.uint64())))
    return make_source(table.column_names, table.to_batches)


_READERS: dict[str, Reader] = {
    **dict.fromkeys(PARQUET_SUFFIXES, open_parquet),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), _open_feather),
    **dict.fromkeys((".jsonl", ".ndjson"), _open_json_lines),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), open_workbook),
    **dict.fromkeys((".dta", ".sav", ".zsav"), open_stata_or_spss),
}
