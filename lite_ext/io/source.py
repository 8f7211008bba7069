"""What all file readers share: options, result types, batching and header detection."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from lite_ext.io.formulas import unescape_formulas

MAX_HEADER_LINES = 50  # lines searched for the header, which may follow titles or metadata
COMPRESSION_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

_BATCH_CELLS = 2**20  # trades memory against per-batch overhead
_MIN_BATCH_ROWS = 256  # limits that overhead for very wide files


@dataclass(frozen=True)
class FileFormat:
    """Parsing options that cannot always be inferred from the file."""

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is not a known text encoding") from None


@dataclass(frozen=True)
class FileSource:
    """An open file. Each call of `iter_batches` restarts at the first row."""

    columns: list[str]
    iter_batches: Callable[[], Iterator[pa.RecordBatch]]
    is_typed: bool = True  # whether the file format has numeric types
    delimiter: str = ","
    # Column name -> value label -> numeric code, for the labels that occur.
    codes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # Column index -> why its cells can't be used. They can still be copied to the output.
    column_errors: Mapping[int, str] = field(default_factory=dict)


def open_stream(path: Path) -> pa.NativeFile:
    """Open `path`, decompressing by its suffix. Arrow's own detection is case-sensitive."""
    return pa.input_stream(path, COMPRESSION_CODECS.get(path.suffix.lower()))


def make_source(
    columns: list[str], iter_chunks: Callable[[], Iterable[pa.RecordBatch]], **fields: Any
) -> FileSource:
    """Return a source that regroups the file's chunks into batches of `get_batch_size` rows."""

    def iter_batches() -> Iterator[pa.RecordBatch]:
        size, pending, rows = get_batch_size(columns), [], 0
        for chunk in iter_chunks():
            pending.append(chunk)
            rows += chunk.num_rows
            if rows >= size:
                yield from pa.Table.from_batches(pending).combine_chunks().to_batches(size)
                pending, rows = [], 0
        if rows:
            yield from pa.Table.from_batches(pending).combine_chunks().to_batches()

    return FileSource(columns, iter_batches, **fields)


def get_batch_size(columns: list[str]) -> int:
    return max(_BATCH_CELLS // max(len(columns), 1), _MIN_BATCH_ROWS)


def import_extra(module: str, extra: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise RuntimeError(
            f"reading {path} needs the {extra} extra: pip install 'lite-ext[{extra}]'"
        ) from None


def score_header(cells: Sequence[str], expected: set[str]) -> tuple[int, int]:
    """Score a candidate header row: the count of `expected` names, then of non-empty cells."""
    names = parse_header(cells)
    return len(expected.intersection(map(normalize_name, names))), sum(map(bool, names))


def parse_header(cells: Sequence[str]) -> list[str]:
    return [name.strip() for name in unescape_formulas(pa.array(cells, pa.string())).to_pylist()]


def normalize_name(name: str) -> str:
    """Normalize the case and whitespace of a column name."""
    return " ".join(name.casefold().split())
